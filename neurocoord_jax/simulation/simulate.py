"""One run, with its whole trajectory."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from neurocoord_jax.compiling import quick_jit
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.team import compensation
from neurocoord_jax.engine.backends import fused
from neurocoord_jax.engine.backends.contract import kernel_if_it_serves
from neurocoord_jax.engine.backends.lanes import jit_lanes
from neurocoord_jax.engine.backends.placement import computed_on, device_for
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.limits import Try
from neurocoord_jax.engine.plan import Plan, in_default_precision, without_settings
from neurocoord_jax.engine.progress import Progress, blank_unreached, outcome
from neurocoord_jax.engine.rollout import finish
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.fusion.tables import Layout
from neurocoord_jax.presentable import Presentable
from neurocoord_jax.problem.arrays import select_rows
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.values import is_traced
from neurocoord_jax.simulation.solving import further_tries, warn_of_full_lists
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.metrics import Metrics, Status
from neurocoord_jax.system.state import State

MAX_SAVED_VALUES = 100_000_000


class Run(Presentable, eqx.Module):
    """One run at its T saved times `t`, for N followers in n dimensions, as `simulate` returns it.

    Values are NaN at times that it did not reach, and for a follower that is away. It is a pytree of arrays, so its
    `summary` says whether it is bounded, but knows no units and no limits for success: a sweep's does.

    >>> import neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> run = nc.simulate(scenario.sample(jax.random.key(0)), nc.Consensus())
    >>> run.summary()["status"], len(run.to_table())
    ('ok', 84)
    """

    status: Int[Array, ""]
    """A `Status`."""
    end_time: Float[Array, ""]
    steps: Int[Array, ""]
    """Steps tried in all of its solves, rejected ones included."""
    metrics: Metrics
    growing: Bool[Array, ""]
    """The run ended as `ok`, but its error was still growing without bound."""
    discrepancy: Float[Array, ""]
    """The relative error that solving twice measured. NaN if the settings fix the tolerance or the step."""
    t: Float[Array, " T"]
    origin: Float[Array, " n"]
    error: Float[Array, " T"]
    """`‖e1‖ + ‖ė1‖` of the stacked vectors; for first-order agents, the tracking error `‖δ‖`."""
    leader_path: Float[Array, "T n"]
    """The leader's position, measured from `origin`."""
    relative_position: Float[Array, "T N n"]
    """Each follower's position, measured from the leader."""
    velocity: Float[Array, "T N n"] | None
    e1: Float[Array, "T N n"]
    e1_rate: Float[Array, "T N n"] | None
    input: Float[Array, "T N m"]
    """While an agent slides, its equivalent control."""
    network_output: Float[Array, "T N n"]
    """In the sampled mode, `e1`, `e1_rate` and this are of the true states, not of what the agents heard."""
    controller_state: Any
    """For `Adaptive`, `{"d1": ..., "d2": ...}`, each of shape (T, N)."""
    position_error: Float[Array, "T N n"]
    """Each follower's position, less its place."""
    vehicle_state: Any = None
    heading: Float[Array, "T N"] | None = None
    """These two are only for agents that are a `Vehicle`."""

    @property
    def leader_position(self) -> Float[Array, "T n"]:
        return self.origin[..., None, :] + self.leader_path

    @property
    def position(self) -> Float[Array, "T N n"]:
        return self.origin[..., None, None, :] + (self.leader_path[..., None, :] + self.relative_position)


def _state_and_input(loop: ClosedLoop, t: Array, y: State, u: Array) -> tuple[State, Array]:
    return y, u


def _simulate(plan: Plan, instance: Instance, in_a_lane: bool) -> Run:
    constants, start = begin(plan, instance)
    if in_a_lane:
        end = jax.tree.map(lambda x: x[..., 0], finish(plan, *jax.tree.map(lambda x: x[..., None], (constants, start))))
    else:
        end = finish(plan, constants, start)
    return _described(plan, instance, constants, end)


@functools.partial(quick_jit, static_argnames=("state", "entry"))
def _from_kernel(plan: Plan, instance: Instance, state: Layout, entry: Layout, *tables: Array) -> Run:
    end = jax.tree.map(lambda x: x[0], fused.progress_of(state, entry, *tables))
    return _described(plan, instance, begin(plan, instance)[0], end)


