"""The kernel: each lane takes a run, repeats a step on it until it ends, and takes the next.

A run's state stays in its lane's registers from start to end, and does not depend on the lane or on any other run,
so results repeat exactly.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, UInt

from neurocoord_jax.fusion.emitter import Emitter, Row
from neurocoord_jax.fusion.interpreter import interpret
from neurocoord_jax.fusion.runtime import dr
from neurocoord_jax.fusion.scalars import Address, Program, Unsupported
from neurocoord_jax.fusion.tables import PACKET, Layout, word_type

MOST_OPERATIONS = 150_000
MOST_STATE = 700
"""Beyond these, compiling takes too long, and a run's numbers spill far out of the registers."""
CPU_LANES = 16
"""The widest vector of a processor."""
_CPU_GROUP = 8
"""Lanes that surely share a vector. Dr.Jit does not say how wide its vectors are."""
_STEPS_PER_ROUND = 8
"""A lane looks for a new run this often."""
_OPERATIONS_PER_LAUNCH, _OPERATIONS_PER_LAUNCH_ON_A_GPU = 2**29, 2**26
"""For each lane: a second or less, after which the host can hear an interrupt. The runs that are left then move
together, which matters on a GPU, where a warp with one busy lane takes as much of the device as a full one."""
_QUEUE = 3
"""A launch's orders are the length of the queue, whether to drain it, the most rounds, and from here the queue."""
_tracing = threading.Lock()


class Step(NamedTuple):
    """What one step of one run returns."""

    state: Any
    going: Bool[Array, ""]
    slots: Int[Array, " W"] | None = None
    """Where in the run's output table each of the `entries` goes. A slot outside the table is not written."""
    entries: Any = None
    """A pytree with a leading axis of W."""


class Launched(NamedTuple):
    states: UInt[Array, " rows*width"]
    lane_steps: int
    """Steps computed, those of idle lanes included."""


