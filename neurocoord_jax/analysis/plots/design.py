"""Plots for choosing a controller: tuning histories, fronts and heat maps."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from neurocoord_jax.analysis.datasets import Result, count_runs, is_bounded, to_dataset
from neurocoord_jax.analysis.plots import style
from neurocoord_jax.exceptions import InputError, unknown

_ROOM_FOR_COUNTS = 4
"""A heat map with up to this many cells a side counts growing and unresolved runs in each cell."""


def plot_tuning(history: Mapping[str, np.ndarray], axes: Any = None) -> Any:
    """A `Tuning.history` on three axes: each batch's bounded share and loss, and the gains."""
    axes = style.panels(axes, 1, 3)
    axes[0].plot(100 * history["bounded_share"], **style.line(0))
    axes[1].plot(history["median_loss"], **style.line(0))
    gains = [name for name in history if name not in ("bounded_share", "median_loss")]
    for k, name in enumerate(gains):
        axes[2].plot(history[name], **style.line(k))[0].set_label(style.text(name))
    if gains:
        axes[2].legend(fontsize=8, frameon=False)
    for ax, name in zip(
        axes, ("Bounded runs of the batch (%)", "Median loss of the bounded runs", "Gain"), strict=True
    ):
        style.label(ax, "Step", name, log=ax is axes[2])
    return axes


def plot_fronts(
    points: Mapping[str, Sequence[Mapping[str, Any]]], effort: str = "control_energy", ax: Axes | None = None
) -> Axes:
    """The result of `fronts`. Medians are over the bounded runs.

    A point that loses over 0.5% of its instances is hollow, and shows its bounded share and its growing and
    unresolved runs.
    """
    ax = style.panels(ax, size=(5.2, 3.8))
    for k, (name, front) in enumerate(points.items()):
        x, y = ([point["median"][metric] for point in front] for metric in (effort, "error_integral"))
        marker = style.MARKERS[k % len(style.MARKERS)]
        ax.plot(x, y, marker=marker, label=style.text(name), **style.line(k))
        for place, point in zip(zip(x, y, strict=True), front, strict=True):
            if 0 < point["bounded_share"] < 0.995:
                ax.plot(*place, marker, color=style.colour(k), markerfacecolor="white")
                ax.annotate(
                    "\n".join([f"{point['bounded_share']:.0%}", *style.caveats(point)]),
                    place,
                    xytext=(4, 4),
                    textcoords="offset points",
                    fontsize=7,
                )
    if any(point["bounded_share"] for front in points.values() for point in front):
        ax.set_xscale("log")
    ax.legend(fontsize=8, frameon=False)
    return style.label(ax, f"Median {style.METRICS[effort].lower()}", "Median error integral", log=True)


def grid_values(result: Result, metric: str = "bounded_share") -> Any:
    """For each cell of a grid: the bounded share, or a metric's median over the bounded runs."""
    dataset = to_dataset(result)
    known = ["bounded_share", *(name for name in style.METRICS if name in dataset)]
    if metric not in known:
        raise unknown("metric", metric, known)
    if metric == "bounded_share":
        return is_bounded(dataset).mean("instance")
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Cells without a bounded run.
        return dataset[metric].where(is_bounded(dataset)).reduce(np.nanmedian, "instance")


def plot_heat_map(result: Result, metric: str = "bounded_share", ax: Axes | None = None) -> Axes:
    """A grid of one or two axes. For more, pick a slice first: `to_dataset(result).sel({key: value})`."""
    dataset = to_dataset(result)
    values = grid_values(dataset, metric)
    if values.ndim not in (1, 2):
        raise InputError(f"a heat map needs a grid of one or two keys, and this has {values.ndim}")
    ax, cells = style.panels(ax, size=(5.2, 3.9 if values.ndim == 2 else 1.8)), np.atleast_2d(values.values.T)
    share = metric == "bounded_share"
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
    ax.figure.colorbar(image, ax=ax, label=style.METRICS[metric] + ", median of bounded runs" * (not share))
    return ax
