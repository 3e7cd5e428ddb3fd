"""Stepping runs to their end, differentiably in forward and reverse mode.

Values come from a plain `while` loop. Derivatives come from replaying that loop's accepted steps, a block at
a time, with their lengths held fixed: reverse mode then stores one state a block.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from neurocoord_jax.simulation.lanes import over_lanes
from neurocoord_jax.simulation.solver import ImplicitFeedback
from neurocoord_jax.simulation.stepping import RUNNING, Course, Decision, Plan, Progress, advance

_BLOCK = 16


def for_lanes(plan: Plan, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Map `function(shared, each)` over a last axis of lanes. Steps that hold loops need `jax.vmap`."""
    if isinstance(plan.solver, ImplicitFeedback) and not plan.sparse:
        return over_lanes(function)
    return jax.vmap(function, in_axes=(None, -1), out_axes=-1)


def _advance(plan: Plan, run: tuple[Course, Progress, Decision | None]) -> tuple[Progress, Decision]:
    return advance(plan, *run)


def advance_all(plan: Plan, course: Course, p: Progress, forced: Decision | None = None) -> tuple:
    """`advance`, for one run or for a last axis of them."""
    return (for_lanes(plan, _advance) if p.status.ndim else _advance)(plan, (course, p, forced))


@jax.custom_batching.custom_vmap
def _any_running(status: Array) -> Array:
    """One answer for a whole `vmap` batch, so that a `cond` on it still skips work."""
    return jnp.any(status == RUNNING)


@_any_running.def_vmap
def _any_running_batched(size: int, batched: Any, status: Array) -> tuple[Array, bool]:
    return _any_running(status), False


def _block(plan: Plan, course: Course, p: Progress, forced: Decision | None) -> tuple[Progress, Decision]:
    return jax.lax.scan(functools.partial(advance_all, plan, course), p, forced, length=_BLOCK)


@eqx.filter_custom_jvp
def _block_unless_ended(arguments: tuple[Plan, Course, Progress]) -> Progress:
    return _decide(*arguments)[0]


def _decide(plan: Plan, course: Course, p: Progress) -> tuple[Progress, Decision]:
    shape = (_BLOCK, *p.status.shape)
    idle = Decision(jnp.zeros(shape, p.dt.dtype), jnp.zeros(shape, bool))
    return jax.lax.cond(_any_running(p.status), lambda: _block(plan, course, p, None), lambda: (p, idle))


@_block_unless_ended.def_jvp
def _block_unless_ended_jvp(primals: tuple, tangents: tuple) -> tuple:
    after, decisions = _decide(*primals[0])
    running = _any_running(primals[0][2].status)

    @jax.checkpoint
    def replay(arguments: tuple[Plan, Course, Progress]) -> Progress:
        return jax.lax.cond(running, lambda: _block(*arguments, decisions)[0], lambda: arguments[2])

    return after, eqx.filter_jvp(replay, primals, tangents)[1]


@eqx.filter_custom_jvp
def _finish(arguments: tuple[Plan, Course, Progress]) -> Progress:
    plan, course, start = arguments
    return jax.lax.while_loop(lambda p: _any_running(p.status), lambda p: advance_all(plan, course, p)[0], start)


@_finish.def_jvp
def _finish_jvp(primals: tuple, tangents: tuple) -> tuple:
    def in_blocks(arguments: tuple[Plan, Course, Progress]) -> Progress:
        plan, course, start = arguments
        blocks = -(-plan.max_passes // _BLOCK)
        return jax.lax.scan(lambda p, _: (_block_unless_ended((plan, course, p)), None), start, length=blocks)[0]

    return eqx.filter_jvp(in_blocks, primals, tangents)


def finish(plan: Plan, course: Course, start: Progress) -> Progress:
    """Step one run, or a last axis of them, until all have ended."""
    return _finish((plan, course, start))


@eqx.filter_custom_vjp
def finish_taped(run: tuple[Course, Progress], plan: Plan) -> Progress:
    """`finish` for lanes, with a quicker reverse mode that keeps every step's state. The plan is a constant."""
    return finish(plan, *run)


@finish_taped.def_fwd
def _record_tape(perturbed: Any, run: tuple[Course, Progress], plan: Plan) -> tuple[Progress, tuple]:
    course, start = run

    def step(state: tuple) -> tuple:
        p, tape, count = state
        after, decision = advance_all(plan, course, p)
        return after, jax.tree.map(lambda rows, row: rows.at[count].set(row), tape, (p, decision)), count + 1

    like = (start, Decision(start.dt, start.at.fresh))
    tape = jax.tree.map(lambda x: jnp.empty((plan.max_passes, *x.shape), x.dtype), like)
    end, tape, count = jax.lax.while_loop(lambda state: _any_running(state[0].status), step, (start, tape, 0))
    return end, (tape, count)


def _totals(p: Progress) -> list[Any]:
    """The values on which no other value of a replayed run depends."""
    y, tally = p.at.y, p.at.tally
    return [
        p.dt,
        y.error_integral,
        y.control_energy,
        tally.settling_time,
        tally.peak_input_squared,
        tally.least_distance_squared,
    ]


def _is_none(x: Any) -> bool:
    return x is None


@finish_taped.def_bwd
def _rewind_tape(
    residuals: tuple, cotangent: Progress, perturbed: Any, run: tuple[Course, Progress], plan: Plan
) -> tuple:
    (tape, count), (course, start) = residuals, run
    # A total that the loss does not read needs no derivative, and then no place on the tape.
    unread = [total is None for total in _totals(cotangent)]
    needed = eqx.tree_at(_totals, jax.tree.map(eqx.is_inexact_array, start), [not x for x in unread], is_leaf=_is_none)

    def pull_back(plan: Plan, lane: tuple) -> tuple:
        course, (p, decision), (total, later) = lane
        (varied, fixed), (floats, others) = (
            eqx.partition(course, perturbed[0]),
            eqx.partition(p, needed),
        )

        def replay(varied: Course, floats: Progress) -> Progress:
            after = advance(plan, eqx.combine(varied, fixed), eqx.combine(floats, others), decision)[0]
            return eqx.filter(after, needed)

        part, earlier = jax.vjp(replay, varied, floats)[1](later)
        return jax.tree.map(jnp.add, total, part), earlier

    def step(k: Array, sums: tuple) -> tuple:
        return for_lanes(plan, pull_back)(plan, (course, jax.tree.map(lambda rows: rows[count - 1 - k], tape), sums))

    zeros = jax.tree.map(jnp.zeros_like, (eqx.filter(course, perturbed[0]), eqx.filter(start, needed)))
    return jax.lax.fori_loop(0, count, step, (zeros[0], eqx.combine(cotangent, zeros[1])))
