"""The XLA back end: runs along a last axis of lanes, each refilled on the device when its run ends."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.compiling import platform, quick_jit
from neurocoord_jax.engine import strides
from neurocoord_jax.engine.backends.contract import (
    EMPTY,
    Backend,
    Finished,
    Source,
    Waiting,
    raise_unless_out_of_memory,
    start_each,
)
from neurocoord_jax.engine.backends.lanes import jit_lanes
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import RUNNING, Outcome, Progress, outcome
from neurocoord_jax.engine.rollout import advance_all, for_lanes, review_all
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.system.constants import RunConstants

_STEPS_PER_ROUND = 16
_RUNS_PER_LANE = 8
"""On a CPU. With fewer, most lanes would wait for the slowest run."""
_ROUNDS_PER_CALL = 32
"""The host looks in this often, to collect results and to hear an interrupt."""
_NARROW, _NARROW_ON_A_GPU = 8, 512


class Lanes(NamedTuple):
    """Runs along a last axis."""

    number: Array
    constants: RunConstants
    progress: Progress


class _Log(NamedTuple):
    filled: Array
    number: Array
    outcome: Outcome


def _take(lanes: Lanes, which: Any) -> Lanes:
    return jax.tree.map(lambda x: jnp.take(x, which, axis=-1, mode="clip"), lanes)


@quick_jit
def _fill_pool(plan: Plan, number: Array, instances: Instance, gains: dict[str, Array]) -> Lanes:
    def start(run: tuple) -> tuple[RunConstants, Progress]:
        started = begin(plan, *run)
        return strides.begin(*started) if plan.strides else started

    runs = start_each(start, (instances, gains))
    return Lanes(number, *jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), runs))


@jit_lanes
def _work(plan: Plan, lanes: Lanes, pool: Lanes, taken: Array, available: Array, enough: Array) -> tuple:
    """Step and refill until the pool is used up and at most `enough` lanes are busy, or the host looks in."""
    capacity = len(lanes.number) + len(pool.number)

    def one_round(state: tuple) -> tuple:
        lanes, log, taken, rounds = state
        rank = taken + jnp.cumsum(lanes.number == EMPTY, dtype=jnp.int32) - 1
        refill = (lanes.number == EMPTY) & (rank < available)
        number, constants, progress = jax.tree.map(
            lambda new, old: jax.lax.select(jnp.broadcast_to(refill, old.shape), new, old),
            _take(pool, rank),
            lanes,
        )
        if plan.strides:
            constants, progress = strides.stride(plan, constants, progress)
        else:
            progress = jax.lax.fori_loop(0, _STEPS_PER_ROUND, lambda _, p: advance_all(plan, constants, p)[0], progress)
            progress = review_all(plan, constants, progress)
        ended = (number != EMPTY) & (progress.status != RUNNING)
        # A GPU that must repeat its results sorts the slots, unless it is told that they all differ.
        nowhere = capacity + jnp.arange(len(ended), dtype=jnp.int32)
        slots = jnp.where(ended, log.filled + jnp.cumsum(ended, dtype=jnp.int32) - 1, nowhere)
        new = (number, for_lanes(plan, outcome)(plan, progress))
        rows = jax.tree.map(
            lambda old, x: old.at[slots].set(jnp.moveaxis(x, -1, 0), mode="drop", unique_indices=True), log[1:], new
        )
        lanes = Lanes(jnp.where(ended, EMPTY, number), constants, progress)
        log = _Log(log.filled + jnp.sum(ended, dtype=jnp.int32), *rows)
        return lanes, log, taken + jnp.sum(refill, dtype=jnp.int32), rounds + 1

    def more(state: tuple) -> Array:
        lanes, _, taken, rounds = state
        return ((taken < available) | (jnp.sum(lanes.number != EMPTY) > enough)) & (rounds < _ROUNDS_PER_CALL)

    like = (lanes.number, jax.eval_shape(for_lanes(plan, outcome), plan, lanes.progress))
    rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[:-1]), x.dtype), like)
    return jax.lax.while_loop(more, one_round, (lanes, _Log(jnp.int32(0), *rows), taken, jnp.int32(0)))


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _narrowed(lanes: Lanes, width: int) -> Lanes:
    lanes = jax.device_get(lanes)
    busiest = np.argsort(lanes.number == EMPTY, kind="stable")[:width]
    return jax.tree.map(lambda x: x[..., busiest], lanes)


def _default_lanes(plan: Plan, one: Lanes, count: int, device: Any) -> int:
    stepped = _size(one.progress.at)
    if device.platform == "cpu":
        # A step's arrays should stay in the cache, and fill the vector units: a few lanes are slower than one.
        fitting = 2**16 / stepped
        wanted = min(fitting, count / _RUNS_PER_LANE)
        lanes = min(np.clip(wanted, 16, 128) if fitting >= 8 else 1, 2**26 / _size(one))
    else:
        # Many lanes keep a GPU busy. Each needs room for its pool, its temporaries and a layer's activations.
        free = (device.memory_stats() or {}).get("bytes_limit", 2**32)
        lanes = min(2**16, free / 4 / (20 * _size(one) + 100 * stepped + _size(plan.controller) / 100))
    return min(2 ** int(np.log2(max(lanes, 1))), 2 ** int(np.ceil(np.log2(count))))


class XlaBackend(Backend):
    """On all local devices of the default one's kind."""

    def __init__(self, plan: Plan, source: Source, count: int, lanes: int | None, threads: int) -> None:
        self.plan, self.source, devices = plan, source, jax.local_devices(backend=platform())
        on_cpu = devices[0].platform == "cpu"
        one = jax.eval_shape(lambda: _fill_pool(plan, jnp.zeros(1, jnp.int32), *source(np.zeros(1, np.int32))))
        lanes = lanes or _default_lanes(plan, one, math.ceil(count / len(devices)), devices[0])
        # XLA spreads small kernels over cores poorly, so on a CPU each core steps lanes of its own.
        devices = devices * threads if on_cpu and len(devices) == 1 else devices
        self.devices = devices[: 1 if on_cpu and plan.single_threaded else -(-count // lanes)]
        while not self._compiled(lanes, one, on_cpu):
            if lanes == 1:
                raise InputError("the device's memory cannot hold even one run: use a smaller team or network")
            lanes //= 2
        self.workers, self.lanes = len(self.devices), lanes
        self.efficient_count = 64 * lanes * self.workers

    def _compiled(self, lanes: int, one: Lanes, on_cpu: bool) -> bool:
        """Compile and try each program that `results` calls. False if the device runs out of memory."""
        self.pool_size = lanes * int(np.clip((2**22 if on_cpu else 2**27) // (lanes * _size(one)), 1, 4))
        # Where a step is expensive, the last few runs move to narrower lanes.
        narrow = _NARROW if on_cpu else _NARROW_ON_A_GPU
        self.widths = [lanes, narrow] if self.plan.expensive and lanes > 2 * narrow else [lanes]
        try:
            pool = jax.device_get(self._pool(np.zeros(1)))
            self.idle = _narrowed(pool, lanes)
            self.idle.number[:] = EMPTY
            for device in dict.fromkeys(self.devices):
                for width in self.widths:
                    arguments = jax.device_put((self.plan, _narrowed(self.idle, width), pool), device)
                    jax.block_until_ready(_work(*arguments, *np.array([0, 0, width], np.int32)))
        except jax.errors.JaxRuntimeError as error:
            raise_unless_out_of_memory(error)
            return False
        return True

    def _pool(self, numbers: np.ndarray) -> Lanes:
        padded = np.resize(numbers, self.pool_size).astype(np.int32)
        return _fill_pool(self.plan, padded, *self.source(padded))

    def results(self, worker: int, spans: Sequence[range]) -> Iterator[Finished]:
        device, waiting = self.devices[worker], Waiting(spans)
        plan, lanes = jax.device_put((self.plan, self.idle), device)

        def work(pool: Lanes, available: int, enough: int) -> Iterator[Finished]:
            nonlocal lanes
            taken, rounds = 0, _ROUNDS_PER_CALL
            while rounds == _ROUNDS_PER_CALL:
                lanes, *results = _work(plan, lanes, pool, *np.array([taken, available, enough], np.int32))
                log, taken, rounds = jax.device_get(results)
                number, outcome = jax.tree.map(lambda x, count=log.filled: x[:count], log[1:])
                steps = int(rounds) * (1 if plan.strides else _STEPS_PER_ROUND)
                yield Finished(number, outcome, steps * len(lanes.number))

        pool = None
        while waiting.count:
            numbers = waiting.take(min(self.pool_size, waiting.count))
            pool = jax.device_put(self._pool(numbers), device)
            yield from work(pool, len(numbers), self.widths[0])
        if pool is not None:
            for width in self.widths[1:]:
                yield from work(pool, 0, width)
                lanes = jax.device_put(_narrowed(lanes, width), device)
            yield from work(pool, 0, 0)
