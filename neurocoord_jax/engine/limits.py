"""The numbers that steer a solve, from the settings that a user gave and the defaults for the rest."""

import enum
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.solvers.tolerance import FLOOR
from neurocoord_jax.system import growth
from neurocoord_jax.system.metrics import Status
from neurocoord_jax.system.survey import Survey

TIGHTENING = 0.1
"""Each solve of a run has this share of the last one's tolerance, and half its longest step."""
USUAL_RTOL = 3e-3
"""Of a solve that is not checked."""
_FIRST_RTOL = 3
"""The first solve's tolerance, in units of the accuracy. A step's error estimate is cautious."""
_LEAST_RTOL = {4: 1e-7, 8: 1e-9}
"""By the bytes of a number. With less, float32 rounds too much, and float64 takes too many steps."""
_TIME_SCALES = 40
"""In a run."""
_LEAST_STEPS, _LEAST_STEPS_IF_SHARP = 40, 1000
_MOST_STEPS = 100_000
_PATIENCE = 5_000
"""A first solve of a user's model that takes more steps than this is probably stiff."""


class Try(enum.Enum):
    """Which of a run's tries a plan is for. Only a run that is `unresolved` gets a further one."""

    ONLY = enum.auto()
    """No other can follow, as under a caller's transformation."""
    FIRST = enum.auto()
    PRECISE = enum.auto()
    """In float64, at tighter tolerances."""
    STIFF = enum.auto()
    """In float64, with the Newton stepper."""


_TAME_PATIENCE = {Try.PRECISE: 100_000, Try.STIFF: 5_000}
"""The most steps in a solve of a built-in loop whose every switch is solved for. Hardly any run that needs more ever
ends, and one would hold up a sweep for minutes."""


class Limits(NamedTuple):
    """The numbers that steer a solve. They are arrays, so a new value does not compile again."""

    duration: Float[Array, ""]
    accuracy: Float[Array, ""]
    rtol: Float[Array, ""]
    max_dt: Float[Array, ""]
    """These two are of the first solve."""
    solves: Int[Array, ""]
    """The most that a run gets."""
    atol: Float[Array, ""]
    floor: Float[Array, ""]
    dt: Float[Array, ""]
    """The fixed step, if there is one."""
    patience: Int[Array, ""]
    """After this many steps, a first solve gives way to another stepper."""
    most_patience: Int[Array, ""]
    """Later solves get more, up to this."""
    ramp_cost: Int[Array, ""]
    """What a step on a ramp takes from the patience, since a solve with many such steps is sliding along a switch."""
    may_hand_over: Int[Array, ""]
    """Whether a further try can follow, so that a solve which stalls should give up early."""
    out_of_steps: Int[Array, ""]
    """The status of a run that reaches the plan's `max_steps`."""
    escape: Float[Array, ""]
    escape_ratio: Float[Array, ""]
    settling_band: Float[Array, ""]

    @property
    def time_scale(self) -> Array:
        return self.duration / _TIME_SCALES


def _samples(instance: Instance) -> int:
    return instance.hardware.most_samples if instance.hardware else 0


def most_steps(instance: Instance, attempt: Try) -> int:
    """Of one solve. It sets the size of a gradient's tape, so the default takes only a few values."""
    settings = instance.solver
    if settings.max_steps:
        return settings.max_steps + _samples(instance)
    steps = _MOST_STEPS * (5 if attempt in (Try.PRECISE, Try.STIFF) else 1)
    # Tighter solves split each sample's period, and each longest step.
    splits = 16 if settings.checked else 1
    forced = splits * instance.duration / (settings.dt or settings.max_dt or np.inf)
    if forced > steps / 2:
        steps = 2 ** math.ceil(math.log2(min(2 * forced, 1e8)))
    return steps + splits * _samples(instance)


def limits_for(instance: Instance, found: Survey, attempt: Try, *, may_be_stiff: bool, may_jump: bool) -> Limits:
    """For one try of a model with this survey. `may_jump` is that of the law's compensator."""
    settings, duration, width = instance.solver, instance.duration, jnp.result_type(float).itemsize
    max_dt = settings.max_dt or duration / (_LEAST_STEPS_IF_SHARP if found.sharp else _LEAST_STEPS)
    rtol, solves = settings.rtol or USUAL_RTOL, 1
    precise_may_follow = attempt == Try.FIRST and width == 4
    stiff_is_likely = attempt == Try.FIRST and may_be_stiff and not found.known
    if settings.checked:
        skipped = 4 if attempt == Try.PRECISE else 0
        least = _LEAST_RTOL[width]
        rtol = max(_FIRST_RTOL * min(settings.accuracy, 0.03) * TIGHTENING**skipped, 10 * least)
        solves = 1 + int(math.log(least / rtol, TIGHTENING) + 1e-6)
        max_dt = (settings.max_dt or 2 * max_dt) / 2**skipped
    most_patience, forced = most_steps(instance, attempt), _samples(instance) + duration / max_dt
    tame = found.known and not (may_jump or _samples(instance) or settings.max_steps)
    if tame and attempt in _TAME_PATIENCE:
        most_patience = int(min(most_patience, 16 * forced + _TAME_PATIENCE[attempt]))
    patience = most_patience
    if stiff_is_likely:
        patience = int(min(patience, forced + _PATIENCE * max(1, 0.03 / rtol) ** (1 / 3)))
    reals = {
        "duration": duration,
        "accuracy": settings.accuracy,
        "rtol": rtol,
        "max_dt": max_dt,
        "atol": settings.atol or 0,
        "floor": 0 if settings.atol else FLOOR,
        "dt": settings.dt or 0,
        "escape": settings.escape or growth.OUT_OF_RANGE,
        "escape_ratio": np.inf if settings.escape else growth.ESCAPE_RATIO,
        "settling_band": settings.settling_band,
    }
    out_of_steps = Status.step_limit if settings.max_steps else Status.unresolved
    counts = {
        "solves": solves,
        "patience": patience,
        "most_patience": most_patience,
        "ramp_cost": 10 if stiff_is_likely else 0,
        "may_hand_over": precise_may_follow or stiff_is_likely,
        "out_of_steps": out_of_steps.value,
    }
    fields: dict[str, Any] = {name: np.float64(x) for name, x in reals.items()}
    return Limits(**fields, **{name: np.int32(x) for name, x in counts.items()})  # type: ignore[arg-type]
