"""What a drawn number is: the contract of every distribution, and the uniform one."""

import abc
import copy
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.tracing import shapes_of

Numbers = Any
"""A number, nested lists of numbers, an array, or a `Distribution`."""

KEY_WORDS = 2
"""A random part that is no `Distribution` makes a key of its first so many coordinates."""
TAIL = 2.0**-33
"""No draw lies further out than the quantiles at `TAIL` and `1 - TAIL`: 6.3 deviations of a normal."""


class Random(eqx.Module):
    """A part of a scenario that is drawn anew for each instance."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray) -> Any:
        """One value. Must work under `jax.jit` and `jax.vmap`."""

    @property
    def coordinates(self) -> int:
        """How many coordinates of the unit cube decide one value."""
        return KEY_WORDS

    def at(self, u: Float[Array, " coordinates"]) -> Any:
        """The value at a point of the unit cube. At a uniform point, it is distributed as `draw`'s."""
        return self.draw(jax.random.wrap_key_data((u[:KEY_WORDS] * 2.0**32).astype(jnp.uint32), impl="threefry2x32"))


def numbers(value: Any) -> Any:
    """Lists and Python numbers as a float64 array; JAX arrays and random values as they are."""
    if value is None or isinstance(value, Random | jax.Array):
        return value
    try:
        return np.asarray(value, dtype=np.float64)
    except OverflowError:
        raise InputError("numbers must be below 1e30 in size") from None
    except TypeError, ValueError:
        raise InputError(f"expected numbers in rows of equal length, got {value!r:.80}") from None


class Distribution(Random):
    """Numbers that are drawn anew for each instance. For one of your own, define its inverse CDF, `quantile`.

    Each entry is `quantile(u)`, for its own `u` that is uniform in (0, 1).

    Attributes:
        per: What one draw fills: an `"entry"`, all the entries of an `"agent"`, or those of the whole `"team"`.
        shape: The scenario fills it in.

    >>> class Exponential(Distribution):
    ...     scale: float
    ...
    ...     def quantile(self, u):
    ...         return -self.scale * jnp.log1p(-u)
    >>> round(float(Exponential(2.0).quantile(0.5)), 3)
    1.386
    """

    per: str = eqx.field(static=True, default="entry", kw_only=True)
    shape: tuple[int, ...] = eqx.field(static=True, default=(), kw_only=True)
    group: ClassVar[str | None] = None
    """Distributions of one group get the same `u`. By default each has its own."""

    def __check_init__(self) -> None:
        for name in ("draw", "from_bits"):
            if not getattr(type(self), name).__module__.startswith("neurocoord_jax."):
                raise InputError(f"{type(self).__name__} defines {name}: define its inverse CDF, quantile(u), instead")

    @abc.abstractmethod
    def quantile(self, u: Array) -> Array:
        """The value below which the share `u` of the draws lie, for each entry of `u`. JAX must be able to trace it."""

    @property
    def built_in(self) -> bool:
        """Whether its code ships with the package."""
        return type(self).__module__.startswith("neurocoord_jax.")

    @property
    def drawn_shape(self) -> tuple[int, ...]:
        """The shape of the `u` that one value takes."""
        return shared_shape(self.shape, self.per)

    @property
    def coordinates(self) -> int:
        return math.prod(self.drawn_shape)

    def at(self, u: Float[Array, "..."]) -> Array:
        return jnp.broadcast_to(self.quantile(u.reshape(self.drawn_shape)), self.shape).astype(float)

    def from_bits(self, bits: UInt32[Array, "..."]) -> Array:
        # Always 23 random bits, so that float32 and float64 runs meet the same instances.
        return self.at(((bits >> 9).astype(float) + 0.5) / 2**23)

    def draw(self, key: PRNGKeyArray) -> Array:
        return self.from_bits(jax.random.bits(key, self.drawn_shape, jnp.uint32))

    def exact_quantile(self, u: float) -> np.ndarray:
        """The value whose coordinates are all `u`, in float64."""
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return np.asarray(self.at(jnp.full(self.coordinates, u)))

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that each entry can be drawn as."""
        return self.exact_quantile(TAIL), self.exact_quantile(1 - TAIL)

    def check(self, name: str) -> None:
        """Refuse parameters that make no distribution. `name` is the scenario's key."""
        what = f"{name}: the quantile of {type(self).__name__}"
        shapes_of(what, self.at, like(self.coordinates))
        steps = np.diff([self.exact_quantile(u) for u in (TAIL, *np.linspace(0.01, 0.99, 9), 1 - TAIL)], axis=0)
        if not np.all(steps >= 0):
            raise InputError(f"{what} must be finite for 0 < u < 1, and must not fall as u rises")

    def with_shape(self, name: str, shape: tuple[int, ...]) -> Self:
        """A copy that fills `shape`."""
        fitted = copy.copy(self)
        object.__setattr__(fitted, "shape", shape)
        return fitted

    def without_negatives(self, name: str) -> "Distribution":
        """What stands for it where a value cannot be negative."""
        return self

    def shifted(self, by: np.ndarray) -> "Distribution":
        """With the vector `by` added to each row."""
        return _Shifted(self, by, per=self.per, shape=self.shape) if np.any(by) else self


