"""How rare a failure is: its probability down to 1e-8, with an interval, and the likeliest failing instances."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from neurocoord_jax.analysis.intervals import share_interval
from neurocoord_jax.analysis.subsets import Descent, Evaluate, Population, descend, members_for
from neurocoord_jax.analysis.ways import STRAIN_TIMES, UNDECIDED, Ways, strain
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.cube import Cube
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.simulation.bars import bar_in_a_terminal
from neurocoord_jax.simulation.keeping import check_metric
from neurocoord_jax.simulation.points import PointRunner
from neurocoord_jax.simulation.sampling import generator
from neurocoord_jax.simulation.sweep import OnProgress

DEFAULT_RUNS = 450_000
LEAST_RUNS, MAX_RUNS = 5_000, 100_000_000
MAX_COORDINATES = 5_000
MAX_SAVED = 100
_ISLANDS = 32
_FEWEST_ISLANDS = 6
"""An interval needs failures on about so many islands."""
_MOST_LEVELS = 14
_PILOT_SHARE, _MOST_PILOT_RUNS = 0.15, 150_000
_ENOUGH_MEMBERS = 64_000
"""Unless the user asks for more runs, no level is larger."""
_MOST_SCORES = 50_000_000


@dataclasses.dataclass(frozen=True)
class Failure:
    """A failing instance.

    Attributes:
        cause: `diverged`, `growing`, or the limit that it misses, such as `peak_input > 200`.
        instance: Ready for `simulate`.
        drawn: The same, as `Scenario.draw` gives it, for `fixed_keys`.
    """

    cause: str
    instance: Instance = dataclasses.field(repr=False)
    drawn: Instance = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Rare:
    """What `rare` found.

    Attributes:
        failure_probability: Of a run that does not succeed. Runs without a verdict are among those.
        failure_interval: Its 95% interval, whichever way the runs without a verdict would have ended.
        runs: How many runs were solved.
        levels: How many levels the estimate went through. With 1, it is a plain count.
        causes: The probability of each way to fail that was met. One run may fail in several.
        plain_bound: An upper 97.5% bound from the plain random runs alone, which assumes nothing about the scenario.
        note: What limits the conclusion, if anything does.
        failures: Likely failing instances, of different kinds where there are several.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 0.1, "success.peak_input.at_most": 1e-3})
        >>> nc.rare(scenario, nc.Consensus(), jax.random.key(0), n=5000).failure_probability
        1.0
    """

    failure_probability: float
    failure_interval: tuple[float, float]
    runs: int
    levels: int
    causes: dict[str, float]
    plain_bound: float
    note: str | None = None
    failures: tuple[Failure, ...] = ()

    def summary(self) -> dict[str, Any]:
        """Every field but `failures`, as JSON values."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "failures"}


