"""The kernel back end: a whole solve in one Dr.Jit kernel, made from the jaxpr of the one step.

XLA draws the instances and starts the runs, into a pool with one row for each. The kernel steps the rows. XLA then
reads off the outcomes, and puts new runs in the rows that have ended.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.compiling import quick_jit
from neurocoord_jax.engine import checking, progress, stepping
from neurocoord_jax.engine.backends import reference
from neurocoord_jax.engine.backends.contract import (
    EMPTY,
    Backend,
    Finished,
    Source,
    Waiting,
    start_each,
)
from neurocoord_jax.engine.backends.placement import current_device
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import RUNNING, Outcome, Progress
from neurocoord_jax.fusion.kernel import CPU_LANES, MOST_OPERATIONS, Kernel, Step, as_jax
from neurocoord_jax.fusion.runtime import array_types
from neurocoord_jax.fusion.scalars import Unsupported
from neurocoord_jax.fusion.tables import Layout, word_type
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.system.constants import RunConstants

_MOST_FOLLOWERS = 16
"""A stage's work grows with the cube of the team, and a larger team's step is not worth tracing to find that out."""
_FEW, _MOST_OPERATIONS_FOR_FEW = 256, 42_000
"""A long kernel compiles more slowly than XLA does, which a few runs do not repay."""
_MOST_SAVED_A_PASS = 4
_GPU_LANES = 2**16
"""More than a GPU holds at once. The others find no run left when their turn comes."""
_CHECKED_PASSES = 2048
_agreed: weakref.WeakKeyDictionary[Kernel, bool] = weakref.WeakKeyDictionary()
_warmed: weakref.WeakKeyDictionary[Kernel, set[tuple[int, int]]] = weakref.WeakKeyDictionary()
"""The rows and lanes with which each kernel has been launched."""


def for_kernel(plan: Plan) -> Plan:
    """The same plan, in the form that suits a kernel. Raises `Unsupported` for what plainly does not."""
    if not plan.stepper.plain:
        raise Unsupported("the kernel does not run stock diffrax solvers")
    if plan.sparse or plan.followers > _MOST_FOLLOWERS:
        raise Unsupported(f"the kernel takes dense graphs of up to {_MOST_FOLLOWERS} followers")
    if plan.controller.network is not None:
        network = plan.controller.network.for_kernel()
        if network is None:
            raise Unsupported("the network is too large for the kernel")
        plan = eqx.tree_at(lambda plan: plan.controller.network, plan, network)
    return dataclasses.replace(plan, window=min(plan.window, _MOST_SAVED_A_PASS))


def _step(plan: Plan, constants: RunConstants, p: Progress) -> Step:
    p, _, saving = stepping.take_step(plan, constants, p)
    p = checking.review(plan, constants, p)
    return Step(p, p.status == RUNNING, *(saving or ()))


def begin(plan: Plan, instance: Instance, gains: dict[str, Array]) -> tuple[RunConstants, Progress]:
    """A run at time 0. The kernel keeps its records apart."""
    constants, start = checking.begin(plan, instance, gains)
    return constants, start._replace(records=None)


def made_once[Built](build: Callable[..., Built]) -> Callable[..., Built]:
    """Remember what `build` returns, and also its finding that no kernel serves."""

    @functools.lru_cache(maxsize=64)
    def attempt(*arguments: Any) -> Built | str:
        try:
            return build(*arguments)
        except Unsupported as reason:
            return str(reason)

    def remembered(*arguments: Any) -> Built:
        built = attempt(*arguments)
        if isinstance(built, str):
            raise Unsupported(built)
        return built

    return remembered


@made_once
def _step_kernel(job: Layout, types: Any, word: np.dtype, few: bool) -> Kernel:
    plan, run = job.tree
    constants, start = map(Layout.of, jax.eval_shape(begin, plan, *run))
    return Kernel(
        _step,
        Layout.of(plan),
        [constants],
        start,
        types,
        len(plan.times),
        _MOST_OPERATIONS_FOR_FEW if few else MOST_OPERATIONS,
    )


def needs_check(kernel: Kernel, device: Any) -> bool:
    """Whether the kernel's first runs must be held to plain `vmap`. The tests cannot meet every GPU and driver."""
    if kernel in _agreed:
        note_check(kernel, _agreed[kernel])
    return device.platform != "cpu" and kernel not in _agreed