def _described(plan: Plan, instance: Instance, constants: RunConstants, end: Progress) -> Run:
    def describe(row: tuple[Array, tuple[State, Array]]) -> dict[str, Any]:
        t, (y, u) = row
        loop, zero = constants.closed_loop(plan.controller, t, t), jnp.zeros_like(t)
        seen = loop.observe(zero, y)
        each = {
            "relative_position": loop.places + y.delta,
            "velocity": seen.velocity,
            "e1": seen.e1,
            "e1_rate": seen.e1_rate,
            "input": u,
            "network_output": compensation(loop.controller, seen),
            "controller_state": y.law,
            "position_error": loop.position_errors(zero, y),
            "vehicle_state": y.vehicle,
            "heading": None if y.vehicle is None else jax.vmap(type(loop.agents).heading)(loop.agents, y.vehicle),
        }
        if loop.present is not None:
            each = select_rows(loop.present, each, jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), each))
        return {"error": loop.error(y, zero), "leader_path": loop.motion(zero, y).position, **each}

    rows = jax.lax.map(
        describe,
        (plan.times, end.records),
        batch_size=int(np.clip(2**18 // instance.position.size, 1, min(len(plan.times), 512))),
    )
    rows = blank_unreached(rows, end.saved)
    return Run(**outcome(plan, end).ending, t=plan.times, origin=instance.origin, **rows)


_PLAIN = quick_jit(functools.partial(_simulate, in_a_lane=False))
_IN_A_LANE = jit_lanes(functools.partial(_simulate, in_a_lane=True))
"""Quicker for a large team, but it needs its compiler options, which a caller's transformation would drop."""


def _job(instance: Instance, controller: Controller, attempt: Try) -> tuple[Plan, Instance]:
    plan = Plan.make(instance, controller, _state_and_input, attempt=attempt)
    return plan, in_default_precision(without_settings(instance))


def _by_fastest(retry: bool, plan: Plan, instance: Instance) -> Run:
    end, _ = kernel_if_it_serves(lambda: fused.finish_alone(plan, instance), retry)
    if end is not None:
        return _from_kernel(plan, instance, *end)
    return (_IN_A_LANE if plan.sparse else _PLAIN)(plan, instance)


def _eagerly(instance: Instance, controller: Controller, attempt: Try) -> Run:
    plan, instance = _job(instance, controller, attempt)
    return computed_on(device_for(plan, 1), functools.partial(_by_fastest, attempt != Try.FIRST), plan, instance)


def simulate(instance: Instance, controller: Controller) -> Run:
    """Run one instance under one controller, and keep its whole trajectory.

    It works under plain `jax.jit`, `jax.vmap`, `jax.grad` and `jax.jvp`, with respect to any number in either
    argument. For many instances, `sweep` is much faster than `vmap`.

    Args:
        instance: From `Scenario.sample`.
        controller: The law that every follower runs.

    Returns:
        How the run ended, its metrics, and its states and inputs at the saved times.

    >>> import neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> run = simulate(scenario.sample(jax.random.key(0)), nc.Consensus())
    >>> bool(run.status == nc.Status.ok), run.position.shape
    (True, (21, 4, 2))
    """
    if len(instance.times) * instance.position.size > MAX_SAVED_VALUES:
        raise InputError(f"saving every follower at every time exceeds {MAX_SAVED_VALUES:,} values: raise save_every")
    # Under `jit`, even a constant is traced.
    if is_traced((instance, controller, jnp.zeros(()) + 0)):
        return _PLAIN(*_job(instance, controller, Try.ONLY))
    run = _eagerly(instance, controller, Try.FIRST)
    for attempt, takes in further_tries(instance, controller).items() if run.status == Status.unresolved else ():
        if run.status == Status.unresolved and takes(np.asarray(run.discrepancy)):
            with jax.enable_x64(True):
                again = jax.device_get(_eagerly(instance, controller, attempt))
            again = eqx.tree_at(lambda run: run.steps, again, again.steps + int(run.steps))
            run = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), again, run)
    warn_of_full_lists(instance, run.status)
    return run