def _island_interval(estimates: Float[np.ndarray, " islands"]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean, on a log scale. `None` if too few islands carry the estimate."""
    if not estimates.any() or estimates.sum() ** 2 < _FEWEST_ISLANDS * np.sum(estimates**2):
        return None
    mean, count = float(estimates.mean()), len(estimates)
    margin = special.stdtrit(count - 1, 0.975) * estimates.std(ddof=1) / np.sqrt(count) / mean
    return float(mean * np.exp(-margin)), float(min(mean * np.exp(margin), 1))


def _estimate(descent: Descent, causes: list[str], runs: int) -> Rare:
    def certain(causes: np.ndarray) -> np.ndarray:
        """Which members failed with a verdict. The last cause is the lack of one."""
        return np.asarray(causes[..., :-1].any(axis=-1))

    last, first = descent.population, descent.first_causes
    estimates = descent.estimates(last.failed)
    plain_low, _ = share_interval(int(certain(first).sum()), len(first))
    _, plain_high = share_interval(int(first.any(axis=1).sum()), len(first))
    low, high, note = plain_low, plain_high, None
    if descent.levels > 1 and (possible := _island_interval(estimates)):
        sure = _island_interval(descent.estimates(certain(last.causes)))
        low, high = sure[0] if sure else plain_low, possible[1]
    elif descent.levels > 1:
        low, high = min(low, estimates.mean()), max(high, estimates.mean())
        note = (
            "Failures exist, but too few chains reached them for a close estimate, so the interval is that of "
            f"{len(first):,} plain runs. More runs may help."
        )
    chances = {cause: float(descent.estimates(last.causes[..., k]).mean()) for k, cause in enumerate(causes)}
    met = {cause: chance for cause, chance in chances.items() if chance}
    if UNDECIDED in met and note is None:
        note = "Runs without a verdict count as failures, but not for the lower end of the interval."
    return Rare(float(estimates.mean()), (float(low), float(high)), runs, descent.levels, met, plain_high, note)


def _none_found(result: Rare, pilot: Descent) -> str:
    bound = f"No failure was found. Its probability is below {result.plain_bound:.2g} (97.5%), from plain runs."
    if pilot.levels == 1:
        return f"{bound} The metrics gave no direction to search in, so nothing is known below that."
    return (
        f"{bound} A search for large errors, speeds and inputs reached instances as unlikely as "
        f"{pilot.probabilities.mean():.0e}, and none failed. That is evidence, not a bound: a failure that comes "
        "without such warning is not ruled out."
    )


def _clear_failures(population: Population, limits: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores and causes of the deeper half of each cause's members. One at the very edge may not fail again."""
    scores, guides, causes = (x[population.failed] for x in population)
    clear = causes[:, :-1].copy()
    for k in np.flatnonzero(clear.any(axis=0)):
        depth = guides[:, k] if k < limits else np.linalg.norm(scores, axis=1)
        clear[:, k] &= ~(depth < np.median(depth[clear[:, k]]))
    return scores, clear


def _likeliest(descent: Descent, ways: Ways, count: int) -> list[tuple[str, np.ndarray]]:
    """The failing scores nearest to the middle: one of each cause, then those that lie in other directions."""
    (scores, flags), causes = _clear_failures(descent.population, len(ways.ends)), ways.causes
    order = np.argsort(np.linalg.norm(scores, axis=1))
    order = order[flags[order].any(axis=1)]
    scores, flags = scores[order], flags[order]
    chosen = {int(np.argmax(column)): causes[k] for k, column in enumerate(flags.T) if column.any()}
    directions = scores / np.linalg.norm(scores, axis=1, keepdims=True)
    for alike in (0.3, 0.9, 0.9999):
        while 0 < len(chosen) < count:
            others = np.flatnonzero((directions @ directions[list(chosen)].T).max(axis=1) < alike)
            if not len(others):
                break
            chosen[int(others[0])] = causes[np.argmax(flags[others[0]])]
    return [(cause, scores[k]) for k, cause in chosen.items()][:count]


def _failure(cube: Cube, cause: str, scores: np.ndarray) -> Failure:
    point = special.ndtr(scores[None].astype(float))
    instance, drawn = jax.tree.map(lambda x: x[0], (cube.sample(point), cube.draw(point)))
    return Failure(cause, instance, drawn)


def _descents(
    evaluate: Evaluate, chaotic: np.ndarray, ways: Ways, n: int | None, rng: np.random.Generator
) -> tuple[Descent, Descent]:
    """A small pilot learns how deep the failures lie and which guides lead there. The estimate rests on the second."""
    budget, most_members = n or DEFAULT_RUNS, _MOST_SCORES // len(chaotic)
    members = members_for(min(int(_PILOT_SHARE * budget), _MOST_PILOT_RUNS), _MOST_LEVELS, 1)
    weights = ways.weights(np.ones(len(ways.causes), bool))
    pilot = descend(evaluate, chaotic, weights, members=members, islands=1, most_levels=_MOST_LEVELS, rng=rng)

    met = np.asarray(pilot.population.causes.any(axis=(0, 1)))
    levels = pilot.levels if met.any() else 1
    if n is None and met.any():
        most_members = min(most_members, _ENOUGH_MEMBERS)
    members = min(members_for(budget - pilot.runs, levels, _ISLANDS), members_for(most_members, 1, _ISLANDS))
    main = descend(evaluate, chaotic, ways.weights(met), members=members, islands=_ISLANDS, most_levels=levels, rng=rng)
    return pilot, main


def rare(
    scenario: Scenario,
    controller: Controller,
    key: PRNGKeyArray,
    *,
    n: int | None = None,
    guides: Sequence[str] = (),
    failures: int = 5,
    progress: OnProgress | None = None,
) -> Rare:
    """Estimate the probability that a run fails, however small, by subset simulation.

    A run fails if it is not bounded, or misses a limit of the scenario's `success`. The estimate is a product,
    `P(failure) = P(L1) P(L2 | L1) ... P(failure | Lk)`, where each level holds the most extreme tenth of the one
    before. Its interval comes from the scatter of 32 separate populations.

    Args:
        scenario: With the limits in its `success`.
        controller: The law to test.
        key: The source of all draws.
        n: The most runs to spend. By default up to 450,000, and fewer where failures are not very rare.
        guides: Further metrics that rise as a run nears failure. One that falls is given as `-name`.
        failures: How many likely failing instances to return.
        progress: Hears how many more runs have ended. Without it, a terminal shows a bar.

    Returns:
        The probability, its 95% interval, the causes, and the failing instances.

    >>> import neurocoord_jax as nc
    >>> changes = {"duration": 0.1, "success": {"peak_input": {"at_most": 1e-3}}}
    >>> scenario = nc.load_scenario("kernel-consensus", changes)
    >>> nc.rare(scenario, nc.Consensus(), jax.random.key(0), n=5000).causes
    {'peak_input > 0.001': 1.0}
    """
    if n is not None and (not isinstance(n, int | np.integer) or not LEAST_RUNS <= n <= MAX_RUNS):
        raise InputError(f"rare needs a whole number of runs from {LEAST_RUNS:,} to {MAX_RUNS:,}, got {n}")
    if not 0 <= failures <= MAX_SAVED:
        raise InputError(f"rare returns 0 to {MAX_SAVED} failures, got {failures}")
    cube, ways = Cube(scenario.template, scenario.relative_start), Ways(scenario.success, guides)
    if cube.size > MAX_COORDINATES:
        raise InputError(f"an instance has {cube.size:,} drawn numbers, and rare takes up to {MAX_COORDINATES:,}")
    for metric in guides:
        check_metric(scenario, controller, metric)
    with bar_in_a_terminal("Searching", n, progress) as advance:
        run = PointRunner(scenario, controller, advance, strain, scenario.duration * STRAIN_TIMES)

        def evaluate(scores: np.ndarray) -> Population:
            runs = run(special.ndtr(scores.astype(float)))
            return ways.judged(scores, runs, run.records)

        pilot, main = _descents(evaluate, cube.chaotic, ways, n, generator(key))
    result = _estimate(main, ways.causes, run.runs)
    if not pilot.population.failed.any() and not result.causes:
        return dataclasses.replace(result, note=_none_found(result, pilot))
    found = _likeliest(main if result.causes else pilot, ways, failures)
    return dataclasses.replace(result, failures=tuple(_failure(cube, *each) for each in found))
