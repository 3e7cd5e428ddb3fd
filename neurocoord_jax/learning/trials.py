"""Quick runs of many points on many instances, in one compilation."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from neurocoord_jax.compiling import platform, quick_filter_jit
from neurocoord_jax.engine.backends.contract import Backend, Choice
from neurocoord_jax.engine.backends.placement import SMALL_TEAM
from neurocoord_jax.engine.backends.xla import XlaBackend
from neurocoord_jax.engine.batching import Batch
from neurocoord_jax.engine.limits import USUAL_RTOL
from neurocoord_jax.engine.plan import Plan, may_try_stiff, without_settings
from neurocoord_jax.engine.progress import Outcome
from neurocoord_jax.learning.gradients import EARLY_ESCAPE, descent_plan
from neurocoord_jax.learning.parameters import Space, with_varied
from neurocoord_jax.problem.cube import NOISE, random_parts
from neurocoord_jax.problem.scenario import Instance, Scenario, sample
from neurocoord_jax.system.metrics import Status

_EARLY_RUNS = 200
"""About those of one step, early in a search. That of a large team rarely gets to take more."""
_PATIENCE = 4
"""A quick run may take this many times the steps of one that is differentiated."""


class Stopwatch:
    """Seconds of work, which leave out compilation."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.origin = clock, clock()

    @property
    def seconds(self) -> float:
        return self.clock() - self.origin

    def set(self, seconds: float) -> None:
        self.origin = self.clock() - seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        seconds = self.seconds
        yield
        self.set(seconds)


def draws_nothing(scenario: Scenario) -> bool:
    """Whether the instances differ only in the seed of their noise."""
    return all(part.key == NOISE for part in random_parts(scenario.template))


def quick_plan(scenario: Scenario, space: Space, patient: bool = False) -> Plan:
    """A plan that solves each run once, and stops early in an escape.

    Unless the scenario asks for an unchecked solve, a run that seems to grow is still followed past its end.
    """
    plan, rough = Plan.make(scenario.template, space.controller), descent_plan(scenario, space.controller)
    changes: dict[str, float | Array] = {"escape_ratio": EARLY_ESCAPE}
    if not patient:
        changes["patience"] = min(plan.max_steps, _PATIENCE * rough.max_steps)
    if plan.checked:
        changes |= {"accuracy": np.inf, "solves": 1, "rtol": USUAL_RTOL, "max_dt": rough.limits.max_dt}
    arrays = {name: jnp.asarray(np.asarray(value, getattr(plan.limits, name).dtype)) for name, value in changes.items()}
    return dataclasses.replace(plan, limits=plan.limits._replace(**arrays))


@quick_filter_jit
def _runs(
    template: Instance, relative_start: bool, key: PRNGKeyArray, numbers: Array, varied: dict[str, Array]
) -> tuple[Instance, dict[str, Array]]:
    return jax.vmap(with_varied)(sample(template, relative_start, key, numbers), varied)


class _XlaBatch(Batch):
    """A kernel holds a network's weights as constants, and would compile again for each change of them."""

    def _fastest(self, *job: Any) -> tuple[Backend, Choice]:
        return XlaBackend(*job), Choice("xla")


class Trials:
    """Runs points of a `space` on the instances of the stream `key`, about `count` runs at a time.

    Attributes:
        scenario: The space's, with the method that its runs turned out to need.
        runs: How many there have been.
        run_seconds: What each of the last ones took.
    """

    def __init__(self, space: Space, key: PRNGKeyArray, count: int, stopwatch: Stopwatch) -> None:
        self.space, self.key, self.count, self.stopwatch = space, key, count, stopwatch
        self.runs, self.run_seconds, self._template = 0, 0.0, without_settings(space.scenario.template)
        self._queue(np.zeros((1, space.size)), np.zeros(1, int), np.zeros(1, int))
        self._compile(space.scenario)

    def _compile(self, scenario: Scenario, patient: bool = False) -> None:
        with self.stopwatch.paused():
            self.scenario, self._plan = scenario, quick_plan(scenario, self.space, patient)
            large = self._plan.followers > SMALL_TEAM and platform() == "cpu"
            self._batch = Batch(self._plan, self._source, min(self.count, _EARLY_RUNS) if large else self.count)

    def _queue(self, points: np.ndarray, which: np.ndarray, numbers: np.ndarray) -> None:
        self._varied = jax.tree.map(lambda *x: np.stack(x), *map(self.space.varied, points))
        self._which, self._numbers = which, numbers.astype(np.uint32)

    def _source(self, places: np.ndarray) -> tuple[Instance, dict[str, Array]]:
        places = places % len(self._numbers)
        varied = {name: rows[self._which[places]] for name, rows in self._varied.items()}
        return _runs(self._template, self.space.scenario.relative_start, self.key, self._numbers[places], varied)

    def _batch_for(self, point: np.ndarray) -> Batch:
        if not point[self.space.weights].any():
            return self._batch
        with self.stopwatch.paused():
            network = self.space.network_at(point)
            assert network is not None
            plan = eqx.tree_at(lambda plan: plan.controller.network, self._plan, network.prepared())
            return _XlaBatch(plan, self._source, self.count // 8)

    def run(
        self,
        points: Float[np.ndarray, "points coordinates"],
        which: Int[np.ndarray, " runs"],
        numbers: Int[np.ndarray, " runs"],
    ) -> Outcome:
        """The outcomes of `points[which]` on the instances with these `numbers`."""
        networks = [point[self.space.weights].tobytes() for point in points]
        first_alike = np.array([networks.index(network) for network in networks])[which]
        outcomes, places, began = [], [], self.stopwatch.seconds
        for first in np.unique(first_alike):
            rows = np.flatnonzero(first_alike == first)
            self._queue(points, which[rows], numbers[rows])
            outcomes.append(self._batch_for(points[first]).run(range(len(rows)))[0])
            places.append(rows)
        self.runs, self.run_seconds = self.runs + len(numbers), (self.stopwatch.seconds - began) / len(numbers)
        order = np.argsort(np.concatenate(places))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *outcomes)

    def of_start(self, numbers: np.ndarray) -> Outcome:
        return self.run(np.zeros((1, self.space.size)), np.zeros(len(numbers), int), numbers)

    def settle_method(self, numbers: np.ndarray) -> Outcome:
        """`of_start`. If many of these runs get stuck, all runs get more steps, and a stiff method if they may.

        Our own models are not stiff, and that method would take them far longer.
        """
        found = self.of_start(numbers)
        if np.mean(found.status == Status.unresolved) < 0.1:
            return found
        scenario = self.scenario
        if may_try_stiff(scenario.template, self.space.controller) and not self._plan.survey.known:
            scenario = scenario.replace(solver=dataclasses.replace(scenario.solver, method="implicit"))
        self._compile(scenario, patient=True)
        return self.of_start(numbers)
