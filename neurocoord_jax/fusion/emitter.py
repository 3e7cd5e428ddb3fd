"""Tracing a `Program` in Dr.Jit, whose arrays hold one scalar for each lane."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurocoord_jax.fusion.runtime import dr
from neurocoord_jax.fusion.scalars import BOOL, FLOAT32, Address, Node, Program
from neurocoord_jax.fusion.tables import PACKET

_TYPE_NAMES = {
    **{"bool": "Bool", "int32": "Int32", "int64": "Int64", "uint32": "UInt32", "uint64": "UInt64"},
    **{"float32": "Float32", "float64": "Float64"},
}


def _fmod(a: Any, b: Any) -> Any:
    size, period = abs(a), abs(b)
    rest = dr.fma(-dr.floor(size / period), period, size)
    # A huge quotient loses its last digits, and any may be off by one.
    rest = dr.fma(-dr.floor(rest / period), period, rest)
    rest = dr.select(rest < 0, rest + period, dr.select(rest >= period, rest - period, rest))
    return dr.select(size < period, a, dr.copysign(rest, a))


def _atan2(y: Any, x: Any) -> Any:
    """Dr.Jit's own ignores the sign of a zero, and so turns -π into π."""
    steep = abs(y) > abs(x)
    slope = dr.select(y == 0, 0, dr.select(abs(y) == abs(x), 1, abs(dr.select(steep, x / y, y / x))))
    angle = dr.asin(slope / dr.sqrt(1 + slope * slope))
    angle = dr.select(steep, np.pi / 2 - angle, angle)
    backwards = dr.copysign(type(x)(1), x) < 0
    return dr.select(x == x, dr.copysign(dr.select(backwards, np.pi - angle, angle), y), x)


def _log1p(x: Any) -> Any:
    """Kahan's form, in which the rounding of `1 + x` cancels."""
    rounded = 1 + x
    return dr.select((rounded == 1) | (x == np.inf), x, dr.log(rounded) * (x / (rounded - 1)))


def _expm1(x: Any) -> Any:
    rounded = dr.exp(x)
    return dr.select(rounded == 1, x, dr.select(abs(x) < 1, (rounded - 1) * (x / dr.log(rounded)), rounded - 1))


def _power(x: Any, y: Any) -> Any:
    size = dr.exp(y * dr.log(abs(x)))
    signed = dr.select(dr.floor(y) == y, dr.select(dr.floor(0.5 * y) == 0.5 * y, size, -size), np.nan)
    return dr.select((y == 0) | (x == 1), 1, dr.select(x < 0, signed, size))


_EXACT: dict[str, Callable] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "lt", "le", "xor")},
    **{name: getattr(dr, name) for name in ("abs", "sqrt", "floor", "ceil", "round", "select", "mul_hi")},
    "div": operator.truediv,
    "quotient": operator.floordiv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "fmod": _fmod,
    "erfinv": dr.erfinv,
    "exp": dr.exp,
}
_TRANSCENDENTAL: dict[str, Callable] = {
    **{name: getattr(dr, name) for name in ("log", "sin", "cos", "tan", "asin", "acos")},
    **{name: getattr(dr, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "cbrt")},
    "atan": lambda y: _atan2(y, type(y)(1)),
    "atan2": _atan2,
    "log1p": _log1p,
    "expm1": _expm1,
    "pow": _power,
}
"""In float32, a GPU has only coarse forms of these, so it computes them in float64."""


class Row(NamedTuple):
    """Each lane's row of a table."""

    words: Any
    first: Any
    """The position of the row's first word."""
    width: int


