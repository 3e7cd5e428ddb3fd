"""Summaries of sweeps and runs. Runs that are not bounded are counted, and never averaged in."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

# `scipy.stats` has the median's interval, and the tests hold ours to it. Importing it would delay every command.
from scipy import special

from neurocoord_jax.analysis.designs import design_intervals
from neurocoord_jax.analysis.intervals import TAIL, share_interval
from neurocoord_jax.analysis.labels import units_of
from neurocoord_jax.engine.batching import Costs
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.success import recorded_limits
from neurocoord_jax.simulation.simulate import Run
from neurocoord_jax.simulation.sweep import Sweep
from neurocoord_jax.system.metrics import Status

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


def _ranks(count: int, levels: Sequence[float]) -> np.ndarray:
    """The ranks, from 0, below and above each quantile, in two rows."""
    exact = np.asarray(levels) * (count - 1)
    return np.stack([np.floor(exact), np.ceil(exact)]).astype(int)


def _between_ranks(count: int, levels: Sequence[float], values: np.ndarray) -> list[float]:
    """Quantiles from the values at `_ranks`."""
    share = np.asarray(levels) * (count - 1) % 1
    with np.errstate(invalid="ignore"):
        return np.where(values[0] == values[1], values[0], values[0] * (1 - share) + values[1] * share).tolist()


def quantiles(values: np.ndarray, levels: Sequence[float] = QUANTILES) -> list[float]:
    """As `np.quantile`, but infinite values count, such as the settling time of a run that has not settled.

    Args:
        values: A vector. If it is empty, the quantiles are NaN.
        levels: Shares from 0 to 1.

    >>> quantiles(np.array([1, 2, np.inf]), [0.25, 0.75])
    [1.5, inf]
    """
    if not len(values):
        return [np.nan] * len(levels)
    return _between_ranks(len(values), levels, np.sort(values)[_ranks(len(values), levels)].astype(float))


def median_interval(values: np.ndarray) -> tuple[float, float]:
    """A distribution-free interval that holds the median at least 95% of the time; NaN under 6 values.

    >>> median_interval(np.arange(1, 101))
    (40.0, 61.0)
    """
    count = len(values)
    if count < 6:
        return np.nan, np.nan
    outside = int(np.sum(special.bdtr(np.arange(count // 2), count, 0.5) <= TAIL)) - 1
    ordered = np.sort(values)
    return float(ordered[outside]), float(ordered[-1 - outside])


def count_outcomes(result: Sweep) -> dict[str, int]:
    """How many runs have each status, and how many are `bounded`, are `growing` and have `succeeded`."""
    return {
        **result.counts,
        "bounded": int(result.bounded.sum()),
        "growing": int(np.sum(result.ok & result.growing)),
        "succeeded": int(result.succeeded.sum()),
    }


def outcome_interval(outcome: str, counts: Mapping[str, int], total: int) -> tuple[float, float]:
    """A 95% interval of an outcome's share that holds whichever way the runs without a verdict would have ended.

    Args:
        outcome: `"succeeded"` or `"bounded"`.
        counts: From `count_outcomes`.
        total: The number of runs.

    >>> outcome_interval("succeeded", {"succeeded": 0, "unresolved": 10, "step_limit": 0}, 10)
    (0.0, 1.0)
    """
    undecided = counts["unresolved"] + counts["step_limit"]
    low, _ = share_interval(counts[outcome], total)
    _, high = share_interval(counts[outcome] + undecided, total)
    return low, high


def largest_discrepancy(result: Sweep) -> float:
    """The largest relative error that was measured in a run with metrics; NaN if none was measured."""
    return float(np.fmax.reduce(result.discrepancy[result.ok], initial=np.nan))


def _terms(metrics: Iterable[str], record: Mapping[str, Any]) -> dict[str, Any]:
    """What a reader needs to understand a summary: the limits for success, and the metrics' units."""
    limits = {name: dataclasses.asdict(limit) for name, limit in recorded_limits(record).items()}
    return {"success_limits": limits, "units": units_of(metrics, record)}


def _summary(
    counts: Mapping[str, int],
    discrepancy: float,
    spread: dict[str, list[float]],
    costs: Costs,
    record: Mapping[str, Any],
) -> dict[str, Any]:
    total = sum(counts[status.name] for status in Status)
    return {
        "instances": total,
        **counts,
        "success_share": counts["succeeded"] / total,
        "success_interval": outcome_interval("succeeded", counts, total),
        "bounded_share": counts["bounded"] / total,
        "bounded_interval": outcome_interval("bounded", counts, total),
        "measured_accuracy": None if np.isnan(discrepancy) else discrepancy,
        "compile_seconds": costs.compile_seconds,
        "run_seconds": costs.run_seconds,
        "backend": costs.backend and costs.backend.name,
        "backend_note": costs.backend and costs.backend.note,
        "median": {name: values[QUANTILES.index(0.5)] for name, values in spread.items()},
        "quantiles": {name: dict(zip(map(str, QUANTILES), values, strict=True)) for name, values in spread.items()},
        **_terms(spread, record),
    }


def summarise(result: Sweep) -> dict[str, Any]:
    """How often a sweep's runs succeed, and what their metrics are.

    Args:
        result: From `sweep`.

    Returns:
        The count of each outcome; `success_share` and `bounded_share`, each with its 95% interval; the
        `measured_accuracy`; and each metric's `median` and `quantiles` over the bounded runs, with its `units`.
        The intervals allow for Sobol points and for a stopping rule, if the sweep had them.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> summary = nc.summarise(nc.sweep(scenario, nc.Consensus(), 8, jax.random.key(0)))
    >>> summary["bounded_share"], summary["units"]["least_distance"]
    (1.0, 'm')
    """
    spread = {name: quantiles(values[result.bounded]) for name, values in result.metrics.measured().items()}
    summary = _summary(count_outcomes(result), largest_discrepancy(result), spread, result.costs, result.record)
    return summary | design_intervals([result])


