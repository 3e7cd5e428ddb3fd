"""The sampled mode: measuring, sending, and computing the input to hold."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from neurocoord_jax.control import team
from neurocoord_jax.problem.arrays import norm, pick, select
from neurocoord_jax.problem.hardware import Hardware
from neurocoord_jax.system.loop import ClosedLoop, State


class Setup(NamedTuple):
    hardware: Hardware
    key_data: Array


class Radio(NamedTuple):
    """What the links remember between samples."""

    samples: Array
    next_time: Array
    sent: Float[Array, "delay+1 N+1 k"] | None
    """The latest packets, newest first."""
    received: Float[Array, "*links k"] | None
    heard: Bool[Array, "*links"] | None
    variation: Array
    """The sum of all changes of the inputs."""

    @classmethod
    def start(cls, setup: Setup, loop: ClosedLoop, y: State) -> "Radio":
        hardware, zero = setup.hardware, jnp.zeros(())
        nodes, lossy = jnp.zeros_like(loop.nodes(zero, y)), hardware.packet_loss is not None
        return cls(
            jnp.zeros((), jnp.int32),
            zero,
            None if hardware.delay is None else jnp.zeros((hardware.most_delay + 1, *nodes.shape)),
            loop.graph.senders(nodes) if lossy else None,
            jnp.zeros(loop.graph.weights.shape, bool) if lossy else None,
            zero,
        )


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
    own, packets, weights, after = _exchange(setup, loop, loop.nodes(zero, y), radio)
    places = jnp.pad(loop.places, ((1, 0), (0, own.shape[1] - dimension)))
    gaps = (graph.receivers(own) - packets) - (graph.receivers(places[1:]) - graph.senders(places))
    errors = graph.total(weights[..., None] * gaps)
    moving: Any = (None, None) if y.delta_rate is None else (own[:, dimension:], errors[:, dimension:])
    seen = loop.observe(zero, y)._replace(
        position=loop.origin[None] + own[:, :dimension],
        velocity=moving[0],
        e1=errors[:, :dimension],
        e1_rate=moving[1],
        states=loop.heard_states(own, packets, weights),
    )
    new_u, law = team.sample(loop.controller, seen, y.law, 1 / hardware.rate, hardware.saturation)
    change = jnp.where(radio.samples > 0, jnp.sum(norm(new_u - u, axis=1)), 0)
    samples = radio.samples + 1
    after = after._replace(samples=samples, next_time=samples / hardware.rate, variation=radio.variation + change)
    return select(loop.epoch >= radio.next_time, (y._replace(law=law), new_u, after), (y, u, radio))
