"""What a back end does, and which one runs a job."""

import abc
import collections
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from neurocoord_jax.compiling import platform
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import Outcome, Progress
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.fusion.scalars import Unsupported
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.system.constants import RunConstants

Source = Callable[[np.ndarray], tuple[Instance, dict[str, Array]]]
"""Given run numbers, their instances and their own gains, along a leading axis."""

EMPTY = -1
"""The number of a lane or a row that holds no run."""


class Finished(NamedTuple):
    """Some runs that have ended, in no order."""

    numbers: np.ndarray
    outcome: Outcome
    lane_steps: int
    """Steps computed since the last report, those of idle lanes included."""


class Choice(NamedTuple):
    """The back end that ran a job: `"kernel"` or `"xla"`."""

    name: str
    note: str | None = None
    """What keeps the job from being faster, or why it did not run on the GPU."""


class Differentiated(NamedTuple):
    """What is differentiated, as functions of one run."""

    begin: Callable[[Plan, Any, Any], tuple[RunConstants, Progress]]
    """Given the plan, the numbers to differentiate by, and the run's other inputs."""
    loss: Callable[[Plan, Progress, Any], tuple[Array, Any]]
    """Given the plan, the run's end and the objective: the loss, and anything else to report."""
    moved: Callable[[RunConstants], Any]
    """Marks the parts of a constants that those numbers move, for `equinox.filter`."""


class Backend(abc.ABC):
    """Steps the runs of one job to their ends. Building it compiles, and `results` only computes."""

    workers: int
    """How many threads may call `results` at once."""
    lanes: int
    """How many runs each of them steps at once."""
    efficient_count: int
    """With this many runs in hand, the lanes are idle for only a small part of the time."""

    @abc.abstractmethod
    def results(self, worker: int, spans: Sequence[range]) -> Iterator[Finished]:
        """The runs with these numbers, as they end."""


class Waiting:
    """The numbers of the runs that have not started."""

    def __init__(self, spans: Sequence[range]) -> None:
        self.spans = collections.deque(spans)
        self.count = sum(map(len, spans))

    def take_spans(self, count: int) -> list[range]:
        """The next so many, across the ends of spans."""
        self.count -= count
        taken = []
        while count:
            span = self.spans.popleft()
            now, later = span[:count], span[count:]
            if later:
                self.spans.appendleft(later)
            taken.append(now)
            count -= len(now)
        return taken

    def take(self, count: int) -> np.ndarray:
        return np.concatenate([np.arange(span.start, span.stop, span.step) for span in self.take_spans(count)])


def _first_cause(error: BaseException) -> str:
    """Dr.Jit wraps an error in others that only point to it."""
    return _first_cause(error.__cause__) if error.__cause__ else str(error).partition("\n")[0]


def kernel_if_it_serves[Built](build: Callable[[], Built], retry: bool = False) -> tuple[Built | None, Choice]:
    """What `build` makes with the kernel, or `None` where XLA must do the job. `NEUROCOORD_BACKEND` overrides.

    A `retry` of unresolved runs is never refused, since the work that went before it would be lost.
    """
    wanted = os.environ.get("NEUROCOORD_BACKEND", "").strip().lower() or "auto"
    if wanted not in ("auto", "kernel", "xla"):
        raise unknown("NEUROCOORD_BACKEND", wanted, ("auto", "kernel", "xla"))
    if wanted == "xla":
        return None, Choice("xla", "NEUROCOORD_BACKEND asks for it")
    try:
        return build(), Choice("kernel")
    except Unsupported as error:
        reason = str(error)
    except RuntimeError as error:
        # Dr.Jit has no class of its own, as JAX has. An error in a user's function comes again under XLA.
        if type(error) is not RuntimeError:
            raise
        reason = f"Dr.Jit failed ({_first_cause(error)})"
    if wanted == "kernel" and not retry:
        raise InputError(f"NEUROCOORD_BACKEND asks for the kernel, but {reason}")
    return None, Choice("xla", reason)


def start_each(begin: Callable[[Any], Any], runs: Any) -> Any:
    """`vmap(begin)(runs)`, a few at a time, since starting a run may fit a kernel estimator."""
    count = len(jax.tree.leaves(runs)[0])
    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), runs)
    fitting = jax.tree.leaves(jax.eval_shape(begin, first)[0].network)
    if sum(leaf.size for leaf in fitting) < 100:
        return jax.vmap(begin)(runs)
    return jax.lax.map(begin, runs, batch_size=min(count, 64 if platform() == "cpu" else 1024))


def raise_unless_out_of_memory(error: Exception) -> None:
    if "RESOURCE_EXHAUSTED" not in str(error):
        raise error
