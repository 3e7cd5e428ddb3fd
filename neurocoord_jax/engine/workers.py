"""Running jobs side by side in threads. JAX releases the interpreter while it computes."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def side_by_side(
    work: Callable[[Any, threading.Event], Any], jobs: Sequence[Any], most: int | None = None
) -> list[Any]:
    """`work(job, cancelled)` for each job, in the caller's precision and on its device.

    An error or Ctrl-C sets `cancelled`.
    """
    cancelled = threading.Event()
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def run(job: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return None if cancelled.is_set() else work(job, cancelled)

    with ThreadPoolExecutor(most or len(jobs)) as threads:
        futures = [threads.submit(run, job) for job in jobs]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            cancelled.set()
    return [future.result() for future in futures]
