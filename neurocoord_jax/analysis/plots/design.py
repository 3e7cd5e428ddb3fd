"""Plots for choosing a controller: tuning histories, fronts and heat maps."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from neurocoord_jax.analysis.datasets import Result, count_runs, is_bounded, record_of, to_dataset
from neurocoord_jax.analysis.labels import SHARES
from neurocoord_jax.analysis.plots import style
from neurocoord_jax.exceptions import InputError, unknown

_OF_THE_RUNS = ("bounded_share", "median_loss")
_NOT_METRICS = ("status", "growing", "succeeded", "discrepancy", "end_time", "steps")
_ROOM_FOR_COUNTS = 4
"""A heat map with up to this many cells a side counts growing and unresolved runs in each cell."""


def plot_tuning(history: Mapping[str, np.ndarray], axes: Any = None) -> Any:
    """A `Tuning.history` on three axes: each step's bounded share and loss, and the tuned parameters.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> lag = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.KernelPaperPlant(0, 0),
        ...     position=[[2, 0]], duration=5,
        ... )
        >>> goal = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=6)})
        >>> axes = plot_tuning(nc.tune(lag, nc.Consensus(k=1), jax.random.key(0), goal=goal, n=2).history)
    """
    axes = style.panels(axes, 1, 3)
    steps = 1 + np.arange(len(history["median_loss"]))
    axes[0].plot(steps, 100 * np.asarray(history["bounded_share"]), **style.line(0))
    axes[1].plot(steps, history["median_loss"], **style.line(0))
    tuned = {name: np.reshape(x, (len(steps), -1)) for name, x in history.items() if name not in _OF_THE_RUNS}
    for k, (name, values) in enumerate(tuned.items()):
        axes[2].plot(steps, values, **style.line(k))[0].set_label(style.text(name))
    if tuned:
        axes[2].legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    least = 100 * min(np.min(history["bounded_share"]), 0.99)
    axes[0].set_ylim(least - (100 - least) / 20, 100 + (100 - least) / 20)
    style.label(axes[0], "Step", "Bounded runs (%)").ticklabel_format(useOffset=False)
    style.label(axes[1], "Step", "Median loss of the bounded runs").ticklabel_format(useOffset=False)
    style.label(axes[2], "Step", "Tuned value", log=all(np.all(values > 0) for values in tuned.values()))
    return axes


def _doubts(point: Mapping[str, Any]) -> list[str]:
    """Why a point may not lie on its policy's front."""
    doubts = [] if point.get("converged", True) else ["not converged"]
    if point["bounded_share"] < 0.995:
        return [*doubts, f"{point['bounded_share']:.1%} bounded", *style.caveats(point)]
    return doubts if point.get("goal_met", True) else [*doubts, "goal missed"]


def plot_fronts(
    points: Mapping[str, Sequence[Mapping[str, Any]]], effort: str = "control_energy", ax: Axes | None = None
) -> Axes:
    """The result of `fronts`. Medians are over the bounded runs.

    A point that did not converge, missed its goal or lost over 0.5% of its instances is hollow. Its number leads
    to the reason in the legend.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> lag = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.KernelPaperPlant(0, 0),
        ...     position=[[2, 0]], duration=5,
        ... )
        >>> points = nc.fronts(lag, {"P": nc.Consensus(k=1)}, 2, jax.random.key(0), effort="peak_input", levels=[6])
        >>> ax = plot_fronts(points, "peak_input")
    """
    ax = style.panels(ax, size=(6.8, 3.8))
    reasons: dict[str, int] = {}
    for k, (name, front) in enumerate(points.items()):
        ordered = sorted(front, key=lambda point: point["median"][effort] or 0)
        x, y = ([point["median"][metric] for point in ordered] for metric in (effort, "error_integral"))
        marker = style.MARKERS[k % len(style.MARKERS)]
        ax.plot(x, y, marker=marker, label=style.text(name), **style.line(k))
        for place, point in zip(zip(x, y, strict=True), ordered, strict=True):
            if point["bounded_share"] and (doubts := _doubts(point)):
                ax.plot(*place, marker, color=style.colour(k), markerfacecolor="white")
                mark = str(reasons.setdefault(", ".join(doubts), len(reasons) + 1))
                ax.annotate(mark, place, xytext=(4, 4), textcoords="offset points", fontsize=7, color=style.colour(k))
    for words, number in reasons.items():
        ax.plot([], [], " ", label=f"{number}: {words}")
    if any(point["bounded_share"] for front in points.values() for point in front):
        ax.set_xscale("log")
        # Within a decade, labels such as 3 × 10² run into each other.
        ax.xaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
    ax.legend(fontsize=7, frameon=False, title="Tuned at each point", title_fontsize=8, **beside)
    return style.label(ax, f"Median {style.text(effort.replace('_', ' '))}", "Median error integral", log=True)


