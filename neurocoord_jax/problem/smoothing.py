"""Waypoints from a recording: through every row, or fitted to the rows by least squares."""

import numpy as np
from jaxtyping import Float, Int
from scipy.interpolate import BSpline, CubicSpline, make_lsq_spline

from neurocoord_jax.problem.leaders import Waypoints

Times = Float[np.ndarray, " rows"]
Points = Float[np.ndarray, "rows n"]

_FEWEST_ROWS = 4
"""The rows that determine one cubic."""
_OUTLYING = 5
"""A row this many tolerances from the fit is a feature of the path, however brief."""


def interpolated(t: Times, points: Points) -> Waypoints:
    return Waypoints(t, points, *CubicSpline(t, points)(t[[0, -1]], 1))


def smoothed(t: Times, points: Points, seconds: float) -> Waypoints:
    """The nearest spline whose pieces last about `seconds`."""
    if len(t) < _FEWEST_ROWS:
        return interpolated(t, points)
    pieces = round(min((t[-1] - t[0]) / seconds, len(t)))
    rows = np.searchsorted(t, np.linspace(t[0], t[-1], pieces + 1)[1:-1])
    # With two rows in each piece, and more at the ends, the rows determine the fit.
    inner = np.unique(rows - rows % 2)
    inner = inner[(inner >= _FEWEST_ROWS) & (inner < len(t) - _FEWEST_ROWS)]
    knots = np.concatenate([[0], inner, [len(t) - 1]])
    return _waypoints(_fit(t, points, knots), t[knots])


def condensed(t: Times, points: Points) -> Waypoints:
    """A spline of few pieces that is as near to the rows as their scatter allows.

    Starting from one piece, it halves each piece that misses its rows, until none does or can be halved.
    """
    tolerance, knots = _scatter(t, points), np.array([0, len(t) - 1])
    while True:
        spline, rows = _fit(t, points, knots), np.diff(knots)
        squares = ((spline(t) - points) / tolerance) ** 2
        mean = np.add.reduceat(squares, knots[:-1]).max(axis=1) / rows
        largest = np.maximum.reduceat(squares, knots[:-1]).max(axis=1)
        halve = ((mean > 1) | (largest > _OUTLYING**2)) & (rows >= 2 * _FEWEST_ROWS)
        if not halve.any():
            return _waypoints(spline, t[knots])
        knots = np.union1d(knots, (knots[:-1] + rows // 2)[halve])


def _scatter(t: Times, points: Points) -> Float[np.ndarray, " n"]:
    """For each axis, a little more than the deviation of the rows' noise, or than their rounding."""
    # Every other row is predicted from the rest. For independent noise, the misses have 1.4 times its deviation.
    misses = CubicSpline(t[::2], points[::2])(t[1::2]) - points[1::2]
    noise = np.median(np.abs(misses), axis=0) / 0.6745
    extent = np.ptp(points, axis=0).max() or 1.0
    decimals = next((k for k in range(3, 7) if np.abs(points - points.round(k)).max() < 1e-9), np.inf)
    rounding = min(10.0**-decimals / 2, 1e-3 * extent)
    return np.maximum(noise, max(rounding, 1e-6 * extent))


def _fit(t: Times, points: Points, knots: Int[np.ndarray, " K"]) -> BSpline:
    """The least-squares cubic spline whose pieces meet at the rows `knots`."""
    return make_lsq_spline(t, points, np.pad(t[knots], 3, mode="edge"))


def _waypoints(spline: BSpline, knots: Float[np.ndarray, " K"]) -> Waypoints:
    """The same spline: its values at the knots and its slopes at the ends determine it."""
    return Waypoints(knots, spline(knots), *spline(knots[[0, -1]], 1))
