"""Plants: the dynamics of one follower."""

import abc
import dataclasses
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.problem import values
from neurocoord_jax.problem.values import numbers


class Plant(eqx.Module):
    """One follower: `ẍ = f + g u`, or `ẋ = f + g u` where `order` is 1 and `velocity` is `None`.

    The methods see one agent's parameters. In an instance, each parameter has a leading axis of followers.
    """

    order: ClassVar[int] = 2
    positive: ClassVar[tuple[str, ...]] = ()
    """The parameters that must be positive."""

    @abc.abstractmethod
    def f(self, position: Array, velocity: Array, t: Array) -> Float[Array, " n"]:
        """The drift."""

    @abc.abstractmethod
    def g(self, position: Array, velocity: Array, t: Array) -> Float[Array, ""]:
        """The input gain, a positive number."""

    def shapes(self, dimension: int) -> dict[str, tuple[int, ...]]:
        """One agent's shape of each parameter that is not a single number."""
        return {}

    def fitted(self, followers: int, dimension: int) -> Self:
        """This plant, checked, with each parameter at its full shape."""
        shapes = self.shapes(dimension)
        names = [field.name for field in dataclasses.fields(self) if not field.metadata.get("static")]
        full = {
            name: values.fit(
                f"agents.{name}",
                getattr(self, name),
                (followers, *shapes.get(name, ())),
                positive=name in self.positive,
            )
            for name in names
        }
        return dataclasses.replace(self, **full)


class Aerial(Plant):
    """The plant of Appendix B: `m ẍ = gravity + A sin(η t + φ) + F y(ẋ) + u`, in any dimension n.

    Gravity is 1 along the last axis. `y` holds the squares of the velocity's entries, then their products
    in pairs: `v1², v2², v3², v1 v2, v1 v3, v2 v3` for n = 3.
    """

    positive: ClassVar[tuple[str, ...]] = ("mass",)

    mass: Float[Array, ""] = eqx.field(converter=numbers)
    amplitude: Float[Array, " n"] = eqx.field(converter=numbers, default=0.0)
    frequency: Float[Array, " n"] = eqx.field(converter=numbers, default=0.0)
    phase: Float[Array, " n"] = eqx.field(converter=numbers, default=0.0)
    quadratic: Float[Array, "n n*(n+1)/2"] = eqx.field(converter=numbers, default=0.0)

    def f(self, position: Array, velocity: Array, t: Array) -> Array:
        axes = range(len(velocity))
        pairs = [(i, i) for i in axes] + [(i, j) for i in axes for j in axes if i < j]
        force = jnp.asarray([i == axes[-1] for i in axes], float)
        force += self.amplitude * jnp.sin(self.frequency * t + self.phase)
        for column, (i, j) in enumerate(pairs):
            force += self.quadratic[:, column] * (velocity[i] * velocity[j])
        return force / self.mass

    def g(self, position: Array, velocity: Array, t: Array) -> Array:
        return 1 / self.mass

    def shapes(self, dimension: int) -> dict[str, tuple[int, ...]]:
        vectors = dict.fromkeys(("amplitude", "frequency", "phase"), (dimension,))
        return {**vectors, "quadratic": (dimension, dimension * (dimension + 1) // 2)}
