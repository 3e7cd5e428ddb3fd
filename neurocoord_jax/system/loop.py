"""The closed loop: plants and laws, written for one agent, on a graph."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from neurocoord_jax.control import team
from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.problem.arrays import each_times, norm
from neurocoord_jax.problem.errors import disagreement
from neurocoord_jax.problem.graphs import DenseGraph, Graph
from neurocoord_jax.problem.leaders import Leader, Motion
from neurocoord_jax.problem.plants import Plant, inverse_gain
from neurocoord_jax.problem.scenario import Instance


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
    """One instance under one controller, between two changes. Its time `t` counts from `epoch`."""

    graph: Graph
    leader: Leader
    agents: Plant
    places: Float[Array, "N n"]
    origin: Float[Array, " n"]
    controller: Controller
    epoch: Float[Array, ""]
    error_graph: Graph | None = None
    """Where the graph switches, the union of its links, on which the error is measured."""
    cut_off: Bool[Array, " N"] | None = None
    held: Float[Array, "N n"] | None = None
    """In the sampled mode, the input. The controller then rests."""

    @classmethod
    def start(cls, instance: Instance, controller: Controller) -> tuple["ClosedLoop", State]:
        """The loop at time 0, and its state."""
        graph, zero, union = instance.graph, jnp.zeros(()), None
        if instance.switches:
            graphs = (switch.graph for switch in instance.switches)
            union = jax.tree.map(lambda *weights: functools.reduce(jnp.maximum, weights), graph, *graphs)
        leader, places = instance.leader.prepared(), instance.formations[0].places
        motion = leader.motion(zero, leader.initial_state())
        rate: Any = None if instance.velocity is None else instance.velocity - motion.velocity[None]
        delta, laws = (
            disagreement(instance.position, motion.position, places),
            team.initial_states(controller, graph.followers),
        )
        loop = cls(graph, leader, instance.agents, places, instance.origin, controller, zero, union)
        return loop, State(delta, rate, laws, leader.initial_state(), zero, zero)

    def motion(self, t: Array, y: State) -> Motion:
        return self.leader.motion(self.epoch + t, y.leader)

    def nodes(self, t: Array, y: State) -> Float[Array, "N+1 order*n"]:
        """The position (from the origin) and any velocity of the leader and each follower."""
        motion = self.motion(t, y)
        parts = [(motion.position, self.places + y.delta), (motion.velocity, y.delta_rate)]
        return jnp.hstack(
            [leader[None] + jnp.pad(rest, ((1, 0), (0, 0))) for leader, rest in parts if rest is not None]
        )

    def heard_states(self, own: Array, heard: Array, weights: Array) -> Any:
        """`Observation.states`, from each follower's own row of `nodes`, and each link's row and weight."""
        if not isinstance(self.graph, DenseGraph):
            return None
        itself = jnp.eye(len(own), len(own) + 1, 1, dtype=bool)[:, :, None]
        origin = jnp.pad(self.origin, (0, own.shape[1] - len(self.origin)))[None, None]
        return jnp.where(itself | (weights > 0)[:, :, None], origin + jnp.where(itself, own[:, None], heard), 0)

    def observe(self, t: Array, y: State) -> Observation:
        """Every agent's observation, stacked. Whatever a law leaves unread costs nothing."""
        motion, graph, nodes = self.motion(t, y), self.graph, self.nodes(t, y)
        position = (self.origin + motion.position)[None] + (self.places + y.delta)
        velocity: Any = None if y.delta_rate is None else motion.velocity[None] + y.delta_rate
        e1_rate: Any = None if y.delta_rate is None else graph.local_error(y.delta_rate)
        privileged = self.controller.privileged
        return Observation(
            jnp.broadcast_to(self.epoch + t, (len(position),)),
            position,
            velocity,
            graph.local_error(y.delta),
            e1_rate,
            self.heard_states(nodes[1:], graph.senders(nodes), graph.weights),
            self.agents if privileged else None,
            Motion(*(jnp.broadcast_to(x, position.shape) for x in motion)) if privileged else None,
        )

    def error(self, y: State) -> Float[Array, ""]:
        """`‖e1‖ + ‖ė1‖` of the stacked vectors. For first-order agents, the tracking error `‖δ‖`."""
        if y.delta_rate is None:
            return norm(y.delta)
        graph = self.graph if self.error_graph is None else self.error_graph
        return norm(graph.local_error(y.delta)) + norm(graph.local_error(y.delta_rate))

    def outside(self, t: Array, y: State) -> Any:
        """Whether any follower is outside the domain of the learned term, or `None` if it has none."""
        network = self.controller.network
        each = None if network is None else network.outside(self.observe(t, y).position)
        return None if each is None else jnp.any(each)

    def _drift(self, t: Array, y: State) -> Array:
        """The rate of the actuated state without input."""
        seen, motion = self.observe(t, y), self.motion(t, y)
        f = jax.vmap(type(self.agents).f)(self.agents, seen.position, seen.velocity, seen.t)
        return f - (motion.velocity if y.delta_rate is None else motion.acceleration)[None]

    def explicit(self, t: Array, y: State) -> tuple[Any, Array, Array]:
        """The commands, the force that they leave to the feedback, and each agent's mass `g⁻¹`."""
        seen = self.observe(t, y)
        command = team.commands(self.controller, seen, y.law)
        mass = jax.vmap(inverse_gain)(self.agents, seen.position, seen.velocity, seen.t)
        return command, each_times(mass, self._drift(t, y)) + command.feedforward, mass

    def surface(self, t: Array, y: State, command: Any) -> Array:
        return team.surface(self.observe(t, y), command)

    def rates(self, t: Array, y: State, x: Array, e: Array | None, u: Array) -> Evaluation:
        """The whole rate, given that of the actuated state. Without `e`, the laws' states rest."""
        if e is None:
            law = jax.tree.map(jnp.zeros_like, y.law)
        else:
            law = team.state_rates(self.controller, self.observe(t, y), y.law, e)
        leader = self.leader.rate(self.epoch + t, y.leader)
        rate = State(y.delta_rate, y.delta_rate, law, leader, self.error(y), jnp.sum(u * u))
        return Evaluation(rate.with_actuated(x), u)

    def evaluate(self, t: Array, y: State) -> Evaluation:
        """The right-hand side as the papers print it."""
        seen, u, e = self.observe(t, y), self.held, None
        if u is None:
            command = team.commands(self.controller, seen, y.law)
            e = team.surface(seen, command)
            u = command.feedforward - team.feedback_force(command, e)
        g = jax.vmap(type(self.agents).g)(self.agents, seen.position, seen.velocity, seen.t)
        return self.rates(t, y, self._drift(t, y) + each_times(g, u), e, u)


def vector_field(t: Any, y: State, loop: ClosedLoop) -> State:
    """The closed loop for `diffrax.ODETerm`, with the loop as `args`."""
    return loop.evaluate(t, y).rate
