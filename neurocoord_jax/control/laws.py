"""The control laws. The default gains are the paper's."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from neurocoord_jax.control.contract import Command, Controller, Observation, gain
from neurocoord_jax.problem.values import norm


class Adaptive(Controller):
    """The law (10). Without a `network` it is the paper's no-NN policy.

        u = u_nn - (k2 + d1) e2 - d2 e2/‖e2‖,    e2 = ė1 + k1 e1,    ḋ1 = mu1 ‖e2‖²,    ḋ2 = mu2 ‖e2‖

    `d1` and `d2` start at `initial_d1` and `initial_d2`. A positive `boundary_layer` ε replaces `e2/‖e2‖`
    by `e2/max(‖e2‖, ε)`.
    """

    k1: Array = gain(0.1)
    k2: Array = gain(0.5)
    mu1: Array = gain(0.5)
    mu2: Array = gain(0.5)
    initial_d1: Array = gain(0.0, positive=False)
    initial_d2: Array = gain(0.0, positive=False)
    boundary_layer: Array = gain(0.0, positive=False)

    def weight(self, seen: Observation) -> Array | float:
        """The factor on the switching term and on its adaptation."""
        return 1.0

    def initial_state(self) -> dict[str, Array]:
        return {"d1": self.initial_d1, "d2": self.initial_d2}

    def command(self, seen: Observation, state: dict[str, Array]) -> Command:
        return Command(self.k2 + state["d1"], state["d2"] * self.weight(seen), self.k1, self.boundary_layer)

    def rate(self, seen: Observation, state: dict[str, Array], e: Array) -> dict[str, Array]:
        return {"d1": self.mu1 * jnp.sum(e * e), "d2": self.mu2 * self.weight(seen) * norm(e)}


def quadratic_growth(position: Array, velocity: Array) -> Array:
    return 1 + jnp.sum(velocity * velocity)


class GrowthAware(Adaptive):
    """The law (10) for plants that grow faster than linearly, with `ρ = growth(position, velocity)`:

    u = u_nn - (k2 + d1) e2 - d2 ρ e2/‖e2‖,    ḋ1 = mu1 ‖e2‖²,    ḋ2 = mu2 ρ ‖e2‖
    """

    growth: Callable[[Array, Array], Array] = eqx.field(static=True, default=quadratic_growth)

    def weight(self, seen: Observation) -> Array:
        return self.growth(seen.position, seen.velocity)


class NonAdaptive(Controller):
    """The paper's non-adaptive policy, `u = u_nn - k2 e2`."""

    k1: Array = gain(0.1)
    k2: Array = gain(0.5)

    def command(self, seen: Observation, state: None) -> Command:
        return Command(linear=self.k2, slope=self.k1)


class Expert(Controller):
    """The law that makes the training data in Appendix B: `u = g⁻¹(u0 - e2 - f)`. It knows the plant."""

    privileged: ClassVar[bool] = True

    k1: Array = gain(0.1)

    def command(self, seen: Observation, state: None) -> Command:
        assert seen.plant is not None and seen.leader is not None
        here = (seen.position, seen.velocity, seen.t)
        mass = 1 / seen.plant.g(*here)
        feedforward = mass * (seen.leader.acceleration - seen.plant.f(*here))
        return Command(linear=mass, slope=self.k1, feedforward=feedforward)
