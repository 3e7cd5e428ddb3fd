"""The two ways to move: a population (CMA-ES, from `cma`), and Adam on gradients through the runs."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from neurocoord_jax.engine.plan import without_settings
from neurocoord_jax.learning.criteria import FAILURE_UNIT, Combination
from neurocoord_jax.learning.evidence import Evidence
from neurocoord_jax.learning.gradients import descent, descent_plan, run_parts
from neurocoord_jax.learning.parameters import Point, Space
from neurocoord_jax.learning.pool import systematic_draw
from neurocoord_jax.learning.trials import Trials

_FIRST_SPREAD = 1.5
_CPU_PART = 16
_FAILURE_SLOPE = 3
"""A guess of the e-folds by which failures change in one unit of the coordinates. The multiplier corrects it."""


class Population:
    """CMA-ES from a `centre`, along some `directions`. Its state follows from the merits that it has been `told`."""

    def __init__(self, space: Space, centre: Point, directions: np.ndarray, seed: list[int], told: np.ndarray) -> None:
        with warnings.catch_warnings(action="ignore"):
            import cma

        self.centre = centre
        # `cma` needs two coordinates.
        self.directions = np.vstack([directions, np.zeros((max(0, 2 - len(directions)), space.size))])
        low = np.array([max((space.low - centre)[row > 0], default=-3) for row in self.directions])
        high = np.array([min((space.high - centre)[row > 0], default=3) for row in self.directions])
        rng = np.random.default_rng(seed)
        options = {
            "bounds": [np.minimum(low, 0), np.maximum(high, 1e-9)],
            "CMA_stds": np.clip((high - low) / 3, 1e-9, _FIRST_SPREAD),
            "randn": lambda *shape: rng.standard_normal(shape),
            "seed": np.nan,
            "verbose": -9,
        }
        self._strategy = cma.CMAEvolutionStrategy(np.zeros(len(low)), 1.0, options)
        for merits in told:
            self.ask()
            self.tell(merits)

    @property
    def mean(self) -> Point:
        return self.centre + self._strategy.result.xfavorite @ self.directions

    @property
    def spread(self) -> Point:
        """The deviation of the population along each coordinate, and 0 outside its span."""
        return self._strategy.stds @ self.directions

    def ask(self) -> Float[np.ndarray, "population coordinates"]:
        self._asked = self._strategy.ask()
        return self.centre + np.array(self._asked) @ self.directions

    def tell(self, merits: np.ndarray) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._strategy.tell(self._asked, merits.tolist())


class Terms(NamedTuple):
    """The parts of the Lagrangian's gradient."""

    loss: Point
    """With that of the limit which the start sets, if there is one."""
    limits: Point
    failures: Point


class Gradients:
    """Gradients of the Lagrangian, from the runs that bear on each of its terms."""

    def __init__(self, trials: Trials, batch: int, steps: np.ndarray) -> None:
        """`steps` are those of some typical runs, which set the length of the tape."""
        self.trials, self.space, self._compiled = trials, trials.space, False
        self.part = min(batch, _CPU_PART) if jax.default_backend() == "cpu" else batch
        samples = 0 if trials.scenario.template.hardware is None else trials.scenario.template.hardware.most_samples
        room = 2 ** int(np.ceil(np.log2(max(1, 3 * (np.median(steps) - samples)))))
        self.plan = descent_plan(trials.scenario, self.space.controller, room)

    def _mean(self, x: Point, numbers: np.ndarray, loss: Combination) -> Point:
        """The mean gradient of the loss on these instances, which are a whole number of parts."""
        space, trials = self.space, self.trials
        varied, network = space.varied(x), space.network_at(x)

        def of_part(part: np.ndarray) -> Any:
            instances = without_settings(trials.scenario.sample(trials.key, part))
            return descent(self.plan, varied, network, instances, loss, bool(loss.of_final_error))[2]

        parts = list(numbers.reshape(-1, self.part))
        if not self._compiled:
            with trials.stopwatch.paused():
                self._compiled = bool(jax.block_until_ready(of_part(parts[0])))
        trials.runs += len(numbers)
        return np.mean([space.gradient(x, *found) for found in run_parts(of_part, parts, self.plan, False)], axis=0)

    def _weighted(
        self, x: Point, evidence: Evidence, count: int, rng: np.random.Generator, weights: np.ndarray, loss: Combination
    ) -> Point:
        """The weighted sum of the instances' gradients, from up to about `count` that are drawn by their weights."""
        if weights.sum() <= 0:
            return np.zeros(self.space.size)
        effective = weights.sum() ** 2 / np.sum(weights**2)
        size = self.part * max(1, round(min(count, effective) / self.part))
        drawn = np.resize(systematic_draw(size * weights / weights.sum(), rng), size)
        return weights.sum() * self._mean(x, evidence.numbers[rng.permutation(drawn)], loss)

    def at(self, x: Point, evidence: Evidence, prices: np.ndarray, count: int, rng: np.random.Generator) -> Terms:
        """The gradient at the point that the `evidence` is of, given the `prices` of the limits."""
        criteria, bounded, weights = evidence.criteria, evidence.sample.bounded[0], evidence.sample.weights
        influence = evidence.estimate.influence[0] * bounded[:, None]
        weighted = functools.partial(self._weighted, x, evidence, count, rng)
        columns = np.eye(len(prices))
        of_loss, total = columns[0].copy(), np.zeros(self.space.size)
        for j, bound in enumerate(criteria.bounds, 1):
            if bound.level is None and criteria.objective.tail == 1:
                # A mean over all instances shares the loss's runs.
                of_loss[j] = prices[j] * influence[:, j].sum() / max(influence[:, 0].sum(), 1e-30)
            else:
                total += weighted(prices[j] * influence[:, j], Combination(criteria, columns[j], 0.0))
        failing = weights * ~bounded
        slope = prices[0] * FAILURE_UNIT * _FAILURE_SLOPE / (failing.sum() + criteria.failures)
        return Terms(
            loss=weighted(influence[:, 0], Combination(criteria, of_loss, 0.0)),
            limits=total,
            failures=weighted(slope * failing, Combination(criteria, 0 * of_loss, 1.0)),
        )
