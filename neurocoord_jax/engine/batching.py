"""Running many instances on the fastest back end that serves them, on all cores or devices."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from neurocoord_jax.engine.backends.contract import (
    Backend,
    Choice,
    Source,
    kernel_if_it_serves,
    raise_unless_out_of_memory,
)
from neurocoord_jax.engine.backends.fused import FusedBackend
from neurocoord_jax.engine.backends.placement import current_device, device_for
from neurocoord_jax.engine.backends.xla import XlaBackend
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import Outcome
from neurocoord_jax.engine.workers import cores, side_by_side
from neurocoord_jax.exceptions import InputError

Sink = Callable[[np.ndarray, Outcome], None]
"""Receives the numbers and outcomes of runs that have ended, in no order, from one thread at a time."""


class Costs(NamedTuple):
    """What some runs took, and what ran them."""

    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    lane_steps: int = 0
    """Steps computed, those of idle lanes included."""
    backend: Choice | None = None


class Batch:
    """Runs from a source. Building it compiles, and `run` only computes.

    `count` is about how many runs there will be, and `lanes` how many a core or a GPU steps at once. Without
    `lanes`, a few runs go to the CPU. A `retry` is of runs that an earlier batch left unresolved.
    """

    def __init__(
        self,
        plan: Plan,
        source: Source,
        count: int,
        lanes: int | None = None,
        threads: int | None = None,
        retry: bool = False,
    ) -> None:
        if lanes is not None and not 1 <= lanes <= 2**20:
            raise InputError(f"the batch size must be 1 to {2**20:,}, got {lanes}")
        job = (plan, source, count, lanes, threads or cores())
        self.retry = retry
        self.device = current_device() if lanes else device_for(plan, count, threads)
        with jax.default_device(self.device):
            self.backend, choice = self._fastest(*job)
        self.choice = choice._replace(note="; ".join(filter(None, [choice.note, self._unused_gpus(choice)])) or None)

    def _fastest(self, *job: Any) -> tuple[Backend, Choice]:
        fused, choice = kernel_if_it_serves(lambda: FusedBackend(*job), self.retry)
        return fused or XlaBackend(*job), choice

    def _unused_gpus(self, choice: Choice) -> str | None:
        if self.device != current_device():
            return "it ran on the CPU, where so few runs end sooner"
        if choice.name == "kernel" and self.device.platform != "cpu" and (gpus := jax.local_device_count()) > 1:
            return f"it ran on one of {gpus} GPUs: --workers {gpus} uses them all"
        return None

    def stream(self, spans: Sequence[range], sink: Sink) -> int:
        """Give the outcomes of the runs with these numbers to `sink`. Returns the lane-steps spent.

        Each worker has a fixed share of the runs, so that results repeat exactly.
        """
        lock, workers = threading.Lock(), self.backend.workers

        def work(worker: int, cancelled: threading.Event) -> int:
            total, share = 0, [span[worker::workers] for span in spans]
            for number, outcome, lane_steps in self.backend.results(worker, share):
                total += lane_steps
                with lock:
                    sink(number, outcome)
                if cancelled.is_set():
                    break
            return total

        try:
            with jax.default_device(self.device):
                return sum(side_by_side(work, range(workers)))
        except jax.errors.JaxRuntimeError as error:
            raise_unless_out_of_memory(error)
            raise InputError(f"the device ran out of memory: set a batch size below {self.backend.lanes}") from error

    def run(self, numbers: range, progress: Callable[[int], None] | None = None) -> tuple[Outcome, int]:
        """The outcomes of these runs, in order, and the lane-steps spent."""
        gathered = Gathering(numbers, progress)
        lane_steps = self.stream([numbers], gathered.add)
        return gathered.outcome, lane_steps


class Gathering:
    """Puts the outcomes of consecutive runs in order as they arrive."""

    def __init__(self, numbers: range, progress: Callable[[int], None] | None = None) -> None:
        self.numbers, self.missing, self.progress = numbers, len(numbers), progress
        self.outcome: Any = None

    def add(self, number: np.ndarray, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = jax.tree.map(lambda x: np.empty((len(self.numbers), *x.shape[1:]), x.dtype), outcome)
        for target, rows in zip(jax.tree.leaves(self.outcome), jax.tree.leaves(outcome), strict=True):
            target[number - self.numbers.start] = rows
        self.missing -= len(number)
        if self.progress is not None:
            self.progress(len(number))