def note_check(kernel: Kernel, agreed: bool) -> None:
    _agreed[kernel] = agreed
    if not agreed:
        raise Unsupported("the kernel's first runs did not agree with plain vmap on this device")


def default_lanes(device: Any, threads: int) -> int:
    return CPU_LANES * threads if device.platform == "cpu" else _GPU_LANES


@quick_jit
def shared_row(plan: Plan) -> Array:
    return Layout.of(plan).pack(plan)


def table(rows: Any) -> Array:
    """A pytree with a leading axis of runs, as a flat table."""
    return jax.vmap(lambda row: Layout.of(row).pack(row))(rows).ravel()


def rows_of(layout: Layout, words: Array) -> Any:
    return layout.unpack(words.reshape(-1, layout.width))


@functools.partial(quick_jit, donate_argnames="constant_rows")
def _refilled(plan: Plan, runs: tuple, new: Array, constant_rows: Array, states: Array) -> tuple[Array, Array]:
    """The pool's tables, with the `new` rows at the start of their `runs`."""

    def merged(rows: Any, old: Array) -> Array:
        return jnp.where(new[:, None], table(rows).reshape(len(new), -1), old.reshape(len(new), -1)).ravel()

    constants, start = start_each(lambda run: begin(plan, *run), runs)
    return merged(constants, constant_rows), merged(start, states)


def progress_of(state: Layout, entry: Layout, states: Array, output: Array | None) -> Progress:
    """The runs in a pool's rows, with their records."""
    p = rows_of(state, states)
    if output is None:
        return p
    slots = len(output) // (len(p.status) * entry.width)
    return p._replace(records=entry.unpack(output.reshape(len(p.status), slots, entry.width)))


@functools.partial(quick_jit, static_argnames=("state", "entry"))
def _outcomes(plan: Plan, state: Layout, entry: Layout, states: Array, output: Array | None) -> Outcome:
    return jax.vmap(progress.outcome, (None, 0))(plan, progress_of(state, entry, states, output))


@functools.partial(quick_jit, static_argnames="count")
def _first_rows(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda x: x[:count], tree)


def _pool_size(kernel: Kernel, wanted: int, device: Any) -> int:
    """Rows for the `wanted` runs if they fit, in one of a few sizes, because each size compiles."""
    words = kernel.inputs[1].width + 2 * kernel.state.width + 2 * kernel.slots * kernel.entry.width
    if device.platform == "cpu":
        most = 2**25 // words
    else:
        # Dr.Jit's arrays must fit in the quarter of the memory that JAX leaves free.
        free = (device.memory_stats() or {}).get("bytes_limit", 2**32) // 8
        most = min(free, 2**32) // (kernel.word.itemsize * words)
    rows = 2 ** math.ceil(math.log2(max(wanted, reference.CHECKED_RUNS)))
    return max(2, min(rows, 2 ** int(math.log2(max(most, 1)))))


