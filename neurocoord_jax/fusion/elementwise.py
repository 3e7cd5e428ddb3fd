"""JAX's elementwise primitives, for one entry, in terms of the few operations that a `Program` has."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neurocoord_jax.fusion.scalars import BOOL, FLOAT32, Program, Unsupported

Rule = Callable[..., int]
"""Given the program, one entry of each operand and the primitive's parameters, the entry of the result."""

_AS_THEY_ARE = (
    *("add", "sub", "mul", "neg", "abs", "and", "or", "xor", "not", "sqrt", "floor", "ceil"),
    *("exp", "log", "log1p", "expm1", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "cbrt"),
)


def like(program: Program, x: int, value: Any) -> int:
    """A constant of the same type as `x`."""
    return program.constant(value, program.dtype(x))


def equal(program: Program, a: int, b: int) -> int:
    return program.apply("eq", a, b, dtype=BOOL)


def less(program: Program, a: int, b: int) -> int:
    return program.apply("lt", a, b, dtype=BOOL)


def at_most(program: Program, a: int, b: int) -> int:
    return program.apply("le", a, b, dtype=BOOL)


def _is_float(program: Program, x: int) -> bool:
    return program.dtype(x).kind == "f"


def _extreme(program: Program, a: int, b: int, largest: bool) -> int:
    """The larger or the smaller. NaN in either stays, because it marks a failed step."""
    if program.dtype(a) == BOOL:
        return program.apply("or" if largest else "and", a, b)
    if a in program.constants and not np.isnan(program.constants[a]):
        a, b = b, a
    take_b = less(program, a, b) if largest else less(program, b, a)
    if _is_float(program, b):
        take_b = program.apply("or", take_b, program.apply("not", equal(program, b, b)))
    return program.apply("select", take_b, b, a)


def maximum(program: Program, a: int, b: int) -> int:
    return _extreme(program, a, b, largest=True)


def minimum(program: Program, a: int, b: int) -> int:
    return _extreme(program, a, b, largest=False)


def _select(program: Program, which: int, *cases: int) -> int:
    if program.dtype(which) == BOOL:
        return program.apply("select", which, cases[-1], cases[0])
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = program.apply("select", at_most(program, like(program, which, k), which), case, chosen)
    return chosen


def _divide(program: Program, a: int, b: int) -> int:
    if _is_float(program, a):
        return program.apply("div", a, b)
    # A processor traps on an integer divided by 0, and on the least one divided by -1.
    minus_one, zero = like(program, b, -1), like(program, b, 0)
    by_zero = equal(program, b, zero)
    negating = equal(program, b, minus_one) if program.dtype(b).kind == "i" else program.constant(False, BOOL)
    safe = program.apply("select", program.apply("or", by_zero, negating), like(program, b, 1), b)
    quotient = program.apply("select", negating, program.apply("sub", zero, a), program.apply("quotient", a, safe))
    return program.apply("select", by_zero, minus_one, quotient)


def _remainder(program: Program, a: int, b: int) -> int:
    if _is_float(program, a):
        return program.apply("fmod", a, b)
    return program.apply("sub", a, program.apply("mul", _divide(program, a, b), b))


