"""Tuning gains, networks, plants and formations towards a goal."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.checkpoints import NO_CHECKPOINT, Checkpoint
from neurocoord_jax.learning.course import Budget
from neurocoord_jax.learning.criteria import Criteria
from neurocoord_jax.learning.data import stream
from neurocoord_jax.learning.goal import Goal, Verdict
from neurocoord_jax.learning.gradients import metric_shapes
from neurocoord_jax.learning.judging import Judge, all_met
from neurocoord_jax.learning.objective import Objective
from neurocoord_jax.learning.optimisation import Optimisation
from neurocoord_jax.learning.parameters import Ranges, Space, is_gain
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.bars import bar_in_a_terminal
from neurocoord_jax.simulation.record import identify, plain
from neurocoord_jax.simulation.sweep import OnProgress, Sweep, check_size
from neurocoord_jax.system.fingerprint import fingerprint


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The tuned controller, or the starting one if tuning found nothing better on unseen instances.

    Attributes:
        before, after: Sweeps of instances that the search has not seen.
        scores: Of those two: the loss, and far more if a limit is missed.
        history: For each step: the `median_loss` of the bounded runs, the `bounded_share`, and each tuned parameter.
        converged: Whether the search stopped because it had ceased to gain, and not because its budget ended. It is
            false too if a clearly lower loss was refused because it missed a limit on the unseen instances.
        at_bounds: The parameters that ended at an end of their range.
        verdicts: How the result fares against `"bounded"` and each limit.
        minimised: The weights on the logarithms of metrics. Empty for your own function.
        held_to_start: The metrics whose geometric mean was not to rise above the start's.
        multipliers: For each limit on a metric, about the share of the loss that loosening it by 1% would save, in %.
        scenario: With the tuned plant and places.
        parameters: Their values, by key.
        seconds, runs: What the search spent, without compilation and the two sweeps.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> lag = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.KernelPaperPlant(0, 0),
        ...     position=[[2, 0]], duration=5,
        ... )
        >>> goal = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=6)})
        >>> nc.tune(lag, nc.Consensus(k=1), jax.random.key(0), goal=goal, n=2).improved
        True
    """

    controller: Controller
    improved: bool
    tuned: tuple[str, ...]
    before: Sweep
    after: Sweep
    scores: tuple[float, float]
    history: dict[str, np.ndarray]
    converged: bool = False
    at_bounds: tuple[str, ...] = ()
    verdicts: dict[str, Verdict] = dataclasses.field(default_factory=dict)
    minimised: dict[str, float] = dataclasses.field(default_factory=dict)
    held_to_start: tuple[str, ...] = ()
    multipliers: dict[str, float] = dataclasses.field(default_factory=dict)
    scenario: Scenario | None = None
    parameters: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    runs: int = 0

    @property
    def goal_met(self) -> bool:
        """Whether no limit is known to be missed. The `verdicts` say which are in doubt."""
        return all_met(self.verdicts)

    def summary(self) -> dict[str, Any]:
        """What was found and how far it can be trusted, as JSON values and arrays."""
        copied = ("improved", "converged", "goal_met", "at_bounds", "minimised", "held_to_start", "multipliers")
        return {
            **{name: getattr(self, name) for name in (*copied, "parameters", "seconds", "runs")},
            "gains": {name: value for name, value in self.controller.gains.items() if name in self.tuned},
            "limits": {name: verdict._asdict() for name, verdict in self.verdicts.items()},
            "scores": dict(zip(("before", "after"), self.scores, strict=True)),
            "steps": len(self.history["median_loss"]),
        }


def check_goal(scenario: Scenario, controller: Controller, goal: Goal) -> None:
    """Refuse a goal that names a metric which this job lacks."""
    criteria = Criteria.of(goal, scenario.success, scenario.solver.accuracy, start_holds=True)
    jax.eval_shape(criteria.readings, metric_shapes(scenario, controller))


def _identify(space: Space, key: PRNGKeyArray, goal: Goal, budget: Budget) -> dict[str, Any]:
    """All that decides the course of a search."""
    job = identify(space.scenario, space.controller, key)
    job["traced"]["loss"] = fingerprint(goal.objective, metric_shapes(space.scenario, space.controller))
    limits = {name: (limit, goal.share_of(name)) for name, limit in goal.limits_with(space.scenario.success).items()}
    wanted = {"objective": goal.objective, "limits": limits, "bounded": goal.bounded}
    ranges = {name: (space.low[where], space.high[where]) for name, where in space.slices.items()}
    return job | plain({**wanted, "tune": space.names, "ranges": ranges, **dataclasses.asdict(budget)})


