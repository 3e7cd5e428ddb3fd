"""Kernel regression on a grid, with the uniform error bound (3)-(4) of the kernel paper.

It is useful alone: everything here is a pure JAX function of the samples, in any dimension.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem import values

KERNELS: dict[str, Callable[[Array], Array]] = {
    "box": jnp.ones_like,
    "triangular": lambda square: 1 - jnp.sqrt(square + 1e-30),
    "epanechnikov": lambda square: 1 - square,
    "biweight": lambda square: (1 - square) ** 2,
}
"""Each kernel as a function of `v²`, for `|v| ≤ 1`. All lie in [0, 1] and vanish beyond: Assumption 4."""
MAX_GRID_POINTS = 10_000_000
_CHUNK = 128
_SORT_FROM = 2**24
"""From this many pairs of a sample and a grid point, samples are sorted into tiles that see part of the grid."""


@dataclasses.dataclass(frozen=True)
class Grid:
    """Evenly spaced points, at most `spacing` apart, that ρ-cover the box from `low` to `high`."""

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
        return np.stack(np.meshgrid(*map(np.linspace, self.low, self.high, self.shape), indexing="ij"), axis=-1)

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
    """

    values: Float[Array, "*shape m"]
    kappa: Float[Array, "*shape"]
    bandwidth: Float[Array, ""]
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


