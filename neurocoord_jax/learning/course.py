"""What a tuning may spend, and where it stands."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.learning.multipliers import Multipliers
from neurocoord_jax.learning.parameters import Point
from neurocoord_jax.learning.pool import Pool, Screen
from neurocoord_jax.problem.values import check

METHODS = ("auto", "population", "gradient")
_USUAL_STEPS, _MOST_STEPS = 250, 1_000_000


@dataclasses.dataclass(frozen=True)
class Budget:
    """How much a tuning may spend, and on what. See `tune`."""

    steps: int | None = None
    seconds: float | None = None
    batch: int = 256
    learning_rate: float = 0.15
    method: str = "auto"

    def __post_init__(self) -> None:
        check("the learning rate", self.learning_rate, positive=True)
        if self.seconds is not None:
            check("seconds", self.seconds, positive=True)
        if not 1 <= self.most_steps <= _MOST_STEPS or not 2 <= self.batch <= 65_536:
            given = f"{self.most_steps} and {self.batch}"
            raise InputError(f"tuning needs 1 to 1,000,000 steps and a batch of 2 to 65,536, got {given}")
        if self.method not in METHODS:
            raise unknown("method", self.method, METHODS)

    @property
    def most_steps(self) -> int:
        if self.steps is not None:
            return self.steps
        return _USUAL_STEPS if self.seconds is None else _MOST_STEPS


class Finding(NamedTuple):
    """How one search ended. The fields are those of `State`."""

    best: Point
    trade: Point
    multipliers: Multipliers
    converged: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    """All that a checkpoint keeps."""

    champion: Finding
    """The best of the searches that have ended."""
    centre: Point
    """Where this search started."""
    best: Point
    """The winner of the last review."""
    point: Point
    """The population's mean, or where Adam stands."""
    recent: Point
    """A running average of that."""
    trade: Point
    """A move that raises the loss by a few percent. Near the optimum, it buys room within the limits."""
    screen: Screen
    multipliers: Multipliers
    recent_excess: np.ndarray
    pool: Pool
    told: np.ndarray
    adam: Any
    history: dict[str, np.ndarray]
    count: int
    """Instances for each point of a step."""
    rate: float
    reach: Point
    """Adam's step along each coordinate, in units of the `rate`. It is short where the population had narrowed."""
    descending: bool = False
    stalls: float = 0.0
    converged: bool = False
    ended: bool = False
    probed: int = 0
    seconds: float = 0.0
    searches: int = 0
    """How many have ended."""
    fruitless: int = 0
    """How many of those, in a row, found nothing better."""
    began: float = 0.0
    """The seconds at which this search started."""

    @property
    def finding(self) -> Finding:
        return Finding(self.best, self.trade, self.multipliers, self.converged)
