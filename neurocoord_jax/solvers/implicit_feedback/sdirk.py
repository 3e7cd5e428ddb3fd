"""A diffrax solver for the closed loop: implicit in the feedback, explicit in everything else."""

from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.solvers.implicit_feedback.stage import Effort, find_damping, stage
from neurocoord_jax.system.loop import ClosedLoop, Evaluation, State, step_along

GAMMA = 1 - 0.5**0.5
_RESIDUAL_WEIGHT = 5
"""An agent's own residual understates the error of modes that the whole team shares."""


class Stages(NamedTuple):
    """The solver's state: what the last step found."""

    end: Evaluation
    inner_input: Float[Array, "N n"]
    """The input at the share `GAMMA` of the step."""


class _Hermite(diffrax.AbstractLocalInterpolation):
    """The cubic through both ends of a step. diffrax's own holds a loop, which slows a batch down."""

    t0: Any  # type: ignore[misc]
    t1: Any  # type: ignore[misc]
    y0: State
    y1: State
    k0: State
    k1: State

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> State:
        if t1 is not None:
            return jax.tree.map(jnp.subtract, self.evaluate(t1), self.evaluate(t0))
        h = self.t1 - self.t0
        s = (t0 - self.t0) / jnp.where(h == 0, 1, h)

        def cubic(y0: Array, y1: Array, k0: Array, k1: Array) -> Array:
            change = y1 - y0
            return y0 + s * (change + (1 - s) * ((1 - s) * (h * k0 - change) - s * (h * k1 - change)))

        return jax.tree.map(cubic, self.y0, self.y1, self.k0, self.k1)


class ImplicitFeedback(diffrax.AbstractAdaptiveSolver):
    """Alexander's L-stable SDIRK method of order 2, with only the feedback solved implicitly.

    The plant and the network are evaluated once a stage, at the stage's own time and predicted state, so no
    Jacobian is needed and the input is accurate while sliding. The distance from the predicted end to the
    solved one estimates the error; a stage that has not converged adds to it, and so rejects the step.

    Use it with `diffrax.ODETerm(vector_field)` and a `ClosedLoop` as `args`, forward in time.
    """

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = _Hermite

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
        h, k0 = t1 - t0, solver_state.end.rate
        if args.held is not None:
            # The input has just jumped, and the plant alone is cheap.
            k0 = args.evaluate(t0, y0).rate
        effort = Effort(self.newton_steps, self.accuracy)
        damping = find_damping(args, t0, y0, k0)
        inner, inner_residual = stage(args, t0 + GAMMA * h, GAMMA * h, y0, k0, damping, effort)
        base = step_along(y0, (1 - GAMMA) * h, inner.rate)
        # Extrapolating the rate gains an order in the prediction, but would make a stiff agent ring.
        guess = jax.tree.map(lambda a, b: a + (b - a) / GAMMA, k0, inner.rate)
        guess = guess.with_actuated(guess.actuated + damping.share[:, None] * (inner.rate.actuated - guess.actuated))
        end, end_residual = stage(args, t1, GAMMA * h, base, guess, damping, effort)
        y1 = step_along(base, GAMMA * h, end.rate)

        error = jax.tree.map(lambda a, b, c: h * ((1 - GAMMA) * a - b + GAMMA * c), k0, inner.rate, end.rate)
        residual = _RESIDUAL_WEIGHT * (jnp.abs(inner_residual) + jnp.abs(end_residual))
        error = error.with_actuated(jnp.abs(error.actuated) + residual[:, None])
        dense = {"y0": y0, "y1": y1, "k0": k0, "k1": end.rate}
        return y1, error, dense, Stages(end, inner.input), diffrax.RESULTS.successful
