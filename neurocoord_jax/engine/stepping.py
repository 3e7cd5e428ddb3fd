"""Advancing one solve by one step: where it must stop, how long it is, what it saves, and the verdict.

Single runs, sweeps and gradients all repeat `advance`. Saved values are interpolated, so the steps of a run
do not depend on what is saved.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from neurocoord_jax.engine import guards
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import (
    RUNNING,
    Gauges,
    Progress,
    first_step,
    is_followed,
    tolerance_of,
)
from neurocoord_jax.engine.stops import arrived_at, next_stop
from neurocoord_jax.engine.verdicts import has_escaped, status_if_stuck
from neurocoord_jax.problem.arrays import epsilon
from neurocoord_jax.solvers.contract import Attempt, Start
from neurocoord_jax.system import events, ramps, sampled
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.growth import fastest_squared
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.metrics import Status
from neurocoord_jax.system.monitors import TakenStep

_SLACK = 1.001
"""A step may be this much longer than planned, so as to reach a stop."""
_LEAST_STEP_ON_RAMP = 3e-3
"""In units of the ramps' relative width times the time scale. A level that jumps is crossed by a step this short."""


class Decision(NamedTuple):
    """All that a replay needs to repeat a step."""

    h: Float[Array, ""]
    accepted: Bool[Array, ""]
    event: events.Event | None

    @classmethod
    def like(cls, plan: Plan, p: Progress) -> "Decision":
        """One of the right shapes."""
        return cls(p.dt, p.at.fresh, events.Event(p.dt, p.dt) if plan.survey.timed else None)


class Saving(NamedTuple):
    """The rows that one step saves, and their places among the saved times. One past the end is not due."""

    slots: Array
    rows: Any


def _chosen_length(plan: Plan, p: Progress, room: Array) -> Array:
    """The planned step, or the `room` if that is nearly as short. Two equal steps are better than a sliver."""
    return jnp.where(room <= _SLACK * p.dt, room, p.dt if plan.fixed_step else jnp.minimum(p.dt, room / 2))


def _replayed_length(plan: Plan, loop: ClosedLoop, p: Progress, start: Start, forced: Decision, left: Array) -> Array:
    """The length of a step that is repeated, with the derivative that it should have."""
    # A rejected step may overflow, and 0 × inf would poison the gradient: never repeat one.
    h = jnp.where(forced.accepted & ~p.at.fresh, forced.h, 0)
    stretched = h
    if plan.controlled:
        # The end of an escape is compared at a fixed time.
        limits, mean = plan.limits, p.at.gauges.scales.state.actuated
        calm = fastest_squared(start.y) <= (jnp.fmin(limits.escape, limits.escape_ratio * mean) / 10) ** 2
        calm |= ~p.at.gauges.trend.accelerating & jnp.isfinite(limits.escape_ratio)
        stretched = h + plan.stepper.stretch(loop, jnp.where(calm, h, 0), start)
    return jnp.where(forced.accepted & ~p.at.fresh, jnp.where(h >= left, left, stretched), 0)


def _next_length(plan: Plan, p: Progress, h: Array, share_used: Array, cut_short: Array) -> Array:
    factor = 0.85 * share_used ** (-1 / plan.stepper.error_order)
    proposal = h * jnp.clip(jnp.where(jnp.isnan(factor), 0, factor), 0.1, 4)
    # A step that a stop cut short says little about the next one.
    return jnp.minimum(jnp.where(cut_short, jnp.maximum(proposal, p.dt), proposal), p.check.max_dt)


def _due(plan: Plan, loop: ClosedLoop, p: Progress, start: Start, step: Attempt, h: Array, until: Array) -> tuple:
    """A window of the times before `until`, the count saved after it, and whether more of those times are left."""
    assert plan.record is not None
    record, size = plan.record, len(plan.times)
    slots = p.saved + jnp.arange(plan.window + 1, dtype=jnp.int32)
    times = jnp.where(slots < size, plan.times[jnp.minimum(slots, size - 1)], jnp.inf)
    due = times < until
    local = times[:-1] - p.at.t - p.at.t_low
    local = jnp.where(local < 0, 0, jnp.where(local > h, h, local))
    rows = jax.vmap(lambda t: record(loop, t, step.state_at(t), step.input_at(t, h, start)))(local)
    places = jnp.where(due[:-1], slots[:-1], size + slots[:-1])
    return Saving(places, rows), p.saved + jnp.sum(due[:-1], dtype=jnp.int32), due[-1]


def _gauges_after(plan: Plan, constants: RunConstants, p: Progress, t: Array, step: TakenStep, error: Array) -> Gauges:
    """After an accepted step that ends at the time `t` with this relative error."""
    gauges, changes, h, y = p.at.gauges, constants.changes, step.h, step.end
    if plan.checked:
        changes = jnp.append(changes, jnp.where(is_followed(plan, p.check), plan.limits.duration, 0))
    return gauges._replace(
        scales=gauges.scales.after(jnp.where(t > 0, h / t, 1), y, step.inputs[-1]),
        trend=gauges.trend.after(h, step.start, y, step.loop.position_errors(h, y), t, changes, p.check.end),
        summed_error=None if gauges.summed_error is None else gauges.summed_error + error,
    )


