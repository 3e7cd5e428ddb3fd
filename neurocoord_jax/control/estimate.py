"""A function's estimate on a grid, with the uniform error bound (3)-(4) of the kernel paper."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import values

MAX_GRID_POINTS = 10_000_000


@dataclasses.dataclass(frozen=True)
class Grid:
    """Evenly spaced points that cover a box: the ρ-cover of the kernel paper.

    Args:
        low: The box's least value along each axis.
        high: Its largest.
        spacing: The most that neighbouring points are apart.

    >>> Grid(low=[-1, -2], high=[4, 2], spacing=0.2).shape
    (26, 21)
    """

    low: Sequence[float]
    high: Sequence[float]
    spacing: float

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            object.__setattr__(self, name, tuple(np.ravel(values.numbers(getattr(self, name))).tolist()))
            values.check(f"kernel.{name}", getattr(self, name))
        values.check("kernel.spacing", self.spacing, positive=True)
        if not self.low or len(self.low) != len(self.high) or not np.less(self.low, self.high).all():
            raise InputError(f"the kernel's domain needs low < high on each axis, got {self.low} and {self.high}")
        if self.size > MAX_GRID_POINTS:
            raise InputError(
                f"the grid would have {self.size:.3g} points, over the limit of {MAX_GRID_POINTS:,}: raise the spacing"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            max(1, math.ceil((b - a) / self.spacing - 1e-9)) + 1 for a, b in zip(self.low, self.high, strict=True)
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def step(self) -> np.ndarray:
        return np.subtract(self.high, self.low) / (np.array(self.shape) - 1)

    @property
    def rho(self) -> float:
        """How far a point of the box can be from the nearest grid point."""
        return float(np.linalg.norm(self.step)) / 2

    @property
    def points(self) -> Float[np.ndarray, "*shape d"]:
        axes = map(np.linspace, self.low, self.high, self.shape, strict=True)
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)

    def contains(self, x: Float[Array, " d"]) -> Array:
        return jnp.all((x >= jnp.asarray(self.low)) & (x <= jnp.asarray(self.high)))

    def look_up(self, table: Array, x: Float[Array, " d"], smooth: bool) -> Array:
        """The row of `table` at the grid point nearest to `x`, or the multilinear blend of those around it."""
        last, rows = np.array(self.shape) - 1, table.reshape(self.size, *table.shape[len(self.shape) :])
        strides = np.cumprod([1, *self.shape[:0:-1]])[::-1].astype(np.int32)
        place = jnp.clip((x - jnp.asarray(self.low)) / self.step, 0, last)
        if not smooth:
            return rows[jnp.sum(jnp.round(place).astype(jnp.int32) * strides)]
        cell = jnp.minimum(jnp.floor(place), last - 1)
        first, share, total = jnp.sum(cell.astype(jnp.int32) * strides), place - cell, jnp.zeros(())
        for corner in itertools.product((0, 1), repeat=len(last)):
            weight = math.prod(share[k] if far else 1 - share[k] for k, far in enumerate(corner))
            row = rows[first + int(strides @ corner)]
            total += jnp.where(jnp.isinf(row), row, weight * jnp.where(jnp.isinf(row), 0, row))
        return total


class KernelEstimate(eqx.Module):
    """The estimate `ŷ` and the kernel mass `κ` at each grid point. Where `κ` is 0, the estimate is 0.

    Calling it gives `μ̂(x)`, the estimate at the nearest grid point. With `smooth=True` it blends the
    surrounding points, so that gradients pass through; the same bound holds for the blend. Outside the
    domain it gives the value at the nearest point of the domain, and no bound.

    >>> import neurocoord_jax as nc
    >>> estimate = nc.fit_kernel([[0.4], [0.6]], [[1.0], [3.0]], Grid([0], [1], spacing=0.5), bandwidth=0.2)
    >>> estimate([0.375]).tolist(), estimate([0.375], smooth=True).tolist(), estimate.kappa.tolist()
    ([2.0], [1.5], [0.0, 2.0, 0.0])
    """

    values: Float[Array, "*shape m"]
    kappa: Float[Array, "*shape"]
    bandwidth: Float[Array, "..."]
    grid: Grid = eqx.field(static=True)
    trials: int = eqx.field(static=True, default=1)
    """How many bandwidths the data chose among. The bound shares δ among them, so that it still holds."""

    def __call__(self, x: ArrayLike, smooth: bool = False) -> Float[Array, " m"]:
        return self.grid.look_up(self.values, jnp.asarray(x, float), smooth)

    def alpha(self, delta: float, agents: int = 1) -> Float[Array, "*shape"]:
        """α of (4), for a bound that holds for all `agents` at once."""
        if not 0 < delta < 1:
            raise InputError(f"kernel.delta must lie in (0, 1), got {delta}")
        kappa, half = jnp.maximum(self.kappa, 1), self.values.shape[-1] / 2
        return jnp.sqrt(kappa * (math.log(agents * self.grid.size * self.trials / delta) + half * jnp.log1p(kappa)))

    def beta(self, lipschitz: float, sigma: float, delta: float, agents: int = 1) -> Float[Array, "*shape"]:
        """β of (3), for noise that is sub-Gaussian with parameter `sigma`. Infinite where there is no data."""
        values.check("kernel.lipschitz", lipschitz, nonnegative=True)
        values.check("the noise level", sigma, nonnegative=True)
        known = (self.kappa > 0) & jnp.isfinite(self.values).all(axis=-1)
        noise = 2 * sigma * self.alpha(delta, agents) / jnp.where(known, self.kappa, 1)
        return jnp.where(known, lipschitz * (self.bandwidth + self.grid.rho) + noise, jnp.inf)

    def bound(self, x: ArrayLike, beta: Array, smooth: bool = False) -> Array:
        """The bound on `‖μ̂(x) - f(x)‖`, given `beta`. Infinite outside the domain."""
        x = jnp.asarray(x, float)
        return jnp.where(self.grid.contains(x), self.grid.look_up(beta, x, smooth), jnp.inf)
