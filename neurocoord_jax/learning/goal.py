"""What a user asks of tuning: one thing to minimise, and limits that a share of the runs must keep."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import stats

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.learning.objective import Loss, Objective
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.problem.success import Limit
from neurocoord_jax.simulation.sweep import Sweep
from neurocoord_jax.system.metrics import Status

_SHARE = 0.99
_CHANCE = 0.05
_NEAR_AGREEMENT = 0.2
"""A relative difference between two solves. Those of a chaotic run differ by more."""


class Verdict(NamedTuple):
    """How one limit fared on unseen instances.

    Attributes:
        limit: In words, such as `"peak_input at most 200"`.
        wanted, share: The share of the runs that should keep it, and that did.
        interval: The exact 95% interval of the share.
        outcome: `"met"`; `"missed"`; `"within chance"`, for a shortfall that a controller which just meets the limit
            shows in over 5% of such samples; or `"unresolved"`, for one that is due to unresolved runs whose solves
            reached the end and nearly agreed.
    """

    limit: str
    wanted: float
    share: float
    interval: tuple[float, float]
    outcome: str

    @classmethod
    def of(cls, limit: str, wanted: float, kept: np.ndarray, undecided: int, deterministic: bool) -> "Verdict":
        """`kept` says which runs are known to keep the limit. So many others are `undecided`, and may keep it."""
        count, total = int(kept.sum()), len(kept)

        def could_meet(count: int) -> bool:
            return count / total >= wanted or (not deterministic and stats.binom.cdf(count, total, wanted) > _CHANCE)

        if could_meet(count):
            outcome = "met" if count / total >= wanted else "within chance"
        else:
            outcome = "unresolved" if could_meet(count + undecided) else "missed"
        low, high = stats.binomtest(count, total).proportion_ci()
        return cls(limit, wanted, count / total, (float(low), float(high)), outcome)


def _count_undecided(result: Sweep, duration: float) -> int:
    """The unresolved runs that did not escape, and whose last two solves gave one verdict and nearly the same metrics.

    A search solves each run once, so it cannot see them. Mostly they differ in a very brief spike of the input.
    """
    reached_the_end = np.isclose(result.end_time, duration)
    nearly_agreed = result.discrepancy < _NEAR_AGREEMENT
    return int(np.sum((result.status == Status.unresolved) & reached_the_end & nearly_agreed))


def _in_words(name: str, limit: Limit) -> str:
    ends = (("at least", limit.at_least), ("at most", limit.at_most))
    return f"{name} " + " and ".join(f"{words} {end:g}" for words, end in ends if end is not None)


def _check_share(what: str, share: float) -> None:
    if not isinstance(share, int | float) or not 0 < share < 1:
        raise InputError(f"{what} must be a share above 0 and below 1, such as 0.99, got {share!r}")


@dataclasses.dataclass(frozen=True)
class Goal:
    """Minimise one thing, subject to limits.

        minimise  mean of log(metric)   such that   P(bounded) ≥ bounded,   P(a limit holds) ≥ its share

    By default the error integral is minimised. Unless a limit caps the input, the typical peak input may then not
    rise above the start's. A start that breaks the limits is no guide to the input that they need, so from there
    `error_integral · √peak_input` is minimised.

    Args:
        minimise: A metric's name, or anything that `Objective` takes as its loss, or an `Objective`.
        limits: By metric. They add to the scenario's `success`, and replace those on the same metric.
        share: The share of the runs that must keep each limit: one number, or one by metric. By default 0.99.
        bounded: The share of the runs that must be bounded.

    >>> goal = Goal("error_integral", {"peak_input": Limit(at_most=200)}, share=0.95)
    >>> goal.share_of("peak_input"), goal.bounded
    (0.95, 0.999)
    """

    minimise: str | Loss | Objective | None = None
    limits: Mapping[str, Limit] = dataclasses.field(default_factory=dict)
    share: float | Mapping[str, float] = _SHARE
    bounded: float = 0.999

    def __post_init__(self) -> None:
        _check_share("bounded", self.bounded)
        for share in self.share.values() if isinstance(self.share, Mapping) else [self.share]:
            _check_share("a limit's share", share)
        for name, limit in self.limits.items():
            if not isinstance(limit, Limit):
                raise InputError(f"the limit on {name} must be a Limit, such as Limit(at_most=200), got {limit!r:.60}")
        if self.objective.max_input is not None and "peak_input" in self.limits:
            raise InputError("give either max_input or a limit on peak_input")

    @property
    def objective(self) -> Objective:
        if isinstance(self.minimise, Objective):
            return self.minimise
        return Objective({self.minimise: 1.0} if isinstance(self.minimise, str) else self.minimise)

    def share_of(self, metric: str) -> float:
        return self.share.get(metric, _SHARE) if isinstance(self.share, Mapping) else self.share

    def limits_with(self, success: Mapping[str, Limit]) -> dict[str, Limit]:
        """All limits, given those of the scenario."""
        cap = self.objective.max_input
        limits = {**success, **({} if cap is None else {"peak_input": Limit(at_most=cap)}), **self.limits}
        for name in self.share if isinstance(self.share, Mapping) else ():
            if not limits:
                raise InputError(f"{name} has a share but no limit")
            if name not in limits:
                raise unknown("limit to give a share", name, limits)
        return limits

    def verdicts(self, result: Sweep, scenario: Scenario, deterministic: bool = False) -> dict[str, Verdict]:
        """For `"bounded"` and each limit, those of the scenario included. A run that is not bounded keeps no limit.

        Args:
            result: A sweep of the `scenario`.
            deterministic: Whether all instances are the same, so that nothing is down to chance.
        """
        undecided = _count_undecided(result, scenario.duration)
        found = {"bounded": Verdict.of("bounded", self.bounded, result.bounded, undecided, deterministic)}
        for name, limit in self.limits_with(scenario.success).items():
            kept = result.bounded & limit.holds(result.metrics.measured()[name])
            found[name] = Verdict.of(_in_words(name, limit), self.share_of(name), kept, undecided, deterministic)
        return found
