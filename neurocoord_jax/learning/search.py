"""Searching a scenario's ranges for the instance that is worst for a controller."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.engine.backends.contract import Differentiated
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import Progress
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.data import stream
from neurocoord_jax.learning.gradients import count_parts, descent_plan, each_gradient, run_loss, run_parts
from neurocoord_jax.learning.objective import Objective
from neurocoord_jax.problem.scenario import Instance, Scenario, placed
from neurocoord_jax.problem.values import Uniform, is_random
from neurocoord_jax.simulation.simulate import Run, simulate
from neurocoord_jax.simulation.sweep import OnProgress
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.metrics import Status

_MARGIN = 1e-3
"""The search keeps this share of each range away from its open ends."""
_CHECKED = 8


@dataclasses.dataclass(frozen=True)
class WorstCase:
    """The worst instance found, as a scenario with nothing random in it, and its run at the usual settings."""

    drawn: Instance
    """The scenario's template with its random parts filled in."""
    run: Run
    loss: float
    """Infinite for an escape."""
    typical_loss: float
    escaped_at_start: float
    escaped_at_end: float
    """The shares of the starting points that escape, before and after climbing."""


def _ranges(template: Instance) -> list[Any]:
    """The template's parts in order: each `Uniform` that may move, or else `None`."""
    fixed: Any = jax.tree.map(lambda _: 0.0, {"seed": template.seed, "hardware": template.hardware}, is_leaf=is_random)
    frozen = dataclasses.replace(template, **fixed)
    return [part if isinstance(part, Uniform) else None for part in jax.tree.leaves(frozen, is_leaf=is_random)]


def _begin(relative_start: bool, plan: Plan, drawn: Instance, nothing: None) -> tuple[RunConstants, Progress]:
    return begin(plan, placed(drawn, relative_start))


_BY_INSTANCE = {
    relative: Differentiated(functools.partial(_begin, relative), run_loss, lambda constants: True)
    for relative in (False, True)
}


def _climb(plan: Plan, scenario: Scenario, drawn: Instance, stride: Any, objective: Objective) -> tuple:
    """The losses and statuses of these instances, and the instances one stride uphill."""
    (values, (status, _)), gradient = each_gradient(_BY_INSTANCE[scenario.relative_start], plan, drawn, None, objective)
    return values, status, _uphill(scenario.template, drawn, gradient, stride)


@jax.jit
def _uphill(template: Instance, drawn: Instance, gradient: Instance, stride: Any) -> Instance:
    structure: Any = jax.tree.structure(template, is_leaf=is_random)
    moved = []
    for span, x, slope in zip(
        _ranges(template), structure.flatten_up_to(drawn), structure.flatten_up_to(gradient), strict=True
    ):
        if span is not None:
            low, high = (jnp.broadcast_to(bound, x.shape) for bound in (span.low, span.high))
            slope = jnp.nan_to_num(slope) * (high - low)
            if span.per == "agent":
                slope = jnp.sum(slope, axis=tuple(range(2, x.ndim)), keepdims=True)
            share = jnp.clip((x - low) / (high - low) + stride * jnp.sign(slope), _MARGIN, 1 - _MARGIN)
            x = low + (high - low) * share
        moved.append(x)
    return structure.unflatten(moved)


def find_worst_case(
    scenario: Scenario,
    controller: Controller,
    key: PRNGKeyArray,
    *,
    objective: Objective | None = None,
    starts: int = 64,
    steps: int = 30,
    progress: OnProgress | None = None,
) -> WorstCase:
    """Climb the loss from random instances, moving every `Uniform` number within its range.

    An escape is the worst outcome. Each start keeps its graph and its hardware, if those are random.
    """
    if not 1 <= starts <= 65_536 or not 1 <= steps <= 100_000:
        raise InputError(f"the search needs 1 to 65,536 starts and 1 to 100,000 steps, got {starts} and {steps}")
    if not any(span is not None for span in _ranges(scenario.template)):
        raise InputError("the scenario has no uniform ranges to search")
    objective, plan = objective or Objective(), descent_plan(scenario, controller)
    drawn, count = jax.device_get(scenario.draw(stream(key, "search"), np.arange(starts))), count_parts(starts)
    layout = np.resize(np.arange(starts), (count, -(-starts // count)))
    best, best_rank, shares = jax.tree.map(np.array, drawn), np.full(starts, -np.inf), []
    for step, stride in enumerate(np.linspace(0.15, 0.01, steps + 1, dtype=np.float32)):
        climb = functools.partial(_climb, plan, scenario, stride=stride, objective=objective)
        parts = [jax.tree.map(lambda x, rows=rows: x[rows], drawn) for rows in layout]
        results = run_parts(climb, parts, plan, step == 0)
        values, status, following = jax.tree.map(lambda *x: np.concatenate(x)[:starts], *results)
        # Of the escapes, the one found last has been pushed furthest past the boundary.
        rank = np.select([status == Status.ok, status == Status.diverged], [values, 1e30 * (1 + step)], -1e30)
        better = rank > best_rank
        for kept, new in zip(jax.tree.leaves(best), jax.tree.leaves(drawn), strict=True):
            kept[better] = np.asarray(new)[better]
        best_rank, drawn = np.where(better, rank, best_rank), following
        shares.append(float(np.mean(best_rank >= 1e30)))
        if step == 0:
            typical = float(np.median(np.where(status == Status.ok, values, np.inf)))
        elif progress is not None:
            progress(1)

    # The search's runs stop early, so the finalists are run in full.
    found = []
    for k in np.argsort(-best_rank, kind="stable")[:_CHECKED]:
        one = jax.tree.map(lambda x, k=k: x[k], best)
        run = simulate(placed(one, scenario.relative_start), controller)
        loss = {Status.ok: float(objective(run.metrics)), Status.diverged: np.inf}.get(Status(int(run.status)), -np.inf)
        found.append(WorstCase(one, run, loss, typical, shares[0], shares[-1]))
    return max(found, key=lambda case: case.loss)
