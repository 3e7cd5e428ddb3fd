"""The figures of the neuro-adaptive paper."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from neurocoord_jax.analysis.datasets import Result, record_of
from neurocoord_jax.analysis.labels import plant_units
from neurocoord_jax.analysis.plots import style
from neurocoord_jax.analysis.plots.runs import plot_followers, plot_paths, size
from neurocoord_jax.analysis.plots.sweeps import error_name, plot_bounded_share
from neurocoord_jax.analysis.restoring import restore_comparison
from neurocoord_jax.analysis.wording import FEWEST_RUNS
from neurocoord_jax.problem.graphs import Graph

_LINEAR_UP_TO = 20


def _snapshot(run: xr.Dataset, graph: Graph, t: float, ax: Axes) -> np.ndarray:
    """Draw the paths up to `t` and the links at `t`, and return where the nodes then are."""
    plot_paths(run, ax, until=t)
    now = run.sel(t=slice(None, t)).dropna("t", subset=["error"]).isel(t=-1)
    nodes = np.vstack([now["leader_position"], now["position"]])
    for follower, node in zip(*graph.to_links().nonzero(), strict=True):
        ax.plot(*nodes[[follower + 1, node], :2].T, color="0.35", linewidth=0.5, zorder=1)
    ax.set_title(f"t = {float(now['t']):g} s", fontsize=10)
    return nodes


def _legend(axes: Any, source: Axes) -> Any:
    style.legend_above(source, source.get_legend_handles_labels()[0])
    return axes


def plot_snapshots(run: xr.Dataset, graph: Graph) -> Any:
    """Fig. 1: the team's paths and links at six times."""
    axes = style.panels(None, 2, 3, (3.3, 3.0), sharex=True, sharey=True)
    for t, ax in zip(np.linspace(0, float(run["t"][-1]), 6), axes.ravel(), strict=True):
        _snapshot(run, graph, t, ax)
        ax.set_adjustable("box")
    return _legend(axes, axes[0, 0])


def plot_visits(run: xr.Dataset, graph: Graph, times: np.ndarray, regions: np.ndarray) -> Any:
    """Fig. 3: the team at each area, from afar and close up."""
    axes = style.panels(None, 2, len(times), (3.3, 3.1), squeeze=False)
    for t, area, (far, near) in zip(times, regions, axes.T, strict=True):
        for ax in (far, near):
            _snapshot(run, graph, t, ax)
            shown = regions.reshape(-1, regions.shape[-1]) if ax is far else area
            ax.plot(
                *shown[:, :2].T,
                "o",
                color="0.4",
                fillstyle="none",
                markersize=6 if ax is far else 13,
                label="Region",
            )
        (x, y), half = (area.max(0) + area.min(0))[:2] / 2, 0.7 * np.ptp(area[:, :2], axis=0).max() + 1
        near.set(adjustable="box", xlim=(x - half, x + half), ylim=(y - half, y + half))
    axes[0, 0].plot(*run["position"].values[0, :, :2].T, "k+")
    return _legend(axes, axes[0, 1 % len(times)])


def plot_e2(run: xr.Dataset, k1: Any) -> Axes:
    """Figs. 6 and 9: each follower's augmented error, `e2 = ė1 + k1 e1`."""
    slope = xr.DataArray(np.broadcast_to(k1, run.sizes["follower"]), dims="follower")
    ax = plot_followers(size(run["e1_rate"] + slope * run["e1"]), r"$\|e_{i,2}\|$")
    ax.set_yscale("symlog", linthresh=0.01)
    ax.set_ylim(bottom=0)
    ax.legend(fontsize=7, frameon=False)
    return ax


def plot_gains(run: xr.Dataset) -> Any:
    """Figs. 7 and 10: each follower's two adapted gains."""
    axes = style.panels(None, 1, 2)
    for k, ax in enumerate(axes, 1):
        plot_followers(run[f"d{k}"], rf"$\hat d_{{i,{k}}}$", ax)
    return _legend(axes, axes[0])


def plot_input_axes(run: xr.Dataset) -> Any:
    """Figs. 8 and 11: each entry of the input, beside the network's part of it."""
    axes = style.panels(None, run["input"].shape[-1], 2, (4.2, 1.9), sharex=True, sharey="row", squeeze=False)
    unit = plant_units(record_of(run))["input"]
    for k, row in enumerate(axes):
        for ax, name, symbol in zip(row, ("input", "network_output"), ("u_i", r"u_{i,\mathrm{nn}}"), strict=True):
            plot_followers(run[name][..., k], f"${symbol}$, axis {k + 1} ({unit})", ax)
        # A large input at the start would flatten the rest of a linear axis.
        if abs(run["input"][..., k]).max() > _LINEAR_UP_TO:
            row[0].set_yscale("symlog", linthresh=1)
    return _legend(axes, axes[0, 0])


def _mean_and_deviation(result: Result, mean: Axes, deviation: Axes) -> None:
    """The error over the bounded runs, for each policy that has enough of them. For the others, each such run."""
    for k, (name, runs) in enumerate(restore_comparison(result).sweeps.items()):
        assert runs.t is not None and runs.error is not None
        errors = runs.error[runs.bounded].astype(np.float64)
        counts = f"{len(errors):,} of {len(runs):,} bounded"
        if len(errors) < FEWEST_RUNS:
            thin: dict[str, Any] = style.line(k) | {"linewidth": 0.6}
            mean.plot([], [], label=f"{style.short_name(name)} ({counts}: each run)", **thin)
            for error in errors:
                mean.plot(runs.t, error, **thin)
            continue
        mean.plot(runs.t, errors.mean(axis=0), label=f"{style.short_name(name)} ({counts})", **style.line(k))
        deviation.plot(runs.t, errors.std(axis=0, ddof=1), **style.line(k))
    style.label(mean, style.TIME, f"Mean over bounded runs of\n{error_name(runs.record)}", log=True)
    style.label(deviation, style.TIME, f"Deviation over bounded runs of\n{error_name(runs.record)}", log=True)
    mean.legend(fontsize=7, frameon=False, loc="lower left")
    if not deviation.lines:
        deviation.set_axis_off()
        deviation.text(0.5, 0.5, f"No policy has {FEWEST_RUNS} bounded runs,\nso no deviation is drawn.", ha="center")


def plot_training_and_test(training: Result, test: Result) -> Any:
    """Fig. 5, with the bounded share beside the mean and deviation of the survivors."""
    axes = style.panels(None, 2, 3)
    for row, result, name in zip(axes, (training, test), ("Training instances", "Test instances"), strict=True):
        plot_bounded_share(result, row[0])
        _mean_and_deviation(result, row[1], row[2])
        row[1].set_title(name)
    return axes
