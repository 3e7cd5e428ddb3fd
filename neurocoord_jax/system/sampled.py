"""The sampled mode: measuring, sending, and computing the input to hold."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from neurocoord_jax.control import team
from neurocoord_jax.problem.arrays import pick, select_rows
from neurocoord_jax.problem.graphs import Graph
from neurocoord_jax.problem.hardware import Hardware
from neurocoord_jax.system import links
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.state import State


class Setup(NamedTuple):
    hardware: Hardware
    key_data: Array

    @property
    def lag(self) -> Int[Array, ""]:
        """The delay in whole samples."""
        delay = 0 if self.hardware.delay is None else self.hardware.delay
        return jnp.ceil(delay * self.hardware.rate * (1 - 1e-6)).astype(jnp.int32)


class Channel(NamedTuple):
    """Rows on their way from each node to those that hear it."""

    sent: Float[Array, "delay+1 N+1 k"] | None
    """Under delay, the latest rows, newest first."""
    received: Float[Array, "*links k"] | None
    heard: Bool[Array, "*links"] | None
    """Where a sample may bring nothing new: each link's last row, and whether it has had one."""

    @classmethod
    def start(cls, hardware: Hardware, graph: Graph, size: int, holds: bool) -> "Channel":
        rows = jnp.zeros((graph.followers + 1, size))
        sent = None if hardware.delay is None else jnp.zeros((hardware.most_delay + 1, *rows.shape))
        if not holds:
            return cls(sent, None, None)
        return cls(sent, graph.senders(rows), jnp.zeros(graph.weights.shape, bool))

    def delayed(self, rows: Array, lag: Array) -> tuple[Float[Array, "nodes k"], "Channel"]:
        """Send these rows, and get those that are due."""
        if self.sent is None:
            return rows, self
        sent = jnp.concatenate([rows[None], self.sent[:-1]])
        return pick(sent, lag), self._replace(sent=sent)

    def held(self, rows: Float[Array, "*links k"], arrived: Array, up: Array) -> tuple[Array, Array, "Channel"]:
        """Each link's latest row, and whether it has one. A link that goes down forgets its row."""
        if self.received is None or self.heard is None:
            return rows, arrived, self
        rows, heard = jnp.where(arrived[..., None], rows, self.received), up & (arrived | self.heard)
        return rows, heard, self._replace(received=rows, heard=heard)


class Radio(NamedTuple):
    """What the links remember between samples."""

    samples: Array
    wait: Array
    """The time until the next sample. Late in a run, float32 could not tell the samples' own times apart."""
    leader: Float[Array, " k"] | None
    """The leader's state at the last sample. Packets are kept relative to it, so that they keep their precision."""
    states: Channel
    messages: Channel | None
    """The last entry of a row is 1 if the message was sent."""

    @classmethod
    def start(cls, setup: Setup, loop: ClosedLoop, y: State) -> "Radio":
        hardware, zero, messages = setup.hardware, jnp.zeros(()), None
        leader, lossy = _leader_state(loop, y), hardware.packet_loss is not None
        if loop.controller.sends_messages:
            size = jax.eval_shape(lambda: loop.messages(zero, y, loop.sense(zero, y))[0]).shape[1]
            messages = Channel.start(hardware, loop.graph, size + 1, lossy or loop.controller.is_triggered)
        remembers = lossy or hardware.delay is not None
        states = Channel.start(hardware, loop.graph, len(leader), lossy)
        return cls(jnp.zeros((), jnp.int32), zero, leader if remembers else None, states, messages)


class Sample(NamedTuple):
    y: State
    input: Float[Array, "N m"]
    radio: Radio
    messages: Float[Array, ""]
    """How many the followers sent."""


def _leader_state(loop: ClosedLoop, y: State) -> Array:
    motion = loop.motion(0.0, y)
    return loop.stacked(y, motion.position, motion.velocity)


def _moved_on(rows: Array, leader: Array, time: Array) -> Array:
    """Packets, relative to the leader's state, after their positions have moved at their velocities for a time."""
    velocity = jnp.split(rows + jnp.broadcast_to(leader, rows.shape), 2, axis=-1)[1]
    return rows + time * jnp.concatenate([velocity, jnp.zeros_like(velocity)], axis=-1)


