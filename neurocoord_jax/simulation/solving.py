"""Solving many runs: the one way in for sweeps, grids, audits and training data, here or on a cluster."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.engine.backends.contract import Source
from neurocoord_jax.engine.batching import Batch, Costs, Gathering, Sink
from neurocoord_jax.engine.limits import Try
from neurocoord_jax.engine.plan import Plan, Recorder, may_try_stiff, without_settings
from neurocoord_jax.engine.progress import Outcome
from neurocoord_jax.problem.safety import ALL_PAIRS_UP_TO
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.simulation.cluster import stream_on
from neurocoord_jax.system.metrics import Status
from neurocoord_jax.system.survey import survey

_MOST_HELD = 4096
_LONGEST_HOLD = 20.0
"""Unresolved runs wait for company for this many seconds, since their chunks cannot be stored without them."""
_RETRY_SIZES = (2, 16, 256, _MOST_HELD)
"""A batch of further tries has one of a few sizes, since each compiles, and idle lanes cost as much as busy ones."""


def further_tries(instance: Instance, controller: Controller) -> dict[Try, Callable[[Any], Any]]:
    """The tries that an unresolved run may get, in order. Each says which runs it takes, given their discrepancies.

    A run whose solves ended but disagreed needs more precision. One whose last solve got stuck, or ran out of steps,
    has no discrepancy, and needs another stepper. Our own models are not stiff, so they try precision first.
    """
    tries: dict[Try, Callable[[Any], Any]] = {}
    stiff = may_try_stiff(instance, controller)
    if not jax.config.jax_enable_x64 and instance.solver.dt is None:  # type: ignore[attr-defined]
        takes_all = not stiff or survey(instance, controller).known
        tries[Try.PRECISE] = lambda discrepancy: ~np.isnan(discrepancy) | takes_all
    if stiff:
        tries[Try.STIFF] = np.isnan
    return tries


def warn_of_full_lists(instance: Instance, status: ArrayLike) -> None:
    """Name the likeliest cause, if a team that keeps neighbour lists has unresolved runs."""
    if instance.safety is not None and instance.team[0] > ALL_PAIRS_UP_TO and np.any(status == Status.unresolved):
        warnings.warn(
            f"a run is unresolved. In a team of this size, that happens when over {instance.safety.neighbours} bodies "
            "are near one follower: raise safety.neighbours, or shorten safety.range",
            stacklevel=1,
        )


@dataclasses.dataclass(frozen=True)
class Runs:
    """Numbered runs that share a controller, a shape and their settings.

    Attributes:
        template: Any one of the instances, or their scenario's template.
        source: Makes the instances, in whatever precision is JAX's default when it is called.
        record, times: What to save of each run, and when.
        lanes: How many runs a core or a GPU steps at once.
    """

    template: Instance
    controller: Controller
    source: Source
    record: Recorder | None = None
    times: np.ndarray | None = None
    lanes: int | None = None

    def batch(self, attempt: Try, count: int, threads: int | None, renumber: Callable = lambda k: k) -> Batch:
        def source(numbers: np.ndarray) -> tuple:
            instances, gains = self.source(renumber(numbers))
            return without_settings(instances), gains

        plan = Plan.make(self.template, self.controller, self.record, self.times, attempt)
        retry = attempt != Try.FIRST
        return Batch(plan, source, count, None if retry else self.lanes, threads, retry)


def _rows(tree: Any, chosen: ArrayLike) -> Any:
    return jax.tree.map(lambda x: x[chosen], tree)


class ResolvingBatch:
    """A `Batch` whose unresolved runs get their further tries before they are reported."""

    def __init__(self, runs: Runs, count: int, threads: int | None = None) -> None:
        self.runs, self.threads = runs, threads
        self.first = runs.batch(Try.FIRST, count, threads)
        self.backend, self.choice = self.first.backend, self.first.choice
        self._tries = further_tries(runs.template, runs.controller)
        self._batches: dict[tuple[Try, int], Batch] = {}
        self._retried = np.zeros(1, np.int32)
        self.late_compile_seconds = 0.0
        """Further tries compile only once a run needs them."""

    def _retry(self, attempt: Try, numbers: np.ndarray) -> tuple[Outcome, int]:
        self._retried = numbers
        size = next((size for size in _RETRY_SIZES if size >= len(numbers)), _RETRY_SIZES[-1])
        with jax.enable_x64(True):
            if (attempt, size) not in self._batches:
                started = time.perf_counter()
                self._batches[attempt, size] = self.runs.batch(attempt, size, self.threads, self._renumbered)
                self.late_compile_seconds += time.perf_counter() - started
            return self._batches[attempt, size].run(range(len(numbers)))

    def _renumbered(self, places: np.ndarray) -> np.ndarray:
        return self._retried[places % len(self._retried)]

    def _resolve(self, numbers: np.ndarray, outcome: Outcome) -> int:
        """Give these runs their further tries, and change their outcomes in place. Returns the lane-steps spent."""
        total = 0
        for attempt, takes in self._tries.items():
            rows = np.flatnonzero((outcome.status == Status.unresolved) & takes(outcome.discrepancy))
            if len(rows):
                found, lane_steps = self._retry(attempt, numbers[rows])
                found, total = found._replace(steps=found.steps + outcome.steps[rows]), total + lane_steps
                for old, new in zip(jax.tree.leaves(outcome), jax.tree.leaves(found), strict=True):
                    old[rows] = new
        return total

    def stream(self, spans: Sequence[range], sink: Sink) -> int:
        """As `Batch.stream`."""
        held: list[tuple[np.ndarray, Outcome]] = []
        since, spent = time.monotonic(), 0

        def release() -> None:
            nonlocal spent
            numbers, outcome = jax.tree.map(lambda *parts: np.concatenate(parts), *held)
            held.clear()
            spent += self._resolve(numbers, outcome)
            sink(numbers, outcome)

        def sort(numbers: np.ndarray, outcome: Outcome) -> None:
            nonlocal since
            if (unresolved := outcome.status == Status.unresolved).any():
                since = since if held else time.monotonic()
                held.append(_rows((numbers, outcome), unresolved))
                numbers, outcome = _rows((numbers, outcome), ~unresolved)
            sink(numbers, outcome)
            if held and (sum(len(part[0]) for part in held) >= _MOST_HELD or time.monotonic() - since > _LONGEST_HOLD):
                release()

        lane_steps = self.first.stream(spans, sort)
        if held:
            release()
        return lane_steps + spent


def solve_many(runs: Runs, spans: Sequence[range], sink: Sink, client: Any = None) -> Costs:
    """Give the outcomes of the runs with these numbers to `sink`. They run here, or on a Dask `client`'s workers."""
    prepare, started = functools.partial(ResolvingBatch, runs, sum(map(len, spans))), time.perf_counter()

    def report(numbers: np.ndarray, outcome: Outcome) -> None:
        warn_of_full_lists(runs.template, outcome.status)
        sink(numbers, outcome)

    if client is not None:
        return stream_on(client, prepare, spans, report)
    batch, compile_seconds = prepare(), time.perf_counter() - started
    lane_steps = batch.stream(spans, report)
    compile_seconds += batch.late_compile_seconds
    return Costs(compile_seconds, time.perf_counter() - started - compile_seconds, lane_steps, batch.choice)


def solve_first(
    runs: Runs, count: int, progress: Callable[[int], None] | None = None, client: Any = None
) -> tuple[Outcome, Costs]:
    """The outcomes of runs 0 to `count - 1`, in order."""
    gathered = Gathering(range(count), progress)
    costs = solve_many(runs, [range(count)], gathered.add, client)
    return gathered.outcome, costs
