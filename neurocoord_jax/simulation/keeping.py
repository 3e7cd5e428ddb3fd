"""Choosing a sweep's worst runs, and keeping their whole trajectories."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.problem.success import Limit
from neurocoord_jax.simulation.sampling import Sampler
from neurocoord_jax.simulation.simulate import MAX_SAVED_VALUES, Run, simulate
from neurocoord_jax.system.constants import metric_names
from neurocoord_jax.system.metrics import Status

if TYPE_CHECKING:
    from neurocoord_jax.simulation.sweep import Sweep

MAX_KEPT_RUNS = 1000
Kept = int | Sequence[int]
"""How many of the worst runs to keep whole, or a list of instance numbers."""


def check_metric(scenario: Scenario, controller: Controller, metric: str) -> None:
    """Refuse a metric that this job does not measure. It may have the minus sign of `badness`."""
    if metric.removeprefix("-") not in (names := metric_names(scenario, controller)):
        raise unknown("metric", metric, names)


def badness(runs: "Sweep", metric: str, limits: Mapping[str, Limit]) -> np.ndarray:
    """A metric, with the sign that makes larger worse.

    Smaller is worse if its limit is only `at_least`, or it is given as `-name`. Without a limit, that holds for
    `collision_time` and for names that start with `least`.
    """
    name = metric.removeprefix("-")
    smaller_is_worse = limits[name].at_most is None if name in limits else name.startswith(("least", "collision_time"))
    values = runs.metrics.measured()[name]
    return -values if smaller_is_worse or metric != name else values


def check_kept(scenario: Scenario, controller: Controller, keep: Kept, worst_by: str | None, n: int) -> None:
    """Refuse a choice of runs that a sweep of `n` cannot keep."""
    numbers = np.asarray(keep)
    if numbers.ndim > 1 or (numbers.size and numbers.dtype.kind not in "iu") or np.any(numbers < 0):
        raise InputError(f"keep_runs is a count of the worst runs, or a list of instance numbers; got {keep!r:.80}")
    if numbers.ndim and np.any(numbers >= n):
        raise InputError(f"cannot keep instance {numbers.max()}: the sweep has instances 0 to {n - 1}")
    count = len(numbers) if numbers.ndim else int(numbers)
    values_each = len(scenario.template.times) * scenario.followers * scenario.dimension
    if count > (most := min(MAX_KEPT_RUNS, MAX_SAVED_VALUES // values_each)):
        raise InputError(f"at most {most:,} such runs can be kept whole, got {count:,}")
    if worst_by is not None:
        if numbers.ndim or not count:
            raise InputError("worst_by (--worst-by) needs a count of runs to keep (--keep-runs)")
        check_metric(scenario, controller, worst_by)


def worst(parts: Iterable["Sweep"], count: int, limits: Mapping[str, Limit], metric: str | None = None) -> list[int]:
    """The instance numbers of the worst runs, worst first.

    Diverged runs lead, the earliest first. Then come growing runs, those without a verdict, and the rest by `metric`.
    By default, runs that miss a limit precede those that succeed, and the metric is that of the first limit.
    """
    leading = np.zeros((0, 3))
    for runs in parts:
        diverged = runs.status == Status.diverged
        missed = ~runs.succeeded & (metric is None)
        kind = np.select([diverged, runs.ok & runs.growing, ~runs.ok, missed], range(4), 4)
        within = np.where(
            runs.ok, -badness(runs, metric or next(iter(limits), "error_integral"), limits), runs.end_time
        )
        rows = np.concatenate([leading, np.column_stack([kind, within, runs.instances])])
        leading = rows[np.lexsort(rows.T[::-1])[:count]]
    return leading[:, 2].astype(int).tolist()


def replayed(sampler: Sampler, controller: Controller, numbers: Iterable[int]) -> dict[int, Run]:
    """The whole runs of these instances."""
    return {int(k): jax.device_get(simulate(sampler.instance(k), controller)) for k in numbers}
