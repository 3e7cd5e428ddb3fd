"""Making a comparison fair: equal tuning budgets, several training seeds, and fronts of error against effort."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.analysis.comparison import Comparison
from neurocoord_jax.analysis.statistics import summarise
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.criteria import caps_input
from neurocoord_jax.learning.data import stream
from neurocoord_jax.learning.goal import Goal
from neurocoord_jax.learning.tuning import Tuning, check_goal, tune
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.problem.success import Limit
from neurocoord_jax.simulation.sweep import sweep

EFFORT_FACTORS = (0.7, 1.0, 2.0, 4.0)


def _tuned(scenario: Scenario, law: Controller, key: PRNGKeyArray, budget: Mapping[str, Any]) -> Tuning:
    """`tune`, on instances that no sweep with `key` meets."""
    return tune(scenario, law, stream(key, "tuning"), **budget)


def _at_most(effort: str, level: float) -> Goal:
    return Goal("error_integral", {effort: Limit(at_most=level)}, share={effort: 0.5})


def _usual_effort(
    scenario: Scenario, policies: Mapping[str, Controller], key: PRNGKeyArray, effort: str, budget: Mapping[str, Any]
) -> float:
    """The median effort of the first policy that holds most instances after tuning for the default goal."""
    for law in policies.values():
        result = _tuned(scenario, law, key, budget).after
        if result.bounded.mean() > 0.5:
            return float(np.median(result.metrics.measured()[effort][result.bounded]))
    raise InputError("no policy keeps half of the runs bounded, even tuned: give them more steps, or better gains")


def tune_policies(
    scenario: Scenario, policies: Mapping[str, Controller], key: PRNGKeyArray, **budget: Any
) -> dict[str, Tuning]:
    """Tune each policy for the same goal, with the same budget and instances.

    Unless `budget` gives a goal or an objective, that is the least error integral at equal effort: within the
    scenario's limit on the input, or else at the median peak input that default tuning gives the first policy.

    Args:
        key: No sweep with this key meets the instances.
        budget: Arguments of `tune`.

    Returns:
        Each policy's `Tuning`, which says whether it converged.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> lag = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.KernelPaperPlant(0, 0),
        ...     position=[[2, 0]], duration=5,
        ... )
        >>> goal = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=6)})
        >>> tune_policies(lag, {"P": nc.Consensus(k=1)}, jax.random.key(0), goal=goal)["P"].converged
        True
    """
    if budget.get("goal") is None and budget.get("objective") is None:
        goal = Goal("error_integral")
        if not caps_input(scenario.success):
            goal = _at_most("peak_input", _usual_effort(scenario, policies, key, "peak_input", budget))
        budget = {**budget, "goal": goal}
    return {name: _tuned(scenario, law, key, budget) for name, law in policies.items()}


def tune_each(
    scenario: Scenario, policies: Mapping[str, Controller], key: PRNGKeyArray, **budget: Any
) -> dict[str, Controller]:
    """The controllers that `tune_policies` finds.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> lag = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.KernelPaperPlant(0, 0),
        ...     position=[[2, 0]], duration=5,
        ... )
        >>> goal = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=6)})
        >>> round(float(tune_each(lag, {"P": nc.Consensus(k=1)}, jax.random.key(0), goal=goal)["P"].k))
        3
    """
    return {name: result.controller for name, result in tune_policies(scenario, policies, key, **budget).items()}


def fronts(
    scenario: Scenario,
    policies: Mapping[str, Controller],
    n: int,
    key: PRNGKeyArray,
    *,
    effort: str = "control_energy",
    levels: Sequence[float] | None = None,
    weights: Sequence[float] | None = None,
    **budget: Any,
) -> dict[str, list[dict[str, Any]]]:
    """Each policy's least error integral, at each of some limits on the median of an effort.

    The limits are taken in rising order. Each tuning starts from the policy's last result that met its goal, so more
    effort does not end in a worse valley.

    Args:
        n: The instances of the sweep that measures each point.
        effort: A metric.
        levels: The limits. By default 0.7, 1, 2 and 4 times the effort that default tuning gives the first policy.
        weights: In place of limits, minimise `log(error_integral) + weight · log(effort)` for each.
        budget: Arguments of `tune`, the same for each point.

    Returns:
        For each policy and point, the summary of the sweep, with the `gains`, the `level`, the `weight` (for a
        level, its multiplier), and the tuning's `converged`, `goal_met` and `at_bounds`.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> lag = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.KernelPaperPlant(0, 0),
        ...     position=[[2, 0]], duration=5,
        ... )
        >>> points = nc.fronts(lag, {"P": nc.Consensus(k=1)}, 2, jax.random.key(0), effort="peak_input", levels=[6])
        >>> round(float(points["P"][0]["gains"]["k"]))
        3
    """
    if levels is not None and weights is not None:
        raise InputError("give the fronts either levels or weights")
    for law in policies.values():
        check_goal(scenario, law, Goal(effort))
    points: dict[str, list[dict[str, Any]]] = {name: [] for name in policies}
    starts = dict(policies)

    def add(goal: Goal, level: float | None = None, weight: float | None = None) -> None:
        for name, result in tune_policies(scenario, starts, key, **budget, goal=goal).items():
            if level is not None and result.goal_met:
                starts[name] = result.controller
            trust = {field: getattr(result, field) for field in ("converged", "goal_met", "at_bounds")}
            where = {"level": level, "weight": weight or result.multipliers[effort], "gains": result.controller.gains}
            points[name].append(summarise(sweep(scenario, result.controller, n, key)) | where | trust)

    if levels is None and weights is None:
        usual = _usual_effort(scenario, policies, key, effort, budget)
        levels = [factor * usual for factor in EFFORT_FACTORS]
    for level in () if levels is None else sorted(levels):
        add(_at_most(effort, level), level=level)
    for weight in () if weights is None else weights:
        add(Goal({"error_integral": 1.0, effort: weight}), weight=weight)
    return points


def across_seeds(comparisons: Sequence[Comparison]) -> dict[str, dict[str, list[float]]]:
    """For each policy, its bounded share and median metrics in each of several comparisons.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> repeats = [nc.compare(scenario, {"paper": nc.Consensus()}, 8, jax.random.key(k)) for k in (0, 1)]
    >>> across_seeds(repeats)["paper"]["bounded_share"]
    [1.0, 1.0]
    """
    spread = {}
    for name in comparisons[0].sweeps:
        summaries = [summarise(comparison.sweeps[name]) for comparison in comparisons]
        rows = [{"bounded_share": summary["bounded_share"], **summary["median"]} for summary in summaries]
        spread[name] = {metric: np.array([row[metric] for row in rows]).tolist() for metric in rows[0]}
    return spread
