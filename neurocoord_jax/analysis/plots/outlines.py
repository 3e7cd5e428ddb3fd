"""The outlines of bodies, headings and obstacles, as rows of points in two or three dimensions."""

import itertools

import numpy as np
import xarray as xr
from jaxtyping import Float

Outline = Float[np.ndarray, "points n"]

_ANGLES = np.linspace(0, 2 * np.pi, 41)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
_DART = np.array([[1, 0], [-0.7, 0.6], [-0.35, 0], [-0.7, -0.6], [1, 0]])
_LEAST_SLOPE = 1e-3
"""A wall whose normal has less than this along the axes that are shown is a floor, and cannot be seen from above."""


def _in_plane(points: Float[np.ndarray, "points 2"], axes: tuple[int, int], dimension: int) -> Outline:
    return points @ np.eye(dimension)[list(axes)]


def ball(centre: np.ndarray, radius: float) -> list[Outline]:
    """A circle in each plane of two axes.

    >>> len(ball(np.zeros(2), 1.0)), len(ball(np.zeros(3), 1.0))
    (1, 3)
    """
    planes = itertools.combinations(range(len(centre)), 2)
    return [centre + radius * _in_plane(_CIRCLE, axes, len(centre)) for axes in planes]


def box(centre: np.ndarray, size: np.ndarray) -> list[Outline]:
    """A rectangle, or the six faces."""
    if len(centre) == 2:
        return [centre + _SQUARE * size / 2]
    faces = (np.insert(_SQUARE, axis, side, axis=1) for axis in range(3) for side in (-1, 1))
    return [centre + face * size / 2 for face in faces]


def wall(centre: np.ndarray, normal: np.ndarray, middle: np.ndarray, reach: float) -> list[Outline]:
    """The part of a wall within `reach` of the point `middle`: in the plane its solid side, and in space its face."""
    normal = normal / np.linalg.norm(normal)
    distance = (middle - centre) @ normal
    nearest, along = middle - distance * normal, np.linalg.svd(normal[None])[2][1:]
    if len(centre) == 2:
        depth = reach + abs(distance)
        return [nearest - depth * normal + _SQUARE @ np.stack([depth * normal, reach * along[0]])]
    return [nearest + reach * _SQUARE @ along] if abs(distance) < 2 * reach else []


def dart(centre: np.ndarray, heading: float, length: float) -> Outline:
    """An arrowhead that points along the heading, in the plane of the first two axes."""
    turn = np.array([[np.cos(heading), np.sin(heading)], [-np.sin(heading), np.cos(heading)]])
    return centre + length * _in_plane(_DART @ turn, (0, 1), len(centre))


def centres(run: xr.Dataset, shape: str, t: float | np.ndarray) -> np.ndarray:
    """Where each obstacle of a shape is, at one time or at each of several."""
    if f"{shape}.centre" not in run:
        return np.zeros((*np.shape(t), 0, run.sizes["axis"]))
    return run[f"{shape}.centre"].values + np.multiply.outer(t, run[f"{shape}.velocity"].values)


def solids(run: xr.Dataset, t: float, dimension: int) -> list[Outline]:
    """The balls and boxes at the time `t`, along the first axes."""
    found = []
    for k, centre in enumerate(centres(run, "ball", t)):
        found += ball(centre[:dimension], run["ball.radius"].values[k])
    for k, centre in enumerate(centres(run, "box", t)):
        found += box(centre[:dimension], run["box.size"].values[k, :dimension])
    return found


def walls(run: xr.Dataset, t: float, dimension: int, middle: np.ndarray, reach: float) -> list[Outline]:
    """The walls at the time `t`. Along the axes that are not shown, they are cut at the point `middle`."""
    found = []
    for k, centre in enumerate(centres(run, "wall", t)):
        normal = run["wall.normal"].values[k]
        shown = normal[:dimension]
        if np.linalg.norm(shown) > _LEAST_SLOPE * np.linalg.norm(normal):
            point = middle[:dimension] + shown * ((centre - middle) @ normal) / (shown @ shown)
            found += wall(point, shown, middle[:dimension], reach)
    return found


def joined(outlines: list[Outline], dimension: int) -> Outline:
    """As one line, with a gap after each."""
    gap = np.full((1, dimension), np.nan)
    return np.concatenate([gap, *(part for outline in outlines for part in (outline, gap))])
