"""The state between the ends of a step."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from neurocoord_jax.system.state import State


class Hermite(diffrax.AbstractLocalInterpolation):
    """The cubic through both ends of a step. diffrax's own holds a loop, which slows a batch down."""

    t0: Any  # type: ignore[misc]
    t1: Any  # type: ignore[misc]
    y0: State
    y1: State
    k0: State
    k1: State

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> State:
        if t1 is not None:
            return optax.tree.sub(self.evaluate(t1), self.evaluate(t0))
        h = self.t1 - self.t0
        s = (t0 - self.t0) / jnp.where(h == 0, 1, h)

        def cubic(y0: Array, y1: Array, k0: Array, k1: Array) -> Array:
            change = y1 - y0
            return y0 + s * (change + (1 - s) * ((1 - s) * (h * k0 - change) - s * (h * k1 - change)))

        return jax.tree.map(cubic, self.y0, self.y1, self.k0, self.k1)
