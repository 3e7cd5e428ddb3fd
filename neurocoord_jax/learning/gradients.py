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
from neurocoord_jax.engine.backends.placement import computed_on, current_device, device_for, on_all_devices
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.limits import USUAL_RTOL
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import Outcome, Progress, metrics_so_far, outcome
from neurocoord_jax.engine.rollout import finish, finish_taped, state_bytes
from neurocoord_jax.engine.workers import cores, side_by_side
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.objective import signed_log
from neurocoord_jax.learning.parameters import is_gain, with_varied
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.problem.values import like
from neurocoord_jax.system.constants import RunConstants, metric_names
from neurocoord_jax.system.metrics import Metrics, Status

RunLoss = Callable[[Metrics], Array]
"""A pytree, such as an `Objective`."""

EARLY_ESCAPE = 100
"""In a search, a run has escaped at this many times its mean speed so far."""
_STEPS_PER_SECOND = 30
_TAPE_BYTES = 2**30
_MOST_BYTES = 2**36
"""Of every step's state. Beyond the first limit, only some are kept."""
_CPU_PART = 128
"""Runs whose step stays in a core's cache."""
_GPU_PART = 8192
"""Runs whose tape fits in a GPU's memory."""
_MOST_ON_THE_HOST = 512
"""Runs whose tape fits on the CPU, to which a GPU leaves so few."""
_CLIP = 5
"""No bounded instance pulls harder than this many typical ones: near an escape, the loss is very steep."""


def descent_plan(scenario: Scenario, controller: Controller, least_steps: int = 0) -> Plan:
    """A plan for runs that only have to show the way. They stop early in an escape, where gradients are still
    finite, and a few stiff ones are cut short, so that they do not hold up the batch."""
    given, template = scenario.solver, scenario.template
    settings = given if given.dt else dataclasses.replace(given, rtol=given.rtol or USUAL_RTOL)
    if not given.dt:
        longest = float(Plan.make(dataclasses.replace(template, solver=settings), controller).limits.max_dt)
        steps = max(1200, _STEPS_PER_SECOND * scenario.duration) * max(1, USUAL_RTOL / (settings.rtol or 1)) ** (1 / 3)
        steps *= max(1, scenario.followers / 20) ** 0.5 * (5 if scenario.agents.order == 1 else 1)
        steps = max(steps + max(0, scenario.duration / longest - 100), least_steps)
        settings = dataclasses.replace(settings, max_steps=int(min(given.max_steps or 100_000, steps)))
    plan = Plan.make(dataclasses.replace(template, solver=settings), controller)
    return eqx.tree_at(lambda plan: plan.limits.escape_ratio, plan, jnp.asarray(np.float64(EARLY_ESCAPE)))


