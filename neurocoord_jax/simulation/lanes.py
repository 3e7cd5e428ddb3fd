"""`vmap`, with the mapped axis kept last in every intermediate array.

`jax.vmap` moves the mapped axis to the front, so a step's kernels loop over arrays of shape (lanes, 5, 3),
whose short inner axes defeat SIMD. Here the same function is traced once and mapped one operation at a time,
so that its kernels run over (5, 3, lanes). Operations without a rule of their own go through `jax.vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

import os
_SHORT = int(os.environ.get("SHORT", 12))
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
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

Value = tuple[Any, bool]
"""An array, and whether it has a last axis of lanes."""


def _spread(value: Value, shape: Sequence[int], lanes: int) -> jax.Array:
    x, mapped = value
    rank = jnp.ndim(x) - mapped
    return lax.broadcast_in_dim(x, (*shape, lanes), (*range(rank), *[len(shape)] * mapped))


def _mapped(eqn: Any, inputs: list[Value], lanes: int) -> list[jax.Array]:
    """One operation, of which at least one input has lanes."""
    name, params, x = eqn.primitive.name, eqn.params, inputs[0][0]
    bind = functools.partial(eqn.primitive.bind, **params)
    shape = eqn.outvars[0].aval.shape if eqn.outvars else ()
    if name in _ELEMENTWISE:
        return [bind(*(_spread(value, shape, lanes) for value in inputs))]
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
    axes = [jnp.ndim(array) - 1 if mapped else None for array, mapped in inputs]
    outputs = jax.vmap(bind, in_axes=tuple(axes), out_axes=-1)(*(array for array, _ in inputs))
    return outputs if eqn.primitive.multiple_results else [outputs]


def _evaluate(closed: Any, arguments: list[Value], lanes: int) -> list[Value]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {var: (const, False) for var, const in zip(jaxpr.constvars, closed.consts, strict=True)}

    def read(var: Any) -> Value:
        return (jnp.asarray(var.val, var.aval.dtype), False) if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        inputs = [read(var) for var in eqn.invars]
        if eqn.primitive.name in _CALLS:
            outputs = _evaluate(eqn.params[_CALLS[eqn.primitive.name]], inputs, lanes)
        elif any(mapped for _, mapped in inputs):
            outputs = [(array, True) for array in _mapped(eqn, inputs, lanes)]
        else:
            arrays = eqn.primitive.bind(*(array for array, _ in inputs), **eqn.params)
            outputs = [(array, False) for array in (arrays if eqn.primitive.multiple_results else [arrays])]
        known.update(zip(eqn.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


@eqx.filter_custom_jvp
def _over_lanes(arguments: tuple[Any, Any], *, function: Callable) -> Any:
    shared, each = arguments
    lanes = jax.tree.leaves(each)[0].shape[-1]
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), each)
    closed, result = jax.make_jaxpr(function, return_shape=True)(shared, one)
    inputs = [(x, False) for x in jax.tree.leaves(shared)] + [(x, True) for x in jax.tree.leaves(each)]
    shapes, structure = jax.tree.flatten(result)
    outputs = zip(_evaluate(closed, inputs, lanes), shapes, strict=True)
    return structure.unflatten([_spread(value, like.shape, lanes) for value, like in outputs])


@_over_lanes.def_jvp
def _over_lanes_jvp(primals: tuple, tangents: tuple, *, function: Callable) -> tuple:
    # Differentiate first and map second, because mapping inlines the function's own derivative rules.
    def pushed(shared: tuple, each: tuple) -> tuple:
        return eqx.filter_jvp(function, (shared[0], each[0]), (shared[1], each[1]))

    return over_lanes(pushed)(*zip(primals[0], tangents[0], strict=True))


def over_lanes(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`jax.vmap(function, in_axes=(None, -1), out_axes=-1)`, laid out for speed."""
    return lambda shared, each: _over_lanes((shared, each), function=function)
