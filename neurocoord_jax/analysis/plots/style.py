"""What all plots share. Lines differ in dash as well as in colour, so that they can be read in grey."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

_COLOURS = ("#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", (0, (5, 2)), (0, (1, 1.2)), (0, (6, 1.5, 1, 1.5)), (0, (2.5, 1, 1, 1, 1, 1)), (0, (9, 3)))
MARKERS = "osD^vP"
ERROR = r"$\|e_1\| + \|\dot e_1\|$"
TIME = "Time (s)"
METRICS = {
    "bounded_share": "Bounded share",
    "final_error": "Final error",
    "error_integral": "Error integral",
    "settling_time": "Settling time (s)",
    "control_energy": "Control energy",
    "peak_input": "Peak input",
    "least_distance": "Least distance (m)",
    "chattering": "Chattering",
    "time_outside": "Time outside the domain (s)",
}


def colour(k: int) -> str:
    return _COLOURS[k % len(_COLOURS)]


def line(k: int) -> dict[str, Any]:
    return {"color": colour(k), "linestyle": _DASHES[k % len(_DASHES)], "linewidth": 1.5}


def text(words: Any) -> str:
    """A user's words as a label that matplotlib neither reads as mathematics nor hides from a legend."""
    escaped = str(words).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def caveats(counts: Mapping[str, Any]) -> list[str]:
    """Such as `["3 growing", "1 unresolved"]`: the runs that are not bounded although they did not diverge."""
    words = {"growing": "growing", "unresolved": "unresolved", "step_limit": "at the step limit"}
    return [f"{counts[name]:,} {words[name]}" for name in words if counts.get(name)]


def panels(axes: Any, rows: int = 1, columns: int = 1, size: tuple[float, float] = (3.6, 2.9), **options: Any) -> Any:
    """The given axes, or those of a new figure whose panels have this size in inches."""
    if axes is not None:
        return axes
    import matplotlib.pyplot as plt

    return plt.subplots(rows, columns, figsize=(size[0] * columns, size[1] * rows), layout="constrained", **options)[1]


def label(ax: Axes, x: str, y: str, log: bool = False) -> Axes:
    ax.set(xlabel=x, ylabel=y)
    if log and any(np.any(np.asarray(drawn.get_ydata(), float) > 0) for drawn in ax.lines):
        ax.set_yscale("log", nonpositive="mask")
    ax.grid(True, color="0.9", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
