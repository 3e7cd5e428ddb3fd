"""What `--overwrite` may replace: earlier results, and never a file that the command itself reads."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from neurocoord_jax.exceptions import InputError

_watching: list[set[Path]] = []


def _note_opened_file(event: str, arguments: tuple) -> None:
    if event == "open" and _watching and not isinstance(arguments[0], int):
        _watching[-1].add(Path(os.fsdecode(arguments[0])))


@functools.cache
def _start_listening() -> None:
    sys.addaudithook(_note_opened_file)


@contextlib.contextmanager
def noting_inputs(*outputs: Path | None) -> Iterator[set[Path]]:
    """Collect the files that are opened in this block, if an output exists and so might be or hold one of them.

    Python's audit events tell which they are. The scenario's keys would miss the data that a user's module reads.
    """
    inputs: set[Path] = set()
    if any(output is not None and output.exists() for output in outputs):
        _start_listening()
    _watching.append(inputs)
    try:
        yield inputs
    finally:
        _watching.pop()


def spare(inputs: Iterable[Path], *outputs: Path) -> None:
    """Refuse to write to any of the inputs, under whatever name."""
    files = [path for path in inputs if os.path.isfile(path)]
    for output in filter(os.path.isfile, outputs):
        if any(map(output.samefile, files)):
            raise InputError(f"{output} is an input of this command, and would be destroyed: choose another --out")


def spare_in(inputs: Iterable[Path], folder: Path | None, *patterns: str) -> None:
    """`spare` for a folder in which the earlier results, and the files with these patterns, are to be replaced."""
    if folder is not None and folder.exists():
        from neurocoord_jax.files.folders import earlier_results

        replaced = [path for pattern in patterns for path in folder.glob(pattern)]
        spare(inputs, *earlier_results(folder), *replaced)


def clear(folder: Path, overwrite: bool) -> None:
    """With `--overwrite`, delete the folder's earlier results, which `summary` and `plot` would take for the new."""
    from neurocoord_jax.files import folders

    if overwrite:
        holds_sweep = (folder / folders.MANIFEST).exists()
        with folders.locked(folder) if holds_sweep else contextlib.nullcontext():
            folders.remove_results(folder)
