"""The closed loop: plants and laws, written for one agent, mapped over the graph."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Command, Controller, Observation
from neurocoord_jax.problem.errors import augmented_error, disagreement, local_error
from neurocoord_jax.problem.leaders import Leader, Motion
from neurocoord_jax.problem.plants import Plant
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.problem.values import norm


class State(NamedTuple):
    """What the solver integrates. It is relative to the leader, so its precision is that of the error."""

    delta: Float[Array, "N n"]
    """The disagreement (6)."""
    delta_rate: Float[Array, "N n"]
    """Its time derivative, or `None` for first-order agents."""
    law: Any
    leader: Any
    error_integral: Float[Array, ""]
    control_energy: Float[Array, ""]

    @property
    def actuated(self) -> Float[Array, "N n"]:
        """The part whose rate the input sets."""
        return self.delta if self.delta_rate is None else self.delta_rate

    def with_actuated(self, value: Array) -> "State":
        return self._replace(delta=value) if self.delta_rate is None else self._replace(delta_rate=value)


class Evaluation(NamedTuple):
    rate: State
    input: Float[Array, "N n"]


def step_along(y: State, h: Any, rate: State) -> State:
    return jax.tree.map(lambda value, slope: value + h * slope, y, rate)


class ClosedLoop(eqx.Module):
    """One instance under one controller, while one formation applies. Its time `t` counts from `epoch`."""

    matrix: Float[Array, "N N"]
    leader: Leader
    agents: Plant
    places: Float[Array, "N n"]
    origin: Float[Array, " n"]
    hears: Float[Array, "N N+1"]
    controller: Controller
    epoch: Float[Array, ""]

    @classmethod
    def start(cls, instance: Instance, controller: Controller) -> tuple["ClosedLoop", State]:
        """The loop under the instance's first formation, and its state at time 0."""
        graph, zero = instance.graph, jnp.zeros(())
        links = jnp.concatenate([graph.pinning[:, None], graph.adjacency + jnp.eye(graph.followers)], axis=1)
        leader, places = instance.leader.prepared(), instance.formations[0].places
        loop = cls(
            graph.matrix, leader, instance.agents, places, instance.origin, links > 0, controller, zero
        )
        motion = leader.motion(zero, leader.initial_state())
        return loop, State(
            disagreement(instance.position, motion.position, places),
            None if instance.velocity is None else instance.velocity - motion.velocity[None],  # type: ignore[arg-type]
            loop._each_law(lambda law: law.initial_state()),
            leader.initial_state(),
            zero,
            zero,
        )

    def _each_law(self, method: Any, *arguments: Any) -> Any:
        """`method(law, *arguments)` for each agent, whose law holds its own gains."""
        size = len(self.matrix)

        def one(gains: dict[str, Array], *arguments: Any) -> Any:
            law = self.controller.with_gains(gains)
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), method(law, *arguments))

        gains = {name: jnp.broadcast_to(value, (size,)) for name, value in self.controller.gains.items()}
        return jax.vmap(one, axis_size=size)(gains, *arguments)

    def motion(self, t: Array, y: State) -> Motion:
        return self.leader.motion(self.epoch + t, y.leader)

    def observe(self, t: Array, y: State) -> Observation:
        """Every agent's observation, stacked. Whatever a law leaves unread costs nothing."""
        motion = self.motion(t, y)
        leader = self.origin + motion.position
        position = leader[None] + (self.places + y.delta)
        states = jnp.concatenate([leader[None], position])
        velocity: Any = None
        e1_rate: Any = None
        if y.delta_rate is not None:
            velocity, e1_rate = motion.velocity[None] + y.delta_rate, local_error(self.matrix, y.delta_rate)
            states = jnp.concatenate([states, jnp.concatenate([motion.velocity[None], velocity])], axis=1)
        size, privileged = len(position), self.controller.privileged
        return Observation(
            jnp.broadcast_to(self.epoch + t, (size,)),
            position,
            velocity,
            local_error(self.matrix, y.delta),
            e1_rate,
            jnp.where(self.hears[:, :, None], states[None], 0),
            self.agents if privileged else None,
            Motion(*(jnp.broadcast_to(x, position.shape) for x in motion)) if privileged else None,
        )

    def error(self, y: State) -> Float[Array, ""]:
        """`‖e1‖ + ‖ė1‖` of the stacked vectors. For first-order agents, the tracking error `‖δ‖`."""
        if y.delta_rate is None:
            return norm(y.delta)
        return norm(local_error(self.matrix, y.delta)) + norm(local_error(self.matrix, y.delta_rate))

    def compensation(self, seen: Observation) -> Float[Array, "N n"]:
        network = self.controller.network
        return jnp.zeros_like(seen.position) if network is None else network(seen)

    def explicit(self, t: Array, y: State) -> tuple[Command, Array, Array]:
        """The commands, with the network's output added; the force that they leave to the feedback; 1/g."""
        seen, motion = self.observe(t, y), self.motion(t, y)

        def ask(law: Controller, seen: Observation, state: Any) -> Command:
            command = law.command(seen, state)
            return command._replace(feedforward=jnp.broadcast_to(command.feedforward, seen.position.shape))

        command = self._each_law(ask, seen, y.law)
        command = command._replace(feedforward=command.feedforward + self.compensation(seen))
        f, g = jax.vmap(lambda plant, *here: (plant.f(*here), plant.g(*here)))(
            self.agents, seen.position, seen.velocity, seen.t
        )
        mass = 1 / jnp.asarray(g, float)
        leader = motion.velocity if y.delta_rate is None else motion.acceleration
        return command, mass[:, None] * (f - leader[None]) + command.feedforward, mass

    def surface(self, y: State, command: Command) -> Array:
        e1 = local_error(self.matrix, y.delta)
        if y.delta_rate is None:
            return e1
        return augmented_error(e1, local_error(self.matrix, y.delta_rate), jnp.expand_dims(command.slope, 1))

    def rates(self, t: Array, y: State, x: Array, e: Array, u: Array) -> Evaluation:
        law = self._each_law(lambda law, *rest: law.rate(*rest), self.observe(t, y), y.law, e)
        motion: Any = (x, None) if y.delta_rate is None else (y.delta_rate, x)
        leader = self.leader.rate(self.epoch + t, y.leader)
        return Evaluation(State(motion[0], motion[1], law, leader, self.error(y), jnp.sum(u * u)), u)

    def evaluate(self, t: Array, y: State) -> Evaluation:
        """The right-hand side as the paper prints it, with `e/‖e‖ = 0` at `e = 0`."""
        command, push, mass = self.explicit(t, y)
        e = self.surface(y, command)
        size = jnp.maximum(norm(e, axis=1), command.layer)
        q = (command.linear + command.switching / jnp.where(size > 0, size, 1))[:, None] * e
        return self.rates(t, y, (push - q) / mass[:, None], e, command.feedforward - q)


def vector_field(t: Any, y: State, loop: ClosedLoop) -> State:
    """The closed loop for `diffrax.ODETerm`, with the loop as `args`."""
    return loop.evaluate(t, y).rate
