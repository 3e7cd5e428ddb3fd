"""Each instance's loss and its gradient, for a batch of rollouts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.objective import CAP_WEIGHT, ESCAPE_WEIGHT, Objective
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.simulation import stepping
from neurocoord_jax.simulation.lanes import jit_lanes
from neurocoord_jax.simulation.metrics import Status
from neurocoord_jax.simulation.rollout import finish, finish_taped, state_bytes
from neurocoord_jax.simulation.stepping import Plan
from neurocoord_jax.simulation.workers import cores, side_by_side

_ESCAPE = 1e3
_STEPS_PER_SECOND = 30
_TAPE_BYTES = 2**30
_MOST_BYTES = 2**36
"""Of every step's state. Beyond the first limit, only some are kept."""
_CPU_PART = 128
"""Runs whose step stays in a core's cache."""
_CLIP = 5
"""No bounded instance pulls harder than this many typical ones: near an escape, the loss is very steep."""


def descent_plan(scenario: Scenario, controller: Controller) -> Plan:
    """A plan for runs that only have to show the way. They stop early in an escape, where gradients are still
    finite, and a few stiff ones are cut short, so that they do not hold up the batch."""
    settings = scenario.solver
    steps = max(1200, _STEPS_PER_SECOND * scenario.duration) * max(1, 3e-3 / settings.rtol) ** (1 / 3)
    steps *= max(1, scenario.followers / 20) ** 0.5 * (5 if scenario.agents.order == 1 else 1)
    steps = settings.max_steps if settings.dt else min(settings.max_steps, int(steps))
    settings = dataclasses.replace(settings, escape=min(settings.escape, _ESCAPE), max_steps=steps)
    return Plan.make(dataclasses.replace(scenario.template, solver=settings), controller)


def count_parts(batch: int) -> int:
    """In how many parts a batch runs. That does not depend on the number of cores, so that results repeat."""
    return max(2, -(-batch // _CPU_PART)) if jax.default_backend() == "cpu" else 1


def run_parts(function: Callable[[Any], Any], parts: list[Any], plan: Plan, first: bool) -> list[Any]:
    """`function` of each part, side by side. The `first` time, one part goes ahead, so that it compiles once."""

    def work(part: Any, _: Any) -> Any:
        return jax.device_get(function(part))

    done = [work(parts[0], None)] if first else []
    return done + side_by_side(work, parts[len(done) :], 1 if plan.solitary else cores())


def rollout_losses(
    plan: Plan,
    instances: Instance,
    gains: dict[str, Array],
    objective: Objective,
    *,
    constant_plan: bool = True,
) -> tuple[Array, tuple]:
    """Each instance's loss, with its status and peak input.

    An escape has a stand-in: the logarithm of the speed reached by the time of the escape, whose gradient points
    towards a later escape, and then to none.
    """
    course, start = jax.vmap(stepping.begin, (None, 0, 0), -1)(plan, instances, gains)
    tape = plan.max_passes * state_bytes(start)
    if tape > _MOST_BYTES:
        raise InputError(
            f"gradients of {len(instances.position)} such runs at once need too much memory: use a smaller batch"
        )
    end = finish_taped((course, start), plan) if constant_plan and tape <= _TAPE_BYTES else finish(plan, course, start)

    def one(p: stepping.Progress) -> tuple[Array, Array]:
        metrics = stepping.metrics_so_far(plan, p)
        speed = jnp.log(1 + jnp.sum(p.at.y.actuated**2))
        return jnp.where(p.status == Status.diverged.value, speed, objective(metrics)), metrics.peak_input

    losses, peaks = jax.vmap(one, -1)(end)
    return losses, (end.status, peaks)


def _lengths(gradients: Any) -> Array:
    rows = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(gradients)], axis=1)
    largest = jnp.max(jnp.abs(rows), axis=1) + 1e-30
    return largest * jnp.linalg.norm(rows / largest[:, None], axis=1)


def _weights(losses: Array, status: Array, peaks: Array, lengths: Array, objective: Objective) -> Array:
    """What to multiply each instance's gradient by, so that typical ones have length 1 before averaging."""
    ok, escaped = status == Status.ok.value, status == Status.diverged.value
    count = max(1, round(objective.tail * len(losses)))
    ranked = jnp.where(escaped, jnp.inf, jnp.where(ok, losses, -jnp.inf))
    counted = ok & (ranked >= jnp.sort(ranked)[-count])
    over = counted & (peaks > (jnp.inf if objective.max_input is None else objective.max_input))
    typical = jnp.nanmedian(jnp.where(counted & ~over, lengths, jnp.nan))
    weights = jnp.where(counted, 1 / jnp.maximum(typical, lengths / _CLIP) / count, 0)
    weights = jnp.where(over, CAP_WEIGHT / lengths / count, weights)
    weights = jnp.where(escaped, ESCAPE_WEIGHT / lengths / len(losses), weights)
    return jnp.where(jnp.isfinite(weights * lengths) & (lengths > 1e-20), weights, 0)


@jit_lanes
def descent(plan: Plan, log_gains: dict[str, Array], network: Any, instances: Instance, objective: Objective) -> tuple:
    """The losses, the statuses, and the direction of steepest ascent in the gains' logarithms and, if a
    `network` is given, in its weights. Each instance's part in it is clipped."""
    size = len(instances.position)
    tuned = log_gains or {
        name: jnp.log(x) for name, x in plan.controller.gains.items() if plan.controller.gain_fields()[name]
    }

    def losses(each: dict[str, Array], network: Any) -> tuple[Array, tuple]:
        used = plan if network is None else eqx.tree_at(lambda p: p.controller.network, plan, network.prepared())
        return rollout_losses(used, instances, jax.tree.map(jnp.exp, each), objective, constant_plan=network is None)

    each = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), tuned)
    values, pull_back, (status, peaks) = jax.vjp(losses, each, network, has_aux=True)
    gradients, _ = pull_back(jnp.ones(size))
    weights = _weights(values, status, peaks, _lengths(gradients), objective)

    def combined(rows: Array) -> Array:
        factor = weights.reshape((-1,) + (1,) * (rows.ndim - 1))
        return jnp.sum(jnp.where(factor > 0, factor * rows, 0), axis=0)

    # Weights are too many to differentiate for each instance, so a second pass reuses the gains' clipping.
    shared = (
        None if network is None else jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), pull_back(weights)[1])
    )
    return values, status, ({name: combined(gradients[name]) for name in log_gains}, shared)
