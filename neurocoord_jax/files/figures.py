"""Saving figures and animations."""

from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from neurocoord_jax.analysis.datasets import Result
from neurocoord_jax.analysis.plots.animation import formation_frames
from neurocoord_jax.exceptions import InputError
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


def save_animation(
    result: Result, path: str | Path, *, three_d: bool = False, frames: int = 100, overwrite: bool = False
) -> None:
    """Write a run as a GIF, seen from above or in 3D."""
    if Path(path).suffix.lower() != ".gif":
        raise InputError(f"an animation is saved as .gif, got '{path}'")
    archive.check_free(Path(path), overwrite)
    ax, count, move = formation_frames(result, three_d, frames)
    canvas, images = FigureCanvasAgg(ax.figure), []
    # The axes are drawn once, and only what moves is drawn for each frame.
    for artist in move(0):
        artist.set_alpha(0)
    canvas.draw()
    background = canvas.copy_from_bbox(ax.figure.bbox)
    for frame in range(count):
        canvas.restore_region(background)
        for artist in move(frame):
            artist.set_alpha(1)
            ax.draw_artist(artist)
        images.append(Image.fromarray(np.array(canvas.buffer_rgba())[..., :3]).quantize(64, Image.Quantize.FASTOCTREE))
    plt.close(ax.figure)
    with archive.writing(path, overwrite) as scratch:
        images[0].save(scratch, save_all=True, append_images=images[1:], duration=70, loop=0)
