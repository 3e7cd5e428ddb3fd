"""Which instance has which number: independent random draws, or Sobol points."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, PRNGKeyArray

from neurocoord_jax.engine.plan import without_settings
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem.cube import Cube, parameter_columns
from neurocoord_jax.problem.scenario import Instance, Scenario, sample
from neurocoord_jax.system.metrics import Status

POINTS = ("random", "sobol")
REPLICATES = 16
"""Sobol points come from this many independently scrambled sequences. Instance k is of number k % REPLICATES."""
MAX_SOBOL_COORDINATES = 21_201
MAX_POINT_VALUES = 250_000_000
_SOBOL_BITS = 30
_DRAWN_AT_ONCE = 1024

IMPOSSIBLE_DRAWS = (
    "the plant's f is not finite or its g is not positive definite at the very start of {runs}, or the law is "
    "undefined there. They count as diverged. If a drawn parameter is impossible, such as a negative mass, "
    "use a truncated_normal"
)


def undefined_starts(scenario: Scenario, status: ArrayLike, end_time: ArrayLike) -> Bool[np.ndarray, " runs"]:
    """Which runs could not start. Only a user's plant, whose valid range is unknown, can draw such a run."""
    return (np.asarray(status) == Status.diverged) & (np.asarray(end_time) == 0) & scenario.agents.may_be_undefined


def warn_of_undefined_starts(numbers: Sequence[int] | np.ndarray) -> None:
    """Name the first of these instances, if there are any."""
    if len(numbers):
        listing = ", ".join(map(str, sorted(numbers)[:5]))
        warnings.warn(IMPOSSIBLE_DRAWS.format(runs=f"{len(numbers):,} runs (instances {listing})"), stacklevel=3)


def generator(key: PRNGKeyArray) -> np.random.Generator:
    """NumPy's generator for a JAX key."""
    return np.random.default_rng(jax.random.key_data(key).tolist())


def check_sobol_size(count: int, size: int) -> None:
    """Refuse more Sobol points, or more coordinates, than can be made."""
    if size > MAX_SOBOL_COORDINATES:
        raise InputError(
            f"this needs Sobol points with {size:,} coordinates, and the limit is {MAX_SOBOL_COORDINATES:,}"
        )
    if count * size > MAX_POINT_VALUES:
        raise InputError(
            f"{count:,} Sobol points with {size:,} coordinates exceed the limit of {MAX_POINT_VALUES:,} numbers: "
            "run fewer instances"
        )


def sobol_cells(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """The first points of a scrambled Sobol sequence, as integers, which take half the memory of `centres`."""
    from scipy.stats import qmc  # It is slow to import.

    sequence = qmc.Sobol(size, bits=_SOBOL_BITS, seed=rng)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The balance properties")
        return (sequence.random(count) * 2**_SOBOL_BITS).astype(np.uint32)


def centres(cells: np.ndarray) -> np.ndarray:
    """The points of `sobol_cells`, strictly inside the unit cube."""
    return (cells + 0.5) / 2**_SOBOL_BITS


class Sampler:
    """The first `n` instances of the stream `key`. It can be sent to a cluster's workers.

    Instance k does not depend on `n`, which only Sobol points need.
    """

    def __init__(self, scenario: Scenario, key: PRNGKeyArray, points: str = "random", n: int = 0) -> None:
        if points not in POINTS:
            raise unknown("kind of points", points, POINTS)
        self._whole, self._relative_start = scenario.template, scenario.relative_start
        self._template = without_settings(scenario.template)
        self._key_data, self._count = np.asarray(jax.random.key_data(key)), n
        self._cube = Cube(self._whole, self._relative_start) if points == "sobol" else None
        if self._cube is not None:
            check_sobol_size(n, self._cube.size)

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        assert self._cube is not None
        generators = np.random.default_rng(self._key_data.tolist()).spawn(REPLICATES)
        sequences = [sobol_cells(-(-self._count // REPLICATES), self._cube.size, rng) for rng in generators]
        return np.stack(sequences, axis=1).reshape(-1, self._cube.size)

    @property
    def _key(self) -> PRNGKeyArray:
        return jax.random.wrap_key_data(jnp.asarray(self._key_data))

    def _points(self, numbers: np.ndarray) -> np.ndarray:
        return centres(self._cells[numbers % len(self._cells)])

    def _placed(self, template: Instance, numbers: np.ndarray) -> Instance:
        if self._cube is None:
            return sample(template, self._relative_start, self._key, numbers.astype(np.uint32))
        return Cube(template, self._relative_start).sample(self._points(numbers))

    def instance(self, number: int) -> Instance:
        """One instance, ready for `simulate`."""
        return jax.tree.map(lambda x: x[0], self._placed(self._whole, np.array([number])))

    def stated(self, numbers: np.ndarray) -> Instance:
        """A batch as `Scenario.draw` gives it, with its numbers as the scenario states them."""
        if self._cube is None:
            return sample(self._whole, None, self._key, numbers.astype(np.uint32))
        return self._cube.draw(self._points(numbers))

    def __call__(self, numbers: np.ndarray) -> tuple[Instance, dict[str, Any]]:
        return self._placed(self._template, numbers), {}


def drawn_parameters(scenario: Scenario, sampler: Sampler, numbers: ArrayLike) -> dict[str, np.ndarray]:
    """Each drawn number of these instances, by name."""
    numbers = np.asarray(numbers)
    pieces = []
    for start in range(0, len(numbers), _DRAWN_AT_ONCE):
        # Each size of a batch would compile.
        padded = np.resize(numbers[start : start + _DRAWN_AT_ONCE], _DRAWN_AT_ONCE)
        pieces.append(parameter_columns(scenario, sampler.stated(padded)))
    return {name: np.concatenate([piece[name] for piece in pieces])[: len(numbers)] for name in pieces[0]}
