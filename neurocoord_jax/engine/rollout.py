"""Stepping runs to their end, differentiably in forward and reverse mode.

Values come from a plain `while` loop. Derivatives come from replaying that loop's accepted steps, from a tape of its
decisions and of some of its states.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from neurocoord_jax.engine.backends.lanes import over_lanes
from neurocoord_jax.engine.checking import review, tightened
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import RUNNING, Progress, first_step
from neurocoord_jax.engine.stepping import Decision, advance
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.arrays import epsilon
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.metrics import Status

_LEAST_BLOCK = 32
_FEW_BLOCKS = 256
_TAPE_BYTES = 2**24
"""For each run. A larger state is kept less often."""


def for_lanes(plan: Plan, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Map `function(shared, each)` over a last axis of lanes. Stock solvers need `jax.vmap`."""
    if plan.stepper.plain:
        return over_lanes(function)
    return jax.vmap(function, in_axes=(None, -1), out_axes=-1)


def _advance(plan: Plan, run: tuple[RunConstants, Progress, Decision | None]) -> tuple[Progress, Decision]:
    return advance(plan, *run)


def advance_all(plan: Plan, constants: RunConstants, p: Progress, forced: Decision | None = None) -> tuple:
    """`advance`, for one run or for a last axis of them."""
    return (for_lanes(plan, _advance) if p.status.ndim else _advance)(plan, (constants, p, forced))


def _review(plan: Plan, run: tuple[RunConstants, Progress]) -> Progress:
    constants, p = run
    after = review(plan, constants, p)
    again = after.check.solves > p.check.solves
    return after._replace(records=jax.tree.map(lambda rows: jnp.where(again, 0, rows), p.records))


def review_all(plan: Plan, constants: RunConstants, p: Progress) -> Progress:
    """`review`, for one run or for a last axis of them. A new solve starts with blank records."""
    if not plan.checked:
        return p
    return (for_lanes(plan, _review) if p.status.ndim else _review)(plan, (constants, p))


@jax.custom_batching.custom_vmap
def _any_running(status: Array) -> Array:
    """One answer for a whole `vmap` batch, so that a `cond` on it still skips work."""
    return jnp.any(status == RUNNING)


@_any_running.def_vmap
def _any_running_batched(size: int, batched: Any, status: Array) -> tuple[Array, bool]:
    return _any_running(status), False


class _Tape(NamedTuple):
    states: Progress
    """Before each block of steps, without the records."""
    decisions: Decision
    passes: Array


def state_bytes(p: Progress) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(p._replace(records=None)))


