"""Searching a scenario's distributions for the instance that is worst for a controller."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.engine.backends.contract import Differentiated
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import Outcome, Progress
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.data import stream
from neurocoord_jax.learning.gradients import (
    count_parts,
    descent_plan,
    each_gradient,
    metric_shapes,
    run_loss,
    run_parts,
)
from neurocoord_jax.learning.objective import Objective
from neurocoord_jax.problem.cube import NOISE, random_parts
from neurocoord_jax.problem.drawn import Distribution, is_random
from neurocoord_jax.problem.scenario import Instance, Scenario, placed
from neurocoord_jax.simulation.bars import bar_in_a_terminal
from neurocoord_jax.simulation.sampling import generator
from neurocoord_jax.simulation.simulate import Run, simulate
from neurocoord_jax.simulation.sweep import OnProgress
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.metrics import Status

Coordinates = dict[str, Float[Array, " size"]]
"""A point of the unit cube: the coordinates of each stream of draws."""

_MARGIN = 1e-3
"""The search keeps this share of each distribution away from its ends."""
_LEVELS = 16
"""A discrete coordinate has no slope, so it tries this many values."""
_FINALISTS = 8
_BOUNDED, _GROWING, _ESCAPED = 1, 2, 3


@dataclasses.dataclass(frozen=True)
class WorstCase:
    """The worst instance found, as a scenario with nothing random in it, and its run at the usual settings.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> lag = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.KernelPaperPlant(0, 0),
        ...     position=nc.Uniform(1, 2), duration=5,
        ... )
        >>> found = nc.find_worst_case(lag, nc.Consensus(k=1), jax.random.key(0), starts=4, steps=15)
        >>> bool(found.loss > found.typical_loss)
        True
    """

    drawn: Instance
    """The scenario's template with its random parts filled in."""
    run: Run
    loss: float
    """Infinite for a run that escapes or keeps growing."""
    typical_loss: float
    escaped_at_start: float
    escaped_at_end: float
    """The shares of the starting points that escape, before and after climbing."""
    growing_at_start: float = 0.0
    growing_at_end: float = 0.0
    """Likewise for those that reach the end, and seem to be growing there."""


def _movable(template: Instance) -> dict[int, tuple[str, Distribution]]:
    """The distributions that may move, with their streams, by their places among the template's parts."""
    parts = random_parts(template)
    frozen = {part.stream for part in parts if part.key == NOISE or part.key.startswith("hardware.")}
    moving = [part for part in parts if part.stream not in frozen]
    return {part.leaf: (part.stream, part.random) for part in moving if isinstance(part.random, Distribution)}


def _instance_at(template: Instance, drawn: Instance, cube: Coordinates) -> Instance:
    structure: Any = jax.tree.structure(template, is_leaf=is_random)
    parts = structure.flatten_up_to(drawn)
    for k, (name, distribution) in _movable(template).items():
        parts[k] = distribution.at(cube[name])
    return structure.unflatten(parts)


_instances_at = jax.jit(jax.vmap(_instance_at, (None, 0, 0)))


def _best_levels(height: Any, u: Float[Array, " size"], offset: Array) -> Array:
    """For each coordinate by itself, the highest of its present value and some others."""
    levels = (jnp.arange(_LEVELS) + offset) / _LEVELS

    def best(k: Array) -> Array:
        tried = jnp.append(u[k], levels)
        return tried[jnp.argmax(jax.vmap(lambda level: height(u.at[k].set(level)))(tried))]

    return jax.lax.map(best, jnp.arange(len(u)))


def _discrete_streams(template: Instance, cube: Coordinates) -> frozenset[str]:
    """Those with a distribution that is flat at this point."""
    slopes = [(name, jax.jvp(part.at, (cube[name],), (cube[name],))[1]) for name, part in _movable(template).values()]
    return frozenset(name for name, slope in slopes if not slope.any())


def _uphill(
    discrete: frozenset[str], template: Instance, cube: Coordinates, gradient: Instance, stride: Array, offset: Array
) -> Coordinates:
    """One stride up the loss, whose `gradient` is by the instance's numbers."""
    structure: Any = jax.tree.structure(template, is_leaf=is_random)
    slopes, movable = structure.flatten_up_to(gradient), _movable(template)

    def height(stream: str, u: Array) -> Array:
        terms = [jnp.nan_to_num(slopes[k]) * part.at(u) for k, (name, part) in movable.items() if name == stream]
        return jnp.asarray(sum(map(jnp.sum, terms)))

    moved = {}
    for name, u in cube.items():
        own_height = functools.partial(height, name)
        slope = jnp.nan_to_num(jax.grad(own_height)(u))
        step = u + stride * jnp.sign(slope)
        if name in discrete:
            step = jnp.where(slope == 0, _best_levels(own_height, u, offset), step)
        moved[name] = jnp.clip(step, _MARGIN, 1 - _MARGIN)
    return moved


@functools.partial(jax.jit, static_argnums=0)
def _all_uphill(discrete: frozenset[str], *arguments: Any) -> Coordinates:
    return jax.vmap(functools.partial(_uphill, discrete), (None, 0, 0, None, None))(*arguments)


def _begin(relative_start: bool, plan: Plan, drawn: Instance, nothing: None) -> tuple[RunConstants, Progress]:
    return begin(plan, placed(drawn, relative_start))


_BY_INSTANCE = {
    relative: Differentiated(functools.partial(_begin, relative), run_loss, lambda constants: True)
    for relative in (False, True)
}


