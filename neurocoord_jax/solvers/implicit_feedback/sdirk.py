"""The two-stage method, as a stepper and as a diffrax solver."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from neurocoord_jax.problem.arrays import epsilon, norm, typical
from neurocoord_jax.solvers.contract import GAMMA, Attempt, Start, Stepper
from neurocoord_jax.solvers.hermite import Hermite
from neurocoord_jax.solvers.implicit_feedback import sliding_onset
from neurocoord_jax.solvers.implicit_feedback.stage import Effort, find_damping, stage
from neurocoord_jax.solvers.tolerance import Tolerance
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.state import Evaluation, State, step_along

_SLIDING_NOISE = 40
"""In spacings of floating-point numbers."""
_RESIDUAL_WEIGHT = 5
"""An agent's own residual understates the error of modes that the whole team shares."""
_OVERSHOOT_SHARE = 0.03
"""The least share of an input's change over a step that must come from reaching the surface, to count as a jump."""


class Stages(NamedTuple):
    """The solver's state: what the last step found."""

    end: Evaluation
    inner_input: Float[Array, "N n"]
    """The input at the share `GAMMA` of the step."""


class Stepped(NamedTuple):
    curve: Hermite
    error: State
    stages: Stages


def two_stages(solve: Callable, t0: Any, t1: Any, y0: State, k0: State, stiffness: Float[Array, " N"]) -> Stepped:
    """One step from `y0`, where the rate is `k0`.

    Args:
        solve: Given a stage's time, its length, its base and a guess of its rate, what `stage` returns.
        stiffness: From 0 to 1, how stiff each agent is.
    """
    h = t1 - t0
    inner, inner_residual = solve(t0 + GAMMA * h, GAMMA * h, y0, k0)
    base = step_along(y0, (1 - GAMMA) * h, inner.rate)
    # Extrapolating the rate gains an order in the prediction, but would make a stiff agent ring.
    guess = jax.tree.map(lambda a, b: a + (b - a) / GAMMA, k0, inner.rate)
    guess = guess.with_actuated(guess.actuated + stiffness[:, None] * (inner.rate.actuated - guess.actuated))
    end, end_residual = solve(t1, GAMMA * h, base, guess)
    y1 = step_along(base, GAMMA * h, end.rate)

    error = jax.tree.map(lambda a, b, c: h * ((1 - GAMMA) * a - b + GAMMA * c), k0, inner.rate, end.rate)
    residual = _RESIDUAL_WEIGHT * (jnp.abs(inner_residual) + jnp.abs(end_residual))
    error = error.with_actuated(jnp.abs(error.actuated) + residual[:, None])
    return Stepped(Hermite(t0, t1, y0, y1, k0, end.rate), error, Stages(end, inner.input))


def attempt_of(step: Stepped) -> Attempt:
    curve, error, stages = step
    failed = ~jnp.isfinite(jnp.sum(error.actuated))
    return Attempt(curve.y1, stages, (stages.inner_input, stages.end.input), error, failed, curve.evaluate)


def _step(loop: ClosedLoop, t0: Any, t1: Any, y0: State, k0: State, effort: Effort) -> Stepped:
    if loop.held is not None:
        # The input has just jumped, and the plant alone is cheap.
        k0 = loop.evaluate(t0, y0).rate
    damping = find_damping(loop, t0, y0, k0, effort)
    return two_stages(functools.partial(stage, loop, damping=damping, effort=effort), t0, t1, y0, k0, damping.share)


def _without_sliding_noise(loop: ClosedLoop, y: State, step: Attempt) -> Attempt:
    """A sliding agent undoes the state's rounding in every stage, which shows as an error however short the step."""
    assert step.error is not None
    command, _, mass = loop.without_network().explicit(jnp.zeros(()), y)
    noise = jnp.where(jnp.any(command.switching > 0), _SLIDING_NOISE * epsilon() * norm(y.actuated), 0)
    error = step.error.with_actuated(jnp.maximum(step.error.actuated - noise, 0))
    return step._replace(error=error, impulse_noise=noise * typical(mass)[:, None])


