"""Where compiled programs are kept between calls. They are run when found, so nobody else may write there."""

import contextlib
import os
import time
from pathlib import Path

_CLOCK_SLACK = 2
"""Seconds by which a file system may round a time down."""


def _remove_damaged_programs(folder: Path) -> None:
    """Delete JAX's entries that do not decompress, such as one whose writer was killed. JAX never replaces them.

    Only entries that changed since the last look are read. Dr.Jit mends its own.
    """
    from jax._src.compilation_cache import decompress_executable

    stamp, now = folder / "checked", time.time() - _CLOCK_SLACK
    last_look = stamp.stat().st_mtime if stamp.exists() else 0
    for entry in folder.glob("*-cache"):
        try:
            if entry.stat().st_mtime >= last_look:
                decompress_executable(entry.read_bytes())
        except Exception:  # Each compression library has an error of its own.
            entry.unlink(missing_ok=True)
    stamp.touch()
    os.utime(stamp, (now, now))


def private_cache() -> Path | None:
    """The user's cache folder, rid of damaged entries, or `None` if it cannot be made or is not private."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "neurocoord"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except OSError, RuntimeError:
        return None
    private = not hasattr(os, "getuid") or (found.st_uid == os.getuid() and not found.st_mode & 0o077)
    if not private:
        return None
    with contextlib.suppress(OSError, ImportError):
        _remove_damaged_programs(folder)
    return folder
