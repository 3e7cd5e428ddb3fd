"""`vmap`, with the mapped axis kept last in every intermediate array.

`jax.vmap` moves the mapped axis to the front, so a step's kernels loop over arrays of shape (lanes, 5, 3),
whose short inner axes defeat SIMD. Here the same function is traced once and mapped one operation at a time,
so that its kernels run over (5, 3, lanes). Operations without a rule of their own go through `jax.vmap`.
Together with choosing which values to store, that makes a step over ten times as fast on a CPU.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from neurocoord_jax.compiling import QUICK, REPEATABLE, jit_with, platform
from neurocoord_jax.problem.arrays import sine

_SHORT = 25
_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2", "clamp", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"),
}
_REDUCERS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_REPEATED_WORK = 2
"""A value is stored, behind a barrier, if recomputing it would cost more operations an entry than this."""
_MOST_WORK = 40
"""It is also stored if it costs this many: the compiler does not vectorise a very long kernel."""
_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "stop_gradient"}
_STORED = {"concatenate", "stack"}
_COSTS = {"div": 4, "sqrt": 4, **dict.fromkeys(("sin", "cos", "exp", "log", "pow", "tanh"), 20)}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

Value = tuple[Any, bool]
"""An array, and whether it has a last axis of lanes."""


def _spread(value: Value, shape: Sequence[int], lanes: int) -> jax.Array:
    x, mapped = value
    rank = jnp.ndim(x) - mapped
    return lax.broadcast_in_dim(x, (*shape, lanes), (*range(rank), *[len(shape)] * mapped))


def _short_product(left: jax.Array, right: jax.Array, summed: tuple, batch: tuple) -> jax.Array:
    """A `dot_general` of two arrays with lanes, over one short axis, written out."""

    def arranged(x: jax.Array, side: int) -> jax.Array:
        first = (*summed[side], *batch[side])
        return x.transpose(*first, *(axis for axis in range(x.ndim) if axis not in first))

    left, right, free = arranged(left, 0), arranged(right, 1), 1 + len(batch[0])
    left, right = (
        jnp.expand_dims(left, tuple(range(left.ndim - 1, left.ndim + right.ndim - free - 2))),
        jnp.expand_dims(right, tuple(range(free, left.ndim - 1))),
    )
    return functools.reduce(jnp.add, (left[k] * right[k] for k in range(len(left))))


def _shared_first(eqn: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    """A `dot_general` with lanes on the left alone. Swapped, it leaves them last without a copy."""
    summed, batch = eqn.params["dimension_numbers"]
    swapped = eqn.primitive.bind(right, left, **{**eqn.params, "dimension_numbers": (summed[::-1], batch[::-1])})
    first, middle = len(batch[0]), right.ndim - len(summed[0])
    return swapped.transpose(*range(first), *range(middle, swapped.ndim - 1), *range(first, middle), swapped.ndim - 1)


def _mapped(eqn: Any, inputs: list[Value], lanes: int) -> list[jax.Array]:
    """One operation, of which at least one input has lanes."""
    name, params, x = eqn.primitive.name, eqn.params, inputs[0][0]
    bind = functools.partial(eqn.primitive.bind, **params)
    shape = eqn.outvars[0].aval.shape if eqn.outvars else ()
    if name in _ELEMENTWISE:
        return [bind(*(_spread(value, shape, lanes) for value in inputs))]
    if name in ("sin", "cos") and x.dtype == jnp.float32 and platform() == "cpu":
        # Older CPU compilers call the C library for each entry.
        return [sine(x, 0.5 * (name == "cos"))]
    if name == "broadcast_in_dim":
        return [lax.broadcast_in_dim(x, (*shape, lanes), (*params["broadcast_dimensions"], len(shape)))]
    if name == "reshape" and params["dimensions"] is None:
        return [x.reshape(*shape, lanes)]
    if name in ("concatenate", "stack"):
        return [bind(*(_spread(v, var.aval.shape, lanes) for v, var in zip(inputs, eqn.invars, strict=True)))]
    if name in _REDUCERS and all(0 < x.shape[axis] <= _SHORT for axis in params["axes"]):
        # Written out, a short reduction fuses with its neighbours.
        for axis in sorted(params["axes"], reverse=True):
            slices = [lax.index_in_dim(x, k, axis, keepdims=False) for k in range(x.shape[axis])]
            x = functools.reduce(_REDUCERS[name], slices)
        return [x]
    if name == "dot_general" and inputs[0][1] and inputs[1][1]:
        (summed, other_summed), batch = params["dimension_numbers"]
        if len(summed) == 1 and 0 < x.shape[summed[0]] <= _SHORT:
            return [_short_product(x, inputs[1][0], (summed, other_summed), batch).astype(eqn.outvars[0].aval.dtype)]
    if name == "dot_general" and not inputs[1][1]:
        return [_shared_first(eqn, x, inputs[1][0])]
    if name == "transpose":
        return [lax.transpose(x, (*params["permutation"], len(shape)))]
    axes = [jnp.ndim(array) - 1 if mapped else None for array, mapped in inputs]
    outputs = jax.vmap(bind, in_axes=tuple(axes), out_axes=-1)(*(array for array, _ in inputs))
    return outputs if eqn.primitive.multiple_results else [outputs]


class _Operation(NamedTuple):
    eqn: Any
    inputs: tuple[int, ...]
    outputs: range


class _Program:
    """A traced function as a flat list of operations on numbered values, without repeats."""

    def __init__(self, closed: Any, arguments: list[Value]) -> None:
        self.values: list[Any] = list(arguments)
        self.operations: list[_Operation] = []
        self._seen: dict[Any, Any] = {}
        self.results = self._inline(closed, range(len(arguments)))

    def _constant(self, value: Any, dtype: Any) -> int:
        key = object() if isinstance(value, jax.Array) else (dtype, np.shape(value), np.asarray(value).tobytes())
        if key not in self._seen:
            self._seen[key] = len(self.values)
            self.values.append((jnp.asarray(value, dtype), False))
        return self._seen[key]

    def _inline(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {v: self._constant(c, v.aval.dtype) for v, c in zip(jaxpr.constvars, closed.consts, strict=True)}

        def read(var: Any) -> int:
            dtype = var.aval.dtype
            return self._constant(var.val, dtype) if isinstance(var, core.Literal) else known[var]

        for eqn in jaxpr.eqns:
            inputs = tuple(map(read, eqn.invars))
            key = (eqn.primitive, inputs, *eqn.params.items())
            if eqn.primitive.name in _CALLS:
                self._seen[key] = self._seen.get(key) or self._inline(eqn.params[_CALLS[eqn.primitive.name]], inputs)
            elif key not in self._seen:
                self._seen[key] = range(len(self.values), len(self.values) + len(eqn.outvars))
                self.values += [None] * len(eqn.outvars)
                self.operations.append(_Operation(eqn, inputs, self._seen[key]))
            known.update(zip(eqn.outvars, self._seen[key], strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _reads(self) -> dict[int, float]:
        """How often each entry of each value that matters is read."""
        reads: dict[int, float] = dict.fromkeys(self.results, 1)
        for eqn, inputs, outputs in reversed(self.operations):
            if any(number in reads for number in outputs):
                for number, var in dict(zip(inputs, eqn.invars, strict=True)).items():
                    times = eqn.outvars[0].aval.size / max(var.aval.size, 1)
                    if eqn.primitive.name in _VIEWS:
                        times *= reads[outputs[0]]
                    elif eqn.primitive.name not in _ELEMENTWISE:
                        times = 1
                    reads[number] = reads.get(number, 0) + times
        return reads

    def evaluate(self, lanes: int) -> list[Value]:
        # A GPU has the arithmetic to spare, and each barrier would cost it a launch.
        storing = platform() == "cpu"
        reads, work = self._reads(), collections.defaultdict[int, float](float)
        for eqn, numbers, outputs in self.operations:
            if not any(number in reads for number in outputs):
                continue
            inputs, name = [self.values[number] for number in numbers], eqn.primitive.name
            mapped = any(has_lanes for _, has_lanes in inputs)
            if mapped and name == "while":
                arrays = _loop(eqn, inputs, lanes)
            elif mapped:
                arrays = _mapped(eqn, inputs, lanes)
            else:
                arrays = eqn.primitive.bind(*(array for array, _ in inputs), **eqn.params)
                arrays = arrays if eqn.primitive.multiple_results else [arrays]
            cost = sum(work[number] for number in set(numbers)) + _COSTS.get(name, name not in _VIEWS)
            if name in _REDUCERS:
                cost *= eqn.invars[0].aval.size / eqn.outvars[0].aval.size
            for number, array in zip(outputs, arrays, strict=True):
                # XLA fuses a value into each of its readers, and so computes it anew in each.
                repeated = cost * (reads.get(number, 0) - 1) > _REPEATED_WORK or name in _STORED or cost > _MOST_WORK
                plain = name not in _VIEWS and not jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
                store = storing and mapped and repeated and plain
                self.values[number] = (lax.optimization_barrier(array) if store else array, mapped)
                work[number] = 0 if store or not mapped else cost
        return [self.values[number] for number in self.results]


def _loop(eqn: Any, inputs: list[Value], lanes: int) -> list[jax.Array]:
    """A `while` loop that runs until it has ended in every lane."""
    tested = eqn.params["cond_nconsts"]
    fixed = tested + eqn.params["body_nconsts"]

    def call(part: str, constants: list[Value], carry: list[jax.Array]) -> list[jax.Array]:
        closed = eqn.params[part]
        results = _Program(closed, constants + [(x, True) for x in carry]).evaluate(lanes)
        return [_spread(value, like.shape, lanes) for value, like in zip(results, closed.out_avals, strict=True)]

    def step(state: tuple) -> tuple:
        going, old = state
        new = call("body_jaxpr", inputs[tested:fixed], old)
        # A loop that was mapped over agents has a condition for each, along its leading axes.
        masks = (lax.broadcast_in_dim(going, a.shape, (*range(going.ndim - 1), a.ndim - 1)) for a in new)
        new = [lax.select(mask, a, b) for mask, a, b in zip(masks, new, old, strict=True)]
        return call("cond_jaxpr", inputs[:tested], new)[0], new

    start = [_spread(value, var.aval.shape, lanes) for value, var in zip(inputs[fixed:], eqn.outvars, strict=True)]
    return lax.while_loop(
        lambda state: jnp.any(state[0]), step, (call("cond_jaxpr", inputs[:tested], start)[0], start)
    )[1]


@eqx.filter_custom_jvp
def _over_lanes(arguments: tuple[Any, Any], *, function: Callable) -> Any:
    shared, each = arguments
    lanes = jax.tree.leaves(each)[0].shape[-1]
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), each)
    closed, result = jax.make_jaxpr(function, return_shape=True)(shared, one)
    if closed.effects:
        # Such as a user's `jax.debug.print`, on which no result depends.
        return jax.vmap(function, in_axes=(None, -1), out_axes=-1)(shared, each)
    inputs = [(x, False) for x in jax.tree.leaves(shared)] + [(x, True) for x in jax.tree.leaves(each)]
    shapes, structure = jax.tree.flatten(result)
    outputs = zip(_Program(closed, inputs).evaluate(lanes), shapes, strict=True)
    return jax.tree.unflatten(structure, [_spread(value, like.shape, lanes) for value, like in outputs])


@_over_lanes.def_jvp
def _over_lanes_jvp(primals: tuple, tangents: tuple, *, function: Callable) -> tuple:
    # Differentiate first and map second, because mapping inlines the function's own derivative rules.
    def pushed(shared: tuple, each: tuple) -> Any:
        return eqx.filter_jvp(function, (shared[0], each[0]), (shared[1], each[1]))[1]

    return over_lanes(function)(*primals[0]), over_lanes(pushed)(*zip(primals[0], tangents[0], strict=True))


def over_lanes(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`jax.vmap(function, in_axes=(None, -1), out_axes=-1)`, laid out for speed."""
    return lambda shared, each: _over_lanes((shared, each), function=function)


def jit_lanes(function: Callable, **options: Any) -> Callable:
    """`jax.jit` for a top-level function that uses `over_lanes`.

    Older CPU compilers drop the barriers before they fuse, which makes a step a hundred times slower, and
    fail on a barrier in a loop that is small enough to become one kernel.
    """
    on_cpu = {
        "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
        "xla_cpu_prefer_vector_width": 512,
    }

    return jit_with({"cpu": QUICK | on_cpu, "gpu": REPEATABLE}, function, **options)
