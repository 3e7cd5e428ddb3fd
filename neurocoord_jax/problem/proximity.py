"""Which bodies are near each follower, and how near: all pairs in a small team, and neighbour lists in a large one."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from neurocoord_jax.problem.leaders import Motion
from neurocoord_jax.problem.obstacles import direction
from neurocoord_jax.problem.safety import ALL_PAIRS_UP_TO, Safety

SKIN = 0.5
"""A list holds the followers up to this share of the range beyond it, so that it lasts for a step."""
_CELLS = 1024
"""Along each axis, after which the cells repeat."""


class Nearby(NamedTuple):
    """The bodies around an agent: the followers, then any real leader, then the obstacles.

    Example:
        >>> def least_gap(seen):  # In a law's method.
        ...     return jnp.min(jnp.where(seen.nearby.sensed, seen.nearby.clearance, jnp.inf))
    """

    sensed: Bool[Array, "*N bodies"]
    """Whether the slot holds a body. For a law, also whether that is within range."""
    clearance: Float[Array, "*N bodies"]
    """The gap between the two surfaces, negative in a collision."""
    distance: Float[Array, "*N bodies"]
    """From the agent's centre to the body's, or to the nearest point of a box or a wall."""
    away: Float[Array, "*N bodies n"]
    """The unit vector that leads away from the body."""
    velocity: Float[Array, "*N bodies n"]
    """The body's own. That of a first-order follower is unknown, and given as 0."""
    is_follower: Bool[Array, "*N bodies"]

    def within(self, reach: Array) -> "Nearby":
        """With zeros for whatever is farther."""
        sensed = self.sensed & (self.clearance < reach)

        def masked(x: Array) -> Array:
            return jnp.where(sensed if x.ndim == sensed.ndim else sensed[..., None], x, jnp.zeros_like(x))

        return jax.tree.map(masked, self)


class NeighbourList(NamedTuple):
    followers: Int[Array, "N slots"]
    """An empty slot holds the follower's own number."""
    overflowed: Bool[Array, ""]


def _cell_numbers(cells: Int[Array, "... axes"]) -> Int[Array, "..."]:
    return sum((cells[..., axis] % _CELLS) * _CELLS**axis for axis in range(cells.shape[-1]))  # type: ignore[return-value]


def neighbour_list(position: Float[Array, "N n"], safety: Safety, reach: Array, present: Any) -> NeighbourList | None:
    """The followers whose surfaces may be within `reach` of each one's. `None` in a small team."""
    if len(position) <= ALL_PAIRS_UP_TO:
        return None
    position, width = jax.lax.stop_gradient((position, reach + 2 * jnp.max(safety.radius)))
    own, slots = jnp.arange(len(position), dtype=jnp.int32), safety.neighbours
    cells = jnp.floor(position[:, :3] / width).astype(jnp.int32)
    numbers = _cell_numbers(cells) if present is None else jnp.where(present, _cell_numbers(cells), -1)
    numbers, order = jax.lax.sort((numbers, own), num_keys=1)
    shifts = np.array(list(itertools.product((-1, 0, 1), repeat=cells.shape[1])), np.int32)
    around = _cell_numbers(cells[:, None] + shifts[None])
    first, last = (jnp.searchsorted(numbers, around, side=side).astype(jnp.int32) for side in ("left", "right"))

    # The members of the cells around a follower, one cell after another. Most of them are too far.
    room, ends = (3 if cells.shape[1] < 3 else 7) * (slots + 1), jnp.cumsum(last - first, axis=1)
    turn = jnp.arange(room, dtype=jnp.int32)[None, None]
    inside = (turn >= (ends - (last - first))[..., None]) & (turn < ends[..., None])
    places = jnp.sum(jnp.where(inside, turn + (last - ends)[..., None], 0), axis=1)
    candidates = order[places]
    squares = jnp.sum((position[candidates] - position[:, None]) ** 2, axis=2)
    near = jnp.any(inside, axis=1) & (candidates != own[:, None]) & (squares < width**2)

    rank = jnp.where(near, jnp.cumsum(near, axis=1, dtype=jnp.int32) - 1, room + turn[0])
    nobody = jnp.broadcast_to(own[:, None], (len(own), slots))
    listed = nobody.at[own[:, None], rank].set(candidates, mode="drop", unique_indices=True)
    return NeighbourList(listed, jnp.any(ends[:, -1] > room) | jnp.any(jnp.sum(near, axis=1) > slots))


def _followers(safety: Safety, position: Array, velocity: Array, listed: NeighbourList | None, present: Any) -> Nearby:
    own = np.arange(len(position))

    def others(rows: Array) -> Array:
        return jnp.broadcast_to(rows[None], (len(rows), *rows.shape)) if listed is None else rows[listed.followers]

    sensed = jnp.asarray(own[:, None] != (own[None] if listed is None else listed.followers))
    if present is not None:
        sensed &= others(present)
    distance, away = direction(position[:, None] - others(position))
    clearance = distance - (safety.radius[:, None] + others(safety.radius))
    return Nearby(sensed, clearance, distance, away, others(velocity), jnp.ones_like(sensed))


def _unyielding(safety: Safety, distance: Array, away: Array, thickness: Array, velocity: Array) -> Nearby:
    clearance = distance - thickness[None] - safety.radius[:, None]
    everyone = jnp.ones(distance.shape, bool)
    return Nearby(everyone, clearance, distance, away, jnp.broadcast_to(velocity, away.shape), ~everyone)


def nearby(
    safety: Safety,
    t: Array,
    leader: Motion,
    position: Float[Array, "N n"],
    velocity: Float[Array, "N n"] | None = None,
    listed: NeighbourList | None = None,
    present: Bool[Array, " N"] | None = None,
) -> Nearby:
    """For every follower. Their positions are measured from the leader, and their velocities are their own."""
    found = [_followers(safety, position, jnp.zeros_like(position) if velocity is None else velocity, listed, present)]
    if safety.leader_radius is not None:
        found.append(_unyielding(safety, *direction(position[:, None]), safety.leader_radius[None], leader.velocity))
    for obstacle in safety.obstacles:
        offsets = position[:, None] + (leader.position[None] - obstacle.centre_at(t))[None]
        found.append(_unyielding(safety, *jax.vmap(obstacle.distance)(offsets), obstacle.thickness, obstacle.velocity))
    whole = jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *found)
    return whole if present is None else whole._replace(sensed=whole.sensed & present[:, None])
