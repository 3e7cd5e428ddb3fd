"""Mapping a law, written for one agent, over a team."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Command, Controller, Observation
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.arrays import norm
from neurocoord_jax.problem.errors import augmented_error
from neurocoord_jax.problem.leaders import Motion
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.problem.tracing import shapes_of
from neurocoord_jax.problem.values import is_random, like


def each_agent(controller: Controller, size: int, method: Callable, *arguments: Any) -> Any:
    """`method(law, *arguments)` for each agent, whose law holds its own gains."""

    def one(gains: dict[str, Array], *arguments: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), method(controller.with_gains(gains), *arguments))

    gains = {name: jnp.broadcast_to(value, (size,)) for name, value in controller.gains.items()}
    return jax.vmap(one, axis_size=size)(gains, *arguments)


def initial_states(controller: Controller, size: int) -> Any:
    return each_agent(controller, size, lambda law: law.initial_state())


def compensation(controller: Controller, seen: Observation) -> Float[Array, "N n"]:
    return jnp.zeros_like(seen.position) if controller.network is None else controller.network(seen)


def command_of(law: Controller, seen: Observation, state: Any) -> Command:
    command = law.command(seen, state)
    return command._replace(feedforward=jnp.broadcast_to(command.feedforward, seen.position.shape))


def rate_of(law: Controller, seen: Observation, state: Any, e: Array) -> Any:
    return law.rate(seen, state, e)


def commands(controller: Controller, seen: Observation, states: Any, ask: Callable = command_of) -> Any:
    """Every agent's `Command`, with the network's output added to the feedforward."""
    command = each_agent(controller, len(seen.position), ask, seen, states)
    return command._replace(feedforward=command.feedforward + compensation(controller, seen))


def surface(seen: Observation, command: Any) -> Float[Array, "N n"]:
    """The `e` of a `Command`."""
    return seen.e1 if seen.e1_rate is None else augmented_error(seen.e1, seen.e1_rate, command.slope[:, None])


def feedback_force(command: Any, e: Array) -> Float[Array, "N n"]:
    """The terms in `e` as the paper prints them, with `e/‖e‖ = 0` at `e = 0`."""
    size = jnp.maximum(norm(e, axis=1), command.layer)
    linear = command.linear
    if command.wall is not None:
        room = 1 - jnp.sum(e * e, axis=1) / command.wall**2
        linear = jnp.where(room > 0, linear / room, jnp.nan)
    return (linear + jnp.where(size > 0, command.switching / jnp.where(size > 0, size, 1), 0))[:, None] * e


def sample(controller: Controller, seen: Observation, states: Any, period: Array, saturation: Any) -> tuple[Array, Any]:
    """The inputs to hold for one period, and the laws' states after it (by Euler's rule)."""
    command = commands(controller, seen, states)
    e = surface(seen, command)
    u = command.feedforward - feedback_force(command, e)
    if saturation is not None:
        u *= (saturation / jnp.maximum(norm(u, axis=1), saturation))[:, None]
    rates = each_agent(controller, len(e), rate_of, seen, states, e)
    return u, jax.tree.map(lambda state, rate: state + period * rate, states, rates)


def _exercise(law: Controller, seen: Observation) -> Any:
    state = jax.tree.map(jnp.asarray, law.initial_state())
    return law.command(seen, state), state, law.rate(seen, state, seen.e1)


def check_law(controller: Controller, instance: Instance) -> None:
    """Refuse a user's law that JAX cannot trace or whose methods return the wrong shapes, without running it."""
    functions = [field for name, field in vars(controller).items() if callable(field) and name != "network"]
    if all(str(getattr(code, "__module__", "")).startswith("neurocoord_jax.") for code in [controller, *functions]):
        return

    (followers, dimension, _), agents = instance.team, instance.agents
    x, name = like(dimension), type(controller).__name__
    v: Any = x if agents.order == 2 else None
    plant = jax.tree.map(lambda leaf: like(*leaf.shape[1:]), agents, is_leaf=is_random)
    known = (plant, Motion(x, x, x)) if controller.privileged else ()
    seen = Observation(like(), x, v, x, v, like(followers + 1, agents.order * dimension), *known)
    command, state, rate = shapes_of(
        f"the law {name}", _exercise, controller.with_gains(dict.fromkeys(controller.gains, like())), seen
    )
    if not isinstance(command, Command):
        raise InputError(f"{name}.command must return a Command")
    for field, value in command._asdict().items():
        if value is not None and getattr(value, "shape", None) not in (
            (),
            (dimension,) if field == "feedforward" else (),
        ):
            raise InputError(f"{name}.command returns a {field} of the wrong shape, {jax.tree.map(jnp.shape, value)}")
    if jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, rate):
        shapes = jax.tree.map(jnp.shape, (rate, state))
        raise InputError(f"{name}.rate returns the shapes {shapes[0]}, and its state has {shapes[1]}")
