"""Which drawn parameters decide the outcome: Sobol indices, by key and for single numbers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import stats

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.cube import NOISE, Cube, parameter_columns
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.bars import bar_in_a_terminal
from neurocoord_jax.simulation.keeping import badness, check_metric
from neurocoord_jax.simulation.points import PointRunner
from neurocoord_jax.simulation.sampling import centres, check_sobol_size, generator, sobol_cells
from neurocoord_jax.simulation.sweep import OnProgress, Sweep

LEAST_POINTS, MAX_POINTS = 64, 2**18
MAX_RUNS = 20_000_000
_RESAMPLES = 499
_FEWEST_FAILURES = 30
_UNSEEN_ROWS = 3.7
"""The upper 97.5% bound on the mean of a count that came out as 0."""


class Index(NamedTuple):
    """The shares of the outcome's variance that a parameter accounts for, with 95% intervals."""

    first_order: float
    """What it explains alone: `Var(E[Y | X]) / Var(Y)`."""
    first_order_interval: tuple[float, float]
    total: float
    """With all its interactions: `E[Var(Y | all but X)] / Var(Y)`. Near 0, it does not matter."""
    total_interval: tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Sensitivity:
    """What `sensitivity` found. Each ranking has the largest total index first.

    Attributes:
        metric: The outcome, or `None` for whether a run fails.
        keys: The indices of each drawn key as a whole, such as `agents.mass`.
        parameters: Those of single numbers, such as `agents.mass.3`.
        runs: How many runs were solved.
        notes: What a reader must know to read the indices.
        sample: The runs at independent points, with their drawn `parameters`.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 0.1})
        >>> found = nc.sensitivity(scenario, nc.Consensus(), jax.random.key(0), n=64, metric="final_error")
        >>> found.metric
        'final_error'
    """

    metric: str | None
    keys: dict[str, Index]
    parameters: dict[str, Index]
    runs: int
    notes: tuple[str, ...]
    sample: Sweep = dataclasses.field(repr=False)

    def summary(self) -> dict[str, Any]:
        """The indices and notes, and the outcomes of the `sample`, as JSON values."""
        return {
            "outcome": self.metric or "failure",
            "keys": {name: index._asdict() for name, index in self.keys.items()},
            "parameters": {name: index._asdict() for name, index in self.parameters.items()},
            "runs": self.runs,
            "instances": len(self.sample),
            **self.sample.counts,
            "growing": int(self.sample.growing.sum()),
            "succeeded": int(self.sample.succeeded.sum()),
            "notes": list(self.notes),
        }


def sobol_indices(
    a: Float[np.ndarray, " n"], b: Float[np.ndarray, " n"], mixed: Float[np.ndarray, "factors n"], rng: Any
) -> list[Index]:
    """SciPy's estimates (Saltelli et al., 2010), with its percentile bootstrap over the n rows.

    Args:
        a, b: The outcomes at two independent sets of points.
        mixed: For each factor, those at the points of `a`, with that factor's coordinates from `b`.
        rng: For the bootstrap.
    """
    count = len(mixed)
    mixed = np.concatenate([mixed, a[None]])  # SciPy cannot take a single factor.

    def estimate(rows: np.ndarray) -> np.ndarray:
        outcomes = {"f_A": a[None, rows], "f_B": b[None, rows], "f_AB": mixed[:, None, rows]}
        found = stats.sobol_indices(func=outcomes, n=len(a))
        return np.clip([found.first_order[:count], found.total_order[:count]], 0, 1).ravel()

    rows = np.arange(len(a))
    options = {"n_resamples": _RESAMPLES, "batch": 1, "method": "percentile", "vectorized": False, "random_state": rng}
    low, high = stats.bootstrap([rows], estimate, **options).confidence_interval
    found, both = estimate(rows), np.concatenate([a, b])
    if len(np.unique(both)) == 2:
        # A bootstrap cannot resample what was never seen, and a rare outcome may change only a few rows.
        one_row = np.ptp(both) ** 2 / (len(a) * both.var()) * np.repeat([1, 0.5], count)
        high = np.minimum(np.maximum(high, found + _UNSEEN_ROWS * one_row), 1)
    first, total = np.column_stack([found, low, high]).reshape(2, count, 3).tolist()
    return [Index(f[0], (f[1], f[2]), t[0], (t[1], t[2])) for f, t in zip(first, total, strict=True)]


def _ranked(indices: Mapping[str, Index]) -> dict[str, Index]:
    return dict(sorted(indices.items(), key=lambda item: -item[1].total))