def _evaluate(
    plan: Plan, scenario: Scenario, drawn: Instance, objective: Objective, first: bool
) -> tuple[np.ndarray, Outcome, Instance]:
    """The losses, outcomes and gradients of these instances."""
    starts = len(drawn.seed)
    count = count_parts(starts)
    layout = np.resize(np.arange(starts), (count, -(-starts // count)))
    parts = [jax.tree.map(lambda x, rows=rows: x[rows], drawn) for rows in layout]
    what = _BY_INSTANCE[scenario.relative_start]
    results = run_parts(lambda part: each_gradient(what, plan, part, None, objective), parts, plan, first)
    (losses, (_, outcome)), gradient = jax.tree.map(lambda *x: np.concatenate(x)[:starts], *results)
    return losses, outcome, gradient


def _severity(result: Outcome | Run) -> np.ndarray:
    """0 for a run without a verdict."""
    verdicts = [result.status == Status.diverged, result.growing, result.status == Status.ok]
    return np.select(verdicts, [_ESCAPED, _GROWING, _BOUNDED])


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
    """Climb the loss from random instances, moving each random number between its 0.1% and 99.9% quantiles.

    An escape is the worst outcome, and a growing run the next. Each start keeps its graph and its hardware.

    Args:
        objective: The loss. By default it is `Objective()`, or if the scenario's `success` limits `least_clearance`,
            how low that is.
        starts, steps: How many instances climb, and how often.
        progress: Hears how many more steps are done. Without it, a terminal shows a bar.

    Returns:
        The worst instance, with its run.

    >>> import neurocoord_jax as nc
    >>> lag = nc.Scenario(
    ...     graph=nc.Graph.from_edges([[0, 1]]),
    ...     leader=nc.Waypoints([0], 0.0),
    ...     agents=nc.KernelPaperPlant(0, 0),
    ...     position=nc.Uniform(1, 2),
    ...     duration=5,
    ... )
    >>> found = find_worst_case(lag, nc.Consensus(k=1), jax.random.key(0), starts=4, steps=15)
    >>> found.drawn.position.round(2).tolist()
    [[2.0, 2.0]]
    """
    if not 1 <= starts <= 65_536 or not 1 <= steps <= 100_000:
        raise InputError(f"the search needs 1 to 65,536 starts and 1 to 100,000 steps, got {starts} and {steps}")
    template, source = scenario.template, stream(key, "search")
    sizes = {name: part.coordinates for name, part in _movable(template).values()}
    if not sizes:
        raise InputError("the scenario has no uniform ranges or other distributions to search")
    objective = objective or Objective({"least_clearance": -1} if "least_clearance" in scenario.success else None)
    plan = descent_plan(scenario, controller)
    jax.eval_shape(objective, metric_shapes(scenario, controller))
    rng = generator(source)
    cube: Any = {name: rng.uniform(_MARGIN, 1 - _MARGIN, (starts, size)) for name, size in sizes.items()}
    discrete = _discrete_streams(template, {name: jnp.asarray(u[0]) for name, u in cube.items()})
    drawn = jax.device_get(_instances_at(template, scenario.draw(source, np.arange(starts)), cube))
    objective = objective.scaled_to(_evaluate(plan, scenario, drawn, objective, True)[1].metrics)

    best, best_severity, best_loss = jax.tree.map(np.array, drawn), np.zeros(starts), np.full(starts, -np.inf)
    with bar_in_a_terminal("Searching", steps, progress) as advance:
        for step, stride in enumerate(np.linspace(0.15, 0.01, steps + 1)):
            losses, outcome, gradient = _evaluate(plan, scenario, drawn, objective, False)
            severity = _severity(outcome)
            # Of the escapes, the one found last has been pushed furthest past the boundary.
            losses = np.where(severity == _ESCAPED, step, losses)
            better = (severity > best_severity) | ((severity == best_severity) & (losses > best_loss))
            for kept, new in zip(jax.tree.leaves(best), jax.tree.leaves(drawn), strict=True):
                kept[better] = new[better]
            best_severity, best_loss = np.where(better, severity, best_severity), np.where(better, losses, best_loss)
            if step == 0:
                at_start, typical = severity, float(np.median(np.where(severity == _BOUNDED, losses, np.inf)))
            else:
                advance(1)
            cube = _all_uphill(discrete, template, cube, gradient, stride, rng.uniform())
            drawn = jax.device_get(_instances_at(template, drawn, cube))

    # The search's runs stop early and are not followed, so the finalists are run in full.
    by_severity = np.lexsort((best_loss, best_severity))[::-1][:_FINALISTS]
    by_loss = np.argmax(np.where(best_severity == _BOUNDED, best_loss, -np.inf))
    finalists = [jax.tree.map(lambda x, k=k: x[k], best) for k in dict.fromkeys([*by_severity, by_loss])]
    runs = [simulate(placed(one, scenario.relative_start), controller) for one in finalists]
    ranks = [(int(_severity(run)), float(np.nan_to_num(objective(run.metrics)))) for run in runs]
    worst = ranks.index(max(ranks))
    loss = {0: -np.inf, _BOUNDED: ranks[worst][1]}.get(ranks[worst][0], np.inf)
    shares = (float(np.mean(each == kind)) for kind in (_ESCAPED, _GROWING) for each in (at_start, best_severity))
    return WorstCase(finalists[worst], runs[worst], loss, typical, *shares)
