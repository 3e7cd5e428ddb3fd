"""JAX's random keys and its Philox generator, which draws the sampled mode's noise and lost packets.

A key is one scalar, whose operands are its data. Its generator's own JAX functions split it and draw from it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from neurocoord_jax.fusion.elementwise import entrywise
from neurocoord_jax.fusion.scalars import UINT32, Node, Program

Call = Callable[..., list[np.ndarray]]
"""Interprets a JAX function of arrays."""

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
"""Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011)."""


def _wrap(program: Program, call: Call, data: np.ndarray, *, impl: Any, **_: Any) -> list[np.ndarray]:
    rows = data.reshape(-1, *impl.key_shape)
    keys = [program.add(Node("key", UINT32, tuple(map(program.loaded, row.ravel().tolist())), impl)) for row in rows]
    return [np.reshape(keys, data.shape[: data.ndim - len(impl.key_shape)])]


def _for_each(program: Program, call: Call, keys: np.ndarray, method: Callable, *others: np.ndarray) -> np.ndarray:
    """`method(generator, data, *others)` for each key."""
    keys, *rest = np.broadcast_arrays(keys, *others)
    results = []
    for place in np.ndindex(keys.shape):
        key = program.nodes[keys[place]]
        data = np.reshape(key.operands, key.detail.key_shape)
        arguments = (data, *(np.asarray(other[place]) for other in rest))
        results += call(lambda *arrays, generator=key.detail: method(generator, *arrays), *arguments)
    return np.reshape(results, keys.shape + results[0].shape)


def _fold_in(program: Program, call: Call, keys: np.ndarray, messages: np.ndarray) -> list[np.ndarray]:
    data = _for_each(program, call, keys, lambda generator, key, message: generator.fold_in(key, message), messages)
    return _wrap(program, call, data, impl=program.nodes[keys.flat[0]].detail)


def _split(program: Program, call: Call, keys: np.ndarray, *, shape: tuple, **_: Any) -> list[np.ndarray]:
    data = _for_each(program, call, keys, lambda generator, key: generator.split(key, shape))
    return _wrap(program, call, data, impl=program.nodes[keys.flat[0]].detail)


def _bits(program: Program, call: Call, keys: np.ndarray, *, bit_width: int, shape: tuple, **_: Any) -> list:
    return [_for_each(program, call, keys, lambda generator, key: generator.random_bits(key, bit_width, shape))]


def _counts(program: Program, call: Call, *, shape: tuple, **_: Any) -> list[np.ndarray]:
    """The high and the low word of each entry's position."""
    low = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return [program.constant_array(words, UINT32) for words in (0 * low, low)]


def _philox(program: Program, call: Call, *words: np.ndarray) -> list[np.ndarray]:
    def combine(operation: str, a: Any, b: Any) -> np.ndarray:
        return entrywise(program, lambda program, a, b: program.apply(operation, a, b), a, b)

    key, counter = list(words[:2]), np.broadcast_arrays(*words)[2:]
    multipliers, steps = (program.constant_array(pair, UINT32) for pair in (_MULTIPLIERS, _KEY_STEPS))
    for _ in range(_ROUNDS):
        high = [combine("mul_hi", counter[2 * k], multipliers[k]) for k in (0, 1)]
        low = [combine("mul", counter[2 * k], multipliers[k]) for k in (0, 1)]
        mixed = [combine("xor", combine("xor", high[1 - k], counter[2 * k + 1]), key[k]) for k in (0, 1)]
        counter = (mixed[0], low[1], mixed[1], low[0])
        key = [combine("add", key[k], steps[k]) for k in (0, 1)]
    return list(counter)


PRIMITIVES: dict[str, Callable[..., list[np.ndarray]]] = {
    "random_wrap": _wrap,
    "random_fold_in": _fold_in,
    "random_split": _split,
    "random_bits": _bits,
    "iota_2x32_shape": _counts,
    "philox4x32": _philox,
}