def without_overshoot(loop: ClosedLoop, h: Array, start: Start, step: Attempt) -> Attempt:
    """The step, with the jump of its input mended and noted if an agent starts to slide within it.

    The second stage then starts beyond the surface, and its input overshoots the jump by up to 141%, however short the
    step is. On the line through the two stages' inputs, the point at the share `2 GAMMA` is free of that.
    """
    if not loop.has_implicit_stage:
        return step
    zero, (inner, end) = jnp.zeros_like(h), step.inputs
    command, _, mass = loop.without_network().explicit(zero, start.y)
    second_base = step_along(step.y, -GAMMA * h, step.memory.end.rate)
    before, beyond = (loop.surface(zero, y, command) for y in (start.y, second_base))
    crossed = (command.switching > 0) & (jnp.sum(before * beyond, axis=1) < 0)
    impulse, change = typical(mass) * norm(before, axis=1), GAMMA * h * norm(end - inner, axis=1)
    jumped = jnp.any(crossed & (impulse > _OVERSHOOT_SHARE * loop.graph.degree * change))
    level = inner + GAMMA / (1 - GAMMA) * (end - inner)
    jump = jnp.where(jumped, level - start.input, 0)
    # If the switching force was too weak to undo the last step's overshoot, this step's first stage does that.
    undoing = jumped & ((jnp.sum((inner - level) * jump) > 0) | (norm(inner - level) > 2 * norm(jump)))
    return step._replace(inputs=(jnp.where(undoing, level, inner), jnp.where(jumped, level, end)), input_jump=jump)


class FeedbackStepper(Stepper):
    """`ImplicitFeedback`, with its effort matched to the run's tolerance."""

    newton_steps: int = 1
    accuracy: float = 1.0
    """On a sparse graph, the loosest relative accuracy of a stage."""

    def effort(self, tolerance: Tolerance) -> Effort:
        accuracy = jnp.minimum(self.accuracy, tolerance.rtol)
        return Effort(self.newton_steps, accuracy, tolerance.least_speed, tolerance.time_scale)

    def initial_memory(self, loop: ClosedLoop, y: State) -> Stages:
        zero = optax.tree.zeros_like(Evaluation(y, loop.no_input()))
        return Stages(zero, zero.input)

    def attempt(self, loop: ClosedLoop, h: Array, start: Start, tolerance: Tolerance) -> Attempt:
        step = attempt_of(_step(loop, jnp.zeros_like(h), h, start.y, start.memory.end.rate, self.effort(tolerance)))
        step = without_overshoot(loop, h, start, step)
        return _without_sliding_noise(loop, start.y, step) if loop.has_implicit_stage else step

    def stretch(self, loop: ClosedLoop, h: Array, start: Start) -> Array:
        if not loop.has_implicit_stage:
            return jnp.zeros_like(h)
        return sliding_onset.stretch(loop, start.y, start.memory.end.rate, h)


class ImplicitFeedback(diffrax.AbstractAdaptiveSolver):
    """Alexander's L-stable SDIRK method of order 2, with only the feedback solved implicitly.

    The plant and the network are evaluated once a stage, at the stage's own time and predicted state, so no
    Jacobian is needed and the input is accurate while sliding. The distance from the predicted end to the
    solved one estimates the error; a stage that has not converged adds to it, and so rejects the step.

    Use it with `diffrax.ODETerm(vector_field)` and a `ClosedLoop` as `args`, forward in time.

    Example:
        >>> import neurocoord_jax as nc
        >>> settings = nc.SolverSettings(method=ImplicitFeedback(newton_steps=2))
    """

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = Hermite

    newton_steps: int = 1
    accuracy: float = 3e-3
    """On a sparse graph, the relative accuracy of each stage."""

    def order(self, terms: Any) -> int:
        return 2

    def error_order(self, terms: Any) -> int:
        return 3

    def func(self, terms: Any, t0: Any, y0: State, args: ClosedLoop) -> State:
        return terms.vf(t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: State, args: ClosedLoop) -> Stages:
        start = args.evaluate(t0, y0)
        return Stages(start, start.input)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: State, args: ClosedLoop, solver_state: Stages, made_jump: Any
    ) -> tuple[State, State, dict[str, Any], Stages, Any]:
        # diffrax tells a solver nothing of the problem's scales, so these are for metres and seconds.
        effort = Effort(self.newton_steps, self.accuracy, least_speed=0.03, time_scale=1.0)
        curve, error, stages = _step(args, t0, t1, y0, solver_state.end.rate, effort)
        dense = {"y0": y0, "y1": curve.y1, "k0": curve.k0, "k1": curve.k1}
        return curve.y1, error, dense, stages, diffrax.RESULTS.successful
