"""What tuning minimises, and how it ranks an escape."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem.values import check, check_returns
from neurocoord_jax.simulation.sweep import Sweep
from neurocoord_jax.system.metrics import Metrics

TERMS = ("error_integral", "control_energy", "peak_input", "final_error", "chattering", "separation")
ESCAPE_WEIGHT = 320
"""An escape weighs as much as this many ordinary instances."""
CAP_WEIGHT = 50
"""And an instance over the cap on the input as much as this many, so that about 2% stay over it."""
_FLOOR = 1e-3
"""Added under each logarithm, so that a metric of 0 has a finite loss."""


class Objective(eqx.Module):
    """The loss of one instance, and how the losses of many combine.

    Args:
        loss: Weights on the logarithms of metrics, which makes their units irrelevant (`separation` rewards
            `least_distance`), or your own JAX function of one run's `Metrics`.
        tail: The share of the instances, the worst ones, that count: 1 for the mean, or 0.1 for the CVaR at 90%.
        max_input: A cap on the peak input. Exceeding it adds a steep penalty.
    """

    weights: dict[str, float]
    max_input: float | None
    function: Callable[[Metrics], Array] | None = eqx.field(static=True)
    tail: float = eqx.field(static=True)

    def __init__(
        self,
        loss: Mapping[str, float] | Callable[[Metrics], Array] | None = None,
        tail: float = 1.0,
        max_input: float | None = None,
    ) -> None:
        given: Any = {"error_integral": 1.0, "peak_input": 0.34} if loss is None else loss
        self.function, self.weights = given if callable(given) else None, {}
        for name, weight in () if callable(given) else given.items():
            if name not in TERMS:
                raise unknown("loss term", name, TERMS)
            if not isinstance(weight, int | float):
                raise InputError(f"the weight of {name} must be a number, got {weight!r}")
            check(f"the weight of {name}", weight, positive=True)
            self.weights[name] = float(weight)
        if not given:
            raise InputError("the loss needs at least one term")
        if not 0 < tail <= 1:
            raise InputError(f"the tail must be a share in (0, 1], got {tail}")
        if max_input is not None:
            check("max_input", max_input, positive=True)
        self.tail, self.max_input = tail, None if max_input is None else float(max_input)

    def __call__(self, metrics: Metrics) -> Array:
        total = jnp.zeros(())
        if self.function is not None:
            check_returns("the loss", [()], self.function, metrics)
            total += self.function(metrics)
        for name, weight in self.weights.items():
            value = metrics.least_distance if name == "separation" else getattr(metrics, name)
            if value is None:
                raise InputError(f"the loss term {name} is not measured in this scenario")
            total += (-weight if name == "separation" else weight) * jnp.log(jnp.minimum(value, 1e30) + _FLOOR)
        if self.max_input is not None:
            total += CAP_WEIGHT * jax.nn.relu(jnp.log((metrics.peak_input + _FLOOR) / self.max_input))
        return total

    def counted(self, losses: np.ndarray) -> np.ndarray:
        """The places of the instances in the tail. NaN, the loss of a run that is not bounded, is the worst."""
        return np.argsort(losses, kind="stable")[-max(1, round(self.tail * len(losses))) :]

    def losses(self, result: Sweep) -> np.ndarray:
        return np.where(result.bounded, jax.vmap(self)(result.metrics), np.nan)

    def scores(self, results: Sequence[Sweep]) -> list[float]:
        """One number for each sweep of the same instances. Any other run costs more than a bounded one."""
        losses = np.array([self.losses(result) for result in results], np.float64)
        finite = losses[np.isfinite(losses)]
        spread = np.subtract(*np.quantile(finite, [0.75, 0.25])) if finite.size else 1.0
        escape = np.max(finite, initial=0) + ESCAPE_WEIGHT * max(spread, 1e-6)
        return [float(np.where(np.isfinite(each), each, escape)[self.counted(each)].mean()) for each in losses]
