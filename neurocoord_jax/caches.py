"""Where compiled programs are kept between calls. They are run when found, so nobody else may write there."""

import os
from pathlib import Path


def private_cache() -> Path | None:
    """The user's cache folder, or `None` if it cannot be made or if others have access to it."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "neurocoord"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):
        return None
    private = not hasattr(os, "getuid") or (found.st_uid == os.getuid() and not found.st_mode & 0o077)
    return folder if private else None
