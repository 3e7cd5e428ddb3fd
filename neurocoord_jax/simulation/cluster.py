"""Running the pieces of a sweep on the workers of a Dask cluster."""

import hashlib
import itertools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.simulation.batching import Batch, Sink
from neurocoord_jax.user_code import SOURCES, load_source

_AHEAD = 3
"""Pieces that wait for each worker."""
_prepared: dict[str, Batch] = {}
_one_at_a_time = threading.Lock()


def require_dask() -> Any:
    try:
        from dask import distributed
    except ImportError:
        raise InputError('sweeping on a cluster needs Dask: install the package with its "cluster" extra') from None
    return distributed


def _run_piece(job: tuple[str, dict, bytes, bool], numbers: range) -> tuple:
    """On a worker. It compiles when it first meets a job, and its pieces take turns on its devices."""
    name, sources, payload, x64 = job
    with _one_at_a_time, jax.enable_x64(x64):
        if name not in _prepared:
            for module, source in sources.items():
                load_source(module, *source)
            _prepared.clear()
            _prepared[name] = pickle.loads(payload)(require_dask().get_worker().state.nthreads)
        return numbers, *_prepared[name].run(numbers)


def stream_on(client: Any, prepare: Callable[[int], Batch], pieces: Sequence[range], sink: Sink) -> int:
    """As `Batch.stream`, for the batch that `prepare(threads)` builds on each worker.

    The job and the results travel over the network, so workers need no shared files. Dask reruns the pieces of
    a worker that is lost.
    """
    import cloudpickle

    payload, x64 = cloudpickle.dumps(prepare), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    used = {name: source for name, source in SOURCES.items() if name.encode() in payload}
    job = (f"{hashlib.sha256(payload).hexdigest()}-{x64}", used, payload, x64)
    # As a task's result, not scattered data, the job can be made again after a worker is lost.
    shared = client.submit(pickle.loads, pickle.dumps(job), pure=False)
    waiting, running, total = iter(pieces), require_dask().as_completed(loop=client.loop), 0

    places: dict[Any, Any] = {}

    def top_up() -> None:
        # Dask prefers the worker that already holds the job, so each piece names the least busy one.
        workers = list(client.nthreads()) or [None]
        for numbers in itertools.islice(waiting, max(0, _AHEAD * len(workers) - len(places))):
            worker = min(workers, key=list(places.values()).count)
            wish = {"workers": [worker], "allow_other_workers": True} if worker else {}
            future = client.submit(_run_piece, shared, numbers, pure=False, **wish)
            places[future] = worker
            running.add(future)

    try:
        top_up()
        for future in running:
            numbers, outcome, lane_steps = future.result()
            del places[future]
            top_up()
            sink(np.array(numbers), outcome)
            total += lane_steps
    finally:
        client.cancel(list(places))
    return total
