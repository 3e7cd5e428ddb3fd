"""How a run ended, and the metrics that are accumulated while it steps."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.system.loop import ClosedLoop, State

_PAIRS_UP_TO = 200
"""Beyond this many followers, looking at every pair would cost more than the step."""


class Status(enum.IntEnum):
    """How a run ended. It compares equal to the integers in `status` arrays."""

    ok = 0
    diverged = 1
    step_limit = 2
    """It used up the `solver.max_steps` that the user set."""
    unresolved = 3
    """It could not be solved to `solver.accuracy`, so its verdict is unknown."""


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
    least_distance: Float[Array, "*runs"] | None
    """Between any two followers; infinite if there is only one. `None` for a team of over 200."""
    chattering: Float[Array, "*runs"] | None = None
    """In the sampled mode, `Σ ‖Δu_i‖` over all followers and samples, per second."""
    time_outside: Float[Array, "*runs"] | None = None
    """With kernel compensation, how long some follower was outside the estimator's domain."""

    def measured(self) -> dict[str, Any]:
        """The metrics that apply to this job."""
        return {name: values for name, values in self._asdict().items() if values is not None}


class Tally(NamedTuple):
    """The running values behind the metrics that are not integrals."""

    error: Array
    start_error: Array
    settling_time: Array
    peak_input_squared: Array
    least_distance_squared: Any
    time_outside: Any

    @classmethod
    def start(cls, loop: ClosedLoop, y: State) -> "Tally":
        zero = jnp.zeros(())
        closest = zero + jnp.inf if len(y.delta) <= _PAIRS_UP_TO else None
        return cls(zero, zero + 1, zero, zero, closest, None if loop.outside(zero, y) is None else zero)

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
        closest, outside = self.least_distance_squared, self.time_outside
        if closest is not None:
            closest = jnp.minimum(closest, _closest_squared(loop.places + y0.delta, y1.delta - y0.delta))
        if outside is not None:
            outside += h * (loop.outside(jnp.zeros_like(h), y0) | loop.outside(h, y1))
        return Tally(error, start, settled, largest, closest, outside)

    def metrics(self, y: State, chattering: Array | None) -> Metrics:
        def root(square: Array) -> Array:
            plain = (square > 0) & jnp.isfinite(square)
            return jnp.where(plain, jnp.sqrt(jnp.where(plain, square, 1)), square)

        peak, least = jax.tree.map(root, (self.peak_input_squared, self.least_distance_squared))
        return Metrics(
            self.error,
            y.error_integral,
            self.settling_time,
            y.control_energy,
            peak,
            least,
            chattering,
            self.time_outside,
        )


def _closest_squared(position: Float[Array, "N n"], move: Float[Array, "N n"]) -> Array:
    """The least squared distance of any pair, each follower moving in a straight line."""
    gap, closing = position[:, None] - position[None], move[:, None] - move[None]
    share = jnp.clip(-jnp.sum(gap * closing, axis=2) / (jnp.sum(closing * closing, axis=2) + 1e-12), 0, 1)
    squares = jnp.sum((gap + share[:, :, None] * closing) ** 2, axis=2)
    return jnp.min(jnp.where(jnp.eye(len(position), dtype=bool), jnp.inf, squares))
