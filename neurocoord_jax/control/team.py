"""Mapping a law, written for one agent, over a team."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from neurocoord_jax.control import avoidance
from neurocoord_jax.control.contract import Command, Controller, Observation
from neurocoord_jax.problem.arrays import as_level, norm, select_rows
from neurocoord_jax.problem.errors import augmented_error
from neurocoord_jax.problem.safety import Safety


def each_agent(controller: Controller, size: int, method: Callable, *arguments: Any) -> Any:
    """`method(law, *arguments)` for each agent, whose law holds its own gains."""

    def one(gains: dict[str, Array], *arguments: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), method(controller.with_gains(gains), *arguments))

    gains = {name: jnp.broadcast_to(value, (size,)) for name, value in controller.gains.items()}
    return jax.vmap(one, axis_size=size)(gains, *arguments)


def initial_states(controller: Controller, size: int, seen: Observation | None) -> Any:
    """`seen` is needed only by a law that looks at its start."""
    return each_agent(controller, size, lambda law, seen: law.start(seen), seen)


def messages(controller: Controller, seen: Observation, states: Any) -> Any:
    return each_agent(controller, len(seen.t), lambda law, *now: law.message(*now), seen, states)


def triggers(controller: Controller, seen: Observation, states: Any) -> Float[Array, " N"]:
    """Positive for the agents that are due to jump."""
    return each_agent(controller, len(seen.t), lambda law, *now: as_level(law.trigger(*now)), seen, states)


def jumped(controller: Controller, seen: Observation, states: Any, due: Bool[Array, " N"]) -> Any:
    """The states, after the jumps of the agents that are `due`."""
    return select_rows(due, each_agent(controller, len(due), lambda law, *now: law.jump(*now), seen, states), states)


def compensation(controller: Controller, seen: Observation) -> Float[Array, "N n"]:
    return jnp.zeros_like(seen.position) if controller.network is None else controller.network(seen)


def command_of(law: Controller, seen: Observation, state: Any) -> Command:
    command = law.command(seen, state)
    shape = jnp.shape(command.feedforward) or seen.position.shape
    return command._replace(feedforward=jnp.broadcast_to(command.feedforward, shape))


def rate_of(law: Controller, seen: Observation, state: Any, e: Array) -> Any:
    return law.rate(seen, state, e)


def commands(controller: Controller, seen: Observation, states: Any, ask: Callable = command_of) -> Any:
    """Every agent's `Command`, with the network's output added to the feedforward."""
    command = each_agent(controller, len(seen.position), ask, seen, states)
    if controller.network is None:
        return command
    return command._replace(feedforward=command.feedforward + compensation(controller, seen))


def surface(seen: Observation, command: Any) -> Float[Array, "N n"]:
    """The `e` of a `Command`."""
    e = seen.e1 if seen.e1_rate is None else augmented_error(seen.e1, seen.e1_rate, command.slope[:, None])
    return e if command.shift is None else e - command.shift


def feedback_force(command: Any, e: Array) -> Float[Array, "N n"]:
    """The terms in `e` as the paper prints them, with `e/‖e‖ = 0` at `e = 0`."""
    size = jnp.maximum(norm(e, axis=1), command.layer)
    linear = command.linear
    if command.wall is not None:
        room = 1 - jnp.sum(e * e, axis=1) / command.wall**2
        linear = jnp.where(room > 0, linear / room, jnp.nan)
    return (linear + jnp.where(size > 0, command.switching / jnp.where(size > 0, size, 1), 0))[:, None] * e


class Shaping(NamedTuple):
    """What comes between a team's commands and its inputs."""

    limit: Float[Array, "N m"] | None = None
    """Of each entry."""
    saturation: Any = None
    """Of the length."""
    safety: Safety | None = None
    method: str | None = None
    """Of avoidance."""
    plant: Callable[[], tuple[Array, Array]] | None = None
    """Gives each agent's `f` and `g`, for the filter. Without it they are 0 and 1."""

    def shifted(self, command: Any, seen: Observation) -> Any:
        """The commands, with any barrier in their surfaces."""
        if self.method != "barrier" or self.safety is None:
            return command
        shift = jax.vmap(avoidance.barrier, (None, 0))(self.safety, seen.nearby)
        # A first-order agent's surface is a length, not a speed.
        return command._replace(shift=shift if seen.e1_rate is not None else shift / self.safety.rate)

    def models(self, seen: Observation) -> avoidance.Model:
        drift, gain = (jnp.zeros_like(seen.position), jnp.ones_like(seen.t)) if self.plant is None else self.plant()
        limits = [jnp.broadcast_to(each, drift.shape) for each in (self.limit, self.saturation) if each is not None]
        return avoidance.Model(seen.velocity, drift, gain, jnp.min(jnp.stack(limits), axis=0) if limits else None)

    def _limited(self, u: Array) -> Array:
        if self.saturation is not None:
            u *= (self.saturation / jnp.maximum(norm(u, axis=1), self.saturation))[:, None]
        return u if self.limit is None else jnp.clip(u, -self.limit, self.limit)

    def inputs(self, command: Any, e: Array, seen: Observation) -> Float[Array, "N m"]:
        u = command.feedforward
        u = self._limited(u - feedback_force(command, e) if u.shape == e.shape else u)
        if self.method != "filter" or self.safety is None:
            return u
        return self._limited(
            jax.vmap(avoidance.filtered, (None, 0, 0, 0))(self.safety, seen.nearby, self.models(seen), u)
        )

    def is_unsafe(self, seen: Observation, u: Array) -> Bool[Array, ""]:
        """Whether some agent's input breaks its filter's constraints, since no input could meet them."""
        assert self.safety is not None
        return jnp.any(jax.vmap(avoidance.is_unsafe, (None, 0, 0, 0))(self.safety, seen.nearby, self.models(seen), u))


def sample(
    controller: Controller, seen: Observation, states: Any, period: Array, shaping: Shaping
) -> tuple[Array, Any]:
    """The inputs to hold for one period, and the laws' states after it (by Euler's rule)."""
    command = shaping.shifted(commands(controller, seen, states), seen)
    e = surface(seen, command)
    rates = each_agent(controller, len(e), rate_of, seen, states, e)
    return shaping.inputs(command, e, seen), optax.tree.add_scale(states, period, rates)
