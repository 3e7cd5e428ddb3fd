"""The closed loop: plants and laws, written for one agent, on a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from neurocoord_jax.control import team
from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.problem.arrays import each_times, epsilon, norm, typical
from neurocoord_jax.problem.errors import disagreement
from neurocoord_jax.problem.graphs import DenseGraph, Graph
from neurocoord_jax.problem.leaders import Leader, Motion
from neurocoord_jax.problem.plants import Plant, mass_of
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.system import ramps
from neurocoord_jax.system.survey import PARTS, Survey
from neurocoord_jax.system.switches import Watched

_GAINS = ("linear", "switching")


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


def _snapped(difference: Array, size: Array) -> Array:
    """A difference of numbers of this size, with 0 for what is only their rounding. Its derivative is kept."""
    rounding = abs(difference) <= epsilon() * size
    return jnp.where(rounding, difference - jax.lax.stop_gradient(difference), difference)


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

    survey: Survey = eqx.field(static=True, default=Survey())
    ramp_widths: ramps.Sizes | None = None
    """Without them, switches of the state jump, as the user wrote them."""
    latest: Float[Array, ""] | None = None
    """The last time before the next event. Users' functions see no later one."""

    @classmethod
    def start(
        cls, instance: Instance, controller: Controller, survey: Survey | None = None
    ) -> tuple["ClosedLoop", State]:
        """The loop at time 0, and its state."""
        graph, zero, union = instance.graph, jnp.zeros(()), None
        if instance.switches:
            graphs = (switch.graph for switch in instance.switches)
            union = jax.tree.map(lambda *weights: functools.reduce(jnp.maximum, weights), graph, *graphs)
        leader, places = instance.leader.prepared(), instance.formations[0].places
        motion = leader.motion(zero, leader.initial_state())
        delta = _snapped(disagreement(instance.position, motion.position, places), abs(instance.position) + abs(places))
        rate: Any = instance.velocity
        if rate is not None:
            rate = _snapped(rate - motion.velocity[None], abs(rate))
        survey = survey or Survey(reads_neighbours=not controller.built_in)
        loop = cls(graph, leader, instance.agents, places, instance.origin, controller, zero, union, survey=survey)
        laws = team.initial_states(controller, graph.followers)
        return loop, State(delta, rate, laws, leader.initial_state(), zero, zero)

    def time(self, t: Array) -> Array:
        """The time that the model's functions see."""
        time = self.epoch + t
        if self.latest is None:
            return time
        return jnp.where(time > self.latest, self.latest, time)

    def _part(self, name: str) -> Callable:
        """A function of the model, with its switches of the state spread over their ramps."""
        if self.ramp_widths is None or name not in self.ramp_widths:
            return PARTS[name].call
        widths = self.ramp_widths[name]
        return lambda *arguments: PARTS[name].watched(widths, *arguments).result

    def watch(self, names: Sequence[str], t: Array, y: State) -> dict[str, Watched]:
        """These parts' switches, for all agents."""
        seen, found = self.observe(t, y), {}
        for name in names:
            watched = functools.partial(PARTS[name].watched, (self.ramp_widths or {}).get(name))
            if name in ("motion", "leader_rate"):
                found[name] = watched(self.leader, self.time(t), y.leader)
            elif name in ("f", "g"):
                found[name] = jax.vmap(watched)(self.agents, seen.position, seen.velocity, seen.t)
            else:
                more = []
                if name == "law_rate":
                    more = [team.surface(seen, self.without_network().commands(seen, y))]
                found[name] = team.each_agent(self.controller, len(y.delta), watched, seen, y.law, *more)
        return found

    def readings(self, t: Array, y: State) -> ramps.Readings:
        """The switches of the state."""
        return {name: part.switched for name, part in self.watch(self.survey.switched, t, y).items()}

    def without_network(self) -> "ClosedLoop":
        return eqx.tree_at(lambda loop: loop.controller.network, self, None, is_leaf=lambda x: x is None)

    def motion(self, t: Array, y: State) -> Motion:
        return self._part("motion")(self.leader, self.time(t), y.leader)

    def commands(self, seen: Observation, y: State) -> Any:
        return team.commands(self.controller, seen, y.law, self._part("command"))

    def nodes(self, t: Array, y: State) -> tuple[Float[Array, " order*n"], Float[Array, "N+1 order*n"]]:
        """The leader's position (from the origin) and any velocity, and those of each node relative to it."""
        motion = self.motion(t, y)
        leader, followers = motion.position, self.places + y.delta
        if y.delta_rate is not None:
            leader, followers = jnp.hstack([leader, motion.velocity]), jnp.hstack([followers, y.delta_rate])
        return leader, jnp.pad(followers, ((1, 0), (0, 0)))

    def heard_states(self, leader: Array, own: Array, heard: Array, weights: Array) -> Any:
        """`Observation.states`, from `nodes`: the leader's, each follower's own row, and each link's row and weight."""
        graph: Any = self.graph
        if not isinstance(graph, DenseGraph):
            if not self.survey.reads_neighbours:
                return None
            ends, shape = (graph.links.to, graph.links.source), (len(own), len(own) + 1)
            heard = jnp.zeros((*shape, own.shape[1])).at[ends].add(jnp.where(weights[:, None] > 0, heard, 0))
            weights = jnp.zeros(shape).at[ends].add(weights)
        itself = jnp.eye(len(own), len(own) + 1, 1, dtype=bool)[:, :, None]
        leader = (leader + jnp.pad(self.origin, (0, own.shape[1] - len(self.origin))))[None, None]
        return jnp.where(itself | (weights > 0)[:, :, None], leader + jnp.where(itself, own[:, None], heard), 0)

    def observe(self, t: Array, y: State) -> Observation:
        """Every agent's observation, stacked. Whatever a law leaves unread costs nothing."""
        motion, graph, (leader, nodes) = self.motion(t, y), self.graph, self.nodes(t, y)
        position = (self.origin + motion.position)[None] + (self.places + y.delta)
        velocity: Any = None if y.delta_rate is None else motion.velocity[None] + y.delta_rate
        e1_rate: Any = None if y.delta_rate is None else graph.local_error(y.delta_rate)
        privileged = self.controller.privileged
        return Observation(
            jnp.broadcast_to(self.time(t), (len(position),)),
            position,
            velocity,
            graph.local_error(y.delta),
            e1_rate,
            self.heard_states(leader, nodes[1:], graph.senders(nodes), graph.weights),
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
        f = jax.vmap(self._part("f"))(self.agents, seen.position, seen.velocity, seen.t)
        return f - (motion.velocity if y.delta_rate is None else motion.acceleration)[None]

    def _gain(self, seen: Observation) -> Array:
        return jnp.asarray(jax.vmap(self._part("g"))(self.agents, seen.position, seen.velocity, seen.t), float)

    def mass(self, t: Array, y: State) -> Array:
        """Each agent's `g⁻¹`, a number or a matrix. NaN where `g` is not positive definite."""
        return jax.vmap(mass_of)(self._gain(self.observe(t, y)))

    def explicit(self, t: Array, y: State) -> tuple[Any, Array, Array]:
        """The commands, the force that they leave to the feedback, and each agent's mass."""
        seen, mass = self.observe(t, y), self.mass(t, y)
        command = self.commands(seen, y)
        if not self.controller.built_in:
            # Only feedback that opposes the error can be solved implicitly, so a negative gain joins the feedforward.
            gains = {name: jnp.where(getattr(command, name) < 0, getattr(command, name), 0) for name in _GAINS}
            pushing = team.feedback_force(command._replace(**gains), team.surface(seen, command))
            rest = {name: getattr(command, name) - gains[name] for name in _GAINS}
            command = command._replace(feedforward=command.feedforward - pushing, **rest)
        return command, each_times(mass, self._drift(t, y)) + command.feedforward, mass

    def rounding(self, y: State, time_scale: Array) -> Array:
        """How large the actuated state can get from rounding alone, where the law cancels the drift exactly."""
        zero = jnp.zeros_like(time_scale)
        if self.controller.built_in and not self.controller.privileged:
            return zero
        command, push, mass = self.without_network().explicit(zero, y)
        cancelled = jnp.minimum(norm(command.feedforward, axis=1), norm(push - command.feedforward, axis=1))
        return 30 * epsilon() * jnp.max(cancelled / (typical(mass) / time_scale + command.linear * self.graph.degree))

    def surface(self, t: Array, y: State, command: Any) -> Array:
        return team.surface(self.observe(t, y), command)

    def rates(self, t: Array, y: State, x: Array, e: Array | None, u: Array) -> Evaluation:
        """The whole rate, given that of the actuated state. Without `e`, the laws' states rest."""
        if e is None:
            law = jax.tree.map(jnp.zeros_like, y.law)
        else:
            law = team.each_agent(self.controller, len(e), self._part("law_rate"), self.observe(t, y), y.law, e)
        leader = self._part("leader_rate")(self.leader, self.time(t), y.leader)
        rate = State(y.delta_rate, y.delta_rate, law, leader, self.error(y), jnp.sum(u * u))
        return Evaluation(rate.with_actuated(x), u)

    def evaluate(self, t: Array, y: State) -> Evaluation:
        """The right-hand side as the papers print it."""
        seen, u, e = self.observe(t, y), self.held, None
        if u is None:
            command = self.commands(seen, y)
            e = team.surface(seen, command)
            u = command.feedforward - team.feedback_force(command, e)
        return self.rates(t, y, self._drift(t, y) + each_times(self._gain(seen), u), e, u)


def vector_field(t: Any, y: State, loop: ClosedLoop) -> State:
    """The closed loop for `diffrax.ODETerm`, with the loop as `args`."""
    return loop.evaluate(t, y).rate
