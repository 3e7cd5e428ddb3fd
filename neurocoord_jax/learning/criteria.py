"""A goal as numbers without units: a loss, and for each limit an excess that must not be positive.

An axis of `terms` has one entry for the loss or the bounded share, and then one for each bound.
"""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from neurocoord_jax.learning.goal import Goal
from neurocoord_jax.learning.objective import BALANCE, Objective, log_scale, read, signed_log, typical_size
from neurocoord_jax.problem.success import Limit
from neurocoord_jax.system.metrics import Metrics

FAILURE_UNIT = 0.15
"""The excess of an e-fold in the share of failures. It conditions the search, and does not move the optimum."""
_INPUT_METRICS = {"peak_input", "control_energy"}
_ROUNDING = 1e-3
"""A peak input that equals the start's, as under saturation, is not above it."""
_CHUNK = 1024


class Bound(NamedTuple):
    """One end of a limit. Without a `level`, the metric's geometric mean is held to that of the start."""

    metric: str
    sign: int = 1
    """1 for an upper end, and -1 for a lower one."""
    level: float | None = None
    allowed: float = 0.0
    """The share of the runs that may be beyond the level."""


class Sample(NamedTuple):
    """Some controllers on the same weighted instances."""

    readings: Float[np.ndarray, "controllers instances terms"]
    """`Criteria.readings`. NaN for a run that did not end as `ok`."""
    bounded: Bool[np.ndarray, "controllers instances"]
    cut_short: Float[np.ndarray, "controllers instances"]
    """The share of the duration that a run did not reach."""
    start: Float[np.ndarray, "instances terms"]
    """The starting controller's readings. NaN where it was not run, or not bounded."""
    weights: Float[np.ndarray, " instances"]
    """They add up to 1."""
    resolution: float
    """One over the number of instances that these stand for."""

    def half(self, which: int) -> "Sample":
        """Every other instance."""
        rows = slice(which, None, 2)
        readings, bounded, cut_short = (x[:, rows] for x in (self.readings, self.bounded, self.cut_short))
        weights = self.weights[rows] / self.weights[rows].sum()
        return Sample(readings, bounded, cut_short, self.start[rows], weights, self.resolution)


class Estimate(NamedTuple):
    loss: Float[np.ndarray, " controllers"]
    excess: Float[np.ndarray, "controllers terms"]
    """First for the bounded share, then for each bound. It is about the relative amount by which a limit is broken."""
    margin: Float[np.ndarray, " terms"]
    """The part of each excess that only leaves room for the error of the solver or of the sample."""
    influence: Float[np.ndarray, "controllers instances terms"]
    """The derivatives of the loss and of the bounds' excesses by the readings."""


def share_between(values: np.ndarray, weights: np.ndarray, low: float, high: float) -> np.ndarray:
    """Weights for the mean of the values that lie between the shares `low` and `high`, counted from the largest.

    >>> share_between(np.array([1.0, 4, 3, 2]), np.full(4, 0.25), 0, 0.5)
    array([0. , 0.5, 0.5, 0. ])
    """
    order = np.argsort(-values, kind="stable")
    edges = np.clip(np.cumsum(np.append(0, weights[order])) / weights.sum(), low, high)
    shares = np.empty(len(values))
    shares[order] = np.diff(edges) / (high - low)
    return shares


def caps_input(limits: Mapping[str, Limit]) -> bool:
    return any(limit.at_most is not None for name, limit in limits.items() if name in _INPUT_METRICS)


def _aim(allowed: float, resolution: float) -> float:
    """The share of failures to aim for: less than is allowed, by about half a standard error."""
    return allowed / (1 + np.sqrt(resolution / (allowed + resolution)) / 2)


