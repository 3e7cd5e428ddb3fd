"""Running a jaxpr on arrays of scalars' numbers, which builds the `Program` that computes the same."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from neurocoord_jax.fusion import indexing, randomness
from neurocoord_jax.fusion.elementwise import RULES, convert, entrywise, equal, less
from neurocoord_jax.fusion.scalars import BOOL, FLOAT32, INT32, Program, Unsupported
from neurocoord_jax.problem.arrays import sine

_CALLS = ("jit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_IDENTITIES = ("stop_gradient", "copy", "copy_p", "optimization_barrier", "name", "sharding_constraint")
_ACCUMULATORS = 8
"""A matrix product advances this many of its sums in turn, which keeps a processor's pipeline full."""


def interpret(program: Program, jaxpr: Any, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The results of a jaxpr. What they do not depend on is skipped, so it may hold any primitive."""
    if any("Debug" in type(effect).__name__ or "IO" in type(effect).__name__ for effect in jaxpr.effects):
        raise Unsupported("a kernel cannot print or call back")
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    unbuilt = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def read(var: Any) -> np.ndarray:
        if isinstance(var, core.Literal):
            return program.constant_array(var.val, cast(jax.core.ShapedArray, var.aval).dtype)
        if var in unbuilt:
            known[var] = _closed_over(program, unbuilt.pop(var), var.aval.dtype)
        return known[var]

    for eqn in _needed(jaxpr):
        try:
            results = _equation(program, eqn, [read(var) for var in eqn.invars])
        except (TypeError, KeyError, ValueError) as error:
            # A later JAX may change a primitive. That should cost speed, and no more.
            raise Unsupported(f"the kernel does not know this form of '{eqn.primitive.name}'") from error
        known.update(zip(eqn.outvars, map(np.asarray, results), strict=True))
    return [read(var) for var in jaxpr.outvars]


def call(program: Program, function: Callable, *arguments: np.ndarray) -> list[np.ndarray]:
    """The results of a JAX function of arrays."""
    shapes = [jax.ShapeDtypeStruct(x.shape, program.dtype(x.flat[0])) for x in arguments]
    return interpret(program, jax.make_jaxpr(function)(*shapes), arguments)


def _closed_over(program: Program, value: Any, dtype: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer) or jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise Unsupported("a function closes over a traced value or a random key")
    return program.constant_array(value, dtype)


def _needed(jaxpr: Any) -> list[Any]:
    live, needed = {var for var in jaxpr.outvars if not isinstance(var, core.Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(eqn.outvars):
            needed.append(eqn)
            live.update(var for var in eqn.invars if not isinstance(var, core.Literal))
    return needed[::-1]


def _equation(program: Program, eqn: Any, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
    name, parameters = eqn.primitive.name, eqn.params
    if name in _IDENTITIES:
        return operands
    if name in _CALLS:
        return interpret(program, parameters.get("jaxpr") or parameters["call_jaxpr"], operands)
    if name in ("sin", "cos") and eqn.outvars[0].aval.dtype == FLOAT32 and operands[0].size:
        # A GPU's own sine is coarse, and coarser with each turn.
        return call(program, _SINES[name], *operands)
    if name in RULES:
        return [entrywise(program, RULES[name], *operands, **parameters)]
    if name in _SEVERAL_RESULTS:
        return _SEVERAL_RESULTS[name](program, *operands, **parameters, results=[var.aval for var in eqn.outvars])
    if name in _ONE_RESULT:
        return [_ONE_RESULT[name](program, *operands, **{**parameters, "result": eqn.outvars[0].aval})]
    if name in randomness.PRIMITIVES:
        return randomness.PRIMITIVES[name](program, functools.partial(call, program), *operands, **parameters)
    if name.startswith("call_hi_primitive"):
        return call(program, functools.partial(eqn.primitive.to_lojax, **parameters), *operands)
    raise Unsupported(f"the kernel has no rule for the primitive '{name}'")


_SINES = {"sin": functools.partial(sine, half_turns=0.0), "cos": functools.partial(sine, half_turns=0.5)}


def _broadcast(program: Program, x: np.ndarray, *, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(program: Program, x: np.ndarray, *, result: Any, dimensions: Any = None, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(result.shape)


def _slice(
    program: Program, x: np.ndarray, *, start_indices: tuple, limit_indices: tuple, strides: Any, **_: Any
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True))]


def _pad(program: Program, x: np.ndarray, fill: np.ndarray, *, padding_config: tuple, **_: Any) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        places = before + (between + 1) * np.arange(len(x))
        size = before + len(x) + between * max(len(x) - 1, 0) + after
        inside = (places >= 0) & (places < size)
        padded = np.full((size, *x.shape[1:]), fill)
        padded[places[inside]] = x[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _iota(program: Program, *, dtype: np.dtype, shape: tuple, dimension: int, **_: Any) -> np.ndarray:
    count = program.constant_array(np.arange(shape[dimension]), dtype)
    return _broadcast(program, count, shape=shape, broadcast_dimensions=(dimension,))


def _leading(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """With these axes merged into a first one."""
    moved = np.moveaxis(x, axes, range(len(axes)))
    return moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])


def _reduce(operation: str, program: Program, x: np.ndarray, *, axes: tuple, result: Any, **_: Any) -> np.ndarray:
    rows = _leading(x, axes)
    if len(rows):
        return functools.reduce(functools.partial(entrywise, program, RULES[operation]), rows)
    if operation in ("max", "min"):
        empty = (-1 if operation == "max" else 1) * (np.inf if result.dtype.kind == "f" else np.iinfo(result.dtype).max)
    else:
        empty = operation in ("mul", "and")
    return np.full(result.shape, program.constant(empty, result.dtype))


def _cumulate(operation: str, program: Program, x: np.ndarray, *, axis: int, reverse: bool, **_: Any) -> np.ndarray:
    direction = slice(None, None, -1 if reverse else 1)
    rows = np.moveaxis(x, axis, 0)[direction]
    totals = list(itertools.accumulate(rows, functools.partial(entrywise, program, RULES[operation])))
    return np.moveaxis(np.array(totals, np.int64).reshape(rows.shape)[direction], 0, axis)


def _position_of(operation: str, program: Program, x: np.ndarray, *, axes: tuple, result: Any, **_: Any) -> np.ndarray:
    """The first position of the largest or the least entry, or of NaN."""
    best, rows = _reduce(operation, program, x, axes=axes, result=result), _leading(x, axes)

    def consider(program: Program, found: int, entry: int, best: int, k: int) -> int:
        hit = program.apply("or", equal(program, entry, best), RULES["ne"](program, entry, entry))
        return program.apply("select", hit, k, found)

    found = np.full(result.shape, program.constant(0, result.dtype))
    for k in reversed(range(len(rows))):
        found = entrywise(program, consider, found, rows[k], best, program.constant(k, result.dtype))
    return found


def _dot(
    program: Program, left: np.ndarray, right: np.ndarray, *, dimension_numbers: Any, result: Any, **_: Any
) -> np.ndarray:
    summed, batch = dimension_numbers

    def arranged(x: np.ndarray, side: int) -> np.ndarray:
        """With the axes (batch, free, summed)."""
        x = entrywise(program, convert, x, new_dtype=result.dtype)
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *batch[side])]
        groups = (batch[side], free, summed[side])
        return x.transpose(*itertools.chain(*groups)).reshape([math.prod(x.shape[k] for k in axes) for axes in groups])

    left, right = np.broadcast_arrays(arranged(left, 0)[:, :, None], arranged(right, 1)[:, None])
    left, right = (x.reshape(result.size, x.shape[-1]) for x in (left, right))
    totals = np.full(result.size, program.constant(0, result.dtype))

    def accumulate(program: Program, total: int, a: int, b: int) -> int:
        return program.apply("add", total, program.apply("mul", a, b))

    for first in range(0, result.size, _ACCUMULATORS):
        part = slice(first, first + _ACCUMULATORS)
        for k in range(left.shape[1]):
            totals[part] = entrywise(program, accumulate, totals[part], left[part, k], right[part, k])
    return totals.reshape(result.shape)


def _repeat(
    program: Program, initial: Sequence[np.ndarray], body: Callable[[list[np.ndarray]], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """`Program.loop` for arrays."""

    def flat(arrays: Sequence[np.ndarray]) -> list[int]:
        return np.concatenate([np.ravel(x) for x in arrays]).tolist()

    def shaped(numbers: list[int]) -> list[np.ndarray]:
        parts = np.split(np.array(numbers), np.cumsum([np.size(x) for x in initial])[:-1])
        return [part.reshape(np.shape(x)) for part, x in zip(parts, initial, strict=True)]

    return shaped(program.loop(flat(initial), lambda carried: flat(body(shaped(carried)))))


def _with_one_condition(cond: Any, body: Any, cond_count: int, body_count: int) -> Any:
    """A loop that `vmap` has given a condition for each row, as one that goes on while any of them holds."""

    def loop(*operands: Any) -> list[Any]:
        tested, used = operands[:cond_count], operands[cond_count : cond_count + body_count]

        def with_condition(carry: list[Any]) -> tuple[Any, list[Any]]:
            return core.jaxpr_as_fun(cond)(*tested, *carry)[0], carry

        def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            going, old = state
            new = core.jaxpr_as_fun(body)(*used, *old)
            masks = (jax.lax.broadcast_in_dim(going, x.shape, tuple(range(going.ndim))) for x in new)
            return with_condition(list(map(jax.lax.select, masks, new, old, strict=True)))

        start = with_condition(list(operands[cond_count + body_count :]))
        return jax.lax.while_loop(lambda state: state[0].any(), step, start)[1]

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*cond.in_avals[:cond_count], *body.in_avals)]
    return jax.make_jaxpr(loop)(*shapes)


def _while(
    program: Program,
    *operands: np.ndarray,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
    **_: Any,
) -> list[np.ndarray]:
    fixed = cond_nconsts + body_nconsts
    if cond_jaxpr.out_avals[0].ndim:
        return interpret(
            program, _with_one_condition(cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts), list(operands)
        )

    def tested(carry: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [*interpret(program, cond_jaxpr, [*operands[:cond_nconsts], *carry]), *carry]

    def body(carried: list[np.ndarray]) -> list[np.ndarray]:
        return tested(interpret(program, body_jaxpr, [*operands[cond_nconsts:fixed], *carried[1:]]))

    return _repeat(program, tested(operands[fixed:]), body)[1:]


def _scan(
    program: Program, *operands: np.ndarray, jaxpr: Any, length: int, reverse: bool, results: list[Any], **_: Any
) -> list[np.ndarray]:
    """It stays a loop, so that the kernel holds its body once."""
    # JAX's versions name the groups of operands differently, but what is scanned over always has one more axis.
    num_carry = sum(whole.ndim == one.ndim for whole, one in zip(results, jaxpr.out_avals, strict=True))
    unscanned = sum(whole.ndim == one.ndim for whole, one in zip(operands, jaxpr.in_avals, strict=True))
    constants, carry = operands[: unscanned - num_carry], operands[unscanned - num_carry : unscanned]
    inputs = operands[unscanned:]
    zero, one, count, last = (program.constant(k, INT32) for k in (0, 1, length, length - 1))
    outputs = [np.full((length, *x.shape), program.constant(0, x.dtype)) for x in jaxpr.out_avals[num_carry:]]

    def body(carried: list[Any]) -> list[Any]:
        done, carry, outputs = int(carried[1]), carried[2 : 2 + num_carry], carried[2 + num_carry :]
        row = program.apply("sub", last, done) if reverse else done

        def corner(x: np.ndarray) -> list[int]:
            return [row, *[zero] * (x.ndim - 1)]

        rows = [indexing.window(program, x, corner(x), (1, *x.shape[1:]))[0, ...] for x in inputs]
        returned = interpret(program, jaxpr, [*constants, *carry, *rows])
        stacked = zip(outputs, returned[num_carry:], strict=True)
        outputs = [indexing.updated(program, old, corner(old), new[None]) for old, new in stacked]
        done = program.apply("add", done, one)
        return [less(program, done, count), done, *returned[:num_carry], *outputs]

    if not length:
        return [*carry, *outputs]
    start: list[Any] = [program.constant(True, BOOL), zero, *carry, *outputs]
    return _repeat(program, start, body)[2:]


def _cond(program: Program, which: np.ndarray, *operands: np.ndarray, branches: tuple, **_: Any) -> list[np.ndarray]:
    """Every branch is computed, as under `vmap`."""
    results = [interpret(program, branch, operands) for branch in branches]
    return [entrywise(program, RULES["select_n"], which, *cases) for cases in zip(*results, strict=True)]


_SEVERAL_RESULTS: dict[str, Callable[..., Sequence[np.ndarray]]] = {
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "split": lambda program, x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda program, x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
}
_REDUCED = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_ONE_RESULT: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda program, x, *, result, **_: x.reshape(result.shape),
    "transpose": lambda program, x, *, permutation, **_: x.transpose(permutation),
    "rev": lambda program, x, *, dimensions, **_: np.flip(x, dimensions),
    "tile": lambda program, x, *, reps, **_: np.tile(x, reps),
    "concatenate": lambda program, *parts, dimension, **_: np.concatenate(parts, dimension),
    "stack": lambda program, *parts, axis, **_: np.stack(parts, axis),
    "empty": lambda program, *, result, **_: np.full(result.shape, program.constant(0, result.dtype)),
    "slice": _slice,
    "pad": _pad,
    "iota": _iota,
    "dot_general": _dot,
    "dynamic_slice": lambda program, x, *starts, slice_sizes, **_: indexing.window(program, x, starts, slice_sizes),
    "dynamic_update_slice": lambda program, x, update, *starts, **_: indexing.updated(program, x, starts, update),
    "gather": indexing.gather,
    "scatter": functools.partial(indexing.scatter, None),
    **{f"scatter-{name}": functools.partial(indexing.scatter, name) for name in ("add", "sub", "mul", "max", "min")},
    **{f"reduce_{name}": functools.partial(_reduce, rule) for name, rule in _REDUCED.items()},
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in ("and", "or")},
    **{f"cum{name}": functools.partial(_cumulate, rule) for name, rule in _REDUCED.items()},
    **{f"arg{name}": functools.partial(_position_of, name) for name in ("max", "min")},
}
