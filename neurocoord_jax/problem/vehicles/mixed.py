"""A team of several kinds of vehicle."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.arrays import each_times
from neurocoord_jax.problem.plants import Dynamics, Plant
from neurocoord_jax.problem.vehicles.contract import Vehicle, as_floats


class _PlantVehicle(Vehicle):
    """A plant, with the methods of a vehicle. Its state is its position and any velocity."""

    plant: Plant

    def initial_state(self, position: Array, velocity: Any) -> tuple[Array, Any]:
        return position, velocity

    def rate(self, state: tuple[Array, Any], u: Array, t: Array) -> tuple[Array, Any]:
        gain = jnp.asarray(self.plant.g(*state, t), float)
        highest = self.plant.f(*state, t) + each_times(gain[None], u[None])[0]
        return (highest, None) if state[1] is None else (state[1], highest)

    def position(self, state: tuple[Array, Any]) -> Array:
        return state[0]

    def velocity(self, state: tuple[Array, Any]) -> Array:
        return state[1]

    def response(self, state: tuple[Array, Any], force: Array) -> tuple[Array, Any]:
        zero = jnp.zeros(())
        return optax.tree.sub(self.rate(state, force, zero), self.rate(state, 0 * force, zero))


class Mixed(Vehicle):
    """A team in which each group of followers is of its own kind.

    The kinds must share their order and dimension. Every follower carries a state of each kind, of which only its own
    moves, so a step costs as much as that of all kinds together. A parameter is named `GROUP.NAME`, as in `2.mass`, and
    a list of its values has a row for every follower of the team.

    Args:
        groups: Pairs of a plant or a vehicle, and its followers (1 to N).

    Example:
        >>> import neurocoord_jax as nc
        >>> team = Mixed([(nc.Unicycle(), [1, 2]), (nc.PlanarVehicle(mass=2.0), [3])])
    """

    kinds: tuple[Dynamics, ...]
    group: Float[Array, ""]
    """Each follower's, from 0."""

    def __init__(self, groups: Sequence[tuple[Dynamics, Sequence[int]]]) -> None:
        members = sorted((follower, k) for k, (_, followers) in enumerate(groups) for follower in followers)
        listed = [follower for follower, _ in members]
        if not listed or listed != list(range(1, len(listed) + 1)):
            raise InputError(f"the groups of a mixed team must list each follower once, from 1, got {listed!s:.200}")
        self.kinds = tuple(kind for kind, _ in groups)
        self.group = np.array([k for _, k in members], float)  # type: ignore[assignment]
        if len({kind.order for kind in self.kinds}) > 1:
            raise InputError("the kinds of a mixed team must all have the same order")

    @property
    def order(self) -> int:  # type: ignore[override]
        return self.kinds[0].order

    @property
    def dimension(self) -> int | None:  # type: ignore[override]
        return next((kind.dimension for kind in self.kinds if kind.dimension), None)

    @property
    def built_in(self) -> bool:
        return all(kind.built_in for kind in self.kinds)

    @property
    def may_be_undefined(self) -> bool:
        return any(kind.may_be_undefined for kind in self.kinds)

    @property
    def is_steered_along_axes(self) -> bool:
        return all(kind.is_steered_along_axes for kind in self.kinds)

    def input_size(self, dimension: int) -> int:
        """A kind with a smaller input takes the first entries."""
        return max(kind.input_size(dimension) for kind in self.kinds)

    @property
    def positive(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"{k}.{name}" for k, kind in enumerate(self.kinds, 1) for name in kind.positive)

    @property
    def parameters(self) -> dict[str, Any]:
        return {f"{k}.{name}": x for k, kind in enumerate(self.kinds, 1) for name, x in kind.parameters.items()}

    def with_parameters(self, changes: Mapping[str, Any]) -> "Mixed":
        kinds = []
        for k, kind in enumerate(self.kinds, 1):
            own = {name.partition(".")[2]: x for name, x in changes.items() if name.startswith(f"{k}.")}
            kinds.append(kind.with_parameters(own))
        return eqx.tree_at(lambda team: team.kinds, self, tuple(kinds))

    def validated(self, followers: int, dimension: int) -> "Mixed":
        if len(self.group) != followers:
            raise InputError(f"the groups of the mixed team list {len(self.group)} of the {followers} followers")
        kinds = tuple(kind.validated(followers, dimension) for kind in self.kinds)
        return eqx.tree_at(lambda team: team.kinds, self, kinds)

    @property
    def _vehicles(self) -> list[Vehicle]:
        return [kind if isinstance(kind, Vehicle) else _PlantVehicle(kind) for kind in self.kinds]  # type: ignore[arg-type]

    def _own(self, state: tuple, read: Callable[[Vehicle, Any], Array]) -> Array:
        found = [read(vehicle, part) for vehicle, part in zip(self._vehicles, state, strict=True)]
        for k in range(1, len(found)):
            found[0] = jnp.where(self.group == k, found[k], found[0])
        return found[0]

    def _moving_own(self, state: tuple, rate: Callable[[Vehicle, Any], Any]) -> tuple:
        rates = [as_floats(rate(vehicle, part)) for vehicle, part in zip(self._vehicles, state, strict=True)]
        return tuple(optax.tree.where(self.group == k, x, optax.tree.zeros_like(x)) for k, x in enumerate(rates))

    def initial_state(self, position: Array, velocity: Any) -> tuple:
        return tuple(vehicle.initial_state(position, velocity) for vehicle in self._vehicles)

    def rate(self, state: tuple, u: Array, t: Array) -> tuple:
        dimension = len(self.position(state))
        return self._moving_own(state, lambda kind, part: kind.rate(part, u[: kind.input_size(dimension)], t))

    def response(self, state: tuple, force: Array) -> tuple:
        return self._moving_own(state, lambda kind, part: kind.response(part, force))

    def position(self, state: tuple) -> Array:
        return self._own(state, lambda kind, part: kind.position(part))

    def velocity(self, state: tuple) -> Array:
        return self._own(state, lambda kind, part: kind.velocity(part))

    def heading(self, state: tuple) -> Array:
        def angle(kind: Vehicle, part: Any) -> Array:
            heading = kind.heading(part)
            return jnp.asarray(jnp.nan if heading is None else heading)

        return self._own(state, angle)

    def faults_at(self, position: Array, velocity: Any, t: Array) -> dict[str, Array]:
        return {
            f"group {k + 1}'s {fault}": found & (self.group == k)
            for k, kind in enumerate(self.kinds)
            for fault, found in kind.faults_at(position, velocity, t).items()
        }
