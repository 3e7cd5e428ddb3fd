"""What all runs of a job share: the controller, the stepper, and the numbers that steer a solve."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.team import check_law
from neurocoord_jax.problem.arrays import LAPACK_ABOVE
from neurocoord_jax.problem.graphs import SparseGraph
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.solvers.choice import named_stepper
from neurocoord_jax.solvers.contract import Stepper
from neurocoord_jax.solvers.newton import NewtonStepper
from neurocoord_jax.solvers.tolerance import FLOOR
from neurocoord_jax.system import growth
from neurocoord_jax.system.fingerprint import has_users_code, model_fingerprints
from neurocoord_jax.system.loop import ClosedLoop, State
from neurocoord_jax.system.metrics import Status
from neurocoord_jax.system.survey import Survey, survey

Recorder = Callable[[ClosedLoop, Array, State, Array], Any]
"""What to save, given the loop, the time since its epoch, the state and the input."""

TIGHTENING = 0.1
"""Each solve of a run has this share of the last one's tolerance, and half its longest step."""
USUAL_RTOL = 3e-3
"""Of a solve that is not checked."""
_FIRST_RTOL = 3
"""The first solve's tolerance, in units of the accuracy. A step's error estimate is cautious."""
_LEAST_RTOL = {4: 1e-7, 8: 1e-9}
"""By the bytes of a number. With less, float32 rounds too much, and float64 takes too many steps. A first
try in float32 stops one solve sooner, since float64 can take over."""
_TIME_SCALES = 40
"""In a run."""
_LEAST_STEPS, _LEAST_STEPS_IF_SHARP = 40, 1000
_MOST_STEPS = 100_000
_PATIENCE = 5_000
"""A first solve of a user's model that takes more steps than this is probably stiff."""
_MOST_UNKNOWNS = 300
"""For the Newton stepper, whose work grows with their cube."""


class Try(enum.Enum):
    """Which of a run's tries a plan is for. Only a run that is `unresolved` gets a further one."""

    ONLY = enum.auto()
    """No other can follow, as under a caller's transformation."""
    FIRST = enum.auto()
    PRECISE = enum.auto()
    """In float64, at tighter tolerances."""
    STIFF = enum.auto()
    """In float64, with the Newton stepper."""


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


def check_job(instance: Instance, controller: Controller) -> Stepper:
    """Refuse a controller or a method that does not fit the instance, and return the method's stepper."""
    controller.check_fits(*instance.team)
    check_law(controller, instance)
    return named_stepper(instance.solver)


def without_settings(instance: Instance) -> Instance:
    """The instance, or template, with blanks for what a plan holds, so that a change there does not compile again."""
    hardware = instance.hardware and dataclasses.replace(instance.hardware, most_samples=0)
    return dataclasses.replace(instance, duration=1.0, save_every=1.0, solver=SolverSettings(), hardware=hardware)


def _unknowns(instance: Instance, controller: Controller) -> int:
    """About how many rates an implicit stage solves for."""
    followers, dimension, _ = instance.team
    law = controller.with_gains(dict.fromkeys(controller.gains, np.zeros(())))
    return followers * (dimension + sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(law.initial_state))))


def may_try_stiff(instance: Instance, controller: Controller) -> bool:
    settings = instance.solver
    return settings.method is None and settings.dt is None and _unknowns(instance, controller) <= _MOST_UNKNOWNS


def _samples(instance: Instance) -> int:
    return instance.hardware.most_samples if instance.hardware else 0


def _max_steps(instance: Instance, attempt: Try) -> int:
    settings = instance.solver
    if settings.max_steps:
        return settings.max_steps + _samples(instance)
    # Tighter solves split each sample's period.
    return _MOST_STEPS * (5 if attempt in (Try.PRECISE, Try.STIFF) else 1) + _samples(instance) * (
        16 if settings.checked else 1
    )


