"""The sampled mode: measuring, sending, and computing the input to hold."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from neurocoord_jax.control import team
from neurocoord_jax.problem.arrays import norm, pick, select
from neurocoord_jax.problem.hardware import Hardware
from neurocoord_jax.system.loop import ClosedLoop, State
from neurocoord_jax.system.metrics import Sum


class Setup(NamedTuple):
    hardware: Hardware
    key_data: Array


class Radio(NamedTuple):
    """What the links remember between samples."""

    samples: Array
    wait: Array
    """The time until the next sample. Late in a run, float32 could not tell the samples' own times apart."""
    leader: Float[Array, " k"] | None
    """The leader's state at the last sample. Packets are kept relative to it, so that they keep their precision."""
    sent: Float[Array, "delay+1 N+1 k"] | None
    """The latest packets, newest first."""
    received: Float[Array, "*links k"] | None
    heard: Bool[Array, "*links"] | None
    variation: Sum
    """The sum of all changes of the inputs."""

    @classmethod
    def start(cls, setup: Setup, loop: ClosedLoop, y: State) -> "Radio":
        hardware, zero = setup.hardware, jnp.zeros(())
        nodes, lossy = jnp.zeros_like(loop.nodes(zero, y)[1]), hardware.packet_loss is not None
        return cls(
            jnp.zeros((), jnp.int32),
            zero,
            loop.nodes(zero, y)[0] if lossy or hardware.delay is not None else None,
            None if hardware.delay is None else jnp.zeros((hardware.most_delay + 1, *nodes.shape)),
            loop.graph.senders(nodes) if lossy else None,
            jnp.zeros(loop.graph.weights.shape, bool) if lossy else None,
            Sum(zero, zero),
        )


def _rebased(radio: Radio, leader: Array) -> Radio:
    """The radio, with its packets relative to the leader's present state."""
    if radio.leader is None:
        return radio
    moved = leader - radio.leader
    sent, received = jax.tree.map(lambda x: x - jnp.broadcast_to(moved, x.shape), (radio.sent, radio.received))
    return radio._replace(leader=leader, sent=sent, received=received)


def _exchange(setup: Setup, loop: ClosedLoop, nodes: Array, radio: Radio) -> tuple[Array, Array, Array, Radio]:
    """Each follower's measurement of itself, each link's last packet and its weight now, and the new memory."""
    hardware, graph, dimension = setup.hardware, loop.graph, len(loop.origin)
    # On a CPU, the default generator would cost twice as much as the rest of the step.
    key = jax.random.fold_in(jax.random.wrap_key_data(setup.key_data, impl="philox4x32"), radio.samples)
    noise_key, loss_key = jax.random.split(key)
    up = graph.weights > 0
    if hardware.range is not None:
        position = nodes[:, :dimension]
        up &= norm(graph.receivers(position[1:]) - graph.senders(position), axis=-1) <= hardware.range
    if hardware.noise is not None:
        noise = hardware.noise * jax.random.normal(noise_key, nodes[1:].shape, jnp.float32)
        nodes += jnp.pad(noise, ((1, 0), (0, 0)))
    packets, arrived = nodes, up
    if hardware.delay is not None and radio.sent is not None:
        radio = radio._replace(sent=jnp.concatenate([nodes[None], radio.sent[:-1]]))
        lag = jnp.ceil(hardware.delay * hardware.rate * (1 - 1e-6)).astype(jnp.int32)
        packets, arrived = pick(radio.sent, lag), up & (radio.samples >= lag)  # type: ignore[arg-type]
    packets = graph.senders(packets)
    if hardware.packet_loss is not None and radio.received is not None and radio.heard is not None:
        arrived &= jax.random.uniform(loss_key, up.shape, jnp.float32) >= hardware.packet_loss
        packets, arrived = (
            jnp.where(arrived[..., None], packets, radio.received),
            up & (arrived | radio.heard),
        )
        radio = radio._replace(received=packets, heard=arrived)
    return nodes[1:], packets, jnp.where(arrived, graph.weights, 0), radio


def sample_if_due(setup: Setup, loop: ClosedLoop, y: State, u: Array, radio: Any) -> tuple[State, Array, Any]:
    """The state, input and memory at the loop's epoch, after the sample if one falls there."""
    hardware, graph, dimension, zero = (
        setup.hardware,
        loop.graph,
        len(loop.origin),
        jnp.zeros_like(loop.epoch),
    )
    leader, nodes = loop.nodes(zero, y)
    own, packets, weights, after = _exchange(setup, loop, nodes, _rebased(radio, leader))
    places = jnp.pad(loop.places, ((1, 0), (0, own.shape[1] - dimension)))
    gaps = (graph.receivers(own) - packets) - (graph.receivers(places[1:]) - graph.senders(places))
    errors = graph.total(weights[..., None] * gaps)
    velocity: Any = None if y.delta_rate is None else leader[None, dimension:] + own[:, dimension:]
    e1_rate: Any = None if y.delta_rate is None else errors[:, dimension:]
    seen = loop.observe(zero, y)._replace(
        position=(loop.origin + leader[:dimension])[None] + own[:, :dimension],
        velocity=velocity,
        e1=errors[:, :dimension],
        e1_rate=e1_rate,
        states=loop.heard_states(leader, own, packets, weights),
    )
    new_u, law = team.sample(loop.controller, seen, y.law, 1 / hardware.rate, hardware.saturation)
    change = jnp.where(radio.samples > 0, jnp.sum(norm(new_u - u, axis=1)), 0)
    after = after._replace(
        samples=radio.samples + 1, wait=radio.wait + 1 / hardware.rate, variation=radio.variation.plus(change)
    )
    return select(radio.wait <= 0, (y._replace(law=law), new_u, after), (y, u, radio))