class FusedBackend(Backend):
    """Raises `Unsupported` for a job that it cannot serve."""

    def __init__(self, plan: Plan, source: Source, count: int, lanes: int | None, threads: int) -> None:
        self.device = device = current_device()
        self.plan, on_cpu = jax.device_put(for_kernel(plan), device), device.platform == "cpu"
        self.source: Source = lambda numbers: jax.device_put(source(numbers), device)
        self.lanes = default_lanes(device, threads) if on_cpu or lanes is None else max(lanes, reference.CHECKED_RUNS)
        few = count <= _FEW or not self.plan.stepper.cheap
        like = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], source(np.zeros(1, np.int32))))
        self.kernel = _step_kernel(Layout.of((self.plan, like)), array_types(device), word_type(), few)
        # Dr.Jit spreads a launch over the cores by itself. A second thread starts runs meanwhile, and where that
        # means fitting an estimator for each, it is most of the work.
        fitting = self.kernel.inputs[1].tree.network is not None
        per_lane = 8 if fitting or not on_cpu else 64
        self.workers = min(threads if fitting and on_cpu else min(threads, 2), math.ceil(count / per_lane / self.lanes))
        self.rows = _pool_size(self.kernel, min(math.ceil(count / self.workers), per_lane * self.lanes), device)
        self.efficient_count = 4 * per_lane * self.lanes
        self.shared = shared_row(self.plan)
        check, warmed = needs_check(self.kernel, device), _warmed.setdefault(self.kernel, set())
        if check or (self.rows, self.lanes) not in warmed:
            self._try_out(plan, count, check)
            warmed.add((self.rows, self.lanes))

    def _blank(self) -> tuple[Array, Array, Any]:
        widths = (self.kernel.inputs[1].width, self.kernel.state.width)
        # The kernel's arrays are committed to their device. So are these, or each program would compile twice.
        constant_rows, states = (jnp.zeros(self.rows * w, self.kernel.word, device=self.device) for w in widths)
        return constant_rows, states, self.kernel.new_output(self.rows)

    def _outcomes(self, states: Array, output: Any) -> Outcome:
        records = as_jax(output) if self.kernel.slots else None
        return jax.device_get(_outcomes(self.plan, self.kernel.state, self.kernel.entry, states, records))

    def _try_out(self, plan: Plan, count: int, check: bool) -> None:
        """Compile all that `results` calls. With `check`, the first runs must also agree with plain `vmap`."""
        queue = np.arange(min(self.rows, reference.CHECKED_RUNS) if check else 0)
        runs = self.source((np.arange(self.rows) % min(count, reference.CHECKED_RUNS)).astype(np.int32))
        if check:
            first = _first_rows(runs, len(queue))
            expected = reference.on_the_cpu(reference.progress_after, plan, *first, _CHECKED_PASSES)
        constant_rows, states, output = self._blank()
        constant_rows, states = _refilled(self.plan, runs, np.ones(self.rows, bool), constant_rows, states)
        tables = [self.shared, constant_rows]
        states, _ = self.kernel.launch(tables, states, output, queue, self.lanes, most_steps=_CHECKED_PASSES)
        self._outcomes(states, output)
        if check:
            found = self.kernel.state.view(np.asarray(_first_rows(states, len(queue) * self.kernel.state.width)))
            note_check(self.kernel, reference.agrees(found, expected.result()))

    def results(self, worker: int, spans: Sequence[range]) -> Iterator[Finished]:
        waiting = Waiting(spans)
        numbers, (constant_rows, states, output) = np.full(self.rows, EMPTY, np.int32), self._blank()
        queue = np.zeros(0, int)
        while waiting.count or len(queue):
            if waiting.count and len(queue) <= self.rows // 2:
                filled = np.flatnonzero(numbers == EMPTY)[: waiting.count]
                numbers[filled] = waiting.take(len(filled))
                new = np.zeros(self.rows, bool)
                new[filled] = True
                runs = self.source(np.where(new, numbers, numbers[filled[0]]))
                constant_rows, states = _refilled(self.plan, runs, new, constant_rows, states)
                queue = np.concatenate([queue, filled])
            tables = [self.shared, constant_rows]
            # A launch that ends once no run is queued must leave half the pool free, or no refill would follow.
            drain = not waiting.count or self.rows < 2 * self.lanes
            states, lane_steps = self.kernel.launch(tables, states, output, queue, self.lanes, drain)
            outcome = self._outcomes(states, output)
            running = outcome.status[queue] == RUNNING
            ended, queue = queue[~running], queue[running]
            yield Finished(numbers[ended], jax.tree.map(lambda x, ended=ended: x[ended], outcome), lane_steps)
            numbers[ended] = EMPTY


def finish_alone(plan: Plan, instance: Instance) -> tuple[Layout, Layout, Array, Array]:
    """The arguments of `progress_of` for one run at its end. Raises `Unsupported` if no kernel serves."""
    plan, device = for_kernel(plan), current_device()
    if device.platform != "cpu":
        raise Unsupported("one run does not repay a kernel's compilation on a GPU")
    kernel = _step_kernel(Layout.of((plan, (instance, {}))), array_types(device), word_type(), True)
    shared, constants, start = _rows_alone(plan, instance)
    output = kernel.new_output(1)
    end = kernel.finish([shared, constants], start, output, 1, lambda p: p.status == RUNNING)
    return kernel.state, kernel.entry, end, as_jax(output)


@quick_jit
def _rows_alone(plan: Plan, instance: Instance) -> list[Array]:
    return [Layout.of(part).pack(part) for part in (plan, *begin(plan, instance, {}))]
