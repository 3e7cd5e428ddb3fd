"""Making a comparison fair: equal tuning budgets, several training seeds, and fronts of error against effort."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.analysis.comparison import Comparison
from neurocoord_jax.analysis.statistics import summarise
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.learning.data import stream
from neurocoord_jax.learning.objective import Objective
from neurocoord_jax.learning.tuning import tune
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.sweep import sweep

EFFORT_WEIGHTS = (0.1, 0.5, 2.0, 8.0)


def tune_each(
    scenario: Scenario, policies: Mapping[str, Controller], key: PRNGKeyArray, **budget: Any
) -> dict[str, Controller]:
    """Each policy after `tune` with the same arguments and instances, none of which a sweep with `key` meets."""
    return {name: tune(scenario, law, stream(key, "tuning"), **budget).controller for name, law in policies.items()}


def fronts(
    scenario: Scenario,
    policies: Mapping[str, Controller],
    n: int,
    key: PRNGKeyArray,
    *,
    effort: str = "control_energy",
    weights: Sequence[float] = EFFORT_WEIGHTS,
    **budget: Any,
) -> dict[str, list[dict[str, Any]]]:
    """Each policy's front: the summary of a sweep after tuning for each weight of `effort` against the error."""
    points: dict[str, list[dict[str, Any]]] = {name: [] for name in policies}
    for weight in weights:
        objective = Objective({"error_integral": 1.0, effort: weight})
        for name, law in tune_each(scenario, policies, key, objective=objective, **budget).items():
            points[name].append({"weight": weight, "gains": law.gains, **summarise(sweep(scenario, law, n, key))})
    return points


def across_seeds(comparisons: Sequence[Comparison]) -> dict[str, dict[str, list[float]]]:
    """For each policy, its bounded share and median metrics in each of several comparisons."""
    spread = {}
    for name in comparisons[0].sweeps:
        summaries = [summarise(comparison.sweeps[name]) for comparison in comparisons]
        rows = [{"bounded_share": summary["bounded_share"], **summary["median"]} for summary in summaries]
        spread[name] = {metric: np.array([row[metric] for row in rows]).tolist() for metric in rows[0]}
    return spread
