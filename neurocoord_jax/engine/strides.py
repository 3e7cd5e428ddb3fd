"""Sweeping with a network that costs far more than a step: one evaluation serves a stride of several steps.

A stride is walked twice. The first walk extrapolates the network's output in time, and the network is evaluated
where it ends. The second interpolates, and is kept. The gap between the two ends is the error, so strides are long
wherever the network has little effect, as while agents slide.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Compensator, Observation
from neurocoord_jax.control.team import compensation
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import RUNNING, Position, Progress, first_step, tolerance_of
from neurocoord_jax.engine.rollout import for_lanes, review_all
from neurocoord_jax.engine.stepping import advance
from neurocoord_jax.problem.arrays import norm, typical
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.metrics import Status

_STEPS = 8
"""The most that a first walk tries. The second may try twice as many."""
_GAP_WEIGHT = 0.4
"""The gap is mostly the error of the first walk, which is not kept."""


class Forecast(Compensator):
    """The network's output during one stride: a parabola in time, less some feedback."""

    start: Float[Array, ""]
    span: Float[Array, ""]
    value: Float[Array, "N n"]
    slope: Float[Array, "N n"]
    """From the start of the stride to its end."""
    curve: Float[Array, "N n"]
    last_span: Float[Array, ""]
    last_curve: Float[Array, "N n"]
    feedback: Float[Array, " N"]
    """The network's own feedback, extrapolated in time, would make a light agent ring. This grows until it stops."""

    def stiffness(self, mean_mass: Array) -> Array:
        return self.feedback

    def __call__(self, team: Observation) -> Array:
        s = jnp.clip(team.t - self.start, 0, self.span)[:, None]
        return self.value + s * (self.slope + (s - self.span) * self.curve) - self.feedback[:, None] * team.e1_rate


def begin(constants: RunConstants, p: Progress) -> tuple[RunConstants, Progress]:
    """A run at time 0, made ready to stride. Its first stride has no length, and finds the network's output."""
    zero, zeros = jnp.zeros(()), jnp.zeros_like(p.at.input)
    return constants._replace(network=Forecast(zero, zero, zeros, zeros, zeros, zero, zeros, zeros[:, 0])), p


def _elapsed(start: Position, end: Position) -> Array:
    return (end.t - start.t) + (end.t_low - start.t_low)


def _inverse(span: Array) -> Array:
    return 1 / jnp.where(span > 0, span, jnp.inf)


def _step(shared: tuple[Plan, Array], lane: tuple[Any, Progress, Progress]) -> tuple[Progress, Array]:
    """One step of a walk, and whether the walk goes on. It ends at a change, where the network may jump."""
    (plan, most), (constants, start, p) = shared, lane

    def room(p: Progress) -> Array:
        left, tried = constants.network.span - _elapsed(start.at, p.at), p.steps - start.steps
        going = jnp.where(start.at.fresh | p.at.fresh, tried == 0, left > 1e-4 * constants.network.span)
        return jnp.where(going & (p.status == RUNNING) & (tried < most), jnp.maximum(left, 0), -1)

    p = advance(plan, constants, p, room=room(p))[0]
    return p, room(p) >= 0


def _corrected(plan: Plan, lane: tuple[Any, Position, Position]) -> Forecast:
    """The forecast, bent to meet the network at the end of the first walk."""
    constants, start, end = lane
    old, span = constants.network, _elapsed(start, end)
    loop = constants._replace(network=None).closed_loop(plan.controller, start.since, end.t)
    # A change at the end has already moved the places.
    y = end.y._replace(delta=end.y.delta + (constants.places.at(end.since) - loop.places))
    seen = loop.observe(jnp.zeros_like(span), y)
    value = compensation(loop.controller, seen) + old.feedback[:, None] * seen.e1_rate
    slope = (value - old.value) * _inverse(span)
    curve = (slope - old.slope) * _inverse(jnp.where(old.last_span > 0, old.last_span + span, 0))
    return dataclasses.replace(old, span=span, value=jnp.where(span > 0, old.value, value), slope=slope, curve=curve)


