"""Monte Carlo sweeps: one controller on many instances of a scenario."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.batching import Batch
from neurocoord_jax.simulation.loop import ClosedLoop, State
from neurocoord_jax.simulation.metrics import Metrics, Status
from neurocoord_jax.simulation.record import describe
from neurocoord_jax.simulation.stepping import Plan

MAX_INSTANCES = 100_000_000
MAX_KEPT_VALUES = 500_000_000

OnProgress = Callable[[int], None]
"""Hears how many more units of work are done."""


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One entry per instance, in NumPy arrays. Metrics are NaN unless the run ended as `ok`."""

    status: np.ndarray
    end_time: np.ndarray
    steps: np.ndarray
    metrics: Metrics
    t: np.ndarray | None = None
    error: np.ndarray | None = None
    """With `keep_error=True`, each run's error at the times `t`: NaN from where the run stopped."""
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    lane_steps: int = 0
    """Steps computed, those of idle lanes included."""
    record: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """The scenario, controller and key that were swept."""

    def __len__(self) -> int:
        return len(self.status)

    @property
    def ok(self) -> np.ndarray:
        """Which runs stayed bounded to the end."""
        return self.status == Status.ok

    @property
    def counts(self) -> dict[str, int]:
        return {status.name: int(np.sum(self.status == status)) for status in Status}


def _error(loop: ClosedLoop, t: Array, y: State, u: Array) -> Array:
    return loop.error(y)


def check_size(n: int, kept_per_instance: int = 0) -> None:
    """Refuse a sweep that is empty or too large to hold."""
    if not isinstance(n, int | np.integer) or not 1 <= n <= MAX_INSTANCES:
        raise InputError(
            f"the number of instances must be a whole number from 1 to {MAX_INSTANCES:,}, got {n}"
        )
    if n * kept_per_instance > MAX_KEPT_VALUES:
        raise InputError(
            f"keeping {kept_per_instance:,} values for each of {n:,} instances exceeds the limit of "
            f"{MAX_KEPT_VALUES:,}: raise save_every, or run fewer instances"
        )


def sweep(
    scenario: Scenario,
    controller: Controller,
    n: int,
    key: PRNGKeyArray,
    *,
    keep_error: bool = False,
    batch_size: int | None = None,
    progress: OnProgress | None = None,
) -> Sweep:
    """Run instances 0 to `n - 1` of the stream `key`. Instance k is `scenario.sample(key, k)`.

    `batch_size` is the number of runs that a core, or a GPU, steps at once.
    """
    times = scenario.template.times if keep_error else None
    check_size(n, 0 if times is None else len(times))
    started = time.perf_counter()
    plan = Plan.make(scenario.template, controller, _error if keep_error else None)
    batch = Batch(plan, lambda numbers: (scenario.sample(key, numbers), {}), n, batch_size)
    compiled = time.perf_counter()
    (status, end_time, steps, metrics, error), lane_steps = batch.run(progress)
    seconds = (compiled - started, time.perf_counter() - compiled)
    return Sweep(
        *jax.device_get((status, end_time, steps, metrics, times, error)),
        *seconds,
        lane_steps,
        describe(scenario, controller, key),
    )
