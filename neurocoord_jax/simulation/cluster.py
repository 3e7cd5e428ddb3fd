"""Running the pieces of a sweep on the workers of a Dask cluster."""

import hashlib
import itertools
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from neurocoord_jax.engine.backends.contract import Choice, Waiting
from neurocoord_jax.engine.batching import Batch, Costs, Sink
from neurocoord_jax.engine.progress import Outcome
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.user_code import SOURCES, load_sources

_AHEAD = 3
"""Pieces that wait for each worker."""
_PATIENCE = 600
"""Seconds to wait for a first worker."""
_prepared: dict[str, Batch] = {}
_one_at_a_time = threading.Lock()


def require_dask() -> Any:
    try:
        from dask import distributed
    except ImportError:
        raise InputError('sweeping on a cluster needs Dask: install the package with its "cluster" extra') from None
    return distributed


class _Done(NamedTuple):
    """A worker's reply."""

    numbers: np.ndarray
    outcome: Outcome | None
    lane_steps: int
    efficient_count: int
    backend: Choice


def _run_piece(job: tuple[str, dict, bytes, bool], spans: Sequence[range]) -> _Done:
    """On a worker. It compiles when it first meets a job, and its pieces take turns on its devices."""
    name, sources, payload, x64 = job
    with _one_at_a_time, jax.enable_x64(x64):
        if name not in _prepared:
            for module, source in sources.items():
                load_sources(module, source)
            _prepared.clear()
            _prepared[name] = pickle.loads(payload)(require_dask().get_worker().state.nthreads)
        batch, parts = _prepared[name], []
        lane_steps = batch.stream(spans, lambda *part: parts.append(part))
    numbers, outcome = jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts else (np.zeros(0, int), None)
    return _Done(numbers, outcome, lane_steps, batch.backend.efficient_count, batch.choice)


def stream_on(client: Any, prepare: Callable[[int], Any], spans: Sequence[range], sink: Sink) -> Costs:
    """As `Batch.stream`, for the batch that `prepare(threads)` builds on each worker.

    The job and the results travel over the network, so workers need no shared files. Dask reruns the pieces of
    a worker that is lost. A piece is as large as keeps a worker's lanes busy, which only a worker knows, so each
    first gets an empty one.
    """
    import cloudpickle

    started = time.perf_counter()
    payload, x64 = cloudpickle.dumps(prepare), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    used = {name: source for name, source in SOURCES.items() if name.encode() in payload}
    job = (f"{hashlib.sha256(payload).hexdigest()}-{x64}", used, payload, x64)
    # As a task's result, not scattered data, the job can be made again after a worker is lost.
    shared = client.submit(pickle.loads, pickle.dumps(job), pure=False)
    waiting, running = Waiting(spans), require_dask().as_completed(loop=client.loop)
    count, places = waiting.count, dict[Any, Any]()

    def submit(piece: Sequence[range], workers: list[Any]) -> None:
        # Dask prefers the worker that already holds the job, so each piece names the least busy one.
        worker = min(workers, key=list(places.values()).count)
        wish = {"workers": [worker], "allow_other_workers": True} if worker else {}
        future = client.submit(_run_piece, shared, piece, pure=False, **wish)
        places[future] = worker
        running.add(future)

    try:
        try:
            client.wait_for_workers(1, timeout=_PATIENCE)
        except TimeoutError:
            raise InputError(f"no Dask worker has joined the scheduler in {_PATIENCE} s") from None
        workers, compiled, lane_steps = list(client.nthreads()), None, 0
        for _ in workers:
            submit([], workers)
        for future in running:
            done, compiled, workers = (
                future.result(),
                compiled or time.perf_counter(),
                list(client.nthreads()) or [None],
            )
            del places[future]
            size = min(done.efficient_count, math.ceil(count / len(workers)))
            while waiting.count and len(places) < _AHEAD * len(workers):
                submit(waiting.take_spans(min(size, waiting.count)), workers)
            if len(done.numbers):
                sink(done.numbers, done.outcome)
            lane_steps += done.lane_steps
    finally:
        client.cancel(list(places))
    assert compiled is not None
    return Costs(compiled - started, time.perf_counter() - compiled, lane_steps, done.backend)


def share_gpus(client: Any) -> None:
    """Give the workers of a local cluster one visible GPU each, in turn. Call it before they run a job."""
    if jax.default_backend() == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else map(str, range(jax.local_device_count()))
        for worker, gpu in zip(sorted(client.nthreads()), itertools.cycle(gpus)):
            client.run(_see_only, gpu, workers=[worker])


def _see_only(gpu: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