def _extended(loop: ClosedLoop, kept: Forecast, start: Position, end: Position) -> Forecast:
    """The straight line onwards from a kept stride."""
    turn, mass = jnp.sum(kept.curve * kept.last_curve, axis=1), typical(loop.explicit(jnp.zeros(()), end.y)[2])
    ringing = turn < -0.9 * norm(kept.curve, axis=1) * norm(kept.last_curve, axis=1)
    # Feedback makes the forecast lag, and hides some error. A heavy agent stops ringing at a fair span anyway.
    light = mass < 0.1 * jnp.mean(mass)
    more = jnp.where(ringing & light, 0.3 * (kept.feedback + jnp.mean(mass)), -0.1 * kept.feedback)
    before, after = (more[:, None] * loop.graph.local_error(at.y.delta_rate) for at in (start, end))
    value, slope = kept.value + kept.span * kept.slope + after, kept.slope + (after - before) * _inverse(kept.span)
    return Forecast(end.t, kept.span, value, slope, jnp.zeros_like(slope), kept.span, kept.curve, kept.feedback + more)


def _judged(plan: Plan, lane: tuple[Any, Forecast, Progress, Progress, Progress]) -> tuple[Forecast, Progress]:
    """Keep the second walk or go back to the start, and plan the next stride."""
    constants, new, start, first, second = lane
    # A first walk that got nowhere has still shortened its step, or has met a singularity.
    stalled = (new.span == 0) & ~start.at.fresh
    second = optax.tree.where(stalled, first, second)
    span, a, b = new.span, first.at, second.at
    gap, impulse = optax.tree.sub(a.y, b.y), span * (a.input - b.input)
    ends = (start.at.y, start.at.input), (b.y, b.input)
    error = _GAP_WEIGHT * tolerance_of(plan, start).share_used(span, gap, impulse, *ends)
    level = (abs(_elapsed(a, b)) <= 1e-3 * span) & (a.since == b.since)
    error = jnp.where(level & ~jnp.isnan(error), error, 4)
    escaped = (first.status == Status.diverged.value) & (second.status == Status.diverged.value)
    accepted = (error <= 1) | escaped

    ahead = jnp.where(stalled, first.dt, span * jnp.clip(0.8 * error ** (-1 / 3), 0.2, 3))
    ahead = jnp.minimum(jnp.where(start.at.fresh, first_step(plan, start.check), ahead), start.check.max_dt)
    onwards = _extended(constants.closed_loop(plan.controller, b.since, b.t), new, start.at, b)
    forecast = dataclasses.replace(optax.tree.where(accepted, onwards, constants.network), span=ahead)
    p, steps = optax.tree.where(accepted, second, start), start.steps + (start.status == RUNNING)
    status = jnp.where((p.status == RUNNING) & (steps >= p.check.patience), Status.unresolved.value, p.status)
    status = jnp.where((p.status == RUNNING) & (steps >= plan.max_steps), plan.limits.out_of_steps, status)
    return forecast, p._replace(steps=steps, status=status)


def stride(plan: Plan, constants: RunConstants, start: Progress) -> tuple[RunConstants, Progress]:
    """Try one stride in each of a last axis of runs. It counts as one step."""
    # The walks count their own steps, from far below the limit.
    counting = start._replace(steps=jnp.full_like(start.steps, -4 * _STEPS))

    def walk(k: Array, state: tuple) -> tuple:
        forecast, _, last = state

        def step(state: tuple) -> tuple:
            lane = (constants._replace(network=forecast), counting, state[0])
            return for_lanes(plan, _step)((plan, _STEPS * (1 + k)), lane)

        def corrected() -> Forecast:
            return for_lanes(plan, _corrected)(plan, (constants, start.at, end.at))

        end = jax.lax.while_loop(lambda state: jnp.any(state[1]), step, (counting, start.status == RUNNING))[0]
        return jax.lax.cond(k == 0, corrected, lambda: forecast), last, end

    # A loop, so that the step is compiled once.
    new, first, second = jax.lax.fori_loop(0, 2, walk, (constants.network, start, start))
    forecast, p = for_lanes(plan, _judged)(plan, (constants, new, start, first, second))
    reviewed = review_all(plan, constants._replace(network=forecast), p)
    again = reviewed.check.solves > p.check.solves
    forecast = jax.tree.map(lambda x: jnp.where(jnp.broadcast_to(again, x.shape), 0, x), forecast)
    return constants._replace(network=forecast), reviewed