def grid_values(result: Result, metric: str = "bounded_share") -> Any:
    """For each cell of a grid: the bounded or the success share, or a metric's median over the bounded runs."""
    dataset = to_dataset(result)
    by_run = [str(name) for name, values in dataset.items() if values.dims == dataset["status"].dims]
    known = [*SHARES, *(name for name in by_run if name not in _NOT_METRICS)]
    if metric not in known:
        raise unknown("metric", metric, known)
    if metric == "success_share" and "succeeded" in dataset:
        return dataset["succeeded"].mean("instance")
    if metric in SHARES:
        return is_bounded(dataset).mean("instance")
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Cells without a bounded run.
        return dataset[metric].where(is_bounded(dataset)).reduce(np.nanmedian, "instance")


def plot_heat_map(result: Result, metric: str = "bounded_share", ax: Axes | None = None) -> Axes:
    """A grid of one or two axes. For more, pick a slice first: `to_dataset(result).sel({key: value})`.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> grid = nc.sweep_grid(scenario, nc.Consensus(), {"controller.k": [2, 20]}, 4, jax.random.key(0))
    >>> plot_heat_map(grid).get_xlabel()
    'controller.k'
    """
    dataset = to_dataset(result)
    values = grid_values(dataset, metric)
    if values.ndim not in (1, 2):
        raise InputError(f"a heat map needs a grid of one or two keys, and this has {values.ndim}")
    ax, cells = style.panels(ax, size=(5.2, 3.9 if values.ndim == 2 else 1.8)), np.atleast_2d(values.values.T)
    share = metric in SHARES
    image = ax.imshow(
        cells,
        origin="lower",
        aspect="auto",
        cmap="cividis",
        vmin=0 if share else None,
        vmax=1 if share else None,
    )
    ax.set_yticks([])
    for name, axis in zip(values.dims, (ax.xaxis, ax.yaxis), strict=False):
        ticks = range(0, values.sizes[name], -(-values.sizes[name] // 10))
        labels = values[name].values[ticks]
        axis.set_ticks(ticks, [f"{x:.4g}" if labels.dtype.kind in "if" else style.text(x) for x in labels])
        axis.set_label_text(style.text(name))
    for (row, column), value in np.ndenumerate(cells) if max(cells.shape) <= 10 else ():
        dark = np.isfinite(value) and image.norm(value) < 0.55
        words = "none" if np.isnan(value) else f"{value:.0%}" if share else f"{value:.3g}"
        cell = dataset.isel(dict(zip(values.dims, (column, row), strict=False)))
        lines = [words, *style.caveats(count_runs(cell))] if max(cells.shape) <= _ROOM_FOR_COUNTS else [words]
        ax.text(column, row, "\n".join(lines), ha="center", va="center", fontsize=7, color="white" if dark else "black")
    if caveats := style.caveats(count_runs(dataset)):
        ax.set_title(f"Of all {dataset['status'].size:,} runs: {', '.join(caveats)}", fontsize=8)
    record = record_of(dataset)
    title = style.METRICS[metric] if share else f"{style.metric_title(metric, record)}, median of bounded runs"
    ax.figure.colorbar(image, ax=ax, label=title)
    return ax
