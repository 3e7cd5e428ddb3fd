"""How a run ended, and the metrics that are accumulated while it steps."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.simulation.loop import ClosedLoop, State


class Status(enum.IntEnum):
    """How a run ended. It compares equal to the integers in `status` arrays."""

    ok = 0
    diverged = 1
    step_limit = 2


class Metrics(NamedTuple):
    """Measures of one run, NaN unless it ended as `ok`. The error is `‖e1‖ + ‖ė1‖` of the stacked vectors."""

    final_error: Float[Array, "*runs"]
    error_integral: Float[Array, "*runs"]
    settling_time: Float[Array, "*runs"]
    """When the error fell into the band of `SolverSettings.settling_band` for good; infinite if it has not."""
    control_energy: Float[Array, "*runs"]
    """`∫ Σ ‖u_i‖² dt`."""
    peak_input: Float[Array, "*runs"]
    """`max ‖u_i‖`, between saved times too."""
    least_distance: Float[Array, "*runs"]
    """Between any two followers; infinite if there is only one."""


class Tally(NamedTuple):
    """The running values behind the metrics that are not integrals."""

    error: Array
    start_error: Array
    settling_time: Array
    peak_input_squared: Array
    least_distance_squared: Array

    @classmethod
    def start(cls) -> "Tally":
        return cls(*(jnp.asarray(value, float) for value in (0, 1, 0, 0, jnp.inf)))

    def after(
        self, loop: ClosedLoop, h: Array, y0: State, y1: State, inputs: tuple[Array, ...], band: float
    ) -> "Tally":
        """The tally after a step of length `h` from `y0` to `y1`."""
        error = loop.error(y1)
        start = jnp.where(h == 0, jnp.maximum(self.start_error, error), self.start_error)
        above, crossed = error > band * start, (self.error > band * start) & (error <= band * start)
        share = (self.error - band * start) / jnp.where(crossed, self.error - error, 1)
        settled = jnp.where(above, jnp.inf, jnp.where(crossed, loop.epoch + h * share, self.settling_time))
        largest = self.peak_input_squared
        for u in inputs:
            largest = jnp.maximum(largest, jnp.max(jnp.sum(u * u, axis=1)))
        closest = _closest_squared(loop.places + y0.delta, y1.delta - y0.delta)
        return Tally(error, start, settled, largest, jnp.minimum(self.least_distance_squared, closest))

    def metrics(self, y: State) -> Metrics:
        def root(square: Array) -> Array:
            plain = (square > 0) & jnp.isfinite(square)
            return jnp.where(plain, jnp.sqrt(jnp.where(plain, square, 1)), square)

        peak, least = root(self.peak_input_squared), root(self.least_distance_squared)
        return Metrics(self.error, y.error_integral, self.settling_time, y.control_energy, peak, least)


def _closest_squared(position: Float[Array, "N n"], move: Float[Array, "N n"]) -> Array:
    """The least squared distance of any pair, each follower moving in a straight line."""
    gap, closing = position[:, None] - position[None], move[:, None] - move[None]
    share = jnp.clip(-jnp.sum(gap * closing, axis=2) / (jnp.sum(closing * closing, axis=2) + 1e-12), 0, 1)
    squares = jnp.sum((gap + share[:, :, None] * closing) ** 2, axis=2)
    return jnp.min(jnp.where(jnp.eye(len(position), dtype=bool), jnp.inf, squares))
