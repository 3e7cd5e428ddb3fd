"""A program of scalar operations, simplified as it is built.

A scalar is known by its number, and an array by a NumPy array of such numbers, so reshapes, slices and broadcasts
cost nothing. An operation that was built before gets its old number, and one on constants is done at once.
Negative numbers stand for words of the read-only tables, so that a large table takes no operations.
"""

import bisect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

BOOL, INT32, UINT32, FLOAT32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.float32)
DTYPES = (BOOL, INT32, UINT32, FLOAT32, *map(np.dtype, (np.int64, np.uint64, np.float64)))

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": np.sqrt,
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "convert": lambda x: x,
}
_COMMUTATIVE = {"add", "mul", "eq", "and", "or", "xor"}


class Unsupported(Exception):
    """The function cannot become a kernel. The message says why."""


class Node(NamedTuple):
    operation: str
    dtype: np.dtype
    operands: tuple[int, ...] = ()
    detail: Any = None
    """What is fixed: a constant's bytes, an `Address`, a `Loop`, or a position among a loop's results."""


class Address(NamedTuple):
    """A word in a run's row of a table. A load's operand, if it has one, is added to the offset."""

    table: int
    offset: int
    in_packet: bool = True
    """Whether the word's neighbours are read too, and the operand is a whole number of packets."""


class Loop(NamedTuple):
    """While the first of the `carried` values holds, they are replaced by the `results`."""

    scope: int
    carried: tuple[int, ...]
    results: tuple[int, ...]


class _Block(NamedTuple):
    first: int
    dtype: np.dtype
    address: Address


class Program:
    """The scalars of one function, in an order in which they can be computed. At most `limit` are built."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nodes: list[Node] = []
        self.scopes: list[int] = []
        """For each node, the innermost loop on whose carried values it depends, or 0."""
        self.constants: dict[int, Any] = {}
        self.open_scopes = [0]
        self._numbers: dict[Node, int] = {}
        self._blocks: list[_Block] = []
        self._words = 0
        self._loops = 0

    def add(self, node: Node, scope: int | None = None) -> int:
        """The number of this node, which is not simplified."""
        number = self._numbers.get(node)
        if number is None:
            if len(self.nodes) >= self.limit:
                raise Unsupported("a step has too many operations for one kernel")
            if node.dtype not in DTYPES:
                raise Unsupported(f"the kernel has no numbers of type {node.dtype}")
            number = self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            self.scopes.append(max((self.scopes[k] for k in node.operands), default=0) if scope is None else scope)
        return number

    def constant(self, value: Any, dtype: np.dtype) -> int:
        value = np.asarray(value).astype(dtype)[()]
        number = self.add(Node("constant", dtype, (), value.tobytes()))
        self.constants[number] = value
        return number

    def constant_array(self, values: Any, dtype: np.dtype) -> np.ndarray:
        values = np.asarray(values)
        if values.size > self.limit:
            raise Unsupported("a constant array is too large for one kernel")
        return np.array([self.constant(value, dtype) for value in values.flat], np.int64).reshape(values.shape)

    def stored_array(self, address: Address, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array whose entries lie in a table, from this address on."""
        first, size = self._words, int(np.prod(shape))
        self._blocks.append(_Block(first, dtype, address))
        self._words += size
        return ~np.arange(first, first + size).reshape(shape)

    def locate(self, number: int) -> tuple[Address, np.dtype]:
        """Where the word with this negative number lies, and its type."""
        block = self._blocks[bisect.bisect_right(self._blocks, ~number, key=lambda block: block.first) - 1]
        return block.address._replace(offset=int(block.address.offset + ~number - block.first)), block.dtype

    def loaded(self, number: int) -> int:
        """The node that holds this scalar."""
        if number >= 0:
            return number
        address, dtype = self.locate(number)
        return self.add(Node("load", dtype, (), address))

    def dtype(self, number: int) -> np.dtype:
        return self.nodes[self.loaded(number)].dtype

    def apply(self, operation: str, *operands: int, dtype: np.dtype | None = None) -> int:
        """One operation. Its type is `dtype`, or else that of its last operand."""
        operands = tuple(map(self.loaded, operands))
        dtype = self.nodes[operands[-1]].dtype if dtype is None else dtype
        known = [self.constants.get(operand) for operand in operands]
        if operation in _FOLDS and all(value is not None for value in known):
            with np.errstate(all="ignore"):
                return self.constant(_FOLDS[operation](*known), dtype)
        if operation in _COMMUTATIVE and (known[0] is not None or (known[1] is None and operands[0] > operands[1])):
            operands, known = operands[::-1], known[::-1]
        simpler = self._simplified(operation, dtype, operands, known)
        return self.add(Node(operation, dtype, operands)) if simpler is None else simpler

    def _simplified(self, operation: str, dtype: np.dtype, operands: tuple[int, ...], known: list[Any]) -> int | None:
        """An equal scalar that is cheaper. As in differentiation, a product with a constant 0 is 0."""
        first, last = operands[0], operands[-1]
        if operation == "select":
            if known[0] is not None:
                return operands[1] if known[0] else last
            return last if operands[1] == last else None
        if operation in ("convert", "bitcast"):
            return first if self.nodes[first].dtype == dtype else None
        if operation in ("neg", "not"):
            return self.nodes[first].operands[0] if self.nodes[first].operation == operation else None
        if len(operands) != 2:
            return None
        if operation in ("and", "or") and dtype == BOOL:
            if known[1] is None:
                return first if first == last else None
            return first if bool(known[1]) == (operation == "and") else last
        if (operation in ("add", "sub") and known[1] == 0) or (operation in ("mul", "div") and known[1] == 1):
            return first
        if (operation == "mul" and known[1] == 0) or (operation == "sub" and first == last):
            return self.constant(0, dtype)
        if operation == "sub" and known[0] == 0:
            return self.apply("neg", last)
        if operation == "div" and known[1] is not None and 1e-30 < abs(known[1]) < 1e30:
            return self.apply("mul", first, self.constant(1 / known[1], dtype))
        return None

    def open_loop(self, dtypes: Sequence[np.dtype]) -> list[int]:
        """Start a loop's body. Returns the values that it carries."""
        self._loops += 1
        self.open_scopes.append(self._loops)
        return [self.add(Node("carried", dtype, (), (self._loops, k)), self._loops) for k, dtype in enumerate(dtypes)]

    def loop(self, initial: Sequence[int], body: Callable[[list[int]], Sequence[int]]) -> list[int]:
        """The values after repeating `body` for as long as the first of them holds."""
        initial = tuple(map(self.loaded, initial))
        carried = self.open_loop([self.nodes[number].dtype for number in initial])
        results = tuple(map(self.loaded, body(carried)))
        loop = Loop(self.open_scopes.pop(), tuple(carried), results)
        whole = self.add(Node("loop", BOOL, initial, loop), self.open_scopes[-1])
        return [self.add(Node("result", self.nodes[number].dtype, (whole,), k)) for k, number in enumerate(initial)]

    def uses(self, results: Sequence[int]) -> list[int]:
        """How often each node is read on the way to these results."""
        uses = [0] * len(self.nodes)
        for number in results:
            uses[number] += 1
        for number in reversed(range(len(self.nodes))):
            node = self.nodes[number]
            if uses[number]:
                for operand in node.operands + (node.detail.results if node.operation == "loop" else ()):
                    uses[operand] += 1
        return uses