def _integer_power(program: Program, x: int, *, y: int) -> int:
    if y < 0:
        return program.apply("div", like(program, x, 1), _integer_power(program, x, y=-y))
    if y == 0:
        return like(program, x, 1)
    half = _integer_power(program, x, y=y // 2)
    square = program.apply("mul", half, half)
    return program.apply("mul", square, x) if y % 2 else square


def _power(program: Program, x: int, y: int) -> int:
    y = program.apply("convert", y, dtype=program.dtype(x))
    exponent = program.constants.get(y)
    if exponent is not None and float(exponent).is_integer() and abs(exponent) <= 16:
        return _integer_power(program, x, y=int(exponent))
    return program.apply("sqrt", x) if exponent == 0.5 else program.apply("pow", x, y)


def _sign(program: Program, x: int) -> int:
    zero = like(program, x, 0)
    otherwise = program.apply("select", less(program, x, zero), like(program, x, -1), x)
    return program.apply("select", less(program, zero, x), like(program, x, 1), otherwise)


def _round(program: Program, x: int, *, rounding_method: int) -> int:
    nearest_even = program.apply("round", x)
    if rounding_method == 1:
        return nearest_even
    tie = equal(program, program.apply("abs", program.apply("sub", x, nearest_even)), like(program, x, 0.5))
    away = program.apply("add", x, program.apply("mul", _sign(program, x), like(program, x, 0.5)))
    return program.apply("select", tie, away, nearest_even)


def convert(program: Program, x: int, *, new_dtype: np.dtype, **_: Any) -> int:
    new_dtype = np.dtype(new_dtype)
    if new_dtype == BOOL and program.dtype(x) != BOOL:
        return program.apply("not", equal(program, x, like(program, x, 0)))
    if program.dtype(x) == BOOL and new_dtype != BOOL:
        return program.apply("select", x, program.constant(1, new_dtype), program.constant(0, new_dtype))
    if _is_float(program, x) and new_dtype.kind != "f":
        # As in XLA, NaN becomes 0, and what is too large saturates. Either would be undefined in a kernel.
        limits = np.iinfo(new_dtype)
        top = np.nextafter(program.dtype(x).type(limits.max), 0)
        inside = minimum(program, maximum(program, x, like(program, x, limits.min)), like(program, x, top))
        x = program.apply("select", equal(program, x, x), inside, like(program, x, 0))
    return program.apply("convert", x, dtype=new_dtype)


def _bitcast(program: Program, x: int, *, new_dtype: np.dtype) -> int:
    if program.dtype(x).itemsize != np.dtype(new_dtype).itemsize:
        raise Unsupported("the kernel cannot split or join the bits of numbers")
    return program.apply("bitcast", x, dtype=np.dtype(new_dtype))


def _shift(operation: str, kind: str) -> Rule:
    """A shift of the bits as a signed (`"i"`) or an unsigned (`"u"`) number. It may be by the whole width or more."""

    def rule(program: Program, x: int, by: int) -> int:
        dtype = program.dtype(x)
        unsigned, view = np.dtype(f"u{dtype.itemsize}"), np.dtype(f"{kind}{dtype.itemsize}")
        by, most = program.apply("convert", by, dtype=unsigned), program.constant(8 * dtype.itemsize - 1, unsigned)
        amount = program.apply("convert", minimum(program, by, most), dtype=view)
        shifted = program.apply(operation, program.apply("bitcast", x, dtype=view), amount)
        if kind == "u":
            shifted = program.apply("select", at_most(program, by, most), shifted, like(program, shifted, 0))
        return program.apply("bitcast", shifted, dtype=dtype)

    return rule


def _inverse_erf(program: Program, x: int) -> int:
    if program.dtype(x) != FLOAT32:
        raise Unsupported("the kernel has 'erf_inv' in float32 only")
    return program.apply("erfinv", x)


def _logistic(program: Program, x: int, **_: Any) -> int:
    one = like(program, x, 1)
    return program.apply("div", one, program.apply("add", one, program.apply("exp", program.apply("neg", x))))


def _ordered(strictly: bool) -> Rule:
    """The comparisons of sorting and searching, in which NaN is the largest."""

    def rule(program: Program, a: int, b: int) -> int:
        b_is_nan = program.apply("not", equal(program, b, b))
        if strictly:
            return program.apply("or", less(program, a, b), program.apply("and", b_is_nan, equal(program, a, a)))
        return program.apply("or", at_most(program, a, b), b_is_nan)

    return rule


def _as_it_is(operation: str) -> Rule:
    return lambda program, *operands, **_: program.apply(operation, *operands)


RULES: dict[str, Rule] = {
    **{name: _as_it_is(name) for name in _AS_THEY_ARE},
    "add_any": _as_it_is("add"),
    "mulhi": _as_it_is("mul_hi"),
    "div": _divide,
    "rem": _remainder,
    "max": maximum,
    "min": minimum,
    "clamp": lambda program, low, x, high: minimum(program, maximum(program, x, low), high),
    "eq": equal,
    "ne": lambda program, a, b: program.apply("not", equal(program, a, b)),
    "lt": less,
    "le": at_most,
    "gt": lambda program, a, b: less(program, b, a),
    "ge": lambda program, a, b: at_most(program, b, a),
    "lt_to": _ordered(strictly=True),
    "le_to": _ordered(strictly=False),
    "is_finite": lambda program, x: less(program, program.apply("abs", x), like(program, x, np.inf)),
    "select_n": _select,
    "sign": _sign,
    "round": _round,
    "square": lambda program, x: program.apply("mul", x, x),
    "integer_pow": _integer_power,
    "pow": _power,
    "rsqrt": lambda program, x, **_: program.apply("div", like(program, x, 1), program.apply("sqrt", x)),
    "exp2": lambda program, x, **_: program.apply("exp", program.apply("mul", x, like(program, x, math.log(2)))),
    "logistic": _logistic,
    "erf_inv": _inverse_erf,
    "convert_element_type": convert,
    "bitcast_convert_type": _bitcast,
    "shift_left": _shift("shift_left", "u"),
    "shift_right_logical": _shift("shift_right", "u"),
    "shift_right_arithmetic": _shift("shift_right", "i"),
}


def entrywise(program: Program, rule: Rule, *operands: Any, **parameters: Any) -> np.ndarray:
    """A rule for each entry of arrays that broadcast together."""
    arrays = np.broadcast_arrays(*operands)
    entries = zip(*(array.ravel().tolist() for array in arrays), strict=True)
    results = [rule(program, *entry, **parameters) for entry in entries]
    return np.array(results, np.int64).reshape(arrays[0].shape)
