"""Running many instances in a fixed number of lanes, refilling each lane as its run ends."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.simulation import stepping, strides
from neurocoord_jax.simulation.lanes import jit_lanes
from neurocoord_jax.simulation.rollout import advance_all, for_lanes
from neurocoord_jax.simulation.stepping import RUNNING, Course, Outcome, Plan, Progress
from neurocoord_jax.simulation.workers import cores, side_by_side

Source = Callable[[np.ndarray], tuple[Instance, dict[str, Array]]]
"""Given run numbers, their instances and their own gains, along a leading axis."""
Sink = Callable[[np.ndarray, Outcome], None]
"""Receives the numbers and outcomes of runs that have ended, in no order, from one thread at a time."""

_STEPS_PER_ROUND = 16
_ROUNDS_PER_CALL = 32
"""The host looks in this often, to collect results and to hear an interrupt."""
_EMPTY = -1
_NARROW = 8


class Lanes(NamedTuple):
    """Runs along a last axis."""

    number: Array
    course: Course
    progress: Progress


class _Log(NamedTuple):
    filled: Array
    number: Array
    outcome: Outcome


def _take(lanes: Lanes, which: Any) -> Lanes:
    return jax.tree.map(lambda x: jnp.take(x, which, axis=-1, mode="clip"), lanes)


@jax.jit
def _fill_pool(plan: Plan, number: Array, instances: Instance, gains: dict[str, Array]) -> Lanes:
    # A few at a time, since starting a run may fit a kernel estimator.
    batch = min(len(number), 64 if jax.default_backend() == "cpu" else 1024)

    def begin(run: tuple) -> tuple[Course, Progress]:
        started = stepping.begin(plan, *run)
        return strides.begin(*started) if plan.strides else started

    runs = jax.lax.map(begin, (instances, gains), batch_size=batch)
    return Lanes(number, *jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), runs))


@jit_lanes
def _work(plan: Plan, lanes: Lanes, pool: Lanes, taken: Array, available: Array, enough: Array) -> tuple:
    """Step and refill until the pool is used up and at most `enough` lanes are busy, or the host looks in."""
    capacity = len(lanes.number) + len(pool.number)

    def one_round(state: tuple) -> tuple:
        lanes, log, taken, rounds = state
        rank = taken + jnp.cumsum(lanes.number == _EMPTY, dtype=jnp.int32) - 1
        refill = (lanes.number == _EMPTY) & (rank < available)
        number, course, progress = jax.tree.map(
            lambda new, old: jax.lax.select(jnp.broadcast_to(refill, old.shape), new, old),
            _take(pool, rank),
            lanes,
        )
        if plan.strides:
            course, progress = strides.stride(plan, course, progress)
        else:
            progress = jax.lax.fori_loop(0, _STEPS_PER_ROUND, lambda _, p: advance_all(plan, course, p)[0], progress)
        ended = (number != _EMPTY) & (progress.status != RUNNING)
        slots = jnp.where(ended, log.filled + jnp.cumsum(ended, dtype=jnp.int32) - 1, capacity)
        new = (number, for_lanes(plan, stepping.outcome)(plan, progress))
        rows = jax.tree.map(lambda old, x: old.at[slots].set(jnp.moveaxis(x, -1, 0), mode="drop"), log[1:], new)
        lanes = Lanes(jnp.where(ended, _EMPTY, number), course, progress)
        log = _Log(log.filled + jnp.sum(ended, dtype=jnp.int32), *rows)
        return lanes, log, taken + jnp.sum(refill, dtype=jnp.int32), rounds + 1

    def more(state: tuple) -> Array:
        lanes, _, taken, rounds = state
        return ((taken < available) | (jnp.sum(lanes.number != _EMPTY) > enough)) & (rounds < _ROUNDS_PER_CALL)

    like = (lanes.number, jax.eval_shape(for_lanes(plan, stepping.outcome), plan, lanes.progress))
    rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[:-1]), x.dtype), like)
    return jax.lax.while_loop(more, one_round, (lanes, _Log(jnp.int32(0), *rows), taken, jnp.int32(0)))


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _raise_unless_out_of_memory(error: Exception) -> None:
    if "RESOURCE_EXHAUSTED" not in str(error):
        raise error


def _narrowed(lanes: Lanes, width: int) -> Lanes:
    lanes = jax.device_get(lanes)
    busiest = np.argsort(lanes.number == _EMPTY, kind="stable")[:width]
    return jax.tree.map(lambda x: x[..., busiest], lanes)


def _default_lanes(plan: Plan, one: Lanes, count: int, device: Any) -> int:
    stepped = _size(one.progress.at)
    if device.platform == "cpu":
        # A step's arrays should stay in the cache, and fill the vector units: a few lanes are slower than one.
        fitting = 2**16 / stepped
        lanes = min(np.clip(fitting, 16, 128) if fitting >= 8 else 1, 2**26 / _size(one))
    else:
        # Many lanes keep a GPU busy. Each needs room for its pool, its temporaries and a layer's activations.
        free = (device.memory_stats() or {}).get("bytes_limit", 2**32)
        lanes = min(2**16, free / 4 / (20 * _size(one) + 100 * stepped + _size(plan.controller) / 100))
    return min(2 ** int(np.log2(max(lanes, 1))), 2 ** int(np.ceil(np.log2(count))))


class Batch:
    """Runs from a source, on all local devices. Building it compiles, and `run` only computes.

    `count` is about how many runs there will be, and `lanes` how many a core or a GPU steps at once.
    """

    def __init__(
        self, plan: Plan, source: Source, count: int, lanes: int | None = None, threads: int | None = None
    ) -> None:
        if lanes is not None and not 1 <= lanes <= 2**20:
            raise InputError(f"the batch size must be 1 to {2**20:,}, got {lanes}")
        self.plan, self.source, devices = plan, source, jax.local_devices()
        on_cpu = devices[0].platform == "cpu"
        one = jax.eval_shape(lambda: _fill_pool(plan, jnp.zeros(1, jnp.int32), *source(np.zeros(1, np.int32))))
        lanes = lanes or _default_lanes(plan, one, count, devices[0])
        # XLA spreads small kernels over cores poorly, so on a CPU each core steps lanes of its own.
        devices = devices * (threads or cores()) if on_cpu and len(devices) == 1 else devices
        self.devices = devices[: 1 if on_cpu and plan.solitary else -(-count // lanes)]
        while not self._compiled(lanes, one, on_cpu):
            if lanes == 1:
                raise InputError("the device's memory cannot hold even one run: use a smaller team or network")
            lanes //= 2

    def _compiled(self, lanes: int, one: Lanes, on_cpu: bool) -> bool:
        """Compile and try each program that `run` calls. False if the device runs out of memory."""
        self.pool_size = lanes * int(np.clip(2**22 // (lanes * _size(one)), 1, 4))
        # Where a step is dear, the last few runs move to narrower lanes.
        self.widths = [lanes, _NARROW] if on_cpu and self.plan.dear and lanes > 2 * _NARROW else [lanes]
        try:
            pool = jax.device_get(self._pool(np.zeros(1)))
            self.idle = _narrowed(pool, lanes)
            self.idle.number[:] = _EMPTY
            for device in dict.fromkeys(self.devices):
                for width in self.widths:
                    arguments = jax.device_put((self.plan, _narrowed(self.idle, width), pool), device)
                    jax.block_until_ready(_work(*arguments, *np.array([0, 0, width], np.int32)))
        except jax.errors.JaxRuntimeError as error:
            _raise_unless_out_of_memory(error)
            return False
        return True

    def _pool(self, numbers: np.ndarray) -> Lanes:
        padded = np.resize(numbers, self.pool_size).astype(np.int32)
        return _fill_pool(self.plan, padded, *self.source(padded))

    def _results(self, device: Any, spans: Sequence[range]) -> Iterator[tuple[np.ndarray, Outcome, int]]:
        """Finished runs, and the lane-steps spent on them."""
        plan, lanes = jax.device_put((self.plan, self.idle), device)

        def work(pool: Lanes, available: int, enough: int) -> Iterator[tuple[np.ndarray, Outcome, int]]:
            nonlocal lanes
            taken, rounds = 0, _ROUNDS_PER_CALL
            while rounds == _ROUNDS_PER_CALL:
                lanes, *results = _work(plan, lanes, pool, *np.array([taken, available, enough], np.int32))
                log, taken, rounds = jax.device_get(results)
                number, outcome = jax.tree.map(lambda x, count=log.filled: x[:count], log[1:])
                yield number, outcome, int(rounds) * (1 if plan.strides else _STEPS_PER_ROUND) * len(lanes.number)

        pool = None
        for span in spans:
            for start in range(0, len(span), self.pool_size):
                numbers = np.array(span[start : start + self.pool_size])
                pool = jax.device_put(self._pool(numbers), device)
                yield from work(pool, len(numbers), self.widths[0])
        if pool is not None:
            for width in self.widths[1:]:
                yield from work(pool, 0, width)
                lanes = jax.device_put(_narrowed(lanes, width), device)
            yield from work(pool, 0, 0)

    def stream(self, spans: Sequence[range], sink: Sink) -> int:
        """Give the outcomes of the runs with these numbers to `sink`. Returns the lane-steps spent.

        Each device has a fixed share of the runs, so that results repeat exactly.
        """
        lock = threading.Lock()

        def work(worker: int, cancelled: threading.Event) -> int:
            total, share = 0, [span[worker :: len(self.devices)] for span in spans]
            for number, outcome, lane_steps in self._results(self.devices[worker], share):
                total += lane_steps
                with lock:
                    sink(number, outcome)
                if cancelled.is_set():
                    break
            return total

        try:
            return sum(side_by_side(work, range(len(self.devices))))
        except jax.errors.JaxRuntimeError as error:
            _raise_unless_out_of_memory(error)
            raise InputError(f"the device ran out of memory: set a batch size below {self.widths[0]}") from error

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
