"""The plant contract: the dynamics of one follower."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import values
from neurocoord_jax.problem.arrays import inverse


class Plant(eqx.Module):
    """One follower: `ẍ = f + g u`, or `ẋ = f + g u` where `order` is 1 and `velocity` is `None`.

    The fields are its parameters, and the methods see one agent's. In an instance, each parameter has a
    leading axis of followers.
    """

    order: ClassVar[int] = 2
    dimension: ClassVar[int | None] = None
    """The only dimension that the plant allows, if there is one."""
    positive: ClassVar[tuple[str, ...]] = ()
    """The parameters that must be positive."""

    @abc.abstractmethod
    def f(self, position: Array, velocity: Any, t: Array) -> Float[Array, " n"]:
        """The drift."""

    @abc.abstractmethod
    def g(self, position: Array, velocity: Any, t: Array) -> Array:
        """The input gain: a positive number, or a positive definite n x n matrix."""

    def shapes(self, dimension: int) -> dict[str, tuple[int, ...]]:
        """One agent's shape of each parameter that is not a single number."""
        return {}

    @property
    def built_in(self) -> bool:
        """Whether the plant ships with the package, so that its `g` is known to be positive definite."""
        return type(self).__module__ == "neurocoord_jax.problem.models"

    @property
    def parameters(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if not f.metadata.get("static")}

    def with_parameters(self, changes: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **changes)

    def validated(self, followers: int, dimension: int) -> Self:
        """This plant, checked, with each parameter at its full shape."""
        if self.order not in (1, 2):
            raise InputError(f"a plant's order must be 1 or 2, got {self.order}")
        if self.dimension not in (None, dimension):
            raise InputError(f"{type(self).__name__} has dimension {self.dimension}, and the scenario has {dimension}")
        shapes = self.shapes(dimension)
        full = {
            name: values.fit(
                f"agents.{name}", value, (followers, *shapes.get(name, ())), positive=name in self.positive
            )
            for name, value in self.parameters.items()
        }
        plant = self.with_parameters(full)
        one = jax.tree.map(lambda x: values.like(*x.shape[1:]), plant, is_leaf=values.is_random)
        x, t = values.like(dimension), values.like()
        here = (x, x if self.order == 2 else None, t)
        values.check_returns("the plant's f", [(dimension,)], type(self).f, one, *here)
        values.check_returns("the plant's g", [(), (dimension, dimension)], type(self).g, one, *here)
        return plant


class FunctionPlant(Plant):
    """A plant from plain functions `f(position, velocity, t, **parameters)` and `g(...)` of one agent.

    `shapes` gives one agent's shape of each parameter that is not a single number.
    """

    values: dict[str, Any]
    drift: Callable[..., Array] = eqx.field(static=True)
    gain: Callable[..., Array] = eqx.field(static=True)
    order: int = eqx.field(static=True)  # type: ignore[misc]
    given_shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)

    def __init__(
        self,
        f: Callable[..., Array],
        g: Callable[..., Array],
        *,
        order: int = 2,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
        **parameters: Any,
    ) -> None:
        self.drift, self.gain, self.order = f, g, order
        self.values = {name: values.numbers(value) for name, value in parameters.items()}
        self.given_shapes = tuple((name, tuple(shape)) for name, shape in (shapes or {}).items())

    def f(self, position: Array, velocity: Any, t: Array) -> Array:
        return self.drift(position, velocity, t, **self.values)

    def g(self, position: Array, velocity: Any, t: Array) -> Array:
        return self.gain(position, velocity, t, **self.values)

    def shapes(self, dimension: int) -> dict[str, tuple[int, ...]]:
        return dict(self.given_shapes)

    @property
    def parameters(self) -> dict[str, Any]:
        return self.values

    def with_parameters(self, changes: Mapping[str, Any]) -> "FunctionPlant":
        shapes = dict(self.given_shapes)
        return FunctionPlant(self.drift, self.gain, order=self.order, shapes=shapes, **{**self.values, **changes})


def inverse_gain(plant: Plant, position: Array, velocity: Any, t: Array) -> Array:
    """One agent's mass `g⁻¹`, a number or a matrix. NaN where `g` is not positive definite."""
    return mass_of(plant.g(position, velocity, t))


def mass_of(g: Array) -> Array:
    """`g⁻¹`, or NaN where `g` is not positive definite."""
    g = jnp.asarray(g, float)
    if g.ndim == 0:
        return jnp.where(g > 0, 1 / g, jnp.nan)
    rest, definite = g + g.T, jnp.array(True)
    for _ in range(len(g)):
        definite &= rest[0, 0] > 0
        rest = rest[1:, 1:] - rest[1:, :1] * rest[:1, 1:] / rest[0, 0]
    return jnp.where(definite, inverse(g), jnp.nan)
