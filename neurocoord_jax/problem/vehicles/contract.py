"""The vehicle contract: any state, driven by any input, seen through a position."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import values
from neurocoord_jax.problem.arrays import norm
from neurocoord_jax.problem.plants import Dynamics, Plant
from neurocoord_jax.problem.rows import fit_rows
from neurocoord_jax.problem.tracing import check_same_shapes, shapes_of


class Vehicle(Dynamics):
    """One follower with a state of its own: `ṡ = rate(s, u, t)`, at the place `position(s)`.

    The formation is of positions. With `order = 2`, the input does not move the position at once, and laws also see
    the `velocity`. With `order = 1` they see the position alone. The fields are the vehicle's parameters.

    Example:
        A cart whose motor takes a while to build up its force:

        >>> import jax, jax.numpy as jnp
        >>> class Cart(Vehicle):
        ...     lag: jax.Array = 0.2
        ...
        ...     def initial_state(self, position, velocity):
        ...         return {"x": position, "v": velocity, "force": jnp.zeros_like(position)}
        ...
        ...     def rate(self, state, u, t):
        ...         return {"x": state["v"], "v": state["force"], "force": (u - state["force"]) / self.lag}
        ...
        ...     def position(self, state):
        ...         return state["x"]
        ...
        ...     def velocity(self, state):
        ...         return state["v"]
    """

    inputs: ClassVar[int | None] = None
    """The size of the input, if it is not one entry along each axis of the position."""

    @abc.abstractmethod
    def initial_state(self, position: Float[Array, " n"], velocity: Any) -> Any:
        """The state, any pytree of arrays, that the scenario's start stands for."""

    @abc.abstractmethod
    def rate(self, state: Any, u: Float[Array, " m"], t: Float[Array, ""]) -> Any:
        """The time derivative of the state."""

    @abc.abstractmethod
    def position(self, state: Any) -> Float[Array, " n"]: ...

    def velocity(self, state: Any) -> Float[Array, " n"]:
        """The time derivative of the position. Needed where `order` is 2."""
        raise InputError(f"{type(self).__name__} has order 2, so it needs a method velocity(state); or set order = 1")

    def heading(self, state: Any) -> Float[Array, ""] | None:
        """The angle from the first axis to the vehicle's nose, for pictures."""
        return None

    def response(self, state: Any, force: Float[Array, " n"]) -> Any:
        """What an outside force adds to the rate. Needed only in a scenario with forces."""
        raise InputError(f"the scenario has forces, so {type(self).__name__} needs a method response(state, force)")

    def approximation(self) -> Plant | None:
        """The plant that the vehicle would be with a perfect inner loop. Networks are trained on it."""
        return None

    def input_size(self, dimension: int) -> int:
        return self.inputs or dimension

    @property
    def is_steered_along_axes(self) -> bool:
        return self.inputs is None

    def _fit(self, name: str, value: Any, shape: tuple[int, ...], positive: bool) -> Any:
        """One agent's vector or matrix stands for every follower's."""
        return fit_rows(name, value, shape, positive=positive)

    def rate_of_output(self, state: Any, rate: Any, order: int) -> Float[Array, " n"]:
        """The position's first or second derivative."""
        return jax.jvp(self.position if order == 1 else self.velocity, (state,), (as_floats(rate),))[1]

    def check_methods(self, dimension: int) -> None:
        name, x = type(self).__name__, values.like(dimension)
        velocity = x if self.order == 2 else None
        state = shapes_of(f"{name}.initial_state", initial_state_of, self, x, velocity)
        u = values.like(self.input_size(dimension))
        rate = shapes_of(f"{name}.rate", type(self).rate, self, state, u, values.like())
        check_same_shapes(f"{name}.rate", rate, state, "its state has")
        for method in ("position", "velocity")[: self.order]:
            values.check_returns(f"{name}.{method}", [(dimension,)], getattr(type(self), method), self, state)

    def faults_at(self, position: Array, velocity: Any, t: Array) -> dict[str, Array]:
        state = initial_state_of(self, position, velocity)
        u = jnp.linspace(0.3, 0.7, self.input_size(len(position)))
        rate = as_floats(self.rate(state, 0 * u, t))
        faults = {"rate is not finite": ~jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(rate))))}
        if self.order == 2:
            # Away from the start, where both may be 0.
            state = jax.tree.map(lambda x: 1.1 * x + 0.1, state)
            stated, found = self.velocity(state), self.rate_of_output(state, self.rate(state, u, t + 1), 1)
            wrong = norm(found - stated) > 1e-3 * (norm(found) + norm(stated))
            faults["velocity is not the rate of its position (if the input moves it at once, set order = 1)"] = wrong
        return faults


def as_floats(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), tree)


def initial_state_of(vehicle: Vehicle, position: Array, velocity: Any) -> Any:
    return as_floats(vehicle.initial_state(position, velocity))
