"""The stepper for vehicles and actuators, whose feedback cannot be solved implicitly: Bogacki and Shampine's method.

It takes its coefficients from diffrax, and unrolls the stages into the plain arithmetic that every back end can run.
"""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from neurocoord_jax.solvers.contract import GAMMA, Attempt, Start, Stepper
from neurocoord_jax.solvers.hermite import Hermite
from neurocoord_jax.solvers.tolerance import Tolerance
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.state import State, step_along

_TABLEAU = diffrax.Bosh3.tableau
_CAUTION = 4
"""The method's own estimate is far below those of the other steppers, at a like error in the result."""


def _combined(weights: Any, rates: list[State]) -> State:
    def leaf(*each: Array) -> Any:
        return sum(float(weight) * x for weight, x in zip(weights, each, strict=True) if weight)

    return jax.tree.map(leaf, *rates)


class ExplicitStepper(Stepper):
    def initial_memory(self, loop: ClosedLoop, y: State) -> None:
        """None: a sample or a break would void the last step's rate."""

    def attempt(self, loop: ClosedLoop, h: Array, start: Start, tolerance: Tolerance) -> Attempt:
        zero = jnp.zeros_like(h)
        rates = [loop.evaluate(zero, start.y).rate]
        for share, weights in zip(_TABLEAU.c, _TABLEAU.a_lower, strict=True):
            y = step_along(start.y, h, _combined(weights, rates))
            rate, u = loop.evaluate(float(share) * h, y)
            rates.append(rate)
        # The last stage is at the solution.
        curve = Hermite(zero, h, start.y, y, rates[0], rates[-1])
        error = optax.tree.scale(_CAUTION * h, _combined(_TABLEAU.b_error, rates))
        inner = loop.input(GAMMA * h, curve.evaluate(GAMMA * h))[0]
        failed = ~jnp.isfinite(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(error)))
        return Attempt(y, None, (inner, u), error, failed, curve.evaluate)