def _aged(hardware: Hardware, radio: Radio, leader: Array) -> Radio:
    """The radio one sample later, with its packets relative to the leader's present state."""
    if radio.leader is None:
        return radio

    moved = leader - radio.leader

    def rebased(rows: Any) -> Any:
        return None if rows is None else rows - jnp.broadcast_to(moved, rows.shape)

    sent, received = rebased(radio.states.sent), radio.states.received
    if hardware.late_packets != "own-delay":
        received = rebased(received)
    if hardware.late_packets == "extrapolate" and received is not None:
        received = _moved_on(received, leader, 1 / hardware.rate)
    return radio._replace(leader=leader, states=radio.states._replace(sent=sent, received=received))


def _exchange(setup: Setup, loop: ClosedLoop, y: State, radio: Radio) -> tuple[links.Reception, Array, Array, Radio]:
    """What each follower measures and hears of the states, which links are up, on which a packet arrives, and the
    new memory."""
    hardware, graph, leader = setup.hardware, loop.graph, _leader_state(loop, y)
    (own, _, weights), radio = loop.perfect_reception(y), _aged(hardware, radio, leader)
    # On a CPU, the default generator would cost twice as much as the rest of the step.
    key = jax.random.fold_in(jax.random.wrap_key_data(setup.key_data, impl="philox4x32"), radio.samples)
    noise_key, loss_key = jax.random.split(key)
    up = weights != 0
    if hardware.range is not None:
        up &= links.lengths(graph, loop.places + y.delta) <= hardware.range
    if hardware.noise is not None:
        own += hardware.noise * jax.random.normal(noise_key, own.shape, jnp.float32)
    arrived = up & (radio.samples >= setup.lag)
    if hardware.packet_loss is not None:
        arrived &= jax.random.uniform(loss_key, up.shape, jnp.float32) >= hardware.packet_loss

    due, channel = radio.states.delayed(links.with_leader_row(own), setup.lag)
    if hardware.late_packets == "extrapolate":
        due = _moved_on(due, leader, setup.lag / hardware.rate)
    packets = graph.senders(due)
    if hardware.late_packets == "own-delay":
        # What is held is the gap at the time of sending.
        gaps, heard, channel = channel.held(packets - graph.receivers(due[1:]), arrived, up)
        packets = gaps + graph.receivers(own)
    else:
        packets, heard, channel = channel.held(packets, arrived, up)
    return links.Reception(own, packets, jnp.where(heard, weights, 0)), up, arrived, radio._replace(states=channel)


def _sample(setup: Setup, loop: ClosedLoop, y: State, radio: Radio) -> Sample:
    hardware, law, zero = setup.hardware, loop.controller, jnp.zeros_like(loop.epoch)
    reception, up, arrived, radio = _exchange(setup, loop, y, radio)
    seen, channel = loop.sense(zero, y, reception), radio.messages
    like = loop.messages(zero, y, seen)[1] if channel is not None else None

    def told(rows: Array, heard: Array) -> Any:
        """The observations with these messages. A link counts for `neighbours` once it has brought one."""
        weights = jnp.where(heard, reception.weights, 0)
        neighbours = loop.sense(zero, y, reception._replace(weights=weights)).neighbours
        return loop.with_messages(seen._replace(neighbours=neighbours), weights, rows[..., :-1], like)

    sending = loop.only_present(jnp.ones(len(y.delta), bool))
    if law.is_triggered:
        earlier = seen if channel is None else told(channel.received, channel.heard)  # type: ignore[arg-type]
        due = sending & (team.triggers(law, earlier, y.law) > 0)
        y, sending = y._replace(law=team.jumped(law, earlier, y.law, due)), due | (sending & (radio.samples == 0))
    if channel is not None:
        rows = jnp.hstack([loop.messages(zero, y, seen)[0], jnp.append(True, sending)[:, None]])
        due, channel = channel.delayed(rows, setup.lag)
        rows = loop.graph.senders(due)
        # A triggered message may not come again for long, so it is kept while its link is down.
        rows, heard, channel = channel.held(rows, arrived & (rows[..., -1] > 0), up | law.is_triggered)
        seen = told(rows, heard)

    u, states = team.sample(law, seen, y.law, 1 / hardware.rate, loop.shaping(zero, y))
    if loop.present is not None:
        states = select_rows(loop.present, states, y.law)
    radio = radio._replace(samples=radio.samples + 1, wait=radio.wait + 1 / hardware.rate, messages=channel)
    return Sample(y._replace(law=states), loop.only_present(u), radio, zero + jnp.sum(sending))


def sample_if_due(setup: Setup, loop: ClosedLoop, y: State, u: Array, radio: Any) -> Sample:
    """The state, input and memory at the loop's epoch, after the sample if one falls there."""
    held = Sample(y, u, radio, jnp.zeros_like(loop.epoch))
    return optax.tree.where(radio.wait <= 0, _sample(setup, loop, y, radio), held)
