"""Summaries of sweeps. Runs that did not end as `ok` are counted, and never averaged in."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import special

from neurocoord_jax.engine.batching import Costs
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.simulation.sweep import Sweep
from neurocoord_jax.system.metrics import Status

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_TAIL = 0.025


def share_interval(count: int, total: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a share."""
    low = special.betaincinv(count, total - count + 1, _TAIL) if count else 0.0
    high = special.betaincinv(count + 1, total - count, 1 - _TAIL) if count < total else 1.0
    return float(low), float(high)


def ranks(count: int, levels: Sequence[float]) -> np.ndarray:
    """The ranks, from 0, below and above each quantile, in two rows."""
    exact = np.asarray(levels) * (count - 1)
    return np.stack([np.floor(exact), np.ceil(exact)]).astype(int)


def between_ranks(count: int, levels: Sequence[float], values: np.ndarray) -> list[float]:
    """Quantiles from the values at `ranks`. Infinite values, such as an unsettled run's time, count."""
    share = np.asarray(levels) * (count - 1) % 1
    with np.errstate(invalid="ignore"):
        return np.where(values[0] == values[1], values[0], values[0] * (1 - share) + values[1] * share).tolist()


def quantiles(values: np.ndarray, levels: Sequence[float] = QUANTILES) -> list[float]:
    if not len(values):
        return [np.nan] * len(levels)
    return between_ranks(len(values), levels, np.sort(values)[ranks(len(values), levels)].astype(float))


def median_interval(values: np.ndarray) -> tuple[float, float]:
    """A distribution-free interval that holds the median at least 95% of the time; NaN under 6 values."""
    count = len(values)
    if count < 6:
        return np.nan, np.nan
    outside = int(np.sum(special.bdtr(np.arange(count // 2), count, 0.5) <= _TAIL)) - 1
    ordered = np.sort(values)
    return float(ordered[outside]), float(ordered[-1 - outside])


def summary_from(counts: dict[str, int], spread: dict[str, list[float]], costs: Costs) -> dict[str, Any]:
    total = sum(counts.values())
    return {
        "instances": total,
        **counts,
        "bounded_share": counts["ok"] / total,
        "bounded_interval": share_interval(counts["ok"], total),
        "compile_seconds": costs.compile_seconds,
        "run_seconds": costs.run_seconds,
        "backend": costs.backend and costs.backend.name,
        "backend_note": costs.backend and costs.backend.note,
        "median": {name: values[QUANTILES.index(0.5)] for name, values in spread.items()},
        "quantiles": {name: dict(zip(map(str, QUANTILES), values, strict=True)) for name, values in spread.items()},
    }


def summarise(result: Sweep) -> dict[str, Any]:
    """Counts, the bounded share with its 95% interval, and quantiles of each metric over the `ok` runs."""
    spread = {name: quantiles(values[result.ok]) for name, values in result.metrics.measured().items()}
    return summary_from(result.counts, spread, result.costs)


def _sortable(values: np.ndarray) -> np.ndarray:
    """Metrics are never negative, so their bits sort as they do."""
    return np.abs(values).view(f"u{values.itemsize}").astype(np.uint64)


def summarise_parts(parts: Callable[[], Iterable[Sweep]], costs: Costs) -> dict[str, Any]:
    """`summarise` for a sweep that is read a part at a time. Each pass fixes 16 more bits of each quantile."""
    counts, dtype = dict.fromkeys(Status.__members__, 0), np.dtype(np.float32)
    found: dict[str, np.ndarray] = {}
    for part in parts():
        counts = {name: count + part.counts[name] for name, count in counts.items()}
        dtype, found = (
            part.end_time.dtype,
            {name: np.zeros(2 * len(QUANTILES), np.uint64) for name in part.metrics.measured()},
        )
    if not sum(counts.values()):
        raise InputError("the sweep has no finished runs yet")
    if not counts["ok"]:
        return summary_from(counts, {name: quantiles(np.zeros(0)) for name in found}, costs)
    wanted = {name: ranks(counts["ok"], QUANTILES).ravel() for name in found}
    for shift in range(8 * dtype.itemsize - 16, -1, -16):
        tallies = {name: {int(prefix): np.zeros(2**16, np.int64) for prefix in found[name]} for name in found}
        for part in parts():
            for name, values in part.metrics.measured().items():
                digits = _sortable(values[part.ok]) >> shift
                for prefix, tally in tallies[name].items():
                    np.add.at(tally, digits[digits >> 16 == prefix] & 0xFFFF, 1)
        for name, prefixes in found.items():
            for k, prefix in enumerate(prefixes.tolist()):
                below = np.append(0, np.cumsum(tallies[name][prefix]))
                digit = int(np.searchsorted(below, wanted[name][k], side="right")) - 1
                prefixes[k], wanted[name][k] = prefix << 16 | digit, wanted[name][k] - below[digit]
    values = {
        name: bits.astype(f"u{dtype.itemsize}").view(dtype).astype(float).reshape(2, -1) for name, bits in found.items()
    }
    return summary_from(counts, {name: between_ranks(counts["ok"], QUANTILES, x) for name, x in values.items()}, costs)


def paired(result: Sweep, baseline: Sweep) -> dict[str, Any]:
    """`result` minus `baseline` on the instances that both hold: each metric's median, with its interval."""
    both = result.ok & baseline.ok
    differences = {}
    for name, ours in result.metrics.measured().items():
        if (theirs := getattr(baseline.metrics, name)) is None:
            continue
        with np.errstate(invalid="ignore"):
            change = np.where(ours == theirs, 0, ours - theirs)[both]
        differences[name] = {"median": quantiles(change, [0.5])[0], "interval": median_interval(change)}
    return {
        "instances": int(both.sum()),
        "only_this": int(np.sum(result.ok & ~both)),
        "only_baseline": int(np.sum(baseline.ok & ~both)),
        "differences": differences,
    }
