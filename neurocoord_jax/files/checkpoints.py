"""Keeping the state of training or tuning in a file, so that the same job resumes."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from neurocoord_jax.files import archive
from neurocoord_jax.learning.checkpoints import Checkpoint


class CheckpointFile(Checkpoint):
    """Stores a job's state at most every `seconds`. `record` says which job it is: another one is refused."""

    def __init__(self, path: str | Path, record: Mapping[str, Any], seconds: float = 5) -> None:
        self.path, self.seconds, self._stored_at = Path(path), seconds, time.monotonic()
        self.record = json.loads(json.dumps({**archive.environment(), **record}))
        if self.path.exists():
            stored = archive.load(self.path, "checkpoint")[0]["record"]
            archive.check_same(f"{self.path} is the checkpoint of another job", stored, self.record)

    def restore(self, start: Any) -> tuple[int, Any]:
        if not self.path.exists():
            return 0, start
        header, arrays = archive.load(self.path, "checkpoint")
        return header["done"], jax.tree.unflatten(
            jax.tree.structure(start), [arrays[str(k)] for k in range(len(arrays))]
        )

    def store(self, done: int, state: Any) -> None:
        if time.monotonic() - self._stored_at >= self.seconds:
            arrays = {str(k): np.asarray(leaf) for k, leaf in enumerate(jax.tree.leaves(state))}
            archive.save(self.path, "checkpoint", {"done": done, "record": self.record}, arrays, overwrite=True)
            self._stored_at = time.monotonic()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
