"""How runs lie in memory: a table of unsigned words, with one row a run and one word a number."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt

PACKET = 8
"""Neighbouring words that a lane reads or writes at once."""


def word_type() -> np.dtype:
    """As wide as JAX's widest numbers now are."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.uint64))


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the entries of one run's pytree lie in its row."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: Any) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))

    @property
    def tree(self) -> Any:
        """The pytree, with shapes and types in place of arrays."""
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def offsets(self) -> list[int]:
        """The first word of each leaf, and then the number of words in use."""
        return [0, *itertools.accumulate(leaf.size for leaf in self.leaves)]

    @property
    def width(self) -> int:
        """The words in a row: a whole number of packets, unless there is only one."""
        return 1 if self.offsets[-1] == 1 else max(1, math.ceil(self.offsets[-1] / PACKET)) * PACKET

    def pack(self, tree: Any) -> UInt[Array, " width"]:
        """One run's row."""
        words = [jnp.zeros(self.width - self.offsets[-1], word_type())]
        for leaf in jax.tree.leaves(tree):
            bits = leaf if leaf.dtype == bool else jax.lax.bitcast_convert_type(leaf, _unsigned(leaf.dtype))
            words.insert(-1, bits.astype(word_type()).ravel())
        return jnp.concatenate(words)

    def view(self, words: np.ndarray) -> Any:
        """The pytree of a flat table on the host, with a leading axis of rows."""
        rows = words.reshape(-1, self.width)
        leaves = [
            rows[:, first : first + like.size]
            .astype(_unsigned(like.dtype))
            .view(like.dtype)
            .reshape(len(rows), *like.shape)
            for like, first in zip(self.leaves, self.offsets, strict=False)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def unpack(self, rows: UInt[Array, "*rows width"]) -> Any:
        """The pytree of these rows, with their leading axes."""
        leaves = []
        for like, first in zip(self.leaves, self.offsets, strict=False):
            bits = rows[..., first : first + like.size].reshape(rows.shape[:-1] + like.shape)
            if like.dtype == bool:
                leaves.append(bits != 0)
            else:
                leaves.append(jax.lax.bitcast_convert_type(bits.astype(_unsigned(like.dtype)), like.dtype))
        return jax.tree.unflatten(self.structure, leaves)
