"""Holding what a search found against its start, by checked sweeps of instances that it has not seen."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.learning.criteria import Criteria, Estimate
from neurocoord_jax.learning.evidence import sample_of
from neurocoord_jax.learning.goal import Goal, Verdict
from neurocoord_jax.learning.parameters import Point, Space
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.sweep import Sweep, sweep

_MISSED = 1000
"""Added to a score for each unit of a missed limit's excess, so that keeping the limits comes before any loss."""
_LEAST_EXCESS = 0.01
_NEAR_MISS = 0.2
"""An excess."""
_RETREATS = (1, 3)
"""In strides that each give up a few percent of the loss."""
_MANY_RESCUED = 0.05
"""A share of the instances."""
_CLEAR_GAIN = 0.02
"""A share of the loss."""


def all_met(verdicts: dict[str, Verdict]) -> bool:
    return all(verdict.outcome != "missed" for verdict in verdicts.values())


class Candidate(NamedTuple):
    """A point, and how it did on the unseen instances.

    Attributes:
        estimate: The losses and excesses of the start, and then of this point.
    """

    point: Point
    scenario: Scenario
    controller: Controller
    runs: Sweep
    verdicts: dict[str, Verdict]
    estimate: Estimate

    @property
    def holds(self) -> bool:
        return all_met(self.verdicts)


def _estimate(criteria: Criteria, start: Sweep, other: Sweep, duration: float) -> Estimate:
    """The losses and excesses of two sweeps of the same instances."""
    ending = [(each.metrics, each.bounded, each.end_time) for each in (start, other)]
    metrics, bounded, end_time = jax.tree.map(lambda *parts: np.concatenate(parts), *ending)
    criteria, count = criteria.scaled_to(metrics), len(start)
    readings = np.where(bounded[:, None], criteria.read_all(metrics), np.nan)
    sample = sample_of(readings, bounded, end_time / duration, np.full(count, 1 / count), 0)
    estimate = criteria.estimate(sample._replace(start=readings[:count]))
    return estimate._replace(excess=estimate.excess - estimate.margin, margin=0 * estimate.margin)


def _score(criteria: Criteria, estimate: Estimate, k: int, verdicts: dict[str, Verdict]) -> float:
    """Of the estimate's sweep `k`."""
    names = ["bounded", *(None if bound.level is None else bound.metric for bound in criteria.bounds)]
    missed = [name is not None and verdicts[name].outcome == "missed" for name in names]
    return float(estimate.loss[k] + _MISSED * np.maximum(estimate.excess[k], _LEAST_EXCESS) @ missed)


def _tracks_worse(before: Sweep, after: Sweep) -> bool:
    """By the geometric mean of the error integral, over the instances that both hold.

    An escape is worse than any error, so a result that holds many more runs does not track worse.
    """
    if after.bounded.mean() - before.bounded.mean() > _MANY_RESCUED:
        return False
    old, new = (each.metrics.error_integral[before.bounded & after.bounded] for each in (before, after))
    return bool(np.sum(np.log(new + 1e-30) - np.log(old + 1e-30)) > 0)


class Judge:
    """Sweeps points of a `space` on the first `n` instances of `key`.

    Attributes:
        start: The controller that tuning was given.
    """

    def __init__(
        self, space: Space, goal: Goal, criteria: Criteria, n: int, key: PRNGKeyArray, deterministic: bool
    ) -> None:
        self.space, self.goal, self.criteria = space, goal, criteria
        self.n, self.key, self.deterministic = n, key, deterministic
        self._start_runs = self._sweep(space.scenario, space.controller)
        self.start = self._judged(np.zeros(space.size), space.scenario, space.controller, self._start_runs)

    def _sweep(self, scenario: Scenario, controller: Controller) -> Sweep:
        keep_error = self.n * len(scenario.template.times) <= 10**7
        return sweep(scenario, controller, self.n, self.key, keep_error=keep_error)

    def _judged(self, point: Point, scenario: Scenario, controller: Controller, runs: Sweep) -> Candidate:
        verdicts = self.goal.verdicts(runs, scenario, self.deterministic)
        estimate = _estimate(self.criteria, self._start_runs, runs, scenario.duration)
        return Candidate(point, scenario, controller, runs, verdicts, estimate)

    def _tried(self, point: Point) -> Candidate:
        if not point.any():
            return self.start
        scenario, controller = self.space.result(point)
        return self._judged(point, scenario, controller, self._sweep(scenario, controller))

    def landed(self, best: Point, trade: Point) -> Candidate:
        """The search's `best`, or if that just misses a limit, a point a little way along `trade` that keeps all.

        An optimum lies on a limit, so the error of the search's sample now and then leaves it on the wrong side.
        """
        found = self._tried(best)
        if found.holds or not trade.any() or found.estimate.excess[1].max() > _NEAR_MISS:
            return found
        points = (np.clip(best + stride * trade, self.space.low, self.space.high) for stride in _RETREATS)
        return next((each for each in map(self._tried, points) if each.holds), found)

    def scores(self, found: Candidate) -> tuple[float, float]:
        """Of the start, and of this."""
        before = _score(self.criteria, found.estimate, 0, self.start.verdicts)
        after = _score(self.criteria, found.estimate, 1, found.verdicts)
        return before, after

    def prefers(self, found: Candidate) -> bool:
        """Whether this is better than the start."""
        before, after = self.scores(found)
        # Only limits that are then met can justify worse tracking.
        justified = self.goal.limits_with(found.scenario.success) and found.holds and not self.start.holds
        must_track = self.goal.objective.is_default and not justified
        worse = must_track and _tracks_worse(self.start.runs, found.runs)
        return bool(found.point.any() and after < before and not worse)

    def overrules(self, found: Candidate) -> bool:
        """Whether a clearly lower loss is refused for a limit that it misses. The start is then no optimum."""
        before, after = found.estimate.loss
        return bool(self.start.holds and not found.holds and after < before - _CLEAR_GAIN)
