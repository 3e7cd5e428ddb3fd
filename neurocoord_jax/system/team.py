"""The team between two changes: where its members are, what they observe, and how far they are from their task."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float

from neurocoord_jax.control import team
from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.problem import proximity
from neurocoord_jax.problem.arrays import norm, select_rows
from neurocoord_jax.problem.graphs import DenseGraph, Graph
from neurocoord_jax.problem.leaders import Leader, Motion
from neurocoord_jax.problem.metrics import Snapshot
from neurocoord_jax.problem.safety import Safety
from neurocoord_jax.problem.vehicles.contract import as_floats
from neurocoord_jax.system import links, ramps
from neurocoord_jax.system.places import MovingPlaces, Places
from neurocoord_jax.system.state import State
from neurocoord_jax.system.survey import PARTS, Survey


class Team(eqx.Module):
    """All of a `ClosedLoop` that needs no rates. Its time `t` counts from `epoch`."""

    graph: Graph
    leader: Leader
    agents: Any
    places: Float[Array, "N n"]
    """Before any motion of theirs."""
    origin: Float[Array, " n"]
    controller: Controller
    epoch: Float[Array, ""]
    since: Float[Array, ""]
    """The time of the last scheduled change."""
    survey: Survey = eqx.field(static=True)

    moving_places: MovingPlaces | None = None
    link_range: Float[Array, ""] | None = None
    safety: Safety | None = None
    listed: proximity.NeighbourList | None = None
    """In a large team with bodies, the neighbours of the present step."""
    camps: Float[Array, " N"] | None = None
    present: Bool[Array, " N"] | None = None
    error_graph: Graph | None = None
    """Where the graph switches, the union of its links, on which the error is measured."""
    cut_off: Bool[Array, " N"] | None = None
    """The followers that have no path to a leader."""
    ramp_widths: ramps.Sizes | None = None
    """Without them, switches of the state jump, as the user wrote them."""
    latest: Float[Array, ""] | None = None
    """The last time before the next event. Users' functions see no later one."""

    def time(self, t: ArrayLike) -> Array:
        """The time that the model's functions see."""
        time = self.epoch + t
        if self.latest is None:
            return time
        return jnp.where(time > self.latest, self.latest, time)

    def part(self, name: str) -> Callable:
        """A function of the model, with its switches of the state spread over their ramps."""
        if self.ramp_widths is None or name not in self.ramp_widths:
            return PARTS[name].call
        widths = self.ramp_widths[name]
        return lambda *arguments: PARTS[name].watched(widths, *arguments).result

    def motion(self, t: ArrayLike, y: State) -> Motion:
        """The leader's, from the origin."""
        return self.part("motion")(self.leader, self.time(t), y.leader)

    def places_at(self, t: ArrayLike, y: State) -> Places:
        if self.moving_places is None:
            return Places(self.places, jnp.zeros_like(self.places))
        paths = self.moving_places.paths_at(self.time(t))
        return self.moving_places.at(self.places, self.since, paths, self.motion(t, y), y.heading)

    def disagreement(self, t: ArrayLike, y: State) -> tuple[Float[Array, "N n"], Any]:
        """`δ`, and any `δ̇`, from the places where they now are. Both are 0 for a follower that is away."""
        delta, rate = y.delta, y.delta_rate
        if self.moving_places is not None:
            now = self.places_at(t, y)
            delta, rate = delta - (now.position - self.places), None if rate is None else rate - now.velocity
        return self.only_present((delta, rate))

    def only_present(self, rows: Any) -> Any:
        """With zeros for the followers that are away."""
        if self.present is None:
            return rows
        return select_rows(self.present, rows, optax.tree.zeros_like(rows))

    def position_errors(self, t: ArrayLike, y: State) -> Float[Array, "N n"]:
        """Each follower's position, less its place. Without a leader, places are around the team's own centre."""
        delta = self.disagreement(t, y)[0]
        if self.camps is None:
            return delta
        sides = self.only_present(self.camps)[:, None]
        return delta - sides * jnp.sum(sides * delta, axis=0, keepdims=True) / jnp.maximum(jnp.sum(sides * sides), 1)

    def error(self, y: State, t: ArrayLike = 0.0) -> Float[Array, ""]:
        """`‖e1‖ + ‖ė1‖` of the stacked vectors. For first-order agents, the norm of the position errors."""
        if y.delta_rate is None:
            return norm(self.position_errors(t, y))
        graph = self.graph if self.error_graph is None else self.error_graph
        if self.present is None:
            local = [graph.local_error(x) for x in self.disagreement(t, y)]
        else:
            here = jnp.append(True, self.present)[:, None]
            weights = jnp.where((graph.senders(here) & graph.receivers(here[1:]))[..., 0], graph.weights, 0)
            heard = [(x, graph.senders(links.with_leader_row(x))) for x in self.disagreement(t, y)]
            local = [graph.weighted_gaps(weights, *each) for each in heard]
        return norm(local[0]) + norm(local[1])

    def absolute(self, t: ArrayLike, y: State) -> tuple[Float[Array, "N n"], Any]:
        """The followers' positions, and any velocities."""
        motion = self.motion(t, y)
        position = (self.origin + motion.position)[None] + (self.places + y.delta)
        return position, None if y.delta_rate is None else motion.velocity[None] + y.delta_rate

    def absolute_leader(self, t: ArrayLike, y: State) -> Motion:
        motion = self.motion(t, y)
        return motion._replace(position=self.origin + motion.position)

    def snapshot(self, t: Array, y: State, u: Array) -> Snapshot:
        leader, errors = self.absolute_leader(t, y), self.position_errors(t, y)
        present = self.only_present(jnp.ones(len(errors), bool))
        return Snapshot(self.time(t), *self.absolute(t, y), errors, u, leader, y.law, y.vehicle, present)

    def stacked(self, y: State, position: Array, velocity: Any) -> Array:
        """A position, and for second-order agents the velocity after it."""
        return position if y.delta_rate is None else jnp.concatenate([position, velocity], axis=-1)

    def perfect_reception(self, y: State) -> links.Reception:
        own = self.stacked(y, self.places + y.delta, y.delta_rate)
        weights = links.faded(self.graph, self.places + y.delta, self.link_range)
        return links.Reception(own, self.graph.senders(links.with_leader_row(own)), weights)

    def neighbour_list(self, y: State) -> proximity.NeighbourList | None:
        if self.safety is None:
            return None
        reach = (1 + proximity.SKIN) * self.safety.range
        return proximity.neighbour_list(self.places + y.delta, self.safety, reach, self.present)

    def nearby(self, t: ArrayLike, y: State) -> proximity.Nearby:
        """The bodies around each follower, at any distance that the neighbour lists show."""
        assert self.safety is not None
        listed, leader = self.listed or self.neighbour_list(y), self.absolute_leader(t, y)
        position, velocity = self.places + y.delta, self.absolute(t, y)[1]
        return proximity.nearby(self.safety, self.time(t), leader, position, velocity, listed, self.present)

    def haste(self, h: Array, start: State, end: State, avoids: bool) -> Float[Array, ""]:
        """A step's length, as a multiple of the longest in which no body can come into range unnoticed."""
        assert self.safety is not None
        reach, found = self.safety.range, [jnp.zeros_like(h)]
        if self.listed is not None:
            move = end.delta - start.delta
            found.append(2 * jnp.max(norm(move - jnp.mean(move, 0, keepdims=True), axis=1)) / (proximity.SKIN * reach))
        if avoids:
            before, after = self.nearby(0 * h, start), self.nearby(h, end)
            moved = norm(after.away * after.distance[..., None] - before.away * before.distance[..., None], axis=2)
            allowed = jnp.maximum(jnp.minimum(before.clearance, after.clearance), reach / 2)
            found.append(jnp.max(jnp.where(before.sensed, moved / allowed, 0)))
        return jax.lax.stop_gradient(jnp.max(jnp.stack(found)))

    def observe(self, t: Array, y: State) -> Observation:
        """Every agent's observation, stacked. Whatever a law leaves unread costs nothing."""
        seen = self.sense(t, y)
        if not self.controller.sends_messages:
            return seen
        rows, like = self.messages(t, y, seen)
        return self.with_messages(seen, self.perfect_reception(y).weights, self.graph.senders(rows), like)

    def sense(self, t: Array, y: State, reception: links.Reception | None = None) -> Observation:
        """The observations without the messages. By default, every link delivers at once."""
        leader, graph, places = self.absolute_leader(t, y), self.graph, self.places_at(t, y)
        dimension, moving = len(self.origin), y.delta_rate is not None
        if reception is None and self.link_range is None:
            position, velocity = self.absolute(t, y)
            e1, e1_rate = jax.tree.map(graph.local_error, self.disagreement(t, y))
            reception = self.perfect_reception(y)
        else:
            reception = reception or self.perfect_reception(y)
            errors = links.local_errors(graph, reception, self.stacked(y, *places))
            position, e1 = leader.position[None] + reception.own[:, :dimension], errors[:, :dimension]
            velocity = leader.velocity[None] + reception.own[:, dimension:] if moving else None
            e1_rate = errors[:, dimension:] if moving else None
        states: Any = None
        if isinstance(graph, DenseGraph) or self.survey.reads_states:
            states = links.heard_states(graph, reception, self.stacked(y, leader.position, leader.velocity))
        neighbours: Any = links.neighbours(graph, reception, places.position) if self.survey.reads_neighbours else None
        privileged = self.controller.privileged
        return Observation(
            t=jnp.broadcast_to(self.time(t), (len(position),)),
            position=position,
            velocity=velocity,
            e1=e1,
            e1_rate=e1_rate,
            states=states,
            plant=self.agents if privileged else None,
            leader=Motion(*(jnp.broadcast_to(x, position.shape) for x in self.motion(t, y))) if privileged else None,
            number=jnp.arange(1, len(position) + 1, dtype=jnp.int32),
            vehicle_state=y.vehicle,
            applied=y.actuator,
            neighbours=neighbours,
            nearby=None if self.safety is None else self.nearby(t, y).within(self.safety.range),  # type: ignore[arg-type]
        )

    def messages(self, t: Array, y: State, seen: Observation) -> tuple[Float[Array, "nodes size"], Any]:
        """What each node would send now, as rows, and one message, which shows their layout."""
        sent = team.messages(self.controller, seen, y.law)
        blank = jax.tree.map(lambda rows: jnp.zeros_like(rows[0]), sent)
        of_leader = as_floats(self.controller.leader_message(self.absolute_leader(t, y), blank))
        return links.packed(of_leader, sent), blank

    def with_messages(self, seen: Observation, weights: Array, delivered: Array, like: Any) -> Observation:
        heard = links.unpacked(self.graph, weights, delivered, like)
        return seen._replace(neighbours=seen.neighbours._replace(message=heard))

    def outside(self, t: Array, y: State) -> Any:
        """Whether any follower is outside the domain of the learned term, or `None` if it has none."""
        network = self.controller.network
        each = None if network is None else network.outside(self.absolute(t, y)[0])
        return None if each is None else jnp.any(self.only_present(each))
