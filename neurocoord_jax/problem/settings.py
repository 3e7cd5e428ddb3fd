"""How a problem is to be integrated."""

import dataclasses
from typing import Any

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.values import check


@dataclasses.dataclass(frozen=True)
class SolverSettings:
    """Settings of a run. Changing one compiles anew.

    Attributes:
        method: `"implicit-feedback"`, or a stock diffrax solver or its name, such as `"Tsit5"`.
        rtol, atol: The relative and absolute error allowed in one step.
        dt: A fixed step, in place of error control.
        max_dt: The longest step that error control may take.
        max_steps: A run that has tried this many steps ends as `step_limit`.
        escape: A run has `diverged` once a follower moves this fast relative to the leader (for
            first-order agents, once it is this far from its place).
        settling_band: The error has settled once it stays below this share of its largest value at
            the start or at a change of formation, or of 1 if that is more.
    """

    method: Any = "implicit-feedback"
    rtol: float = 3e-3
    atol: float = 1e-4
    dt: float | None = None
    max_dt: float = 1.0
    max_steps: int = 100_000
    escape: float = 1e6
    settling_band: float = 0.05
    accuracy: float = 0.01

    def __post_init__(self) -> None:
        for name in ("rtol", "atol", "dt", "max_dt", "max_steps", "escape", "settling_band"):
            if getattr(self, name) is not None:
                check(f"solver.{name}", getattr(self, name), positive=True)
        for name, most in {"max_steps": 10**8, "escape": 1e8, "settling_band": 1, "rtol": 1}.items():
            if getattr(self, name) > most:
                raise InputError(f"solver.{name} must be at most {most:g}, got {getattr(self, name):g}")
