"""The course of a tuning: steps of a population and then of Adam, with a review after every few.

A search is local. If it converges well within a budget of seconds, further ones start afresh, and the best wins.
"""

import dataclasses
import time
from collections.abc import Callable

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.checkpoints import NO_CHECKPOINT, Checkpoint
from neurocoord_jax.learning.course import Budget, Finding, State
from neurocoord_jax.learning.criteria import FAILURE_UNIT, share_between
from neurocoord_jax.learning.evidence import Evidence, Sampler
from neurocoord_jax.learning.goal import Goal
from neurocoord_jax.learning.multipliers import Multipliers
from neurocoord_jax.learning.optimisers import Gradients, Population
from neurocoord_jax.learning.parameters import Point, Space
from neurocoord_jax.learning.pool import Pool, Screen
from neurocoord_jax.learning.trials import Stopwatch, Trials, draws_nothing
from neurocoord_jax.simulation.sweep import OnProgress

_FEW = 8
"""Up to this many coordinates, a generation costs no more than a gradient, and needs no reverse pass compiled."""
_ROUND = 6
"""Steps between reviews."""
_TOLERANCE = 0.005
"""A round that gains less than this share has stalled."""
_LEAST_APPROACH = 0.02
"""So has one that comes less than this share of the way to the limits that it breaks."""
_STALLS = 3
_HAND_OVER_STALLS, _HAND_OVER_SHARE = 1.5, 0.5
"""The population gives way to gradients after this many stalls, or this share of the budget."""
_PULL = 1e-4
"""Towards the start, so that a parameter that does not matter stays near it."""
_TRADE, _LONGEST_TRADE = 0.04, 0.4
_LANDING_STRIDES = (-1, 0, 1, 3)
_LANDING_SHARE = 0.12
"""Of the time, at most."""
_LEAST_COUNT = 16
_LEAST_STEPS = 120
"""Steps grow until this many would use up the time. A narrow valley along a limit takes many, however exact each is."""
_FRUITLESS = 4
"""Tuning ends once this many further searches in a row have found nothing better."""
_ADAM = optax.scale_by_adam(b1=0.7, b2=0.95)


def _directions(space: Space, method: str) -> tuple[np.ndarray, bool]:
    """What the population spans, and whether gradients follow it."""
    if method == "population" and space.network is not None:
        raise InputError("a network has too many weights for a population: choose another method")
    if method == "population" or (method == "auto" and space.size <= _FEW):
        return np.eye(space.size), False
    return space.shared_directions()[: 0 if method == "gradient" else None], True


def _stride(direction: Point, gain: float) -> Point:
    """The move along `direction` that raises the loss by `_TRADE`, given that all of it would by `gain`."""
    return direction * min(_TRADE / (gain or 1), _LONGEST_TRADE / (np.max(abs(direction)) or 1))


