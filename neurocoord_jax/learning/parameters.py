"""The numbers that tuning moves, as one vector of coordinates without units. The start is at 0."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.networks import Network
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.learning.objective import typical_size
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.problem.values import is_random

Point = Float[np.ndarray, " coordinates"]
Ranges = Mapping[str, tuple[float, float]]

_REACH = np.log(1e4)
"""By default a positive number stays within a factor of 10,000 of its start."""
_AT_BOUND = 0.05
_ROUNDING = 1e-5
"""A result at an end of its range may lie this far beyond it, and must still serve as a start."""
_WEIGHT_UNIT = 0.01
"""A change of the network's weights that counts like an e-fold of a gain."""


def _place_names(count: int) -> list[str]:
    return ["formation.places"] if count == 1 else [f"formation.{k + 1}.places" for k in range(count)]


def design_values(template: Instance) -> dict[str, Any]:
    """The plant's parameters, the formations' places and the settings of avoidance, by their keys in a scenario."""
    places = [formation.places for formation in template.formations]
    agents = {f"agents.{name}": value for name, value in template.agents.parameters.items()}
    avoidance = {}
    if template.safety is not None and template.safety.avoid:
        settings = {name: getattr(template.safety, name) for name in ("range", "rate", "margin", "detour")}
        avoidance = {f"safety.{name}": value for name, value in settings.items() if value is not None}
    return agents | avoidance | dict(zip(_place_names(len(places)), places, strict=True))


