"""What followers learn over their links."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Neighbours
from neurocoord_jax.problem.arrays import norm
from neurocoord_jax.problem.graphs import Graph

_FADING = 0.1
"""The share of its range over which a link fades out."""


class Reception(NamedTuple):
    """Positions, and then any velocities, relative to the leader's present ones."""

    own: Float[Array, "N k"]
    """What each follower knows of itself."""
    packets: Float[Array, "*links k"]
    """What each link has delivered."""
    weights: Float[Array, "*links"]
    """0 for a link that is down."""


def with_leader_row(followers: Float[Array, "N k"]) -> Float[Array, "N+1 k"]:
    return jnp.pad(followers, ((1, 0), (0, 0)))


def lengths(graph: Graph, position: Float[Array, "N n"]) -> Float[Array, "*links"]:
    """Of the links, given positions relative to the leader."""
    return norm(graph.receivers(position) - graph.senders(with_leader_row(position)), axis=-1)


def faded(graph: Graph, position: Float[Array, "N n"], link_range: Array | None) -> Float[Array, "*links"]:
    """The links' weights, which fall smoothly to 0 at the range."""
    if link_range is None:
        return graph.weights
    nearness = jnp.clip((1 - lengths(graph, position) / link_range) / _FADING, 0, 1)
    return graph.weights * nearness**2 * (3 - 2 * nearness)


def local_errors(graph: Graph, reception: Reception, places: Float[Array, "N k"]) -> Float[Array, "N k"]:
    """`e1`, and then any `ė1`, as the followers compute them."""
    own, packets, weights = reception
    return graph.weighted_gaps(weights, own - places, packets - graph.senders(with_leader_row(places)))


def heard_states(graph: Graph, reception: Reception, leader: Float[Array, " k"]) -> Float[Array, "N nodes k"]:
    """`Observation.states`, given the leader's true state."""
    own, heard, weights = reception
    if weights.ndim == 1:
        ends, shape = (graph.links.to, graph.links.source), (len(own), len(own) + 1)  # type: ignore[attr-defined]
        heard = jnp.zeros((*shape, own.shape[1])).at[ends].add(jnp.where(weights[:, None] != 0, heard, 0))
        weights = jnp.zeros(shape).at[ends].add(weights)
    itself = jnp.eye(len(own), len(own) + 1, 1, dtype=bool)[:, :, None]
    known = itself | (weights != 0)[:, :, None]
    return jnp.where(known, leader[None, None] + jnp.where(itself, own[:, None], heard), 0)


def _slotted(graph: Graph, weights: Array, rows: Array) -> Float[Array, "N slots k"]:
    return graph.by_follower(jnp.where(weights[..., None] != 0, rows, 0))


def neighbours(graph: Graph, reception: Reception, places: Float[Array, "N n"]) -> Neighbours:
    """Every follower's, without the messages."""
    (own, packets, weights), dimension = reception, places.shape[1]
    relative = _slotted(graph, weights, packets - graph.receivers(own))
    weight = graph.by_follower(weights[..., None])[..., 0]
    velocity: Any = relative[..., dimension:] if own.shape[1] > dimension else None
    return Neighbours(
        node=graph.by_follower(graph.senders(jnp.arange(len(own) + 1, dtype=jnp.int32)[:, None]))[..., 0],
        heard=weight != 0,
        weight=weight,
        position=relative[..., :dimension],
        velocity=velocity,
        offset=_slotted(graph, weights, graph.senders(with_leader_row(places)) - graph.receivers(places)),
    )


def packed(of_leader: Any, of_followers: Any) -> Float[Array, "nodes size"]:
    """Each node's message, as a row."""
    each = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), of_leader, of_followers)
    return jnp.hstack([rows.reshape(len(rows), -1) for rows in jax.tree.leaves(each)])


def unpacked(graph: Graph, weights: Array, delivered: Float[Array, "*links size"], like: Any) -> Any:
    """`Neighbours.message` of every follower, from the links' rows. `like` is one message."""
    rows, (leaves, structure) = _slotted(graph, weights, delivered), jax.tree.flatten(like)
    parts, start = [], 0
    for leaf in leaves:
        parts.append(rows[..., start : start + leaf.size].reshape(*rows.shape[:2], *leaf.shape))
        start += leaf.size
    return jax.tree.unflatten(structure, parts)