def _prepared(plan: Plan, constants: RunConstants, p: Progress) -> tuple[ClosedLoop, Progress, Start, Array]:
    """The loop for the next step, the run after the sample that may be due, and the messages sent at that sample."""
    at, gauges = p.at, p.at.gauges
    loop = constants.closed_loop(plan.controller, at.since, at.t)
    loop = dataclasses.replace(loop, listed=loop.neighbour_list(at.y))
    if gauges.level_ranges is not None:
        loop = dataclasses.replace(
            loop,
            ramp_widths=jax.lax.stop_gradient(
                ramps.widths(gauges.level_ranges, plan.stepper.ramp_share * p.check.rtol)
            ),
        )
    rounding = jax.lax.stop_gradient(loop.rounding(at.y, plan.limits.time_scale))
    scales = gauges.scales._replace(rounding=jnp.fmax(gauges.scales.rounding, rounding))
    at = at._replace(gauges=gauges._replace(scales=scales))
    start, messages = Start(at.y, at.input, at.memory, at.fresh), jnp.zeros_like(at.t)
    if constants.hardware is not None:
        y, u, radio, messages = sampled.sample_if_due(constants.hardware, loop, at.y, at.input, at.radio)
        loop, at = dataclasses.replace(loop, held=u), at._replace(radio=radio)
        start = Start(y, u, at.memory, jnp.array(True))
    return loop, p._replace(at=at), start, messages


def _over_ramps(
    plan: Plan, loop: ClosedLoop, p: Progress, h: Array, start: Start, step: Attempt, accepted: Array
) -> tuple[Progress, Attempt, Array, Array]:
    """For a model with switches of the state: the run, the step, whether it still stands, and the longest next one."""
    assert loop.ramp_widths is not None
    before, after, limits = loop.readings(jnp.zeros_like(h), start.y), loop.readings(h, step.y), plan.limits
    passage = ramps.Passage.between(before, after, loop.ramp_widths)
    shortest = _LEAST_STEP_ON_RAMP * plan.stepper.ramp_share * p.check.rtol * limits.time_scale
    shortest = jnp.maximum(shortest, epsilon() * p.at.t)
    accepted &= ~passage.too_far | (h <= _SLACK * shortest) | plan.fixed_step
    longest = jnp.where(h > 0, jnp.maximum(h * passage.aim(accepted), shortest), jnp.inf)
    if "motion" in before:
        of_leader = ramps.Passage.between({"motion": before["motion"]}, after, loop.ramp_widths)
        step = step._replace(y=events.after_leader_ramp(loop, h, start.y, step.y, of_leader.crossed > 0))
    gauges = p.at.gauges._replace(level_ranges=ramps.ranges(after, p.at.gauges.level_ranges))
    check = p.check._replace(patience=p.check.patience - jnp.where(passage.crossed > 0, limits.ramp_cost, 0))
    return p._replace(at=p.at._replace(gauges=gauges), check=check), step, accepted, longest