def with_design(whole: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an instance or a scenario that hold `design_values`, with those that are given."""
    changes = {name.removeprefix("agents."): value for name, value in values.items() if name.startswith("agents.")}
    formations = tuple(
        dataclasses.replace(formation, places=values[name]) if name in values else formation
        for name, formation in zip(_place_names(len(whole.formations)), whole.formations, strict=True)
    )
    settings = {name.removeprefix("safety."): value for name, value in values.items() if name.startswith("safety.")}
    return {
        "agents": whole.agents.with_parameters(changes) if changes else whole.agents,
        "formations": formations,
        "safety": dataclasses.replace(whole.safety, **settings) if settings else whole.safety,
    }


def is_gain(name: str) -> bool:
    return "." not in name


def with_varied(instance: Instance, varied: Mapping[str, Array]) -> tuple[Instance, dict[str, Array]]:
    """One run's instance and gains, given `Space.varied`."""
    gains = {name: jnp.exp(value) for name, value in varied.items() if is_gain(name)}
    return dataclasses.replace(instance, **with_design(instance, varied)), gains


class Parameter(NamedTuple):
    """A tuned array: `start · exp(x)` if it has no `unit`, and otherwise `start + unit · x`."""

    start: np.ndarray
    unit: float | None
    shape: tuple[int, ...]
    """In an instance. `start` lacks the axis of followers if they share one value."""

    def value(self, x: Any) -> Any:
        return self.start * np.exp(x) if self.unit is None else self.start + self.unit * x

    def coordinates(self, value: float) -> np.ndarray:
        return np.log(value / self.start) if self.unit is None else (value - self.start) / self.unit


def _gain(name: str, value: Any, followers: int, per_agent: bool) -> Parameter:
    start = np.broadcast_to(np.asarray(value, np.float64), (followers,) if per_agent else np.shape(value))
    if start.min() <= 0:
        raise InputError(f"{name} is 0, and gains are tuned by factors: give it a positive value to start from")
    return Parameter(start, None, start.shape)


def _design(name: str, value: Any, per_agent: bool) -> Parameter:
    if any(map(is_random, jax.tree.leaves(value, is_leaf=is_random))):
        raise InputError(f"{name} is drawn at random, so it cannot be tuned: give it a value to start from")
    full = np.asarray(value, np.float64)
    of_plant = name.startswith("agents.")
    shared = of_plant and not per_agent and np.all(full == full[:1])
    unit = None if not name.endswith(".places") and full.min() > 0 else typical_size(full) / 2
    return Parameter(full[0] if shared else full, unit, full.shape)


def _range(name: str, parameter: Parameter, ends: tuple[float, float] | None) -> tuple[np.ndarray, np.ndarray]:
    if ends is None:
        return np.full(parameter.start.size, -_REACH), np.full(parameter.start.size, _REACH)
    if np.shape(ends) != (2,) or np.asarray(ends).dtype.kind not in "if" or not -np.inf < ends[0] < ends[1] < np.inf:
        raise InputError(f"the range of {name} must be two rising numbers, got {ends!r:.60}")
    if parameter.unit is None and ends[0] <= 0:
        raise InputError(f"{name} is tuned by factors, so its range must be positive, got {ends[0]:g}")
    low, high = (np.ravel(parameter.coordinates(end)) for end in ends)
    if low.max() > _ROUNDING or high.min() < -_ROUNDING:
        raise InputError(f"{name} starts at {parameter.start.tolist()}, outside its range {ends[0]:g} to {ends[1]:g}")
    return np.minimum(low, 0), np.maximum(high, 0)


class Space:
    """The tuned parameters in order, and then the network's weights if those are tuned.

    Args:
        names: Gains, `"network"`, or keys of `design_values`. By default, all gains that must be positive.
        per_agent: Give each follower its own values. Those that already differ by follower stay so.
        ranges: The least and the most that a parameter may become.
    """

    def __init__(
        self,
        scenario: Scenario,
        controller: Controller,
        names: Sequence[str] | None = None,
        per_agent: bool = False,
        ranges: Ranges | None = None,
    ) -> None:
        self.scenario, self.controller = scenario, controller
        self.names = chosen_names(scenario, controller, names)
        design = design_values(scenario.template)
        self.parameters = {
            name: _gain(name, controller.gains[name], scenario.followers, per_agent)
            if is_gain(name)
            else _design(name, design[name], per_agent)
            for name in self.names
            if name != "network"
        }
        edges = np.cumsum([0, *(parameter.start.size for parameter in self.parameters.values())])
        self.slices = {name: slice(*edges[k : k + 2]) for k, name in enumerate(self.parameters)}
        self.network = controller.network if isinstance(controller.network, Network) else None
        if "network" not in self.names:
            self.network = None
        elif self.network is None:
            raise InputError("the controller has no neural network to tune")
        self._weights, self._unravel = ravel_pytree({} if self.network is None else self.network.variables["params"])
        self.weights = slice(int(edges[-1]), None)
        self.size = int(edges[-1]) + self._weights.size
        self.low, self.high = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        for name in (ranges or {}).keys() - self.parameters.keys():
            raise unknown("tuned parameter to give a range", name, self.parameters)
        for name, where in self.slices.items():
            self.low[where], self.high[where] = _range(name, self.parameters[name], (ranges or {}).get(name))

    def values(self, x: Point) -> dict[str, np.ndarray]:
        """Each parameter's value, by name."""
        return {name: p.value(x[self.slices[name]].reshape(p.start.shape)) for name, p in self.parameters.items()}

    def varied(self, x: Point) -> dict[str, np.ndarray]:
        """What a run takes: the logarithms of the gains, and the other values at their full shapes."""
        return {
            name: np.log(value) if is_gain(name) else np.broadcast_to(value, self.parameters[name].shape)
            for name, value in self.values(x).items()
        }

    def network_at(self, x: Point) -> Network | None:
        """The tuned network, if there is one. Its batch-norm statistics stay as they are."""
        if self.network is None:
            return None
        weights = self._unflatten(
            np.asarray(self._weights) + _WEIGHT_UNIT * x[self.weights].astype(self._weights.dtype)
        )
        return dataclasses.replace(self.network, variables={**self.network.variables, "params": weights})

    @functools.cached_property
    def _unflatten(self) -> Any:
        return jax.jit(self._unravel)

    def gradient(self, x: Point, by_varied: Mapping[str, Array], by_network: Network | None) -> Point:
        """A gradient by the coordinates, given that by `varied` and by the network."""
        parts = []
        for name, value in self.values(x).items():
            parameter, slope = self.parameters[name], np.asarray(by_varied[name], np.float64)
            slope = slope if slope.shape == value.shape else slope.sum(axis=0)
            parts.append(slope if is_gain(name) else slope * (parameter.unit or value))
        if by_network is not None:
            parts += [_WEIGHT_UNIT * np.asarray(leaf) for leaf in jax.tree.leaves(by_network.variables["params"])]
        return np.concatenate([np.ravel(part) for part in parts])

    def shared_directions(self) -> Float[np.ndarray, "directions coordinates"]:
        """For each positive parameter, the direction that multiplies all its entries by one factor."""
        scaled = [name for name, parameter in self.parameters.items() if parameter.unit is None]
        directions = np.zeros((len(scaled), self.size))
        for row, name in zip(directions, scaled, strict=True):
            row[self.slices[name]] = 1
        return directions

    def at_bounds(self, x: Point) -> tuple[str, ...]:
        """The parameters with an entry at an end of its range."""
        room = np.minimum(x - self.low, self.high - x)
        near = room < np.minimum(_AT_BOUND, _AT_BOUND * (self.high - self.low))
        return tuple(name for name, where in self.slices.items() if near[where].any())

    def result(self, x: Point) -> tuple[Scenario, Controller]:
        """The scenario and the controller at a point."""
        values = self.values(x)
        changes: dict[str, Any] = {name: value for name, value in values.items() if is_gain(name)}
        if self.network is not None:
            changes["network"] = jax.tree.map(jnp.asarray, self.network_at(x))
        design = {name: value for name, value in self.varied(x).items() if not is_gain(name)}
        try:
            scenario = self.scenario.replace(**with_design(self.scenario, design)) if design else self.scenario
        except InputError as error:
            raise InputError(f"the tuned scenario is not valid: {error}. Rule that out by a limit or a range") from None
        return scenario, self.controller.replace(**changes)


def chosen_names(scenario: Scenario, controller: Controller, names: Sequence[str] | None) -> tuple[str, ...]:
    """What to tune, each once. `"gains"` stands for all gains that must be positive."""
    positive = [name for name, must_be in controller.gain_fields().items() if must_be]
    known = {name.lower(): name for name in (*controller.gains, "network", *design_values(scenario.template))}
    chosen = []
    for given in ["gains"] if names is None else [names] if isinstance(names, str) else names:
        name = given if given in known.values() else known.get(given.lower().removeprefix("controller."))
        if name is None and given != "gains":
            raise unknown("thing to tune", given, ["gains", *known.values()])
        chosen += positive if name is None else [name]
    if not chosen:
        raise InputError("there is nothing to tune: name a gain, or declare one with neurocoord_jax.gain")
    return tuple(sorted(dict.fromkeys(chosen), key="network".__eq__))