class Optimisation:
    """Moves a point of the `space` towards the `goal`, on instances of the stream `key`. Call `run`."""

    def __init__(
        self,
        space: Space,
        goal: Goal,
        key: PRNGKeyArray,
        budget: Budget,
        checkpoint: Checkpoint = NO_CHECKPOINT,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.space, self.budget, self.checkpoint = space, budget, checkpoint
        self.directions, self.descends = _directions(space, budget.method)
        self.done, restored = checkpoint.restore(self._first_state())
        state = self.state = jax.tree.map(lambda x: np.array(x) if np.ndim(x) else np.asarray(x).item(), restored)
        self.seed, self.stopwatch = jax.random.key_data(key).tolist(), Stopwatch(clock)
        self.trials = Trials(space, key, 16 if draws_nothing(space.scenario) else 8 * budget.batch, self.stopwatch)
        probe = (state.probed, np.inf) if self.done else (4 * budget.batch, 0.03 * (budget.seconds or np.inf))
        self.sampler = Sampler(self.trials, goal, *probe)
        if self.done:
            self.stopwatch.set(state.seconds)
        else:
            limits = 1 + len(self.sampler.criteria.bounds)
            state.multipliers, state.recent_excess = Multipliers.start(limits), np.zeros(limits)
            state.pool, state.probed = self.sampler.first_pool, self.sampler.probed
        with self.stopwatch.paused():
            self.population = self._population()
            self._adam = jax.jit(_ADAM.update)
            self._adam(state.point, state.adam)
        self.gradients: Gradients | None = None
        self._step_seconds = 1e-9

    def _population(self) -> Population | None:
        state = self.state
        if state.descending:
            return None
        return Population(self.space, state.centre, self.directions, [*self.seed, state.searches], state.told)

    def _first_state(self) -> State:
        zero, batch = np.zeros(self.space.size), self.budget.batch
        history = {"median_loss": np.zeros(0), "bounded_share": np.zeros(0)}
        history |= {name: np.zeros((0, *value.shape)) for name, value in self.space.values(zero).items()}
        return State(
            champion=Finding(zero, zero, Multipliers.start(0), False),
            centre=zero,
            best=zero,
            point=zero,
            recent=zero,
            trade=zero,
            screen=Screen(zero),
            multipliers=Multipliers.start(0),
            recent_excess=np.zeros(0),
            pool=Pool(np.zeros(0)),
            told=np.zeros(0),
            adam=_ADAM.init(zero),
            history=history,
            count=min(batch, _LEAST_COUNT) if jax.default_backend() == "cpu" else batch,
            reach=np.ones(self.space.size),
            rate=self.budget.learning_rate,
            descending=not len(self.directions),
        )

    @property
    def spent(self) -> float:
        """The share of the budget that was left when this search started."""
        seconds, began = self.budget.seconds or np.inf, self.state.began
        return max(self.done / self.budget.most_steps, (self.stopwatch.seconds - began) / (seconds - began))

    def _time_left(self, share: float = 1) -> float:
        return share * (self.budget.seconds or np.inf) - self.stopwatch.seconds

    def run(self, progress: OnProgress | None = None) -> State:
        """Step until the search converges or the budget ends. The result is the state's `best`."""
        state, report = self.state, progress or (lambda count: None)
        report(self.done)
        while not state.ended:
            rng, began = np.random.default_rng([*self.seed, self.done]), self.stopwatch.seconds
            step = self._descend if state.descending else self._breed
            step(rng)
            state.recent = state.recent + (state.point - state.recent) / 3
            self.done += 1
            self._step_seconds = self.stopwatch.seconds - began
            self._resize(1)
            last = self.done == self.budget.most_steps or self._time_left(1 - _LANDING_SHARE) < 2 * self._step_seconds
            if last or self.done % _ROUND == 0:
                self._review(rng)
            if last or state.converged:
                self._crown(rng)
                last = last or not self._worth_another_search()
                if last:
                    state.best, state.trade, state.multipliers, state.converged = state.champion
                    self._land(rng)
                else:
                    state = self._start_afresh()
            state.seconds, state.ended = self.stopwatch.seconds, last
            self.checkpoint.store(self.done, state)
            report(1)
        return state

    def _pull(self, points: np.ndarray) -> np.ndarray:
        return _PULL * np.sum([np.mean(points[:, where] ** 2, axis=1) for where in self.space.slices.values()], axis=0)

    def _noise(self, evidence: Evidence, which: np.ndarray) -> float:
        """The standard error of the merits of these points, relative to each other."""
        if len(evidence.numbers) < 2:
            return 0.0
        halves = (evidence.criteria.estimate(evidence.sample.half(k)) for k in (0, 1))
        gaps = np.subtract(*map(self.state.multipliers.merit, halves)) / 2
        return float(np.std(gaps[which], ddof=1))

    def _pool_suffices(self) -> bool:
        """Whether the pool is large enough to show a share of failures as small as the one allowed."""
        wanted = (10 if self.state.multipliers.values[0] > 0 else 3) / self.sampler.criteria.failures
        return self.sampler.deterministic or len(self.state.pool) >= wanted

    def _gather(self, points: np.ndarray, count: int, new: int, rng: np.random.Generator) -> Evidence:
        """Evidence on the points. At least `new` instances join the pool meanwhile."""
        state, allowed = self.state, self.sampler.criteria.failures
        rare = state.multipliers.values[0] > 0 and state.recent_excess[0] < FAILURE_UNIT
        if not self._pool_suffices() and (rare or state.stalls):
            new = int(np.clip(0.5 / allowed, new, 4 * new))
        screener = np.clip(state.point + state.screen.offset, self.space.low, self.space.high)
        evidence = self.sampler.gather(state.pool, points, count, rng, (screener, new))
        state.screen.adjust(evidence.screened_failures, new, allowed)
        return evidence

    def _resize(self, factor: float) -> None:
        """Take `factor` times the instances, as far as the batch and the time allow."""
        most = np.inf if self.budget.seconds is None else self.budget.seconds / _LEAST_STEPS / self._step_seconds
        wanted = int(self.state.count * min(factor, most))
        self.state.count = min(self.budget.batch, max(_LEAST_COUNT, wanted))

    def _note(self, evidence: Evidence, point: Point, k: int, excess: np.ndarray) -> None:
        """Update the multipliers by the `excess`, and add the evidence's point `k` to the history."""
        state, sample = self.state, evidence.sample
        state.multipliers.update(excess)
        state.recent_excess = state.recent_excess + (excess - state.recent_excess) / 3
        losses, weights = (x[sample.bounded[k]] for x in (sample.readings[k, :, 0], sample.weights))
        median = share_between(losses, weights, 0.499, 0.501) @ losses if len(losses) else np.nan
        row = {"median_loss": median, "bounded_share": min(1, weights.sum()), **self.space.values(point)}
        state.history = {name: np.concatenate([state.history[name], [value]]) for name, value in row.items()}

    def _breed(self, rng: np.random.Generator) -> None:
        """One generation."""
        state, population = self.state, self.population
        assert population is not None
        points = population.ask()
        evidence = self._gather(points, state.count, len(points) * state.count // 3, rng)
        merits = state.multipliers.merit(evidence.estimate) + self._pull(points)
        population.tell(merits)
        state.told, state.point = np.vstack([*state.told, merits]), population.mean
        better = np.argsort(merits)[: len(points) // 2]
        if self._noise(evidence, better) > max(np.ptp(merits[better]) / 3, _TOLERANCE / 5):
            self._resize(1.5)
        losses, failing = evidence.estimate.loss - evidence.estimate.loss.mean(), evidence.estimate.excess[:, 0]
        state.trade = state.trade + (_stride(losses @ points, losses @ losses) - state.trade) / 3
        if np.ptp(failing):
            state.screen.turn((failing - failing.mean()) @ points)
        self._note(evidence, points[better[0]], better[0], evidence.estimate.excess[better].mean(axis=0))

    def _descend(self, rng: np.random.Generator) -> None:
        """One step of Adam."""
        state, x = self.state, self.state.point
        evidence = self._gather(x[None], 2 * state.count, state.count, rng)
        self.gradients = self.gradients or Gradients(self.trials, self.budget.batch, evidence.steps)
        excess = evidence.estimate.excess[0]
        terms = self.gradients.at(x, evidence, state.multipliers.prices(excess), state.count, rng)
        state.screen.turn(terms.failures)
        state.trade = state.trade + (_stride(terms.loss, terms.loss @ terms.loss) - state.trade) / 3
        gradient = terms.loss + terms.limits + terms.failures
        for where in self.space.slices.values():
            gradient[where] += 2 * _PULL * x[where] / x[where].size
        direction, state.adam = self._adam(gradient, state.adam)
        rate = state.rate * np.clip(2.5 * (1 - self.spent), 0.1, 1)
        state.point = np.clip(x - rate * state.reach * np.asarray(direction), self.space.low, self.space.high)
        self._note(evidence, x, 0, excess)

    def _review(self, rng: np.random.Generator) -> None:
        """Keep the best of the old winner and the new points, and judge whether the search still gains."""
        state = self.state
        points = np.stack([state.best, state.recent, state.point])
        evidence = self.sampler.gather(state.pool, points, 2 * state.count, rng)
        estimate, merits = evidence.estimate, state.multipliers.merit(evidence.estimate)
        winner = int(np.argmin(state.multipliers.exact_merit(estimate) + self._pull(points)))
        # The pool shows rare failures only roughly, and a gain within that error may not be one.
        pool_error = state.multipliers.values[0] * estimate.margin[0]
        tolerance = _TOLERANCE + pool_error + self._noise(evidence, np.array([0, winner]))
        tolerance += _LEAST_APPROACH * state.multipliers.cost_of_shortfall(estimate.excess[winner])
        gain = merits[0] - merits[winner]
        state.best = points[winner]
        # A search that is still far from the winner may yet find a better point.
        arrived = merits[1:].min() - merits[winner] < tolerance
        state.stalls = 0.0 if gain > tolerance else state.stalls + (1 if arrived else 0.5)
        if state.descending and state.stalls:
            state.rate /= 2
            self._resize(2)
        elif state.descending:
            state.rate = min(self.budget.learning_rate, 1.5 * state.rate)
        elif self.descends and (state.stalls >= _HAND_OVER_STALLS or self.spent > _HAND_OVER_SHARE):
            self._hand_over()
        if state.stalls >= _STALLS and self._pool_suffices():
            broken = np.minimum(estimate.excess[winner], state.recent_excess) > np.maximum(estimate.margin, _TOLERANCE)
            state.converged = not state.multipliers.stiffen(broken)
            state.stalls -= 1

    def _hand_over(self) -> None:
        state = self.state
        assert self.population is not None
        spread = self.population.spread
        state.reach = np.where(spread > 0, np.clip(2 * spread, 0.25, 2), 1)
        state.descending, state.point, state.recent, state.stalls = True, state.best, state.best, 0.0
        self._resize(1 / 4)

    def _crown(self, rng: np.random.Generator) -> None:
        """Hold the search that has just ended against the champion."""
        state = self.state
        state.searches += 1
        if state.searches == 1:
            state.champion = state.finding
            return
        rivals = (state.champion, state.finding)
        count = int(np.clip(self._time_left() / self.trials.run_seconds / 6, state.count, 2 * self.budget.batch))
        estimate = self.sampler.gather(state.pool, np.stack([each.best for each in rivals]), count, rng).estimate
        # A limit costs each what it did in the search where it was the dearer.
        old, new = np.max([each.multipliers.exact_merit(estimate) for each in rivals], axis=0)
        state.fruitless = 0 if new < old - _TOLERANCE else state.fruitless + 1
        if new < old:
            state.champion = state.finding

    def _worth_another_search(self) -> bool:
        """Only a population differs from one search to the next. It needs about half of an earlier one's time."""
        state = self.state
        if self.budget.seconds is None or not len(self.directions) or state.fruitless >= _FRUITLESS:
            return False
        return self._time_left(1 - _LANDING_SHARE) > self.stopwatch.seconds / state.searches / 2

    def _start_afresh(self) -> State:
        """In turn from the start, which may lead to another valley, and from the champion, further along its own."""
        old = self.state
        centre = np.zeros(self.space.size) if old.searches % 2 else old.champion.best
        kept = ("champion", "screen", "pool", "history", "probed", "searches", "fruitless")
        self.state = dataclasses.replace(
            self._first_state(),
            **{name: getattr(old, name) for name in kept},
            centre=centre,
            best=centre,
            point=centre,
            recent=centre,
            multipliers=Multipliers.start(len(old.recent_excess)),
            recent_excess=0 * old.recent_excess,
            began=self.stopwatch.seconds,
        )
        self.population = self._population()
        return self.state

    def _land(self, rng: np.random.Generator) -> None:
        """Move the winner along the line that trades the loss for the limits, to where a large sample shows best."""
        state, space = self.state, self.space
        tried = np.clip(state.best + np.outer(_LANDING_STRIDES, state.trade), space.low, space.high)
        affordable = self._time_left() / self.trials.run_seconds / (len(tried) + 1)
        if affordable < state.count:
            return
        evidence = self.sampler.gather(state.pool, tried, int(min(affordable, 8 * self.budget.batch)), rng)
        strides = np.linspace(_LANDING_STRIDES[0], _LANDING_STRIDES[-1], 81)
        between = np.transpose([np.interp(strides, _LANDING_STRIDES, row) for row in np.eye(len(tried))])
        found = evidence.estimate
        merits = state.multipliers.exact_merit(found._replace(loss=between @ found.loss, excess=between @ found.excess))
        state.best = between[np.argmin(merits + _PULL * abs(strides))] @ tried