@eqx.filter_custom_jvp
def _record(arguments: tuple[Plan, RunConstants, Progress], *, block: int, blocks: int) -> tuple[Progress, _Tape]:
    plan, constants, start = arguments

    def rows(like: Any, count: int) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), like)

    def put(table: Any, index: Array, row: Any) -> Any:
        return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop", unique_indices=True), table, row)

    def step(state: tuple[Progress, _Tape]) -> tuple[Progress, _Tape]:
        p, (states, decisions, k) = state
        after, decision = advance_all(plan, constants, p)
        # The last state to be put in each row is the one that starts its block.
        return after, _Tape(put(states, -(-k // block), p._replace(records=None)), put(decisions, k, decision), k + 1)

    blank = rows(start._replace(records=None), blocks), rows(Decision.like(plan, start), blocks * block)
    return jax.lax.while_loop(lambda state: _any_running(state[0].status), step, (start, _Tape(*blank, jnp.int32(0))))


@_record.def_jvp
def _record_jvp(primals: tuple, tangents: tuple, **sizes: int) -> tuple:
    raise InputError("a run has first derivatives only: take second ones by finite differences of the gradient")


def _first_few(body: Callable[[Any, Any], Any], carry: Any, rows: Any, active: Array) -> Any:
    """Fold `body(carry, row)` over the `active` rows, which come first, and are laid out along several axes.

    Reverse mode needs loops of a known length. Nested, they skip the other rows in a few large jumps.
    """
    if not active.ndim:
        return body(carry, rows)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(carry: Any, part: tuple) -> tuple[Any, None]:
        return jax.lax.cond(part[1].ravel()[0], lambda: _first_few(body, carry, *part), lambda: carry), None

    return jax.lax.scan(one, carry, (rows, active))[0]


@eqx.filter_custom_jvp
def _finish(arguments: tuple[Plan, RunConstants, Progress]) -> Progress:
    plan, constants, start = arguments

    def while_running(body: Callable[[Progress], Progress], p: Progress) -> Progress:
        return jax.lax.while_loop(lambda p: _any_running(p.status), body, p)

    def solved(p: Progress) -> Progress:
        return while_running(lambda p: advance_all(plan, constants, p)[0], p)

    return while_running(lambda p: review_all(plan, constants, solved(p)), start) if plan.checked else solved(start)


def _for_derivatives(plan: Plan, constants: RunConstants, start: Progress, end: Progress) -> Progress:
    """The start of the solve that is differentiated. Derivatives converge later than values, so it is a tighter one."""
    finer = tightened(plan, constants, end.check)
    check = optax.tree.where(finer.rtol > 10 * epsilon(), finer, end.check)
    return start._replace(check=check, dt=first_step(plan, check))


@_finish.def_jvp
def _finish_jvp(primals: tuple, tangents: tuple) -> tuple:
    ((plan, constants, start),), ((*fixed_change, start_change),) = primals, tangents
    checked = _finish(primals[0]) if plan.checked else None
    if checked is not None:
        start = _for_derivatives(plan, constants, start, checked)
    wanted = plan.max_passes * state_bytes(start) / start.status.size / _TAPE_BYTES
    block = int(max(_LEAST_BLOCK, min(wanted, plan.max_passes**0.5)))
    blocks = math.ceil(plan.max_passes / block)
    shape = (blocks,) if blocks <= _FEW_BLOCKS else (math.ceil(blocks**0.5),) * 2
    end, tape = _record((plan, constants, start), block=block, blocks=math.prod(shape))

    def push(change: Progress, row: tuple[Progress, Decision]) -> Progress:
        def replay(plan: Plan, constants: RunConstants, p: Progress) -> Progress:
            step = functools.partial(advance_all, plan, constants)
            # A long block has no room for all that its steps compute.
            return jax.lax.scan(step if block == _LEAST_BLOCK else jax.checkpoint(step), p, row[1])[0]

        before = row[0]._replace(records=start.records)
        return _filled(eqx.filter_jvp(replay, (plan, constants, before), (*fixed_change, change))[1], start)

    def nested(x: Array, *inner: int) -> Array:
        return x.reshape(*shape, *inner, *x.shape[1:])

    rows = jax.tree.map(nested, tape.states), jax.tree.map(lambda x: nested(x, block), tape.decisions)
    active = nested(block * jnp.arange(math.prod(shape)) < tape.passes)
    change = _first_few(push, _filled(start_change, start), rows, active)
    if checked is None:
        return end, change
    # A derivative from a solve that ended otherwise would be wrong.
    factor = jnp.where((checked.status == Status.ok.value) & (end.status != Status.ok.value), jnp.nan, 1)
    return checked, jax.tree.map(lambda x: x * jnp.broadcast_to(factor, x.shape), change)


def _filled(change: Progress, like: Progress) -> Progress:
    """With zeros for the real numbers that have no derivative yet."""
    zeros = optax.tree.zeros_like(eqx.filter(like, eqx.is_inexact_array))
    return eqx.combine(eqx.filter(change, eqx.is_inexact_array), zeros)


def finish(plan: Plan, constants: RunConstants, start: Progress) -> Progress:
    """Step one run, or a last axis of them, until all have ended."""
    return _finish((plan, constants, start))


@eqx.filter_custom_vjp
def finish_taped(run: tuple[RunConstants, Progress], plan: Plan) -> Progress:
    """`finish` for lanes, with a quicker reverse mode that keeps every step's state. The plan is a constant."""
    return finish(plan, *run)


@finish_taped.def_fwd
def _record_tape(perturbed: Any, run: tuple[RunConstants, Progress], plan: Plan) -> tuple[Progress, _Tape]:
    return _record((plan, *run), block=1, blocks=plan.max_passes)


def totals(p: Progress) -> list[Any]:
    """The metrics so far, by their sorted names. No other value of a replayed run depends on them."""
    return [p.at.tallies[name].value for name in sorted(p.at.tallies)]


def _steering(p: Progress) -> list[Any]:
    """The values that only steer a solve, or that mend its rounding."""
    dropped = [tally.dropped for tally in p.at.tallies.values() if tally.dropped is not None]
    return [p.dt, p.check, p.at.gauges, p.at.y.error_integral, p.at.y.control_energy, *dropped]


def _is_none(x: Any) -> bool:
    return x is None


def is_real(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def needed(p: Progress, unread: list[bool]) -> Progress:
    """Marks what has a derivative. One of the `totals` that the loss leaves unread needs none."""

    def unmarked(part: Any) -> Any:
        return jax.tree.map(lambda _: False, part)

    marks = eqx.tree_at(_steering, jax.tree.map(is_real, p), replace_fn=unmarked)
    idle = {name: unmarked(p.at.tallies[name]) for name, x in zip(sorted(p.at.tallies), unread, strict=True) if x}
    return marks._replace(at=marks.at._replace(tallies=marks.at.tallies | idle))


def split_like(tree: Any, like: Any) -> tuple[Any, Any]:
    """The leaves of `tree` that `like` has too, and the others."""
    return eqx.partition(tree, jax.tree.map(lambda x: x is not None, like, is_leaf=_is_none), is_leaf=_is_none)


def pull_back(
    plan: Plan, constants: RunConstants, p: Progress, decision: Decision, sums: tuple
) -> tuple[RunConstants, Progress]:
    """Rewind the step from `p`. `sums` are a loss's derivatives by the constants, so far, and by the state after it."""
    by_constants, by_later = sums
    varied, fixed = split_like((constants, p), (by_constants, by_later))

    def replay(varied: tuple[RunConstants, Progress]) -> Progress:
        constants, p = eqx.combine(varied, fixed)
        return split_like(advance(plan, constants, p, decision)[0], by_later)[0]

    ((part, by_earlier),) = jax.vjp(replay, varied)[1](by_later)
    return optax.tree.add(by_constants, part), by_earlier


def _pull_back_lane(plan: Plan, lane: tuple) -> tuple[RunConstants, Progress]:
    return pull_back(plan, *lane)


@finish_taped.def_bwd
def _rewind_tape(
    tape: _Tape, cotangent: Progress, perturbed: Any, run: tuple[RunConstants, Progress], plan: Plan
) -> tuple:
    constants, start = run

    def step(k: Array, sums: tuple) -> tuple:
        p, decision = jax.tree.map(lambda rows: rows[tape.passes - 1 - k], tape[:2])
        return for_lanes(plan, _pull_back_lane)(plan, (constants, p, decision, sums))

    wanted = needed(start, [total is None for total in totals(cotangent)])
    zeros = optax.tree.zeros_like((eqx.filter(constants, perturbed[0]), eqx.filter(start, wanted)))
    return jax.lax.fori_loop(0, tape.passes, step, (zeros[0], eqx.combine(cotangent, zeros[1])))