def summarise_run(run: Run | Sweep, record: Mapping[str, Any]) -> dict[str, Any]:
    """How one run ended, and whether it succeeded.

    Args:
        run: From `simulate`, or a sweep whose fields hold one run and have no axis.
        record: What made it, with the limits for success, as from `describe`.

    Returns:
        Its `status`, `metrics` and `measured_accuracy`; whether it is `bounded` and has `succeeded`; and the
        `missed_limits`, by their metrics' names.
    """
    status = Status(int(run.status))
    ok, metrics = status is Status.ok, {name: float(value) for name, value in run.metrics.measured().items()}
    bounded = ok and not run.growing
    missed = [name for name, limit in recorded_limits(record).items() if ok and not limit.holds(metrics[name])]
    return {
        "status": status.name,
        "succeeded": bounded and not missed,
        "missed_limits": missed,
        "bounded": bounded,
        "growing": bool(run.growing),
        "unresolved": status is Status.unresolved,
        "measured_accuracy": float(run.discrepancy) if ok and not np.isnan(float(run.discrepancy)) else None,
        "end_time": float(run.end_time),
        "steps": int(run.steps),
        "metrics": metrics,
        **_terms(metrics, record),
    }


def summarise_parts(parts: Callable[[], Iterable[Sweep]], costs: Costs) -> dict[str, Any]:
    """`summarise` for a sweep that is too large for the memory. Its quantiles are exact too.

    Args:
        parts: Reads the sweep a part at a time. It is called several times.
        costs: What running the sweep took.
    """
    counts: Counter[str] = Counter()
    discrepancy = np.nan
    for part in parts():
        counts.update(count_outcomes(part))
        discrepancy = float(np.fmax(discrepancy, largest_discrepancy(part)))
    if not counts.total():
        raise InputError("the sweep has no finished runs yet")
    return _summary(counts, discrepancy, _quantiles_of_parts(parts, counts["bounded"]), costs, part.record)


def _sortable(values: np.ndarray) -> np.ndarray:
    """Unsigned integers that sort as these floats do: negative values first, and NaN last."""
    bits = np.where(np.isnan(values), np.abs(values), values).view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    return np.where(bits & sign, ~bits, bits | sign).astype(np.uint64)


def _from_sortable(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    bits = keys.astype(f"u{dtype.itemsize}")
    sign = bits.dtype.type(1 << 8 * dtype.itemsize - 1)
    return np.where(bits & sign, bits ^ sign, ~bits).view(dtype)


def _quantiles_of_parts(parts: Callable[[], Iterable[Sweep]], count: int) -> dict[str, list[float]]:
    """Each metric's exact quantiles over the `count` bounded runs, by radix selection: 16 more bits in each pass."""
    first = next(iter(parts()))
    names = first.metrics.measured()
    dtype = np.result_type(first.end_time, *names.values())
    if not count:
        return {name: quantiles(np.zeros(0)) for name in names}
    found = {name: np.zeros(2 * len(QUANTILES), np.uint64) for name in names}
    wanted = {name: _ranks(count, QUANTILES).ravel() for name in names}
    for shift in range(8 * dtype.itemsize - 16, -1, -16):
        tallies = {name: {int(prefix): np.zeros(2**16, np.int64) for prefix in found[name]} for name in found}
        for part in parts():
            for name, values in part.metrics.measured().items():
                digits = _sortable(values[part.bounded].astype(dtype)) >> shift
                for prefix, tally in tallies[name].items():
                    np.add.at(tally, digits[digits >> 16 == prefix] & 0xFFFF, 1)
        for name, prefixes in found.items():
            for k, prefix in enumerate(prefixes.tolist()):
                below = np.append(0, np.cumsum(tallies[name][prefix]))
                digit = int(np.searchsorted(below, wanted[name][k], side="right")) - 1
                prefixes[k], wanted[name][k] = prefix << 16 | digit, wanted[name][k] - below[digit]
    values = {name: _from_sortable(keys, dtype).astype(float).reshape(2, -1) for name, keys in found.items()}
    return {name: _between_ranks(count, QUANTILES, x) for name, x in values.items()}


def paired(result: Sweep, baseline: Sweep) -> dict[str, Any]:
    """`result` minus `baseline`, instance by instance, where both are bounded.

    Args:
        result: A sweep.
        baseline: Another sweep of the same instances. One that either lacks, being partial, is left out.

    Returns:
        The number of such `instances`, and of those that are bounded in `only_this` or `only_baseline`; and under
        `differences`, each metric's `median` with its 95% `interval`.
    """
    _, rows, baseline_rows = np.intersect1d(
        result.instances, baseline.instances, assume_unique=True, return_indices=True
    )
    bounded, baseline_bounded = result.bounded[rows], baseline.bounded[baseline_rows]
    both = bounded & baseline_bounded
    differences = {}
    for name, values in result.metrics.measured().items():
        if (baseline_values := baseline.metrics.measured().get(name)) is None:
            continue
        ours, theirs = values[rows[both]], baseline_values[baseline_rows[both]]
        with np.errstate(invalid="ignore"):  # Two infinite settling times do not differ.
            change = np.where(ours == theirs, 0, ours - theirs)
        differences[name] = {"median": quantiles(change, [0.5])[0], "interval": median_interval(change)}
    return {
        "instances": int(both.sum()),
        "only_this": int(np.sum(bounded & ~both)),
        "only_baseline": int(np.sum(baseline_bounded & ~both)),
        "differences": differences,
    }
