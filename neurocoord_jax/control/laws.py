"""The control laws. The default gains are the paper's."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from neurocoord_jax.control.contract import Command, Controller, Observation, gain
from neurocoord_jax.problem.arrays import each_times, norm, typical
from neurocoord_jax.problem.errors import augmented_error
from neurocoord_jax.problem.plants import inverse_gain


class Adaptive(Controller):
    """The law (10). Without a `network` it is the paper's no-NN policy.

        u = u_nn - (k2 + d1) e2 - d2 e2/‖e2‖,    e2 = ė1 + k1 e1,    ḋ1 = mu1 ‖e2‖²,    ḋ2 = mu2 ‖e2‖

    `d1` and `d2` start at `initial_d1` and `initial_d2`. A positive `boundary_layer` ε replaces `e2/‖e2‖`
    by `e2/max(‖e2‖, ε)`. Against wind-up, the adaptation sees `‖e2‖` less the `dead_zone`, and each of `d1`
    and `d2` decays at the rate `leakage`.
    """

    k1: Array = gain(0.1)
    k2: Array = gain(0.5)
    mu1: Array = gain(0.5)
    mu2: Array = gain(0.5)
    initial_d1: Array = gain(0.0, positive=False)
    initial_d2: Array = gain(0.0, positive=False)
    boundary_layer: Array = gain(0.0, positive=False)
    dead_zone: Array = gain(0.0, positive=False)
    leakage: Array = gain(0.0, positive=False)

    def weight(self, seen: Observation) -> Array | float:
        """The factor on the switching term and on its adaptation."""
        return 1.0

    def initial_state(self) -> dict[str, Array]:
        return {"d1": self.initial_d1, "d2": self.initial_d2}

    def command(self, seen: Observation, state: dict[str, Array]) -> Command:
        return Command(self.k2 + state["d1"], state["d2"] * self.weight(seen), self.k1, self.boundary_layer)

    def rate(self, seen: Observation, state: dict[str, Array], e: Array) -> dict[str, Array]:
        size = jax.nn.relu(norm(e) - self.dead_zone)
        growth = {"d1": self.mu1 * size**2, "d2": self.mu2 * self.weight(seen) * size}
        return {name: growth[name] - self.leakage * state[name] for name in growth}


def quadratic_growth(position: Array, velocity: Array) -> Array:
    return 1 + jnp.sum(velocity * velocity)


class GrowthAware(Adaptive):
    """The law (10) for plants that grow faster than linearly, with `ρ = growth(position, velocity)`:

    u = u_nn - (k2 + d1) e2 - d2 ρ e2/‖e2‖,    ḋ1 = mu1 ‖e2‖²,    ḋ2 = mu2 ρ ‖e2‖
    """

    growth: Callable[[Array, Array], Array] = eqx.field(static=True, default=quadratic_growth)

    @property
    def built_in(self) -> bool:
        return super().built_in and self.growth is quadratic_growth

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
        mass = inverse_gain(seen.plant, *here)[None]
        e2 = augmented_error(seen.e1, seen.e1_rate, self.k1)
        feedforward = each_times(mass, (seen.leader.acceleration - seen.plant.f(*here))[None])[0]
        if mass.ndim > 1:
            # The solver takes the mean of the matrix implicitly, and the rest explicitly.
            feedforward += typical(mass) * e2 - each_times(mass, e2[None])[0]
        return Command(linear=typical(mass)[0], slope=self.k1, feedforward=feedforward)


class Consensus(Controller):
    """The kernel paper's law for first-order agents, `u = -k ξ - μ̂(x)`.

    The `network` supplies `-μ̂`: see `KernelCompensation`. Without one there is no compensation.
    """

    orders: ClassVar[tuple[int, ...]] = (1,)

    k: Array = gain(20.0)

    def command(self, seen: Observation, state: None) -> Command:
        return Command(linear=self.k)


class ExactCompensation(Consensus):
    """The baseline that knows the plant: `u = -k ξ - g⁻¹ f(x)`."""

    privileged: ClassVar[bool] = True

    def command(self, seen: Observation, state: None) -> Command:
        assert seen.plant is not None
        here = (seen.position, seen.velocity, seen.t)
        drift = each_times(inverse_gain(seen.plant, *here)[None], seen.plant.f(*here)[None])[0]
        return Command(linear=self.k, feedforward=-drift)