def _aligned_zeros(count: int) -> np.ndarray:
    """Dr.Jit takes an array where it lies, and compiles the kernel again for one that is aligned otherwise."""
    room = np.zeros(count + CPU_LANES, np.uint32)
    first = -(room.ctypes.data // room.itemsize) % CPU_LANES
    return room[first : first + count]


class Kernel:
    """`step(shared, *constants, state)`, compiled for arguments with these layouts.

    Args:
        types: Dr.Jit's module for the device.
        slots: The length of each run's output table.
        most_operations: A larger step is `Unsupported`.
    """

    def __init__(
        self,
        step: Callable[..., Step],
        shared: Layout,
        constants: Sequence[Layout],
        state: Layout,
        types: Any,
        slots: int = 0,
        most_operations: int = MOST_OPERATIONS,
    ) -> None:
        if not PACKET <= state.width <= MOST_STATE:
            raise Unsupported("a run's state is too large for one kernel")
        self.state, self.inputs, self.types, self.slots = state, (shared, *constants), types, slots
        self.word, self.program = word_type(), Program(most_operations)
        closed, returned = jax.make_jaxpr(step, return_shape=True)(*(each.tree for each in self.inputs), state.tree)
        self.entry = Layout.of(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), returned.entries))

        arguments = [
            self.program.stored_array(Address(table, offset), leaf.shape, leaf.dtype)
            for table, layout in enumerate(self.inputs)
            for leaf, offset in zip(layout.leaves, layout.offsets, strict=False)
        ]
        self._dtypes = [leaf.dtype for leaf in state.leaves for _ in range(leaf.size)]
        self._carried = self.program.open_loop(self._dtypes)
        parts = np.split(np.array(self._carried), state.offsets[1:-1])
        arguments += [part.reshape(leaf.shape) for part, leaf in zip(parts, state.leaves, strict=True)]
        results = jax.tree.unflatten(jax.tree.structure(returned), interpret(self.program, closed, arguments))

        self._next, (self._going,) = self._numbers(results.state), self._numbers(results.going)
        self._writes = [
            self._numbers((slot, jax.tree.map(lambda x, k=k: x[k], results.entries)))
            for k, slot in enumerate(() if results.slots is None else results.slots)
        ]
        self._results = [*self._next, self._going, *(number for write in self._writes for number in write)]
        self.operations = int(np.count_nonzero(self.program.uses(self._results)))
        self._recorded: Any = dr.freeze(lambda *arguments: self._trace(*arguments), warn_after=100, auto_opaque=False)

    def _numbers(self, tree: Any) -> list[int]:
        return [self.program.loaded(number) for leaf in jax.tree.leaves(tree) for number in np.ravel(leaf).tolist()]

    def _words(self) -> Any:
        return self.types.UInt64 if self.word.itemsize == 8 else self.types.UInt32

    def new_output(self, rows: int) -> Any:
        """Room for the entries of this many runs. Until a slot is written, it may hold anything."""
        return dr.empty(self._words(), max(rows * self.slots * self.entry.width, 2))

    def launch(
        self,
        inputs: Sequence[Any],
        states: Array,
        output: Any,
        queue: np.ndarray,
        lanes: int,
        drain: bool = True,
        most_steps: int | None = None,
    ) -> Launched:
        """Step the runs in the rows that `queue` lists, in that order. Some may not have ended on return.

        Args:
            inputs: The shared row and the tables of constants, each flat.
            drain: Whether to go on once no run waits. If not, the launch ends before lanes fall idle.
            most_steps: The most that a lane takes. By default, as many as last about a second.
        """
        unsigned, words = self.types.UInt32, self._words()
        tables = [x if dr.is_array_v(x) else words(jax.block_until_ready(x)) for x in (*inputs, states)]
        operations = _OPERATIONS_PER_LAUNCH if self.types is dr.llvm else _OPERATIONS_PER_LAUNCH_ON_A_GPU
        rounds = max(1, (most_steps or operations // self.operations) // _STEPS_PER_ROUND)
        orders = _aligned_zeros(_QUEUE + len(states) // self.state.width)
        orders[: _QUEUE + len(queue)] = np.concatenate([[len(queue), drain, rounds], queue])
        # Dr.Jit would trace again for an array of one entry.
        idle = unsigned(_aligned_zeros(max(lanes, 2)))
        arrays = (*tables, output, unsigned(orders), idle)
        with _tracing:
            # With the sizes among its arguments, a recording is never stretched to others.
            ended, spent = self._recorded(tables, *arrays[-3:], tuple(map(len, arrays)))
        return Launched(as_jax(ended), self._lane_steps(spent.numpy()))

    def _lane_steps(self, rounds: np.ndarray) -> int:
        """A lane idles until the last of its group ends. A processor's vectors each go at their own thread's pace."""
        groups = np.split(rounds, range(_CPU_GROUP, len(rounds), _CPU_GROUP)) if self.types is dr.llvm else [rounds]
        return _STEPS_PER_ROUND * sum(int(group.max()) * int(np.count_nonzero(group)) for group in groups)

    def finish(self, inputs: Sequence[Any], states: Array, output: Any, lanes: int, going: Callable) -> Array:
        """Launch until no row is `going`, which is a function of the rows' states."""
        while len(queue := np.flatnonzero(going(self.state.view(np.asarray(states))))):
            states = self.launch(inputs, states, output, queue, lanes).states
        return states

    def _trace(self, tables: list[Any], output: Any, orders: Any, rounds: Any, sizes: tuple) -> tuple[Any, Any]:
        unsigned = self.types.UInt32
        emitter = Emitter(self.program, self._results, self.types, self.word)
        count, drain, most_rounds = (dr.gather(unsigned, orders, rounds + k) for k in range(_QUEUE))
        taken, exhausted, ended = dr.opaque(unsigned, 0), dr.opaque(unsigned, 0), dr.copy(tables[-1])

        def stepping(row: Any, going: Any, steps: Any, state: list[Any]) -> Any:
            return going & (steps < _STEPS_PER_ROUND)

        def one_step(row: Any, going: Any, steps: Any, state: list[Any]) -> tuple:
            emitter.values.update(zip(self._carried, state, strict=True))
            emitter.compute(scope=1)
            for number, *entry in self._writes:
                slot = unsigned(emitter.value(number))
                target = Row(output, (row * self.slots + slot) * self.entry.width, self.entry.width)
                emitter.write(target, [emitter.value(each) for each in entry], slot < self.slots)
            return row, emitter.copied(self._going), steps + 1, [emitter.copied(number) for number in self._next]

        def one_round(awake: Any, going: Any, row: Any, rounds: Any, state: list[Any]) -> tuple:
            place = unsigned(dr.scatter_inc(taken, unsigned(0), ~going))
            fresh = ~going & (place < count)
            busy = going | fresh
            # A lane that got no run raises the flag. For the others the swap fails, and only reads it.
            swap = dr.scatter_cas(exhausted, dr.select(busy, unsigned(2), 0), unsigned(1), 0 * row)
            none_waits = cast(tuple, swap)[0] == 1
            row, width = dr.select(fresh, dr.gather(unsigned, orders, _QUEUE + place, fresh), row), self.state.width
            start = emitter.read(Row(tables[-1], row * width, width), self._dtypes, fresh)
            state = [dr.select(fresh, new, old) for new, old in zip(start, state, strict=True)]
            widths = [layout.width for layout in self.inputs]
            emitter.rows = [Row(tables[k], row * (each if k else 0), each) for k, each in enumerate(widths)]
            emitter.compute(scope=0)
            row, going, _, state = dr.while_loop((row, self.types.Bool(busy), unsigned(0), state), stepping, one_step)
            rounds = rounds + dr.select(busy, unsigned(1), 0)
            pausing = (none_waits & (drain == 0)) | (rounds >= most_rounds)
            emitter.write(Row(ended, row * width, width), state, busy & (pausing | ~going))
            return busy & ~pausing, going, row, rounds, state

        blank = [emitter.type(dtype)(dtype.type(0).item()) for dtype in self._dtypes]
        start = (rounds == 0, rounds != 0, unsigned(rounds), unsigned(rounds), blank)
        rounds = dr.while_loop(start, lambda awake, *_: awake, one_round)[3]
        dr.eval(rounds)
        return ended, rounds


def as_jax(words: Any) -> Array:
    """A table of the kernel's as a flat JAX array, without a copy."""
    return jax.dlpack.from_dlpack(words)
