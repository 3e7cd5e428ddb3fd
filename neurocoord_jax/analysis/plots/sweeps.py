"""Plots of many runs."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from neurocoord_jax.analysis.datasets import Result, count_runs, is_bounded, to_dataset
from neurocoord_jax.analysis.plots import style
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.system.metrics import Status


def _policies(result: Result) -> dict[str, xr.Dataset]:
    dataset = to_dataset(result)
    if dataset.attrs["content"] not in ("sweep", "comparison"):
        raise InputError("this plot needs a sweep or a comparison")
    if "policy" not in dataset.dims:
        return {"controller": dataset}
    return {style.text(name): dataset.sel(policy=name) for name in dataset["policy"].values}


def _note_caveats(policies: dict[str, xr.Dataset], ax: Axes) -> None:
    """Count each policy's growing and undecided runs in the lower left corner."""
    lines = []
    for name, policy in policies.items():
        if caveats := ", ".join(style.caveats(count_runs(policy))):
            lines.append(f"{name}: {caveats}" if len(policies) > 1 else caveats)
    if lines:
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
        ax.text(0.03, 0.04, "\n".join(lines), transform=ax.transAxes, fontsize=7, bbox=backing, in_layout=False)


def _percent_ended(policy: xr.Dataset, chosen: xr.DataArray, times: np.ndarray) -> np.ndarray:
    """At each time, the percentage of all runs that are `chosen` and have ended."""
    ends = np.sort(np.fmin(policy["end_time"].values[chosen.values], times[-1]))
    return 100 * np.searchsorted(ends, times, side="right") / policy.sizes["instance"]


def plot_bounded_share(result: Result, ax: Axes | None = None) -> Axes:
    """The share of runs that are still bounded. Most escapes come early, so time is on a log scale.

    Growing runs drop out at the end. A band above the line shows the runs that stopped without a verdict.
    """
    ax = style.panels(ax)
    policies = _policies(result)
    first = next(iter(policies.values()))
    duration = (
        float(first["t"][-1]) if "t" in first.dims else max(float(p["end_time"].max()) for p in policies.values())
    )
    times = np.geomspace(1e-5, 1, 500) * max(duration, 1e-9)
    for k, (name, policy) in enumerate(policies.items()):
        bounded = 100 - _percent_ended(policy, ~is_bounded(policy), times)
        ax.plot(times, bounded, label=name, **style.line(k))
        undecided = _percent_ended(policy, policy["status"].isin([Status.unresolved, Status.step_limit]), times)
        if undecided.any():
            ax.fill_between(times, bounded, bounded + undecided, color=style.colour(k), alpha=0.2, linewidth=0)
    _note_caveats(policies, ax)
    ax.set(xscale="log", ylim=(-2, 102))
    return style.label(ax, style.TIME, "Bounded runs (%)")


def plot_comparison(result: Result, axes: Any = None) -> Any:
    """Like the paper's Fig. 5, on three axes: the bounded share over time, and the mean and standard deviation
    of the error over the runs that stay bounded to the end."""
    policies = _policies(result)
    if "error" not in to_dataset(result):
        raise InputError("this plot needs each run's error over time: sweep with keep_error=True")
    own = axes is None
    axes = style.panels(axes, 1, 3)
    plot_bounded_share(result, axes[0])
    for k, (name, policy) in enumerate(policies.items()):
        errors = policy["error"].values[is_bounded(policy).values]
        nothing = np.full(policy.sizes["t"], np.nan)
        legend = f"{name} ({len(errors):,} of {policy.sizes['instance']:,} bounded)"
        axes[1].plot(policy["t"], errors.mean(0, np.float64) if len(errors) else nothing, label=legend, **style.line(k))
        axes[2].plot(policy["t"], errors.std(0, np.float64, ddof=1) if len(errors) > 1 else nothing, **style.line(k))
    error = style.ERROR if to_dataset(result).attrs["order"] == 2 else r"$\|e\|$"
    style.label(axes[1], style.TIME, f"Mean of {error},\nbounded runs", log=True)
    style.label(axes[2], style.TIME, f"Deviation of {error},\nbounded runs", log=True)
    if own:
        columns = min(len(policies), 4 if max(map(len, policies)) < 14 else 2)
        axes[1].figure.legend(
            handles=axes[1].lines, loc="outside upper center", ncols=columns, frameon=False, fontsize=8.5
        )
    else:
        axes[1].legend(fontsize=7, frameon=False)
    return axes


def plot_distribution(result: Result, metric: str = "error_integral", ax: Axes | None = None) -> Axes:
    """The share of all instances with at most each value of a metric. Only bounded runs reach a value."""
    ax = style.panels(ax)
    if metric not in (known := [name for name in style.METRICS if name in to_dataset(result)]):
        raise unknown("metric", metric, known)
    levels = np.linspace(0, 1, 501)
    for k, (name, policy) in enumerate(_policies(result).items()):
        values = policy[metric].values[is_bounded(policy).values & np.isfinite(policy[metric].values)]
        spread = np.quantile(values, levels) if len(values) else levels * np.nan
        ax.plot(spread, 100 * levels * len(values) / policy.sizes["instance"], label=name, **style.line(k))
    if any(np.any(np.asarray(drawn.get_xdata()) > 0) for drawn in ax.lines):
        ax.set_xscale("log")
    ax.set_ylim(-2, 102)
    return style.label(ax, style.METRICS[metric], "Instances at or below (%)")
