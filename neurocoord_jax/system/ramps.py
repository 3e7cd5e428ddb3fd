"""Steering steps over the ramps that stand in for switches of the state.

A ramp is a thin share of its level's range, and thinner at each tighter solve, so the checks see what it changes.
Steps land on each ramp and cross it in several parts. A thin zone is then never jumped, and the derivative of the time
of crossing is in the derivative of the steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.problem.arrays import epsilon
from neurocoord_jax.system.switches import Switch

Readings = dict[str, list[Switch]]
"""The switches of each part of a model."""
Sizes = dict[str, Float[Array, " switches"]]

_LEAST_SPACINGS = 300
"""A ramp spans at least this many floating-point numbers."""
_UNBORN = 1e-6
"""The range of a level that has so far been exactly 0, so that its ramp has some width."""
_AIM, _MOST = 0.12, 0.2
"""The shares of a ramp that a step aims to cross, and may cross."""


def ranges(readings: Readings, before: Sizes | None = None) -> Sizes:
    """The largest size that each level has had. A periodic one has the size 1."""

    def largest(switch: Switch) -> Array:
        size = jnp.max(jnp.where(jnp.isfinite(switch.level), abs(switch.level), 0))
        return jnp.maximum(1, size / 30) if switch.periodic else size

    now = jax.lax.stop_gradient({name: jnp.stack(list(map(largest, each))) for name, each in readings.items()})
    if before is None:
        return jax.tree.map(lambda size: jnp.where(size > 0, size, _UNBORN), now)
    return jax.tree.map(jnp.maximum, before, now)


def widths(sizes: Sizes, share: Array) -> Sizes:
    """Of ramps that take this share of their levels' ranges."""
    return jax.tree.map(lambda size: size * jnp.maximum(share, _LEAST_SPACINGS * epsilon()), sizes)


class Passage(NamedTuple):
    """Where each switch stands before and after a move, in units in which its ramp runs from 0 to 1."""

    start: Float[Array, " entries"]
    end: Float[Array, " entries"]

    @classmethod
    def between(cls, before: Readings, after: Readings, widths: Sizes) -> "Passage":
        rows = []
        for name in before:
            for a, b, width in zip(before[name], after[name], widths[name], strict=True):
                start, end = a.level.ravel(), b.level.ravel()
                if a.periodic:
                    below = jnp.floor(start)
                    nearest = below + ((end > start) & (start - below >= width))
                    start, end = start - nearest, end - nearest
                rows.append(jnp.stack([start, end]) / width + 0.5 * a.centred)
        both = jax.lax.stop_gradient(jnp.hstack(rows))
        return cls(*jnp.where(jnp.isfinite(both).all(axis=0, keepdims=True), both, -1))

    @property
    def crossed(self) -> Array:
        """The largest share of a ramp that the move crosses."""
        return jnp.max(abs(jnp.clip(self.end, 0, 1) - jnp.clip(self.start, 0, 1)))

    @property
    def too_far(self) -> Array:
        """A long step may not even end on a ramp, or the ramp's steep slope would count for all of its length."""
        ends_on_ramp = (self.end > 0) & (self.end < 1)
        return (self.crossed > _MOST) | jnp.any(ends_on_ramp & (abs(self.end - self.start) > 2 * _MOST))

    def aim(self, accepted: Array) -> Array:
        """The longest next step, as a multiple of this one, if the levels go on at the same rates."""
        here, speed = jnp.where(accepted, self.end, self.start), self.end - self.start
        ahead = jnp.where(speed > 0, here < 1 - _AIM, (speed < 0) & (here > _AIM))
        nearest = jnp.clip(here, 0, 1)
        # From afar, aim just short of the ramp.
        target = nearest + jnp.sign(speed) * jnp.where(abs(here - nearest) > 2 * _AIM, -_AIM / 2, _AIM)
        return jnp.min(jnp.where(ahead, (target - here) / jnp.where(ahead, speed, 1), jnp.inf))

    @property
    def to_first_middle(self) -> Array:
        """The share of the move that reaches the middle of a ramp, or 1. From there, Newton's method converges."""
        start, end = self.start - 0.5, self.end - 0.5
        passing = (jnp.sign(start) != jnp.sign(end)) & (abs(start) > _AIM)
        return jnp.min(jnp.where(passing, start / jnp.where(passing, start - end, 1), 1))
