"""Each instance's loss and its gradient, for a batch of rollouts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.engine.backends.contract import Differentiated, kernel_if_it_serves
from neurocoord_jax.engine.backends.fused_adjoint import losses_and_gradients
from neurocoord_jax.engine.backends.lanes import jit_lanes
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.limits import USUAL_RTOL
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import Progress, metrics_so_far
from neurocoord_jax.engine.rollout import finish, finish_taped, state_bytes
from neurocoord_jax.engine.workers import cores, side_by_side
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.objective import CAP_WEIGHT, ESCAPE_WEIGHT, Objective
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.metrics import Status

_ESCAPE_RATIO = 100
_STEPS_PER_SECOND = 30
_TAPE_BYTES = 2**30
_MOST_BYTES = 2**36
"""Of every step's state. Beyond the first limit, only some are kept."""
_CPU_PART = 128
"""Runs whose step stays in a core's cache."""
_GPU_PART = 8192
"""Runs whose tape fits in a GPU's memory."""
_CLIP = 5
"""No bounded instance pulls harder than this many typical ones: near an escape, the loss is very steep."""


def descent_plan(scenario: Scenario, controller: Controller) -> Plan:
    """A plan for runs that only have to show the way. They stop early in an escape, where gradients are still
    finite, and a few stiff ones are cut short, so that they do not hold up the batch."""
    given, template = scenario.solver, scenario.template
    settings = given if given.dt else dataclasses.replace(given, rtol=given.rtol or USUAL_RTOL)
    if not given.dt:
        longest = float(Plan.make(dataclasses.replace(template, solver=settings), controller).limits.max_dt)
        steps = max(1200, _STEPS_PER_SECOND * scenario.duration) * max(1, USUAL_RTOL / (settings.rtol or 1)) ** (1 / 3)
        steps *= max(1, scenario.followers / 20) ** 0.5 * (5 if scenario.agents.order == 1 else 1)
        steps += max(0, scenario.duration / longest - 100)
        settings = dataclasses.replace(settings, max_steps=int(min(given.max_steps or 100_000, steps)))
    plan = Plan.make(dataclasses.replace(template, solver=settings), controller)
    return eqx.tree_at(lambda plan: plan.limits.escape_ratio, plan, jnp.asarray(np.float64(_ESCAPE_RATIO)))


