"""The price of each limit, found by the method of multipliers (Hestenes, Powell and Rockafellar)."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from neurocoord_jax.learning.criteria import Estimate

_FIRST_STIFFNESS, _MOST_STIFFNESS = 10.0, 1e4
_RATE = 0.2
"""The share of the classical update that one step makes, since each excess is only an estimate."""
_LARGEST_EXCESS = 0.1
"""More counts as this much in an update, so that a start far outside a limit does not wind its multiplier up."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Multipliers:
    """The augmented Lagrangian `loss + Σ max(0, λ + ρ excess)² / 2ρ`, with the `values` λ and the `stiffness` ρ."""

    values: Float[np.ndarray, " limits"]
    stiffness: Float[np.ndarray, " limits"]
    recent: Float[np.ndarray, " limits"]
    """A running average of the values."""

    @classmethod
    def start(cls, count: int) -> "Multipliers":
        return cls(np.zeros(count), np.full(count, _FIRST_STIFFNESS), np.zeros(count))

    def prices(self, excess: np.ndarray) -> np.ndarray:
        """The Lagrangian's derivatives by the excesses."""
        return np.maximum(0, self.values + self.stiffness * excess)

    def merit(self, estimate: Estimate) -> np.ndarray:
        """The Lagrangian of each controller. It is smooth, which suits a search."""
        return estimate.loss + np.sum(self.prices(estimate.excess) ** 2 / (2 * self.stiffness), axis=1)

    def exact_merit(self, estimate: Estimate) -> np.ndarray:
        """The loss, with a penalty steep enough that breaking a limit never pays. It suits a choice."""
        slopes = 2 * np.maximum(self.values, self.recent) + self.stiffness / _FIRST_STIFFNESS
        return estimate.loss + np.maximum(estimate.excess, 0) @ slopes

    def cost_of_shortfall(self, excess: np.ndarray) -> float:
        """What the broken limits on metrics cost at their prices. Where one cannot be kept, it grows without end."""
        return float(self.prices(excess)[1:] @ np.maximum(excess[1:], 0))

    def update(self, excess: np.ndarray) -> None:
        change = _RATE * self.stiffness * np.clip(excess, -_LARGEST_EXCESS, _LARGEST_EXCESS)
        self.values = np.maximum(0, self.values + change)
        self.recent = self.recent + (self.values - self.recent) / 8

    def stiffen(self, broken: np.ndarray) -> bool:
        """Press harder on these limits. Returns whether any could be pressed harder."""
        pressed = broken & (self.stiffness < _MOST_STIFFNESS)
        self.stiffness = np.where(pressed, 4 * self.stiffness, self.stiffness)
        return bool(pressed.any())