def take_step(
    plan: Plan, constants: RunConstants, p: Progress, forced: Decision | None = None, room: Array | float = np.inf
) -> tuple[Progress, Decision, Saving | None]:
    """Try one step of at most `room`, or repeat a `forced` decision.

    A solve that has ended, or whose room is negative, stays as it is.
    """
    limits, before, running = plan.limits, p.at, (p.status == RUNNING) & (room >= 0)
    loop, p, start, messages = _prepared(plan, constants, p)
    at, tolerance, found, event = p.at, tolerance_of(plan, p), None, None
    if plan.survey.timed:
        horizon = jnp.minimum(at.t + 2 * _SLACK * p.dt, p.check.end)
        found = events.find(loop, start.y, horizon, limits.duration) if forced is None else forced.event
        assert found is not None
        event = events.with_derivative(loop, start.y, found)
        loop = dataclasses.replace(loop, latest=event.before)
    stop = next_stop(constants, loop, at, event, p.check.end)
    room = jnp.where(stop.left <= _SLACK * room, stop.left, room)
    if forced is None:
        h = jax.lax.stop_gradient(jnp.where(running & ~at.fresh, _chosen_length(plan, p, room), 0))
    else:
        h = _replayed_length(plan, loop, p, start, forced, stop.left)
        if plan.survey.guarded:
            h += guards.delay(constants, loop, h, start, plan.stepper.attempt(loop, h, start, tolerance))

    step = plan.stepper.attempt(loop, h, start, tolerance)
    share_used = jnp.zeros_like(h) if plan.fixed_step else step.share_used(h, start, tolerance)
    share_used = jnp.where(step.finite & ~step.failed, share_used, jnp.inf)
    accepted, longest = running & (share_used <= 1), jnp.full_like(h, jnp.inf)
    if loop.ramp_widths is not None:
        p, step, accepted, longest = _over_ramps(plan, loop, p, h, start, step, accepted)
    if plan.survey.guarded and not plan.fixed_step:
        too_far, aim = guards.locate(constants, loop, h, start, step, tolerance)
        accepted &= ~too_far
        aim = jnp.where(accepted, aim - h, aim)
        longest = jnp.where((aim > 0) & (h > 0), jnp.minimum(longest, aim), longest)
    if loop.safety is not None and not plan.fixed_step:
        haste = loop.haste(h, start.y, step.y, avoids=bool(plan.survey.avoidance) and not plan.sampled)
        accepted, longest = accepted & ~(haste > 1), jnp.fmin(longest, 0.8 * h / haste)
    if forced is not None:
        accepted = forced.accepted

    t = at.t + (h + at.t_low)
    arrived = ~at.fresh & (h >= stop.left)
    if event is not None:
        # The model's own clock is `t`, so an event has come once `t` rounds to it.
        arrived |= stop.is_event & (t >= stop.time)
    t_low = jnp.where(arrived & stop.on_time, 0, (h + at.t_low) - (t - at.t))
    t = jnp.where(arrived & stop.on_time, stop.time, t)
    finished = arrived & stop.ends
    saving, saved, repeat = None, p.saved, jnp.array(False)
    if plan.record is not None:
        # A saved time that falls on a sample shows the new input.
        until = jnp.where(arrived & stop.samples, t - stop.rounding, t)
        until = jnp.where(accepted, jnp.where(finished, jnp.inf, until), -jnp.inf)
        saving, saved, repeat = _due(plan, loop, p, start, step, h, until)
    moved = accepted & ~repeat

    y, jumps = loop.after_step(h, step.y)
    taken = TakenStep(
        loop=loop,
        h=h,
        start=start.y,
        end=step.y,
        state_at=step.state_at,
        input_at=lambda t: step.input_at(t, h, start),
        inputs=step.inputs,
        input_jump=start.input - before.input,
        sample_period=at.radio.wait - before.radio.wait if at.radio and before.radio else jnp.zeros_like(h),
        messages=messages + jumps,
        changed=at.fresh & (at.since == at.t),
        duration=limits.duration,
        settling_band=limits.settling_band,
    )
    tallies = {name: monitor.after(at.tallies[name], taken) for name, monitor in constants.monitors.items()}
    after = at._replace(
        t=t,
        t_low=t_low,
        y=y._replace(error_integral=jnp.zeros_like(t), control_energy=jnp.zeros_like(t)),
        input=step.inputs[1],
        memory=step.memory,
        tallies=optax.tree.where(is_followed(plan, p.check), before.tallies, tallies),
        gauges=_gauges_after(plan, constants, p, t, taken, share_used * tolerance.rtol),
        radio=at.radio and at.radio._replace(wait=jnp.where(arrived & stop.samples, 0, at.radio.wait - h)),
        fresh=jumps > 0,
    )
    after = arrived_at(constants, loop, h, after, stop, event, arrived)
    for name in constants.stopping:
        finished |= jnp.isfinite(after.tallies[name].value)

    dt = p.dt
    if not plan.fixed_step:
        proposal = jnp.minimum(_next_length(plan, p, h, share_used, accepted & (h >= room)), longest)
        dt = jnp.where(at.fresh | repeat | ~running, dt, jax.lax.stop_gradient(proposal))
        dt = jnp.where(moved & after.fresh, first_step(plan, p.check), dt)

    steps = p.steps + (running & ~repeat)
    status = jnp.where(steps >= p.check.patience, Status.unresolved.value, RUNNING)
    status = jnp.where(steps >= plan.max_steps, limits.out_of_steps, status)
    status = jnp.where(moved & finished, Status.ok.value, status)
    status = jnp.where(moved & has_escaped(plan, after, p.check), Status.diverged.value, status)
    if forced is None:
        status = jnp.where(~accepted & (status == RUNNING), status_if_stuck(plan, loop, p, h, start, step), status)
    if loop.listed is not None:
        status = jnp.where(loop.listed.overflowed, Status.unresolved.value, status)
    status = jnp.where(running, status, p.status).astype(p.status.dtype)
    p = p._replace(at=optax.tree.where(moved, after, before), dt=dt, steps=steps, status=status, saved=saved)
    return p, Decision(h, accepted, found), saving


def advance(
    plan: Plan, constants: RunConstants, p: Progress, forced: Decision | None = None, room: Array | float = np.inf
) -> tuple[Progress, Decision]:
    """`take_step`, with what it saves added to the solve's records, which start as zeros."""
    p, decision, saving = take_step(plan, constants, p, forced, room)
    if saving is None:
        return p, decision

    def added(old: Array, new: Array) -> Array:
        return old.at[saving.slots].add(new, mode="drop", unique_indices=True)

    return p._replace(records=jax.tree.map(added, p.records, saving.rows)), decision