def _limits(instance: Instance, found: Survey, attempt: Try, may_be_stiff: bool) -> Limits:
    settings, duration, single = instance.solver, instance.duration, jnp.result_type(float).itemsize == 4
    max_dt = settings.max_dt or duration / (_LEAST_STEPS_IF_SHARP if found.sharp else _LEAST_STEPS)
    rtol, solves = settings.rtol or USUAL_RTOL, 1
    if settings.checked:
        skipped, least = (3 if attempt == Try.PRECISE else 0), _LEAST_RTOL[jnp.result_type(float).itemsize]
        least *= 10 if attempt == Try.FIRST and single else 1
        rtol = max(_FIRST_RTOL * min(settings.accuracy, 0.03) * TIGHTENING**skipped, 10 * least)
        solves = 1 + int(np.log(least / rtol) / np.log(TIGHTENING) + 1e-6)
        max_dt = settings.max_dt or 2 * max_dt
        max_dt /= 2**skipped
    patience, suspect = _max_steps(instance, attempt), may_be_stiff and not found.known
    if attempt == Try.FIRST and suspect:
        forced = _samples(instance) + duration / max_dt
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
        "ramp_cost": 10 if attempt == Try.FIRST and suspect else 0,
        "may_hand_over": attempt == Try.FIRST and (single or suspect),
        "out_of_steps": out_of_steps.value,
    }
    fields: dict[str, Any] = {name: np.float64(x) for name, x in reals.items()}
    return Limits(**fields, **{name: np.int32(x) for name, x in counts.items()})  # type: ignore[arg-type]


def in_default_precision(tree: Any) -> Any:
    """A pytree's numbers as JAX arrays, the real ones as wide as JAX's default."""
    return jax.tree.map(
        lambda x: jnp.asarray(x, float if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else None), tree
    )


class Plan(eqx.Module):
    """What all runs of a job share."""

    controller: Controller
    times: Float[Array, " T"]
    limits: Limits
    record: Recorder | None = eqx.field(static=True)
    window: int = eqx.field(static=True)
    """How many times one pass can save. A step that covers more is passed over again."""
    stepper: Stepper = eqx.field(static=True)
    survey: Survey = eqx.field(static=True)
    model: tuple[str, ...] = eqx.field(static=True)
    """What users' functions compute. One that reads a changed constant is the same object, but must compile again."""
    checked: bool = eqx.field(static=True)
    """Each run is solved again and again, tighter, until two solves agree."""
    fixed_step: bool = eqx.field(static=True)
    sampled: bool = eqx.field(static=True)
    followers: int = eqx.field(static=True)
    sparse: bool = eqx.field(static=True)
    single_threaded: bool = eqx.field(static=True)
    """Steps may make large batched LAPACK calls, which can deadlock on a CPU when two programs run at once."""
    max_steps: int = eqx.field(static=True)
    """Of one solve: the settings' limit, plus some for each sample."""

    @classmethod
    def make(
        cls,
        instance: Instance,
        controller: Controller,
        record: Recorder | None = None,
        times: Any = None,
        attempt: Try = Try.ONLY,
    ) -> "Plan":
        """Check the controller against the instance (or a scenario's template), and prepare it."""
        settings, stepper, found = instance.solver, check_job(instance, controller), survey(instance, controller)
        unknowns, may_be_stiff = _unknowns(instance, controller), may_try_stiff(instance, controller)
        surely_slides = attempt == Try.ONLY and may_be_stiff and found.switched and unknowns <= LAPACK_ABOVE
        if attempt == Try.STIFF or surely_slides:
            stepper = NewtonStepper()
        model = tuple(model_fingerprints(instance, controller).values()) if has_users_code(instance, controller) else ()
        controller = in_default_precision(controller)
        if controller.network is not None:
            controller = eqx.tree_at(lambda law: law.network, controller, controller.network.prepared())
        times = np.zeros(0) if record is None else instance.times if times is None else times
        arrays = jax.tree.map(jnp.asarray, (controller, times, _limits(instance, found, attempt, may_be_stiff)))
        return cls(
            *arrays,
            record=record,
            window=int(np.clip(len(times) / 160, 1, 64)),
            stepper=stepper,
            survey=found,
            model=model,
            checked=settings.checked,
            fixed_step=settings.dt is not None,
            sampled=instance.hardware is not None,
            followers=instance.team[0],
            sparse=isinstance(instance.graph, SparseGraph),
            single_threaded=stepper.calls_lapack(unknowns) or (not instance.agents.built_in and instance.team[1] > 4),
            max_steps=_max_steps(instance, attempt),
        )

    @property
    def controlled(self) -> bool:
        """Whether our own stepper chooses the steps, and the input is not held."""
        return self.stepper.plain and not self.fixed_step and not self.sampled

    @property
    def expensive(self) -> bool:
        """Whether the network costs far more than the rest of a step."""
        return self.controller.network is not None and self.controller.network.expensive

    @property
    def strides(self) -> bool:
        """Whether a sweep evaluates the network once for several steps."""
        return self.expensive and self.controlled

    @property
    def max_passes(self) -> int:
        return self.max_steps + len(self.times) // self.window + 1