def tune(
    scenario: Scenario,
    controller: Controller,
    key: PRNGKeyArray,
    *,
    goal: Goal | None = None,
    objective: Objective | None = None,
    tune: Sequence[str] | None = None,
    per_agent: bool = False,
    ranges: Ranges | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    batch: int = 256,
    learning_rate: float = 0.15,
    method: str = "auto",
    n: int = 2000,
    progress: OnProgress | None = None,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Tuning:
    """Move the controller towards a goal, until the search converges or its budget ends.

    A population (CMA-ES) searches a few parameters. With many, it finds a common factor for each, and Adam then
    follows gradients through the runs.

    Args:
        goal: What to minimise, and the limits. `objective=x` is short for `goal=Goal(x)`.
        tune: Names of gains, `"gains"` for all positive ones (the default), `"network"` for its weights (batch-norm
            statistics stay frozen), a plant's parameter such as `"agents.drag"`, or `"formation.places"`.
        per_agent: Give each follower its own values. Those that are already per follower stay so.
        ranges: The least and the most for some of those names. By default, a factor of 10,000 either way.
        steps: The most generations and steps of Adam: 250, unless `seconds` is given.
        seconds: The most time for the search, without compilation and the final sweeps. If it converges much
            sooner, fresh searches look for a better result.
        batch: The most instances for each controller in a step. The search starts with fewer.
        learning_rate: Adam's first, in e-folds of a gain.
        method: `"population"` or `"gradient"` to use only that.
        n: How many unseen instances judge the result.
        progress: Hears how many more steps are done. Without it, a terminal shows a bar.

    Returns:
        The result, with whether it converged and met the goal.

    >>> import neurocoord_jax as nc
    >>> lag = nc.Scenario(
    ...     graph=nc.Graph.from_edges([[0, 1]]),
    ...     leader=nc.Waypoints([0], 0.0),
    ...     agents=nc.KernelPaperPlant(0, 0),
    ...     position=[[2, 0]],
    ...     duration=5,
    ... )
    >>> goal = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=6)})
    >>> result = tune(lag, nc.Consensus(k=1), jax.random.key(0), goal=goal, n=2)
    >>> round(float(result.controller.k)), result.converged, result.goal_met
    (3, True, True)
    """
    if goal is not None and objective is not None:
        raise InputError("give either a goal or an objective: Goal(objective, limits) holds both")
    if not isinstance(goal, Goal | None):
        raise InputError(f"the goal must be a Goal, such as Goal('error_integral'), got {goal!r:.60}")
    goal, budget = goal or Goal(objective), Budget(steps, seconds, batch, learning_rate, method)
    check_size(n)
    space = Space(scenario, controller, tune, per_agent, ranges)
    check_goal(scenario, controller, goal)
    checkpoint.claim(functools.partial(_identify, space, key, goal, budget))
    search = Optimisation(space, goal, stream(key, "tuning"), budget, checkpoint)
    with bar_in_a_terminal("Tuning", steps, progress) as advance:
        state, criteria = search.run(advance), search.sampler.criteria

    judge = Judge(space, goal, criteria, n, key, search.sampler.deterministic)
    found = judge.landed(state.best, state.trade)
    improved = judge.prefers(found)
    kept = found if improved else judge.start
    multipliers: dict[str, float] = {}
    for bound, value in zip(criteria.bounds, state.multipliers.recent[1:], strict=True):
        multipliers[bound.metric] = multipliers.get(bound.metric, 0) + float(value)
    return Tuning(
        controller=kept.controller,
        improved=improved,
        tuned=space.names,
        before=judge.start.runs,
        after=kept.runs,
        scores=judge.scores(kept),
        history=state.history,
        converged=state.converged and not judge.overrules(found),
        at_bounds=space.at_bounds(kept.point),
        verdicts=kept.verdicts,
        minimised=criteria.objective.weights,
        held_to_start=tuple(bound.metric for bound in criteria.bounds if bound.level is None),
        multipliers=multipliers,
        scenario=kept.scenario,
        parameters={name: value for name, value in space.values(kept.point).items() if not is_gain(name)},
        seconds=state.seconds,
        runs=search.trials.runs,
    )
