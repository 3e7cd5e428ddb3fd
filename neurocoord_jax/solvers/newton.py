"""The stepper for stiff or set-valued plants and laws: the same SDIRK method, with all of each stage implicit.

`implicit_feedback.stage` maps a guess of a stage's rate to a better one. Here Newton's method finds that map's fixed
point, with a Jacobian from forward differentiation, so sliding stays exact. A step costs a few evaluations for each
unknown rate, which is why this stepper is the second choice.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from neurocoord_jax.problem.arrays import LAPACK_ABOVE, pivoted_inverse, times
from neurocoord_jax.solvers.contract import Attempt, Start
from neurocoord_jax.solvers.implicit_feedback.sdirk import FeedbackStepper, attempt_of, two_stages, without_overshoot
from neurocoord_jax.solvers.implicit_feedback.stage import Damping, Effort, stage
from neurocoord_jax.solvers.tolerance import Tolerance
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.ramps import Passage
from neurocoord_jax.system.state import Evaluation, State, step_along

_MOST_ITERATIONS = 12
_CONVERGED = 0.3
"""A last correction of this share of a step's allowance leaves far less, since it is applied too."""
_SETTLED_ON_RAMP = 0.02


class _Search(NamedTuple):
    point: Float[Array, " D"]
    """The rates at which the matrices below were taken."""
    following: Float[Array, " D"]
    inverse: Float[Array, "D D"]
    input_slopes: Float[Array, "inputs D"]
    converged: Bool[Array, ""]
    iterations: Array


def _unknowns(rate: State) -> tuple:
    return rate.actuated, rate.law, rate.leader, rate.vehicle, rate.actuator


def _implicit_stage(
    loop: ClosedLoop, effort: Effort, tolerance: Tolerance, t: Array, h: Array, base: State, guess: State
) -> tuple[Evaluation, Float[Array, " N"]]:
    """As `stage`, with the plant and the law taken at the solved state. Its residual is infinite if it fails."""
    first, unflatten = ravel_pytree(_unknowns(guess))
    undamped, inputs = Damping(*jnp.zeros((3, len(base.delta)))), loop.no_input()

    def whole_rate(h: Array, base: State, flat: Array) -> State:
        x, law, leader, vehicle, actuator = unflatten(flat)
        rate = optax.tree.zeros_like(base)._replace(law=law, leader=leader, vehicle=vehicle, actuator=actuator)
        if base.delta_rate is None:
            return rate._replace(delta=x)
        return rate._replace(delta=base.delta_rate + h * x, delta_rate=x)

    def mapped(loop: ClosedLoop, t: Array, h: Array, base: State, flat: Array) -> tuple[tuple[Array, Array], Any]:
        found, residual = stage(loop, t, h, base, whole_rate(h, base, flat), undamped, effort, laws_at_guess=True)
        return (ravel_pytree(_unknowns(found.rate))[0], found.input.ravel()), residual

    def improved(loop: ClosedLoop, t: Array, h: Array, base: State, search: _Search) -> _Search:
        point = search.following
        (rates, u), linear, _ = jax.linearize(functools.partial(mapped, loop, t, h, base), point, has_aux=True)
        # A square root or a norm at 0 has no slope.
        slopes = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0).T, jax.vmap(linear)(jnp.eye(len(point))))
        inverse = pivoted_inverse(jnp.eye(len(point)) - slopes[0])
        move = times(inverse, rates - point)
        here, there = (step_along(base, h, whole_rate(h, base, flat)) for flat in (point, point + move))
        gap, u = optax.tree.sub(there, here), u.reshape(inputs.shape)
        converged = tolerance.share_used(h, gap, jnp.zeros_like(u), (base, u), (there, u)) <= _CONVERGED
        if loop.ramp_widths is not None:
            passage = Passage.between(loop.readings(t, here), loop.readings(t, there), loop.ramp_widths)
            converged &= passage.crossed <= _SETTLED_ON_RAMP
            move *= passage.to_first_middle
        # Where the model is undefined, go half way back.
        defined = jnp.isfinite(jnp.sum(move))
        following = jnp.where(defined, point + move, (search.point + point) / 2)
        point = jnp.where(defined, point, search.point)
        return _Search(point, following, inverse, slopes[1], converged & defined, search.iterations + 1)

    fixed, first = jax.lax.stop_gradient(((loop, t, h, base), first))
    size = len(first)
    blank = jnp.zeros((size, size)), jnp.zeros((inputs.size, size))
    search = jax.lax.while_loop(
        lambda search: ~search.converged & (search.iterations < _MOST_ITERATIONS),
        functools.partial(improved, *fixed),
        _Search(jnp.zeros(size), first, *blank, jnp.array(False), jnp.int32(0)),
    )
    search = jax.lax.stop_gradient(search)
    # The last correction alone carries the derivative, which is then that of the exact solution.
    (rates, u), residual = mapped(loop, t, h, base, search.point)
    move = times(search.inverse, rates - search.point)
    u = (u + times(search.input_slopes, move)).reshape(inputs.shape)
    rate = whole_rate(h, base, search.point + move)
    rate = rate._replace(error_integral=loop.error(step_along(base, h, rate), t), control_energy=jnp.sum(u * u))
    return Evaluation(rate, u), jnp.where(search.converged, residual, jnp.inf)


class NewtonStepper(FeedbackStepper):
    cheap: ClassVar[bool] = False
    ramp_share: ClassVar[float] = 1e-3

    def calls_lapack(self, unknowns: int) -> bool:
        return unknowns > LAPACK_ABOVE

    def attempt(self, loop: ClosedLoop, h: Array, start: Start, tolerance: Tolerance) -> Attempt:
        solve = functools.partial(_implicit_stage, loop, self.effort(tolerance), tolerance)
        zero, rate = jnp.zeros_like(h), start.memory.end.rate
        if loop.held is not None:
            rate = loop.evaluate(zero, start.y).rate
        # A stiff rate is not extrapolated: the guess for the second stage is the first.
        step = two_stages(solve, zero, h, start.y, rate, jnp.ones(len(start.y.delta)))
        return without_overshoot(loop, h, start, attempt_of(step))