def count_parts(batch: int) -> int:
    """In how many parts a batch runs. That does not depend on the number of cores, so that results repeat."""
    return max(2, -(-batch // _CPU_PART)) if jax.default_backend() == "cpu" else -(-batch // _GPU_PART)


def run_parts(function: Callable[[Any], Any], parts: list[Any], plan: Plan, first: bool) -> list[Any]:
    """`function` of each part, side by side. The `first` time, one part goes ahead, so that it compiles once."""

    def work(part: Any, _: Any) -> Any:
        return jax.device_get(function(part))

    done = [work(parts[0], None)] if first else []
    return done + side_by_side(work, parts[len(done) :], 1 if plan.single_threaded else cores())


def run_loss(plan: Plan, end: Progress, objective: Objective) -> tuple[Array, tuple[Array, Array]]:
    """One run's loss, with its status and peak input.

    An escape has a stand-in: the logarithm of the speed reached by the time of the escape, whose gradient points
    towards a later escape, and then to none.
    """
    metrics = metrics_so_far(plan, end)
    speed = jnp.log(1 + jnp.sum(end.at.y.actuated**2))
    return jnp.where(end.status == Status.diverged.value, speed, objective(metrics)), (end.status, metrics.peak_input)


def rollout_losses(
    what: Differentiated, plan: Plan, varied: Any, others: Any, objective: Objective, *, constant_plan: bool = True
) -> tuple[Array, tuple]:
    """The losses and reports of a leading axis of runs, as a function that JAX can differentiate."""
    constants, start = jax.vmap(what.begin, (None, 0, 0), -1)(plan, varied, others)
    tape = plan.max_passes * state_bytes(start)
    if tape > _MOST_BYTES:
        raise InputError(
            f"gradients of {len(start.status)} such runs at once need too much memory: use a smaller batch"
        )
    end = (
        finish_taped((constants, start), plan)
        if constant_plan and tape <= _TAPE_BYTES
        else finish(plan, constants, start)
    )
    return jax.vmap(what.loss, (None, -1, None))(plan, end, objective)


@functools.partial(jit_lanes, static_argnames="what")
def _by_xla(what: Differentiated, plan: Plan, varied: Any, others: Any, objective: Objective) -> tuple:
    losses, pull_back, reports = jax.vjp(
        lambda x: rollout_losses(what, plan, x, others, objective), varied, has_aux=True
    )
    return (losses, reports), pull_back(jnp.ones_like(losses))[0]


def each_gradient(what: Differentiated, plan: Plan, varied: Any, others: Any, objective: Objective) -> tuple:
    """`(losses, reports), gradients`: for a leading axis of runs, each loss's gradient by that run's `varied`."""
    job = (what, plan, varied, others, objective)
    return kernel_if_it_serves(lambda: losses_and_gradients(*job))[0] or _by_xla(*job)


def _begin_with_gains(plan: Plan, log_gains: dict[str, Array], instance: Instance) -> tuple[RunConstants, Progress]:
    return begin(plan, instance, jax.tree.map(jnp.exp, log_gains))


def _only_gains(constants: RunConstants) -> RunConstants:
    return jax.tree.map(lambda _: False, constants)._replace(gains=dict.fromkeys(constants.gains, True))


BY_LOG_GAINS = Differentiated(_begin_with_gains, run_loss, _only_gains)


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


@jax.jit
def _clipped(losses: Array, status: Array, peaks: Array, gradients: Any, objective: Objective) -> tuple[Array, Any]:
    """Each instance's weight, and the weighted sum of the gradients."""
    weights = _weights(losses, status, peaks, _lengths(gradients), objective)

    def combined(rows: Array) -> Array:
        factor = weights.reshape((-1,) + (1,) * (rows.ndim - 1))
        return jnp.sum(jnp.where(factor > 0, factor * rows, 0), axis=0)

    return weights, jax.tree.map(combined, gradients)


@functools.partial(jax.jit, static_argnames="count")
def _for_each(log_gains: dict[str, Array], count: int) -> dict[str, Array]:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), log_gains)


@jit_lanes
def _descent_with_network(
    plan: Plan, log_gains: dict[str, Array], network: Any, instances: Instance, objective: Objective
) -> tuple:
    positive = plan.controller.gain_fields()
    tuned = log_gains or {name: jnp.log(x) for name, x in plan.controller.gains.items() if positive[name]}

    def losses(each: dict[str, Array], network: Any) -> tuple[Array, tuple]:
        used = eqx.tree_at(lambda p: p.controller.network, plan, network.prepared())
        return rollout_losses(BY_LOG_GAINS, used, each, instances, objective, constant_plan=False)

    each = _for_each(tuned, len(instances.position))
    values, pull_back, (status, peaks) = jax.vjp(losses, each, network, has_aux=True)
    weights, direction = _clipped(values, status, peaks, pull_back(jnp.ones_like(values))[0], objective)
    # Weights are too many to differentiate for each instance, so a second pass reuses the gains' clipping.
    shared = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), pull_back(weights)[1])
    return values, status, ({name: direction[name] for name in log_gains}, shared)


def descent(plan: Plan, log_gains: dict[str, Array], network: Any, instances: Instance, objective: Objective) -> tuple:
    """The losses, the statuses, and the direction of steepest ascent in the gains' logarithms and, if a
    `network` is given, in its weights. Each instance's part in it is clipped."""
    if network is not None:
        return _descent_with_network(plan, log_gains, network, instances, objective)
    each = _for_each(log_gains, len(instances.position))
    (losses, (status, peaks)), gradients = each_gradient(BY_LOG_GAINS, plan, each, instances, objective)
    return losses, status, (_clipped(losses, status, peaks, gradients, objective)[1], None)
