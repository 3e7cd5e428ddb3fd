"""Running many instances in a fixed number of lanes, refilling each lane as its run ends."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.simulation import stepping
from neurocoord_jax.simulation.lanes import jit_lanes
from neurocoord_jax.simulation.rollout import advance_all, for_lanes
from neurocoord_jax.simulation.stepping import RUNNING, Course, Outcome, Plan, Progress

Source = Callable[[np.ndarray], tuple[Instance, dict[str, Array]]]
"""Given run numbers, their instances and their own gains, along a leading axis."""

_STEPS_PER_ROUND = 16
_ROUNDS_PER_CALL = 32
"""The host looks in this often, to report progress and to hear an interrupt."""
_EMPTY = -1
_LARGE_NETWORK = 200_000


class Lanes(NamedTuple):
    """Runs along a last axis."""

    number: Array
    course: Course
    progress: Progress


class _Log(NamedTuple):
    count: Array
    number: Array
    outcome: Outcome


def _take(lanes: Lanes, which: Any) -> Lanes:
    return jax.tree.map(lambda x: jnp.take(x, which, axis=-1, mode="clip"), lanes)


@jax.jit
def _fill_pool(plan: Plan, number: Array, instances: Instance, gains: dict[str, Array]) -> Lanes:
    # A few at a time, since starting a run may fit a kernel estimator.
    batch = min(len(number), 64 if jax.default_backend() == "cpu" else 1024)
    runs = jax.lax.map(lambda run: stepping.begin(plan, *run), (instances, gains), batch_size=batch)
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
        progress = jax.lax.fori_loop(
            0, _STEPS_PER_ROUND, lambda _, p: advance_all(plan, course, p)[0], progress
        )
        ended = (number != _EMPTY) & (progress.status != RUNNING)
        slots = jnp.where(ended, log.count + jnp.cumsum(ended, dtype=jnp.int32) - 1, capacity)
        new = (number, for_lanes(plan, stepping.outcome)(plan, progress))
        rows = jax.tree.map(
            lambda old, x: old.at[slots].set(jnp.moveaxis(x, -1, 0), mode="drop"), log[1:], new
        )
        lanes = Lanes(jnp.where(ended, _EMPTY, number), course, progress)
        log = _Log(log.count + jnp.sum(ended, dtype=jnp.int32), *rows)
        return lanes, log, taken + jnp.sum(refill, dtype=jnp.int32), rounds + 1

    def more(state: tuple) -> Array:
        lanes, _, taken, rounds = state
        return ((taken < available) | (jnp.sum(lanes.number != _EMPTY) > enough)) & (
            rounds < _ROUNDS_PER_CALL
        )

    like = (lanes.number, jax.eval_shape(for_lanes(plan, stepping.outcome), plan, lanes.progress))
    rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[:-1]), x.dtype), like)
    return jax.lax.while_loop(more, one_round, (lanes, _Log(jnp.int32(0), *rows), taken, jnp.int32(0)))


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Batch:
    """The runs `first` to `first + count` of a source. Building it compiles, and `run` only computes."""

    def __init__(
        self, plan: Plan, source: Source, count: int, lanes: int | None = None, first: int = 0
    ) -> None:
        if lanes is not None and not 1 <= lanes <= 2**20:
            raise InputError(f"the batch size must be 1 to {2**20:,}, got {lanes}")
        self.plan, self.source, self.count, self.first = plan, source, count, first
        on_cpu = jax.default_backend() == "cpu"
        one = jax.eval_shape(lambda: _fill_pool(plan, jnp.zeros(1, jnp.int32), *source(np.array([first]))))
        large = _size(plan.controller) > _LARGE_NETWORK
        if lanes is None:
            # On a CPU a step's arrays should stay in the cache; a GPU needs many lanes to be busy.
            budget = 2**15 if on_cpu else 2**24
            stepped = _size(one.progress.at)
            lanes = 2 ** int(np.log2(np.clip(min(budget / stepped, 2**26 / _size(one)), 1, count)))
        # XLA spreads small kernels over cores poorly, so on a CPU each core steps lanes of its own.
        self.workers = min(_cores(), max(1, count // lanes)) if on_cpu else 1
        self.pool_size = lanes * int(
            np.clip(2**22 // (lanes * _size(one)), 1, min(4, -(-count // (lanes * self.workers))))
        )
        # Where a step is dear, the last few runs move to narrower lanes.
        self.widths = [lanes, 8] if large and on_cpu and lanes >= 32 else [lanes]
        pool = self._pool(np.array([first]))
        self.idle = _take(pool, np.zeros(lanes, int))._replace(number=jnp.full(lanes, _EMPTY, jnp.int32))
        for width in self.widths:
            self._call(self._narrowed(self.idle, width), pool, 0, 0, width)

    def _pool(self, numbers: np.ndarray) -> Lanes:
        padded = np.resize(numbers, self.pool_size).astype(np.int32)
        return _fill_pool(self.plan, padded, *self.source(padded))

    def _narrowed(self, lanes: Lanes, width: int) -> Lanes:
        lanes = jax.device_get(lanes)
        busiest = np.argsort(lanes.number == _EMPTY, kind="stable")[:width]
        return jax.device_put(jax.tree.map(lambda x: x[..., busiest], lanes))

    def _call(self, lanes: Lanes, pool: Lanes, *counts: int) -> tuple:
        return _work(self.plan, lanes, pool, *(np.int32(count) for count in counts))

    def _share(self, worker: int) -> Iterator[tuple[np.ndarray, Outcome, int]]:
        """One worker's finished runs, and the lane-steps spent. Shares are fixed, so that results repeat."""
        mine = range(self.first + worker, self.first + self.count, self.workers)
        lanes = self.idle

        def work(pool: Lanes, available: int, enough: int) -> Iterator[tuple[np.ndarray, Outcome, int]]:
            nonlocal lanes
            taken, rounds = 0, _ROUNDS_PER_CALL
            while rounds == _ROUNDS_PER_CALL:
                lanes, *results = self._call(lanes, pool, taken, available, enough)
                log, taken, rounds = jax.device_get(results)
                number, outcome = jax.tree.map(lambda x: x[: log.count], log[1:])  # noqa: B023
                yield number, outcome, int(rounds) * _STEPS_PER_ROUND * len(lanes.number)

        for start in range(0, len(mine), self.pool_size):
            numbers = np.array(mine[start : start + self.pool_size])
            pool = self._pool(numbers)
            yield from work(pool, len(numbers), self.widths[0])
        for width in self.widths[1:]:
            yield from work(pool, 0, width)
            lanes = self._narrowed(lanes, width)
        yield from work(pool, 0, 0)

    def run(self, progress: Callable[[int], None] | None = None) -> tuple[Outcome, int]:
        """Every run's outcome, in order, and the lane-steps spent. `progress` hears each count of new results."""
        like = jax.eval_shape(for_lanes(self.plan, stepping.outcome), self.plan, self.idle.progress)
        results = jax.tree.map(lambda x: np.empty((self.count, *x.shape[:-1]), x.dtype), like)
        cancelled, x64 = threading.Event(), jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def work(worker: int) -> int:
            total = 0
            with jax.enable_x64(x64):
                for number, outcome, lane_steps in self._share(worker):
                    for target, rows in zip(jax.tree.leaves(results), jax.tree.leaves(outcome), strict=True):
                        target[number - self.first] = rows
                    total += lane_steps
                    if progress is not None:
                        progress(len(number))
                    if cancelled.is_set():
                        break
            return total

        with ThreadPoolExecutor(self.workers) as threads:
            futures = [threads.submit(work, worker) for worker in range(self.workers)]
            try:
                wait(futures, return_when=FIRST_EXCEPTION)
            finally:
                cancelled.set()
        return results, sum(future.result() for future in futures)
