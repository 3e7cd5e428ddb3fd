"""Saving figures for publication."""

from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
import numpy as np

from neurocoord_jax.files import archive


def save_figure(axes: Any, path: str | Path, *, overwrite: bool = False) -> list[Path]:
    """Write the figure of these axes, and close it. A path without a suffix gets both `.png` and `.pdf`."""
    figure, path = np.ravel(axes)[0].figure, Path(path)
    paths = [path] if path.suffix else [path.with_suffix(suffix) for suffix in (".png", ".pdf")]
    for each in paths:
        # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
        with archive.writing(each, overwrite) as scratch, matplotlib.rc_context({"pdf.fonttype": 42}):
            figure.savefig(scratch, dpi=200)
    plt.close(figure)
    return paths
