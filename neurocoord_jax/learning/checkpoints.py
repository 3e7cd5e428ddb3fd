"""The contract by which training and tuning can resume."""

from collections.abc import Callable, Mapping
from typing import Any


class Checkpoint:
    """Keeps nothing. `CheckpointFile` keeps a job's state in a file."""

    def claim(self, describe_job: Callable[[], Mapping[str, Any]]) -> None:
        """Refuse a job other than the one whose state is kept. Describing a job traces it, so ask only if need be."""

    def restore(self, start: Any) -> tuple[int, Any]:
        """How many rounds are done, and the state after them: a pytree shaped like `start`."""
        return 0, start

    def store(self, done: int, state: Any) -> None:
        """Hear the state after a round."""


NO_CHECKPOINT = Checkpoint()
