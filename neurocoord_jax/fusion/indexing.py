"""Reading and changing parts of arrays, at indices that may be known only while the kernel runs."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from neurocoord_jax.fusion.elementwise import RULES, at_most, convert, entrywise, equal, like, maximum, minimum
from neurocoord_jax.fusion.scalars import BOOL, UINT32, Node, Program
from neurocoord_jax.fusion.tables import PACKET

_FEW = 8
"""Among this many windows or fewer, selecting is quicker than reading memory."""

Combine = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Given a window of an array and an update, the new window."""


def _clamped(program: Program, start: int, last: int) -> int:
    return minimum(program, maximum(program, start, like(program, start, 0)), like(program, start, last))


def _along(array: np.ndarray, axis: int, start: int, size: int) -> np.ndarray:
    return array[(slice(None),) * axis + (slice(start, start + size),)]


def _strides(program: Program, array: np.ndarray, axes: Sequence[int]) -> list[int] | None:
    """The words between neighbours along these axes, if the array lies evenly spaced in one table."""
    if array.max() >= 0 or program.locate(array.min())[0].table != program.locate(array.max())[0].table:
        return None
    gaps = [-np.diff(array, axis=axis) for axis in axes]
    even = all(gap.min() == gap.max() >= 0 for gap in gaps)
    return [int(gap.flat[0]) for gap in gaps] if even else None


def _load(program: Program, first: np.ndarray, starts: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """The window that lies `starts` times `strides` words after the `first` one."""
    shift = program.constant(0, UINT32)
    for start, stride in zip(starts, strides, strict=True):
        words = program.apply("mul", convert(program, start, new_dtype=UINT32), program.constant(stride, UINT32))
        shift = program.apply("add", shift, words)
    in_packet = first.size >= PACKET and all(stride % PACKET == 0 for stride in strides)

    def load(program: Program, number: int) -> int:
        address, dtype = program.locate(number)
        return program.add(Node("load", dtype, (shift,), address._replace(in_packet=in_packet)))

    return entrywise(program, load, first)


def window(program: Program, array: np.ndarray, starts: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """`lax.dynamic_slice`: a start is moved as far as keeps the window inside."""
    unknown = {}
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        last = array.shape[axis] - size
        start = _clamped(program, int(start), last)
        if start in program.constants or last == 0:
            array = _along(array, axis, int(program.constants.get(start, 0)), size)
        else:
            unknown[axis] = start
    windows = math.prod(array.shape[axis] - sizes[axis] + 1 for axis in unknown)
    if windows > _FEW and array.size and (strides := _strides(program, array, list(unknown))):
        return _load(program, array[tuple(slice(size) for size in sizes)], list(unknown.values()), strides)
    for axis, start in unknown.items():
        cases = [_along(array, axis, k, sizes[axis]) for k in range(array.shape[axis] - sizes[axis] + 1)]
        array = entrywise(program, RULES["select_n"], start, *cases)
    return array


def _all(program: Program, conditions: Sequence[int]) -> int:
    return functools.reduce(functools.partial(program.apply, "and"), conditions, program.constant(True, BOOL))


def updated(
    program: Program,
    array: np.ndarray,
    starts: Sequence[int],
    update: np.ndarray,
    combine: Combine = lambda old, new: new,
    clamp: bool = True,
) -> np.ndarray:
    """`lax.dynamic_update_slice`. Without `clamp`, an update that does not fit is dropped."""
    array, options = array.copy(), []
    for start, last in zip(map(int, starts), np.subtract(array.shape, update.shape).tolist(), strict=True):
        start = _clamped(program, start, last) if clamp else start
        places = [int(program.constants[start])] if start in program.constants else range(last + 1)
        options.append([(k, equal(program, start, like(program, start, k))) for k in places if 0 <= k <= last])
    for corner in itertools.product(*options):
        part = tuple(slice(k, k + size) for (k, _), size in zip(corner, update.shape, strict=True))
        hit = _all(program, [condition for _, condition in corner])
        array[part] = entrywise(program, RULES["select_n"], hit, array[part], combine(array[part], update))
    return array


def _starts(
    program: Program, rank: int, indices: np.ndarray, place: tuple[int, ...], indexed: Sequence[int], batched: Any
) -> list[int]:
    """Where the window for one `place` among the indices starts. `batched` pairs axes of the array and of `place`."""
    dtype = program.dtype(indices.flat[0]) if indices.size else UINT32
    starts = [program.constant(0, dtype)] * rank
    for axis, start in zip(indexed, indices[place].tolist(), strict=True):
        starts[axis] = start
    for axis, own in batched:
        starts[axis] = program.constant(place[own], dtype)
    return starts


def gather(
    program: Program,
    array: np.ndarray,
    indices: np.ndarray,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> np.ndarray:
    axes = dimension_numbers
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    batched = list(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    kept = [size for axis, size in enumerate(slice_sizes) if axis not in dropped]
    result = np.zeros((*indices.shape[:-1], *kept), np.int64)
    for place in np.ndindex(indices.shape[:-1]):
        starts = _starts(program, array.ndim, indices, place, axes.start_index_map, batched)
        part = window(program, array, starts, slice_sizes)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            lasts = np.subtract(array.shape, slice_sizes).tolist()
            from_zero = [at_most(program, like(program, start, 0), start) for start in starts]
            to_last = [at_most(program, start, like(program, start, k)) for start, k in zip(starts, lasts, strict=True)]
            fill = like(program, array.flat[0], fill_value)
            part = entrywise(program, RULES["select_n"], _all(program, from_zero + to_last), fill, part)
        result[place] = part.reshape(kept)
    return np.moveaxis(result, range(indices.ndim - 1, result.ndim), axes.offset_dims)


def scatter(
    operation: str | None,
    program: Program,
    array: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> np.ndarray:
    """The scatters. `operation` names the primitive that combines an entry with its update, if it is not replaced."""
    axes = dimension_numbers
    inserted = tuple(sorted((*axes.inserted_window_dims, *axes.operand_batching_dims)))
    batched = list(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))
    updates = np.moveaxis(updates, axes.update_window_dims, range(indices.ndim - 1, updates.ndim))

    def combine(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return new if operation is None else entrywise(program, RULES[operation], old, new)

    for place in np.ndindex(indices.shape[:-1]):
        starts = _starts(program, array.ndim, indices, place, axes.scatter_dims_to_operand_dims, batched)
        update = np.expand_dims(updates[place], inserted)
        array = updated(program, array, starts, update, combine, clamp=mode == lax.GatherScatterMode.CLIP)
    return array