class Emitter:
    """Holds the value of each scalar that `results` need. `types` is `drjit.llvm` or `drjit.cuda`."""

    def __init__(self, program: Program, results: Sequence[int], types: Any, word: np.dtype) -> None:
        self.program, self.types, self.word = program, types, word
        self.uses = program.uses(results)
        self.values: dict[int, Any] = {}
        self.rows: Sequence[Row] = ()
        self._packets: dict[tuple, Any] = {}
        self._by_scope = collections.defaultdict(list)
        for number, (node, scope) in enumerate(zip(program.nodes, program.scopes, strict=True)):
            if self.uses[number] and node.operation not in ("constant", "carried"):
                self._by_scope[scope].append(number)

    def type(self, dtype: np.dtype) -> Any:
        return getattr(self.types, _TYPE_NAMES[dtype.name])

    def value(self, number: int) -> Any:
        if number in self.program.constants:
            constant = self.program.constants[number]
            return self.type(constant.dtype)(constant.item())
        return self.values[number]

    def compute(self, scope: int) -> None:
        """Trace the scalars of one loop's body, or those outside all loops."""
        outer_packets = dict(self._packets)
        for number in self._by_scope[scope]:
            self.values[number] = self._traced(self.program.nodes[number])
        self._packets = outer_packets

    def _traced(self, node: Node) -> Any:
        name = node.operation
        if name in ("add", "sub") and node.dtype.kind == "f" and (fused := self._multiply_add(node)) is not None:
            return fused
        operands = [self.value(number) for number in node.operands]
        if name in _EXACT:
            return _EXACT[name](*operands)
        if name in _TRANSCENDENTAL:
            widened = node.dtype == FLOAT32 and self.types is dr.cuda
            # Otherwise a GPU takes the reciprocals within these to only 20 bits, even in float64.
            with dr.scoped_set_flag(dr.JitFlag.FastMath, self.types is not dr.cuda):
                result = _TRANSCENDENTAL[name](*(map(self.types.Float64, operands) if widened else operands))
            return self.type(node.dtype)(result)
        if name == "convert":
            return self.type(node.dtype)(*operands)
        if name == "bitcast":
            return dr.reinterpret_array(self.type(node.dtype), *operands)
        if name == "load":
            return self.decoded(self._word(node, operands), node.dtype)
        if name == "result":
            return operands[0][node.detail]
        return dr.while_loop(tuple(operands), lambda *carried: carried[0], functools.partial(self._pass, node.detail))

    def _pass(self, loop: Any, *carried: Any) -> tuple:
        self.values.update(zip(loop.carried, carried, strict=True))
        self.compute(loop.scope)
        return tuple(self.copied(number) for number in loop.results)

    def copied(self, number: int) -> Any:
        """A value as a Python object of its own, since Dr.Jit's loops change their variables in place."""
        value = self.value(number)
        return type(value)(value)

    def _multiply_add(self, node: Node) -> Any:
        """A sum or a difference as one instruction, if one side is a product that nothing else reads."""
        for side in (1, 0):
            number = node.operands[side]
            product = self.program.nodes[number]
            if product.operation == "mul" and self.uses[number] == 1:
                a, b, other = map(self.value, (*product.operands, node.operands[1 - side]))
                if node.operation == "add":
                    return dr.fma(a, b, other)
                return dr.fma(-a, b, other) if side else dr.fma(a, b, -other)
        return None

    def _word(self, load: Node, shifts: list[Any]) -> Any:
        address: Address = load.detail
        row = self.rows[address.table]
        if not address.in_packet or row.width < PACKET:
            return dr.gather(self.type(self.word), row.words, sum(shifts, row.first + address.offset))
        packet, place = divmod(address.offset, PACKET)
        key = (address.table, load.operands, packet)
        if key not in self._packets:
            self._packets[key] = self.read_packet(row.words, sum(shifts, row.first) // PACKET + packet)
        return self._packets[key][place]

    def _packet_type(self) -> Any:
        return self.types.ArrayXu64 if self.word.itemsize == 8 else self.types.ArrayXu

    def read_packet(self, words: Any, packet: Any, active: Any = True) -> Any:
        return dr.gather(self._packet_type(), words, packet, active, shape=(PACKET, dr.width(packet)))

    def read(self, row: Row, dtypes: Sequence[np.dtype], active: Any) -> list[Any]:
        """The numbers at the start of each active lane's row, which is at least a packet wide."""
        packets = [self.read_packet(row.words, row.first // PACKET + k, active) for k in range(row.width // PACKET)]
        return [self.decoded(packets[k // PACKET][k % PACKET], dtype) for k, dtype in enumerate(dtypes)]

    def write(self, row: Row, values: Sequence[Any], active: Any) -> None:
        words = [self.encoded(value) for value in values]
        if row.width < PACKET:
            dr.scatter(row.words, words[0], row.first, active)
            return
        words += [self.type(self.word)(0)] * (row.width - len(words))
        for k in range(row.width // PACKET):
            packet = self._packet_type()(*words[k * PACKET : (k + 1) * PACKET])
            dr.scatter(row.words, packet, row.first // PACKET + k, active)

    def decoded(self, word: Any, dtype: np.dtype) -> Any:
        if dtype == BOOL:
            return word != 0
        return dr.reinterpret_array(self.type(dtype), self.type(np.dtype(f"u{dtype.itemsize}"))(word))

    def encoded(self, value: Any) -> Any:
        word = self.type(self.word)
        if dr.is_mask_v(value):
            return dr.select(value, word(1), word(0))
        return word(dr.reinterpret_array(self.type(np.dtype(f"u{dr.itemsize_v(value)}")), value))