def _tiled(x: Array, y: Array, grid: Grid, reach: float) -> tuple[Array, Array, Array, tuple[int, ...]]:
    """Samples in chunks that each lie in one tile, the corner of each chunk's window, and the window's shape."""
    count, shape = len(x), np.array(grid.shape)
    margin = np.ceil(reach / grid.step).astype(int) + 1
    # Tiles hold a few chunks each on average, so that little is padding.
    side = max(4, math.ceil((4 * _CHUNK * grid.size / count) ** (1 / len(shape))))
    tiles, window = -(-shape // side), np.minimum(side + 2 * margin, shape)
    cell = jnp.clip((x - jnp.asarray(grid.low)[None]) / grid.step[None], 0, shape[None] - 1).astype(jnp.int32)
    tile = jnp.ravel_multi_index(tuple((cell // side).T), tuple(tiles), mode="clip")
    tile, order = jax.lax.sort((tile, jnp.arange(count)), num_keys=1)
    held = jnp.bincount(tile, length=int(tiles.prod()))
    padding = -held % _CHUNK
    slot = jnp.arange(count) + (jnp.cumsum(padding) - padding)[tile]
    chunks = count // _CHUNK + len(held) + 1
    x, y, cell = (jnp.zeros((chunks * _CHUNK, a.shape[1]), a.dtype).at[slot].set(a[order]) for a in (x, y, cell))
    return (
        x,
        y,
        jnp.clip(cell[::_CHUNK] // side * side - margin[None], 0, (shape - window)[None]),
        tuple(window),
    )


@functools.partial(jax.jit, static_argnames=("grid", "kernel", "reach"))
def _sums(x: Array, y: Array, weight: Array, bandwidth: Array, grid: Grid, kernel: str, reach: float | None) -> Array:
    """`Σ K (y, 1)` over the samples, at each grid point. `reach` bounds the bandwidth, if that is known."""
    y, dimension = jnp.column_stack([y, jnp.ones(len(y))]) * weight[:, None], x.shape[1]
    if reach is not None and len(x) * grid.size >= _SORT_FROM:
        x, y, corners, window = _tiled(x, y, grid, reach)
    else:
        x, y = (jnp.pad(a, ((0, -len(a) % _CHUNK), (0, 0))) for a in (x, y))
        corners, window = jnp.zeros((len(x) // _CHUNK, dimension), jnp.int32), grid.shape

    def add(total: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, y, corner = chunk
        square = jnp.zeros(())
        for k, size in enumerate(window):
            along = (corner[k] + jnp.arange(size)) * grid.step[k] + grid.low[k]
            gaps = ((along[None] - x[:, k, None]) / bandwidth) ** 2
            square += gaps.reshape(_CHUNK, *(size if axis == k else 1 for axis in range(dimension)))
        weights = jnp.where(square <= 1, KERNELS[kernel](jnp.minimum(square, 1)), 0)
        part = jnp.tensordot(y, weights, (0, 0), precision="highest")
        if window == grid.shape:
            return total + part, None
        start = (jnp.zeros_like(corner[0]), *corner)
        return jax.lax.dynamic_update_slice(total, jax.lax.dynamic_slice(total, start, part.shape) + part, start), None

    chunks = (x.reshape(-1, _CHUNK, dimension), y.reshape(-1, _CHUNK, y.shape[1]), corners)
    return jnp.moveaxis(jax.lax.scan(add, jnp.zeros((y.shape[1], *grid.shape)), chunks)[0], 0, -1)


def _checked(x: Any, y: Any, grid: Grid, kernel: str) -> tuple[Array, Array]:
    if kernel not in KERNELS:
        raise unknown("kernel", kernel, KERNELS)
    x, y = values.numbers(x), values.numbers(y)
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y) or x.shape[1] != len(grid.shape) or not len(x):
        raise InputError(
            f"samples need the shapes (S, {len(grid.shape)}) and (S, m) with S > 0, got {x.shape} and {y.shape}"
        )
    values.check("the samples' x", x)
    values.check("the samples' y", y)
    return jnp.asarray(x, float), jnp.asarray(y, float)


def _estimate(
    x: Array, y: Array, weight: Array, h: Any, grid: Grid, kernel: str, reach: Any, trials: int = 1
) -> KernelEstimate:
    sums = _sums(x, y, weight, h, grid, kernel, reach)
    kappa = jnp.where(h > 0, sums[..., -1], 0)
    known = kappa[..., None] > 0
    return KernelEstimate(
        jnp.where(known, sums[..., :-1] / jnp.where(known, kappa[..., None], 1), 0),
        kappa,
        jnp.asarray(h, float),
        grid,
        trials,
    )


def fit_kernel(x: ArrayLike, y: ArrayLike, grid: Grid, bandwidth: ArrayLike, kernel: str = "box") -> KernelEstimate:
    """The Nadaraya-Watson estimate, at the grid's points, from samples `y = f(x) + noise`.

    >>> x = np.linspace(0, 1, 101)[:, None]
    >>> estimate = fit_kernel(x, 2 * x, Grid([0], [1], spacing=0.1), bandwidth=0.055)
    >>> round(float(estimate([0.52])[0]), 3)
    1.0
    """
    x, y = _checked(x, y, grid, kernel)
    values.check("kernel.bandwidth", bandwidth, positive=True)
    reach = None if values.is_traced(bandwidth) else float(bandwidth)  # type: ignore[arg-type]
    return _estimate(x, y, jnp.ones(len(x)), bandwidth, grid, kernel, reach)


def choose_bandwidth(
    x: ArrayLike,
    y: ArrayLike,
    grid: Grid,
    kernel: str = "box",
    *,
    bound: Callable[[KernelEstimate], Array] | None = None,
    candidates: Sequence[float] | None = None,
) -> KernelEstimate:
    """The estimate whose bandwidth has the least four-fold cross-validation error, or the smallest largest
    `bound(estimate)`. By default there are 12 candidates, from the grid's ρ to a quarter of its diagonal."""
    x, y = _checked(x, y, grid, kernel)
    widest = max(float(np.linalg.norm(np.subtract(grid.high, grid.low))) / 4, 2 * grid.rho)
    tried = np.geomspace(grid.rho, widest, 12) if candidates is None else values.numbers(candidates)
    values.check("the candidate bandwidths", tried, positive=True)
    fit = functools.partial(_estimate, x, y, grid=grid, kernel=kernel, reach=float(tried.max()), trials=len(tried))

    def score(h: Array) -> Array:
        if bound is not None:
            return jnp.max(bound(fit(jnp.ones(len(x)), h)))

        def miss(fold: Array) -> Array:
            held_out = jnp.arange(len(x)) % 4 == fold
            return jnp.sum(held_out[:, None] * (jax.vmap(fit(1.0 - held_out, h))(x) - y) ** 2)

        return jnp.sum(jax.lax.map(miss, jnp.arange(4)))

    # Widest first: where no candidate covers the domain, the widest comes nearest.
    tried = jnp.asarray(np.sort(tried)[::-1].copy(), float)
    return fit(jnp.ones(len(x)), tried[jnp.argmin(jax.lax.map(score, tried))])