class _Study:
    """Runs at two sets of Sobol points, A and B, and at mixtures of them."""

    def __init__(self, run: PointRunner, metric: str | None, n: int, rng: np.random.Generator) -> None:
        self.run, self.metric, self.rng, self.undecided = run, metric, rng, 0
        self.a, self.b = np.split(centres(sobol_cells(n, 2 * run.cube.size, rng)), 2, axis=1)
        self.sample = run(np.concatenate([self.a, self.b]))
        self.base = self._outcomes(self.sample)
        self.mixed: dict[str, np.ndarray] = {}

    def _outcomes(self, runs: Sweep) -> np.ndarray:
        """Larger is worse. A run that is not bounded is worse than any that is."""
        self.undecided += int(runs.undecided.sum())
        if self.metric is None:
            return (~runs.succeeded).astype(float)
        values = badness(runs, self.metric, self.run.scenario.success).astype(float)
        return np.where(runs.bounded & ~np.isnan(values), values, np.inf)

    def vary(self, name: str, coordinates: np.ndarray) -> None:
        points = self.a.copy()
        points[:, coordinates] = self.b[:, coordinates]
        self.mixed[name] = self._outcomes(self.run(points))

    def matters(self, name: str) -> bool:
        return not np.array_equal(self.mixed[name], self.base[: len(self.a)])

    @property
    def uses_ranks(self) -> bool:
        return not all(np.isfinite(values).all() for values in (self.base, *self.mixed.values()))

    def indices(self, names: Sequence[str]) -> dict[str, Index]:
        outcomes = np.stack([*np.split(self.base, 2), *(self.mixed[name] for name in names)])
        if self.uses_ranks:
            outcomes = stats.rankdata(outcomes).reshape(outcomes.shape)
        return dict(zip(names, sobol_indices(outcomes[0], outcomes[1], outcomes[2:], self.rng), strict=True))

    def notes(self) -> list[str]:
        notes, rarer = [], int(min(np.sum(self.base == 0), np.sum(self.base != 0)))
        if np.all(self.base == self.base[0]):
            same = f"have the same {self.metric}, or none" if self.metric else "fail" if self.base[0] else "succeed"
            notes.append(
                f"All {len(self.base):,} runs {same}, so there is nothing to explain. Try a metric (--metric)."
            )
        elif self.metric is None and rarer < _FEWEST_FAILURES:
            notes.append(f"Only {rarer} runs have the rarer outcome, too few for sound intervals: raise n.")
        elif self.uses_ranks:
            notes.append("Some runs are not bounded or have no finite value, so the indices are of the metric's rank.")
        if self.undecided:
            notes.append(f"{self.undecided:,} runs had no verdict. They count as failures, or as the worst.")
        return notes


def most_runs(scenario: Scenario, n: int, singles: int) -> int:
    """The most runs that `sensitivity` takes with these options. It refuses those that are past a limit."""
    if not isinstance(n, int | np.integer) or not LEAST_POINTS <= n <= MAX_POINTS or n & (n - 1):
        raise InputError(f"n must be a power of 2 from {LEAST_POINTS} to {MAX_POINTS:,}, such as 1024; got {n}")
    if singles < 0:
        raise InputError(f"singles must not be negative, got {singles}")
    cube = Cube(scenario.template, scenario.relative_start)
    check_sobol_size(n, 2 * cube.size)
    separate = sum(len(entries) for entries in cube.singles.values() if len(entries) > 1)
    runs = n * (2 + len(cube.keys) + min(singles, separate))
    if runs > MAX_RUNS:
        raise InputError(f"this may take {runs:,} runs, over the limit of {MAX_RUNS:,}: lower n or singles")
    return runs


def _vary_singly(study: _Study, keys: Sequence[str], room: int) -> tuple[list[str], list[str]]:
    """Vary each number of these keys alone, while there is room. Returns their names, and the keys left whole."""
    names: list[str] = []
    whole: list[str] = []
    for key in keys:
        entries = study.run.cube.singles[key]
        if len(entries) == 1:
            study.mixed |= dict.fromkeys(entries, study.mixed[key])
        elif len(entries) <= room:
            room -= len(entries)
            for name, coordinates in entries.items():
                study.vary(name, coordinates)
        else:
            whole.append(key)
            continue
        names += entries
    return names, whole


def _rankings(study: _Study, singles: int) -> tuple[dict[str, Index], dict[str, Index], list[str]]:
    """The indices by key and singly, and the keys for whose single numbers there was no room."""
    for name, coordinates in study.run.cube.keys.items():
        study.vary(name, coordinates)
    keys = [name for name in study.mixed if name != NOISE or study.matters(name)]
    order = [name for name in _ranked(study.indices(keys)) if study.matters(name)]
    single, whole = _vary_singly(study, order, singles)
    # Whether ranks stand for the metric is known only once all runs have ended.
    found = study.indices(list(dict.fromkeys([*keys, *single])))
    return _ranked({name: found[name] for name in keys}), _ranked({name: found[name] for name in single}), whole


def sensitivity(
    scenario: Scenario,
    controller: Controller,
    key: PRNGKeyArray,
    *,
    n: int = 1024,
    metric: str | None = None,
    singles: int = 100,
    progress: OnProgress | None = None,
) -> Sensitivity:
    """Rank a scenario's drawn parameters by how much they decide whether a run fails, or decide a metric.

    A parameter's total Sobol index is the share of the outcome's variance that would remain if every other parameter
    were known. The study takes `n` runs for each key and each single number, and `2 n` more.

    Args:
        scenario: With the limits in its `success`.
        controller: The law to test.
        key: The source of all draws.
        n: How many points, a power of 2. Four times as many halve the intervals.
        metric: The outcome. By default it is whether a run fails.
        singles: How many single numbers to vary alone. The keys with the largest indices go first.
        progress: Hears how many more runs have ended. Without it, a terminal shows a bar.

    Returns:
        The indices of each key and of single numbers, with 95% intervals.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 0.1})
    >>> list(nc.sensitivity(scenario, nc.Consensus(), jax.random.key(0), n=64, metric="final_error").keys)
    ['agents.position']
    """
    most = most_runs(scenario, n, singles)
    if metric is not None:
        check_metric(scenario, controller, metric)
    with bar_in_a_terminal("Ranking", most, progress) as advance:
        study = _Study(PointRunner(scenario, controller, advance), metric, n, generator(key))
        varies = np.any(study.base != study.base[0])
        keys, singly, whole = _rankings(study, singles) if varies else ({}, {}, [])
    notes = study.notes()
    if whole:
        notes.append(f"Ranked only as a whole, since singles is {singles}: {', '.join(whole)}.")
    parameters = parameter_columns(scenario, study.run.cube.draw(np.concatenate([study.a, study.b])))
    sample = dataclasses.replace(study.sample, parameters=parameters)
    return Sensitivity(metric, keys, singly, study.run.runs, tuple(notes), sample)