def count_parts(batch: int) -> int:
    """In how many parts a batch runs. That does not depend on the number of cores, so that results repeat."""
    return max(2, -(-batch // _CPU_PART)) if jax.default_backend() == "cpu" else -(-batch // _GPU_PART)


def run_parts(function: Callable[[Any], Any], parts: list[Any], plan: Plan, first: bool) -> list[Any]:
    """`function` of each part, side by side. The `first` time, one part goes ahead, so that it compiles once."""

    def work(part: Any, _: Any) -> Any:
        return jax.device_get(function(part))

    done = [work(parts[0], None)] if first else []
    return done + side_by_side(work, parts[len(done) :], 1 if plan.single_threaded else cores())


def run_loss(plan: Plan, end: Progress, objective: RunLoss) -> tuple[Array, tuple[Array, Outcome]]:
    """One run's loss, with its status and outcome.

    An escape has a stand-in: the logarithm of the error reached by the time of the escape, whose gradient points
    towards a later escape, and then to none.
    """
    metrics = metrics_so_far(plan, end)
    stand_in = signed_log(metrics.final_error, 1e-30)
    loss = jnp.where(end.status == Status.diverged.value, stand_in, objective(metrics))
    return loss, (end.status, outcome(plan, end))


def metric_shapes(scenario: Scenario, controller: Controller) -> Metrics:
    """The metrics that one run of this job has, as shapes. Nothing is solved."""
    return Metrics.of(dict.fromkeys(metric_names(scenario, controller), like()))


def rollout_losses(
    what: Differentiated, plan: Plan, varied: Any, others: Any, objective: RunLoss, *, constant_plan: bool = True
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
def _by_xla(what: Differentiated, plan: Plan, varied: Any, others: Any, objective: RunLoss) -> tuple:
    losses, pull_back, reports = jax.vjp(
        lambda x: rollout_losses(what, plan, x, others, objective), varied, has_aux=True
    )
    return (losses, reports), pull_back(jnp.ones_like(losses))[0]


def _by_xla_on_all_devices(what: Differentiated, plan: Plan, varied: Any, others: Any, objective: RunLoss) -> tuple:
    def of_part(shared: tuple[Plan, RunLoss], runs: tuple) -> tuple:
        return _by_xla(what, shared[0], *runs, shared[1])

    return on_all_devices(of_part, (plan, objective), (varied, others))


def each_gradient(what: Differentiated, plan: Plan, varied: Any, others: Any, objective: RunLoss) -> tuple:
    """`(losses, reports), gradients`: for a leading axis of runs, each loss's gradient by that run's `varied`."""

    def fastest(*job: Any) -> tuple:
        return kernel_if_it_serves(lambda: losses_and_gradients(what, *job))[0] or _by_xla_on_all_devices(what, *job)

    count = len(jax.tree.leaves(varied)[0])
    device = device_for(plan, count) if count <= _MOST_ON_THE_HOST else current_device()
    return computed_on(device, fastest, plan, varied, others, objective)


def _begin(plan: Plan, varied: dict[str, Array], instance: Instance) -> tuple[RunConstants, Progress]:
    return begin(plan, *with_varied(instance, varied))


def _begin_with_network(plan: Plan, varied: tuple, instance: Instance) -> tuple[RunConstants, Progress]:
    constants, start = _begin(plan, varied[0], instance)
    return constants._replace(network=varied[1].prepared()), start


def _only_gains(constants: RunConstants) -> RunConstants:
    return jax.tree.map(lambda _: False, constants)._replace(gains=dict.fromkeys(constants.gains, True))


BY_LOG_GAINS = Differentiated(_begin, run_loss, _only_gains)
_BY_DESIGN = Differentiated(_begin, run_loss, lambda constants: True)
_BY_NETWORK = Differentiated(_begin_with_network, run_loss, lambda constants: True)


def _lengths(gradients: Any) -> Array:
    rows = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(gradients)], axis=1)
    largest = jnp.max(jnp.abs(rows), axis=1) + 1e-30
    return largest * jnp.linalg.norm(rows / largest[:, None], axis=1)


@jax.jit
def _averaged(status: Array, gradients: tuple[dict[str, Array], Any], failing: bool) -> tuple[Array, Any]:
    """Each run's weight, and the weighted sum of the gradients. A run without a gradient is left out."""
    # The gains set a gradient's length, where there are any. It is NaN if that of the network is.
    lengths = _lengths(gradients[0] or gradients) + 0 * _lengths(gradients)
    ended = (status == Status.ok.value) | (failing & (status == Status.diverged.value))
    counted = ended & jnp.isfinite(lengths)
    typical = jnp.nanmedian(jnp.where(counted & (lengths > 0), lengths, jnp.nan))
    weights = jnp.where(failing, 1 / lengths, jnp.minimum(1, _CLIP * typical / lengths)) / jnp.sum(counted)
    weights = jnp.where(counted & jnp.isfinite(weights), weights, 0)

    def combined(rows: Array) -> Array:
        factor = weights.reshape((-1,) + (1,) * (rows.ndim - 1))
        return jnp.sum(jnp.where(factor > 0, factor * rows, 0), axis=0)

    return weights, jax.tree.map(combined, gradients)


@functools.partial(jax.jit, static_argnames="count")
def _for_each(varied: Any, count: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), varied)


@jit_lanes
def _part_with_large_network(job: tuple, instances: Instance) -> tuple[Array, Array, tuple[dict[str, Array], Any]]:
    """As `descent`, but the gradients are the runs' sums, on a leading axis of 1."""
    plan, varied, network, objective, failing = job
    positive = plan.controller.gain_fields()
    tuned = varied or {name: jnp.log(x) for name, x in plan.controller.gains.items() if positive[name]}

    def losses(each: dict[str, Array], network: Any) -> tuple[Array, tuple]:
        used = eqx.tree_at(lambda p: p.controller.network, plan, network.prepared())
        return rollout_losses(BY_LOG_GAINS, used, each, instances, objective, constant_plan=False)

    each = _for_each(tuned, len(instances.seed))
    values, pull_back, (status, _) = jax.vjp(losses, each, network, has_aux=True)
    weights, (direction, _) = _averaged(status, (pull_back(jnp.ones_like(values))[0], None), failing)
    # Weights are too many to differentiate for each instance, so a second pass reuses the gains' clipping.
    shared = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), pull_back(weights)[1])
    mean = ({name: direction[name] for name in varied}, shared)
    return values, status, jax.tree.map(lambda x: len(values) * x[None], mean)


def descent(
    plan: Plan, varied: dict[str, Any], network: Any, instances: Instance, objective: RunLoss, failing: bool = False
) -> tuple[Array, Array, tuple[dict[str, Array], Any]]:
    """The mean gradient of some runs' losses, each clipped.

    Args:
        varied: As from `Space.varied`.
        network: The network to differentiate by, if any.
        failing: The runs escape or grow. Only the directions of their gradients mean anything, so each has length 1.

    Returns:
        The losses, the statuses, and the gradients by `varied` and by the `network`.
    """
    if network is not None and plan.expensive:
        job = (plan, varied, network, objective, failing)
        losses, status, sums = on_all_devices(_part_with_large_network, job, instances)
        return losses, status, jax.tree.map(lambda x: x.sum(axis=0) / len(losses), sums)
    each = _for_each((varied, network), len(instances.seed))
    if network is None:
        what = BY_LOG_GAINS if all(map(is_gain, varied)) else _BY_DESIGN
        (losses, (status, _)), by_varied = each_gradient(what, plan, each[0], instances, objective)
        gradients = (by_varied, None)
    else:
        (losses, (status, _)), gradients = _by_xla_on_all_devices(_BY_NETWORK, plan, each, instances, objective)
    return losses, status, _averaged(status, gradients, failing)[1]