class _Shifted(Distribution):
    original: Distribution
    by: np.ndarray

    @property
    def group(self) -> str | None:  # type: ignore[override]
        return self.original.group

    @property
    def built_in(self) -> bool:
        return self.original.built_in

    @property
    def drawn_shape(self) -> tuple[int, ...]:
        return self.original.drawn_shape

    def quantile(self, u: Array) -> Array:
        return self.original.at(u) + jnp.broadcast_to(self.by, self.shape)

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        least, most = self.original.extremes()
        return least + self.by, most + self.by


def shared_shape(shape: tuple[int, ...], per: str) -> tuple[int, ...]:
    """`shape`, with 1 along the axes that one draw fills."""
    own = {"entry": len(shape), "agent": 1, "team": 0}[per]
    return shape[:own] + (1,) * len(shape[own:])


def check_fits(name: str, what: str, shape: tuple[int, ...], *parameters: Any) -> None:
    """Refuse a distribution's parameters unless each has the last axes of `shape`."""
    for parameter in parameters:
        if parameter.shape != shape[len(shape) - parameter.ndim :]:
            raise InputError(f"{name}: {what} of shape {parameter.shape} does not fit the shape {shape}")


class Uniform(Distribution):
    """Entries drawn from the open interval (`low`, `high`).

    The bounds may be arrays, such as one bound per axis. With `per="agent"`, one draw fills all of an
    agent's entries: the paper's `rand(-a, a)·1`.

    >>> float(Uniform(2, 4).quantile(0.25))
    2.5
    """

    low: Numbers
    high: Numbers

    def __init__(self, low: Numbers, high: Numbers, per: str = "entry", shape: tuple[int, ...] = ()) -> None:
        if is_random(low) or is_random(high):
            raise InputError("the bounds of a uniform must be numbers, not another uniform")
        self.low, self.high, self.per, self.shape = numbers(low), numbers(high), per, shape

    @property
    def _is_plain(self) -> bool:
        """Whether the bounds tell all, as they do not for a subclass with its own `quantile`."""
        return type(self).quantile is Uniform.quantile

    def quantile(self, u: Array) -> Array:
        low, high = jnp.broadcast_to(self.low, self.shape), jnp.broadcast_to(self.high, self.shape)
        return jnp.clip(low + (high - low) * u, jnp.nextafter(low, high), jnp.nextafter(high, low))

    def exact_quantile(self, u: float) -> np.ndarray:
        if not self._is_plain:
            return super().exact_quantile(u)
        return np.broadcast_to((1 - u) * self.low + u * self.high, self.shape)

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        return (self.low, self.high) if self._is_plain else super().extremes()

    def check(self, name: str) -> None:
        check_numbers(f"the lower bound of {name}", self.low)
        check_numbers(f"the upper bound of {name}", self.high)
        if np.any(self.low >= self.high):
            raise InputError(f"{name}: uniform needs low < high, got {self.low} and {self.high}")
        if not self._is_plain:
            super().check(name)

    def with_shape(self, name: str, shape: tuple[int, ...]) -> Self:
        check_fits(name, "a bound", shape, self.low, self.high)
        return super().with_shape(name, shape)

    def shifted(self, by: np.ndarray) -> Distribution:
        return Uniform(self.low + by, self.high + by, self.per, self.shape) if self._is_plain else super().shifted(by)


def is_random(value: Any) -> bool:
    return isinstance(value, Random)


def check_numbers(name: str, value: Any, *, positive: bool = False, nonnegative: bool = False) -> None:
    """`values.check` for numbers that are neither drawn nor traced."""
    array = np.asarray(numbers(value) if isinstance(value, int) else value)
    faults = {
        "must be finite": ~np.isfinite(array),
        "must be below 1e30 in size": np.abs(array) >= 1e30,
        "must be positive": positive & (array <= 0),
        "must be at least 1e-30": positive & (array < 1e-30),
        "must not be negative": nonnegative & (array < 0),
    }
    for rule, bad in faults.items():
        if bad.any():
            where = tuple(np.argwhere(bad)[0])
            entry = f" at entry {', '.join(str(i + 1) for i in where)} (counting from 1)" if where else ""
            raise InputError(f"{name} {rule}, got {array[where]:g}{entry}".replace("got nan", "got NaN"))


def like(*shape: int) -> Any:
    """A stand-in for an array of floats, for tracing."""
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))
