"""What all runs of a job share: the controller, the stepper, and the numbers that steer a solve."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.probing import check_law, state_size
from neurocoord_jax.engine.limits import Limits, Try, limits_for, most_steps
from neurocoord_jax.problem.arrays import LAPACK_ABOVE
from neurocoord_jax.problem.graphs import SparseGraph
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.solvers.choice import named_stepper
from neurocoord_jax.solvers.contract import Stepper
from neurocoord_jax.solvers.newton import NewtonStepper
from neurocoord_jax.system.fingerprint import model_fingerprints
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.state import State
from neurocoord_jax.system.survey import Survey, has_users_code, survey

Recorder = Callable[[ClosedLoop, Array, State, Array], Any]
"""What to save, given the loop, the time since its epoch, the state and the input."""

_MOST_UNKNOWNS = 300
"""For the Newton stepper, whose work grows with their cube."""


def check_job(instance: Instance, controller: Controller) -> Survey:
    """Refuse a controller or a method that does not fit the instance, and survey the model."""
    controller.check_fits(*instance.team)
    check_law(controller, instance)
    found = survey(instance, controller)
    named_stepper(instance.solver, found.directly_actuated)
    return found


def without_settings(instance: Instance) -> Instance:
    """The instance, or template, with blanks for what a plan holds, so that a change there does not compile again."""
    hardware = instance.hardware and dataclasses.replace(instance.hardware, most_samples=0)
    return dataclasses.replace(instance, duration=1.0, save_every=1.0, solver=SolverSettings(), hardware=hardware)


def _unknowns(instance: Instance, controller: Controller) -> int:
    """About how many rates an implicit stage solves for."""
    return instance.team[0] * state_size(instance, controller)


def may_try_stiff(instance: Instance, controller: Controller) -> bool:
    settings = instance.solver
    return settings.method is None and settings.dt is None and _unknowns(instance, controller) <= _MOST_UNKNOWNS


def in_default_precision(tree: Any) -> Any:
    """A pytree's numbers as JAX arrays, the real ones as wide as JAX's default."""

    def converted(x: Any) -> Array:
        return jnp.asarray(x, float if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else None)

    return jax.tree.map(converted, tree)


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
        settings, found = instance.solver, check_job(instance, controller)
        stepper = named_stepper(settings, found.directly_actuated)
        unknowns, may_be_stiff = _unknowns(instance, controller), may_try_stiff(instance, controller)
        surely_slides = attempt == Try.ONLY and may_be_stiff and found.switched and unknowns <= LAPACK_ABOVE
        if attempt == Try.STIFF or surely_slides:
            stepper = NewtonStepper()
        model = tuple(model_fingerprints(instance, controller).values()) if has_users_code(instance, controller) else ()
        may_jump = controller.network is not None and controller.network.may_jump
        limits = limits_for(instance, found, attempt, may_be_stiff=may_be_stiff, may_jump=may_jump)
        controller = in_default_precision(controller)
        if controller.network is not None:
            controller = eqx.tree_at(lambda law: law.network, controller, controller.network.prepared())
        times = np.zeros(0) if record is None else instance.times if times is None else times
        return cls(
            controller=jax.tree.map(jnp.asarray, controller),
            times=jnp.asarray(times),
            limits=jax.tree.map(jnp.asarray, limits),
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
            max_steps=most_steps(instance, attempt),
        )

    @property
    def controlled(self) -> bool:
        """Whether our own stepper chooses the steps, and the input is not held."""
        return self.stepper.plain and not self.fixed_step and not self.sampled

    @property
    def chatters(self) -> bool:
        """Whether samples or triggers may make the run chaotic in the small, which leaves only sums and peaks."""
        return self.sampled or self.controller.is_triggered

    @property
    def expensive(self) -> bool:
        """Whether the network costs far more than the rest of a step."""
        return self.controller.network is not None and self.controller.network.expensive

    @property
    def strides(self) -> bool:
        """Whether a sweep evaluates the network once for several steps."""
        plain_loop = self.survey.directly_actuated and not (self.survey.guarded or self.survey.avoidance)
        return self.expensive and self.controlled and plain_loop

    @property
    def max_passes(self) -> int:
        return self.max_steps + len(self.times) // self.window + 1
