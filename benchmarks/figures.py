"""Redraw the figures of the docs, and print the reports from which their tables are taken.

python benchmarks/figures.py [NAME ...]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).resolve().parents[1] / "docs"
MOST_PIXELS = (1600, 1600)


def command(*words):
    return ["-m", "neurocoord_jax", *words, "--out", "."]


def tutorial(name):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "tutorials" / f"{name}.md").read_text(), re.DOTALL)
    return ["-c", "\n".join(blocks)]


def numbered(*numbers):
    return {f"fig{k}": f"fig{k}" for k in numbers}


PRESETS = ("crazyflies", "robotarium", "platoon", "safe-formations")
JOBS = {
    "compare": (command("compare"), {"comparison": "readme-comparison"}),
    "first-sweep": (tutorial("first-sweep"), {"run": "tutorial-run", "comparison": "tutorial-comparison"}),
    "own-vehicle": (tutorial("own-vehicle"), {"boats": "tutorial-boats"}),
    "tuning-to-report": (tutorial("tuning-to-report"), {"tuned": "tutorial-tuned"}),
    **{name: (command("simulate", name), {"run": name}) for name in PRESETS},
    "kernel-consensus": (
        command("reproduce", "kernel-consensus"),
        {"fig1": "kernel-fig1", "error-maps": "kernel-error-maps"},
    ),
    "stabilization": (command("reproduce", "stabilization"), numbered(1, 2, 7, 8)),
    "surveillance": (command("reproduce", "surveillance"), numbered(3, 4)),
    "random-formations": (command("reproduce", "random-formations"), numbered(5)),
}
"""Python's arguments, and for each figure that they write, its name in the docs."""


def keep(drawn, name):
    """With a palette, a plot takes a third of the bytes."""
    with Image.open(drawn) as image:
        image.thumbnail(MOST_PIXELS)
        reduced = image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    # The palette's white is an average, which would show as grey on a page.
    reduced.putpalette([255 if level > 252 else level for level in reduced.getpalette()])
    reduced.save(DOCS / "figures" / f"{name}.png")


if __name__ == "__main__":
    for job in sys.argv[1:] or JOBS:
        arguments, names = JOBS[job]
        print(f"\n{job}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | {"MPLBACKEND": "Agg"}, check=True)
            for drawn, name in names.items():
                keep(Path(folder) / f"{drawn}.png", name)
