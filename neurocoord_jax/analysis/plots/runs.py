"""Plots of one run."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from neurocoord_jax.analysis.datasets import Result, to_dataset
from neurocoord_jax.analysis.plots import style
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.system.metrics import Status

_NAMED = 8
"""Larger teams are drawn in one colour, without a legend."""


def run_dataset(result: Result) -> xr.Dataset:
    dataset = to_dataset(result)
    if dataset.attrs["content"] != "run":
        raise InputError(f"this plot needs a single run, not a {dataset.attrs['content']}")
    return dataset


def size(values: xr.DataArray) -> xr.DataArray:
    return (values**2).sum("axis", skipna=False) ** 0.5


def plot_followers(values: xr.DataArray, name: str, ax: Axes | None = None, log: bool = False) -> Axes:
    """One line per follower, for values with the axes `t` and `follower`."""
    ax = style.panels(ax)
    if values.sizes["follower"] > _NAMED:
        ax.plot(
            values["t"],
            values.values[:, :: -(-values.sizes["follower"] // 200)],
            color="0.2",
            linewidth=0.4,
            alpha=0.5,
        )
    else:
        for k, follower in enumerate(values["follower"].values):
            ax.plot(values["t"], values[:, k], label=f"Follower {follower}", **style.line(k))
    return style.label(ax, style.TIME, name, log)


def plot_errors(result: Result, ax: Axes | None = None) -> Axes:
    """Each follower's local error."""
    run = run_dataset(result)
    if "e1_rate" in run:
        ax = plot_followers(size(run["e1"]) + size(run["e1_rate"]), r"$\|e_{i,1}\| + \|\dot e_{i,1}\|$", ax, True)
    else:
        ax = plot_followers(size(run["e1"]), r"Consensus error $\|\xi_i\|$", ax, True)
    if run.sizes["follower"] <= _NAMED:
        ax.legend(fontsize=7, frameon=False)
    return ax


def plot_inputs(result: Result, ax: Axes | None = None) -> Axes:
    """The size of each follower's input."""
    return plot_followers(size(run_dataset(result)["input"]), r"Input $\|u_i\|$", ax, True)


def plot_paths(result: Result, ax: Axes | None = None, until: float | None = None) -> Axes:
    """The paths in the x-y plane up to a time, with a marker where each agent then is."""
    run, ax = run_dataset(result), style.panels(ax)
    if run.sizes["axis"] == 1:
        ax.plot(run["t"], run["leader_position"][:, 0], color="0.6", linewidth=3)
        return plot_followers(run["position"].isel(axis=0), "Position (m)", ax)
    run = run.sel(t=slice(None, until)).dropna("t", subset=["error"])
    leader, team = run["leader_position"].values, run["position"].values
    ax.plot(
        leader[:, 0],
        leader[:, 1],
        color="0.65",
        linewidth=3,
        marker="*",
        markevery=[-1],
        markersize=12,
        label="Leader",
    )
    if team.shape[1] > _NAMED:
        ax.plot(team[-1, :, 0], team[-1, :, 1], ".", color="0.2", markersize=2)
    for k in range(team.shape[1] * (team.shape[1] <= _NAMED)):
        look = {**style.line(k), "linewidth": 0.9, "marker": style.MARKERS[k % 6], "markersize": 4}
        ax.plot(team[:, k, 0], team[:, k, 1], markevery=[-1], label=f"Follower {k + 1}", **look)
    ax.set_aspect("equal", adjustable="datalim")
    return style.label(ax, "x (m)", "y (m)")


def plot_run(result: Result, axes: Any = None) -> Any:
    """Paths, errors and inputs, on three axes."""
    run, axes = run_dataset(result), style.panels(axes, 1, 3)
    if np.isnan(run["error"].values[0]):
        raise InputError("the run stopped before its first step, so there is nothing to draw")
    for plot, ax in zip((plot_paths, plot_errors, plot_inputs), axes, strict=True):
        plot(run, ax)
    if run["status"] != Status.ok:
        axes[1].set_title(f"{Status(int(run['status'])).name} at {float(run['end_time']):.3g} s")
    elif run["growing"]:
        axes[1].set_title("still growing at the end")
    return axes
