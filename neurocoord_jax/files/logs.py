"""Users' CSV files: logged runs, samples for the kernel estimator, and leader paths."""

from pathlib import Path

import numpy as np
from scipy.interpolate import CubicSpline

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files.spreadsheets import Sheet
from neurocoord_jax.learning.logs import Log, Track, drift_samples
from neurocoord_jax.problem.leaders import Waypoints


def _agents(sheet: Sheet) -> np.ndarray:
    agent = sheet.numbers(["agent"])[:, 0]
    for k in np.flatnonzero((agent < 0) | (agent % 1 != 0) | (agent > 1e9))[:1]:
        raise sheet.fault(sheet.cells.index[k], "agent", f"{agent[k]:g} is not 0 (the leader) or a follower's number")
    return agent.astype(int)


def _in_time_order(sheet: Sheet, t: np.ndarray, rows: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(t[rows], kind="stable")]
    for k in np.flatnonzero(np.diff(t[rows]) == 0)[:1]:
        earlier, later = sheet.cells.index[rows[k : k + 2]]
        raise sheet.fault(later, "t", f"row {earlier} has the same time; a 'run' column tells runs apart")
    return rows


def _log(sheet: Sheet) -> Log:
    agent, t, dimension = _agents(sheet), sheet.numbers(["t"])[:, 0], sheet.dimension("x")
    run = sheet.labels("run") if "run" in sheet else np.zeros_like(agent)
    position = sheet.vectors("x", dimension)
    velocity = sheet.vectors("v", dimension) if "v1" in sheet else None
    u = np.zeros_like(position)
    u[agent > 0] = sheet.vectors("u", dimension, agent > 0)
    log: list[dict[int, Track]] = [{} for _ in range(run.max() + 1)]
    order = np.lexsort((agent, run))
    for rows in np.split(order, np.flatnonzero(np.diff(run[order]) | np.diff(agent[order])) + 1):
        rows = _in_time_order(sheet, t, rows)
        log[run[rows[0]]][int(agent[rows[0]])] = Track(
            t[rows], position[rows], None if velocity is None else velocity[rows], u[rows]
        )
    return log


def read_log(path: str | Path) -> Log:
    """Runs from the columns `run` (optional), `t`, `agent`, `x1...`, `v1...` (if of second order) and `u1...`."""
    return _log(Sheet(path, ["t", "agent", "x1", "u1"]))


def read_samples(path: str | Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each follower's samples of its drift, from the columns `agent`, `x1...` and `f1...`, or from a log."""
    sheet = Sheet(path, ["agent", "x1"])
    agent, dimension = _agents(sheet), sheet.dimension("x")
    if "f1" not in sheet and "u1" not in sheet:
        raise InputError(f"{path} needs the columns f1, f2, ... of measured drifts, or t and u1, u2, ... of a log")
    present = np.unique(agent[agent > 0])
    if not len(present) or present[-1] != len(present):
        raise InputError(f"{path} must have rows of each follower from 1 on; it has those of {present.tolist()}")
    if "f1" not in sheet:
        return drift_samples(_log(sheet), len(present))
    x, y = sheet.vectors("x", dimension), sheet.vectors("f", dimension)
    return [(x[agent == follower], y[agent == follower]) for follower in present]


def read_path(path: str | Path) -> Waypoints:
    """The spline through the columns `t` and `x1...`. It starts and ends at the speed that the rows suggest."""
    sheet = Sheet(path, ["t", "x1"])
    t, points = sheet.numbers(["t"])[:, 0], sheet.vectors("x", sheet.dimension("x"))
    rows = _in_time_order(sheet, t, np.arange(len(t)))
    if len(rows) < 2:
        raise InputError(f"{path} needs at least two rows")
    return Waypoints(t[rows], points[rows], *CubicSpline(t[rows], points[rows])(t[rows[[0, -1]]], 1))