class Criteria(eqx.Module):
    """A goal, for one scenario and start.

    Attributes:
        failures: The share of the runs that may be unbounded.
        scales: Of `signed_log`, for each bound.
        accuracy: The solver's. The search stays half that far inside each limit.
    """

    objective: Objective
    scales: Float[np.ndarray, " bounds"]
    bounds: tuple[Bound, ...] = eqx.field(static=True)
    failures: float = eqx.field(static=True)
    accuracy: float = eqx.field(static=True)

    @classmethod
    def of(cls, goal: Goal, success: Mapping[str, Limit], accuracy: float, start_holds: bool) -> "Criteria":
        """`start_holds` says whether the starting controller keeps the limits, which decides the default goal."""
        limits, objective = goal.limits_with(success), goal.objective
        bounds = [
            Bound(name, sign, level, 1 - goal.share_of(name))
            for name, limit in limits.items()
            for sign, level in ((1, limit.at_most), (-1, limit.at_least))
            if level is not None
        ]
        failures = min([1 - goal.bounded, *(bound.allowed for bound in bounds)])
        if objective.is_default:
            capped = caps_input(limits)
            objective = Objective({"error_integral": 1.0} if capped or start_holds else BALANCE, objective.tail)
            if start_holds and not capped:
                bounds.append(Bound("peak_input"))
            elif not limits:
                bounds.append(Bound("error_integral"))
        return cls(objective, np.ones(len(bounds)), tuple(bounds), failures, accuracy)

    @property
    def reads_start(self) -> bool:
        return any(bound.level is None for bound in self.bounds)

    def scaled_to(self, metrics: Metrics) -> "Criteria":
        """A copy whose logarithms suit these runs."""

        def scale(bound: Bound) -> float:
            values = np.asarray(metrics.measured()[bound.metric])
            return log_scale(values) if bound.level is None else abs(bound.level) or typical_size(values)

        scales = np.array([scale(bound) for bound in self.bounds], float)
        return Criteria(self.objective.scaled_to(metrics), scales, self.bounds, self.failures, self.accuracy)

    def readings(self, metrics: Metrics) -> Float[Array, " terms"]:
        """One run's loss, and how far it is beyond each bound: near the level, as a share of it."""
        found = [self.objective(metrics)]
        for bound, scale in zip(self.bounds, self.scales, strict=True):
            value = signed_log(read(metrics, bound.metric), scale)
            found.append(value if bound.level is None else 2 * bound.sign * (value - signed_log(bound.level, scale)))
        return jnp.stack(found)

    def read_all(self, metrics: Metrics) -> Float[np.ndarray, "runs terms"]:
        """`readings` for a leading axis of runs, in chunks of one size so that it compiles once."""
        count = len(metrics.error_integral)
        chunks = np.resize(np.arange(count), (-(-count // _CHUNK), _CHUNK))
        found = [_read_each(self, jax.tree.map(lambda x, rows=rows: x[rows], metrics)) for rows in chunks]
        return np.concatenate(found, dtype=np.float64)[:count]

    def estimate(self, sample: Sample) -> Estimate:
        """Each controller's loss and excesses."""
        count, _, columns = sample.readings.shape
        values, influence = np.zeros((count, columns)), np.zeros(sample.readings.shape)
        values[:, 0], influence[..., 0] = self._losses(sample)
        loss, margin = values[:, 0].copy(), np.zeros(columns)
        for j, bound in enumerate(self.bounds, 1):
            margin[j] = -_ROUNDING if bound == Bound("peak_input") else self.accuracy / 2
            for k in range(count):
                values[k, j], influence[k, :, j] = _beyond(bound, sample, k, j)
        aim, failed = _aim(self.failures, sample.resolution), ~sample.bounded @ sample.weights
        # Where nearly all runs escape, later escapes are the better.
        severity = 1 + failed * (sample.cut_short @ sample.weights)
        values[:, 0] = FAILURE_UNIT * np.log((1 + severity * failed / aim) / 2)
        excess = values + margin
        margin[0] = FAILURE_UNIT * np.log((1 + self.failures / aim) / 2)
        return Estimate(loss, excess, margin, influence)

    def _losses(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Each controller's loss, in units of a relative change, and its derivatives by the runs' losses."""
        losses = np.where(np.isfinite(sample.readings[..., 0]), sample.readings[..., 0], np.nan)
        # A run without a loss takes the worst of the same instance, so that losing a hard one is no gain.
        worst = np.fmax.reduce(losses, axis=0)
        weights = np.where(np.isnan(worst), 0, sample.weights)
        if not weights.any():
            return np.zeros(len(losses)), np.zeros(losses.shape)
        losses = np.nan_to_num(np.where(np.isnan(losses), worst, losses))
        shares = np.array([share_between(each, weights, 0, self.objective.tail) for each in losses])
        means = np.sum(shares * losses, axis=1)
        if self.objective.function is None:
            largest = max(map(abs, self.objective.weights.values()))
            return means / largest, shares / largest
        scale = log_scale(losses[:, weights > 0])
        logs = np.sign(means) * np.log1p(abs(means) / scale) + np.log(scale)
        return logs, shares / (abs(means) + scale)[:, None]


def _beyond(bound: Bound, sample: Sample, k: int, j: int) -> tuple[float, np.ndarray]:
    """How far controller `k` is beyond the bound of column `j`, and each instance's share in that."""
    values = sample.readings[k, :, j]
    if sample.weights @ np.isnan(values) > 0.5:
        # Each lost run takes the worst of the same instance. Otherwise to lose every run would be to break no limit.
        values = np.where(np.isnan(values), np.fmax.reduce(sample.readings[..., j], axis=0), values)
    values = values - (sample.start[:, j] if bound.level is None else 0)
    known = np.isfinite(values)
    if not known.any():
        return 0.0, np.zeros(len(values))
    values, weights = np.where(known, values, 0), known * sample.weights
    shares = weights / weights.sum()
    if bound.level is not None:
        aim = _aim(bound.allowed, sample.resolution)
        # Runs without metrics break the limit too. Where they are many, the limit on the bounded share deals with them.
        aim -= min(aim / 2, 1 - weights.sum())
        width = min(aim, 1 - aim) / 4
        shares = share_between(values, weights, aim - width, aim + width)
    return float(shares @ values), shares


@jax.jit
def _read_each(criteria: Criteria, metrics: Metrics) -> Array:
    return jax.vmap(criteria.readings)(metrics)


class Combination(eqx.Module):
    """A weighted sum of one run's readings and of the logarithm of its final error, to be differentiated."""

    criteria: Criteria
    of_readings: Float[np.ndarray, " terms"]
    of_final_error: float

    def __call__(self, metrics: Metrics) -> Array:
        readings = jnp.sum(self.of_readings * self.criteria.readings(metrics))
        return readings + self.of_final_error * signed_log(metrics.final_error, 1e-30)
