"""Places that move: along a path, with the leader's heading, or with several leaders."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.problem.arrays import count_reached, epsilon, norm, pick
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.leaders import Motion
from neurocoord_jax.problem.tasks import Containment


class Places(NamedTuple):
    """Each follower's, from the leader."""

    position: Float[Array, "N n"]
    velocity: Float[Array, "N n"]


class Heading(NamedTuple):
    """The leader's, in the plane of the first two axes."""

    direction: Float[Array, " 2"]
    top_speed: Float[Array, ""]
    """So far. A speed far below it is only rounding, and has no direction."""

    @classmethod
    def start(cls, leader: Motion) -> "Heading":
        """A leader that starts from rest heads where it is about to go."""
        push = leader.acceleration[:2]
        direction = jnp.where(norm(push) > 0, push, jnp.array([1.0, 0.0]))
        return cls(direction / norm(direction), jnp.zeros(())).after(leader)

    def after(self, leader: Motion) -> "Heading":
        speed = norm(leader.velocity[:2])
        top_speed = jax.lax.stop_gradient(jnp.maximum(self.top_speed, norm(leader.velocity)))
        moving = speed > 1000 * epsilon() * top_speed
        return Heading(jnp.where(moving, leader.velocity[:2] / jnp.where(moving, speed, 1), self.direction), top_speed)

    def turn_rate(self, leader: Motion) -> Array:
        (vx, vy), (ax, ay) = leader.velocity[:2], leader.acceleration[:2]
        squared = vx * vx + vy * vy + 100 * epsilon() * self.top_speed**2
        return (vx * ay - vy * ax) / jnp.where(squared > 0, squared, 1)


def _turned(places: Places, heading: Heading, leader: Motion) -> Places:
    (cos, sin), turn_rate = heading.direction, heading.turn_rate(leader)

    def rotated(rows: Array) -> Array:
        x, y = rows[:, :1], rows[:, 1:2]
        return jnp.hstack([cos * x - sin * y, sin * x + cos * y, rows[:, 2:]])

    position = rotated(places.position)
    swing = turn_rate * jnp.hstack([-position[:, 1:2], position[:, :1], jnp.zeros_like(position[:, 2:])])
    return Places(position, rotated(places.velocity) + swing)


class Paths(NamedTuple):
    """What the user's functions of time give at one moment."""

    formations: list[Places | None]
    other_leaders: list[Motion]


class MovingPlaces(eqx.Module):
    paths: tuple[Callable | None, ...] = eqx.field(static=True)
    turning: tuple[bool, ...] = eqx.field(static=True)
    """One of each for each formation."""
    starts: Float[Array, " formations"]
    containment: Containment | None

    @classmethod
    def of(cls, instance: Instance) -> "MovingPlaces | None":
        """`None` if the places stand still."""
        paths = tuple(formation.path for formation in instance.formations)
        turning = tuple(formation.frame == "leader" for formation in instance.formations)
        if not (any(paths) or any(turning) or instance.containment):
            return None
        starts = jnp.asarray([formation.start for formation in instance.formations], float)
        return cls(paths, turning, starts, instance.containment and instance.containment.prepared())

    @property
    def built_in(self) -> bool:
        others = self.containment.others if self.containment else ()
        return not any(self.paths) and all(leader.built_in for leader in others)

    def paths_at(self, t: Array) -> Paths:
        def along(path: Callable) -> Places:
            return Places(*jax.jvp(lambda t: jnp.asarray(path(t), float), (t,), (jnp.ones_like(t),)))

        others = self.containment.others if self.containment else ()
        return Paths([path and along(path) for path in self.paths], [leader.motion(t, None) for leader in others])

    def at(self, fixed: Array, since: Array, paths: Paths, leader: Motion, heading: Heading | None) -> Places:
        """The places of the formation that applies after the change at the time `since`."""
        options = []
        for path, turning in zip(paths.formations, self.turning, strict=True):
            places = Places(fixed, jnp.zeros_like(fixed)) if path is None else Places(fixed + path[0], path[1])
            options.append(_turned(places, heading.after(leader), leader) if turning and heading else places)
        current = count_reached(self.starts[1:], since)
        places = jax.tree.map(lambda *each: pick(jnp.stack(each), current), *options)
        if self.containment is None:
            return places
        return Places(*map(jnp.add, places, self.containment.places(leader, paths.other_leaders), strict=True))
