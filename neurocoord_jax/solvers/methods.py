"""One attempted step of a diffrax solver, ours or a stock one, and the size of its error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.solvers.implicit_feedback.sdirk import GAMMA, ImplicitFeedback, Stages
from neurocoord_jax.system.loop import ClosedLoop, Evaluation, State, vector_field

TERM = diffrax.ODETerm(vector_field)
_POSITION_WEIGHT = 4
"""The feedback soon removes an error in a velocity, but errors in the positions add up."""
_LEADER_WEIGHT = 30
"""Nothing ever removes an error in the leader's own state."""
_INPUT_SECONDS = 3
"""The input is resolved as well as its integral over this many seconds would be, were it a state."""


def _stock_solvers() -> dict[str, type]:
    ode = (diffrax.AbstractRungeKutta, diffrax.Euler, diffrax.ImplicitEuler)
    return {
        name.lower(): kind
        for name, kind in vars(diffrax).items()
        if isinstance(kind, type) and issubclass(kind, ode) and not name.startswith(("Abstract", "Ken", "Sil"))
    }


def choose_solver(settings: SolverSettings) -> diffrax.AbstractSolver:
    """The solver that the settings name, made ready to step."""
    solver = settings.method
    if isinstance(solver, str):
        known: dict[str, Any] = {"implicit-feedback": ImplicitFeedback, **_stock_solvers()}
        if solver.lower() not in known:
            raise unknown("solver.method", solver, known)
        kind = known[solver.lower()]
        solver = kind(accuracy=settings.rtol) if kind is ImplicitFeedback else kind()
    if not isinstance(solver, diffrax.AbstractSolver):
        raise InputError(f"solver.method must be a name or a diffrax solver, got {solver!r}")
    if settings.dt is None and (
        isinstance(solver, diffrax.Euler) or not isinstance(solver, diffrax.AbstractAdaptiveSolver)
    ):
        raise InputError(f"{type(solver).__name__} has no error estimate: give it a fixed step with solver.dt")
    if isinstance(solver, diffrax.AbstractImplicitSolver) and not eqx.is_array_like(solver.root_finder.rtol):
        tolerances = (settings.rtol, settings.atol, _rms)
        solver = eqx.tree_at(lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm), solver, tolerances)
    if isinstance(solver, diffrax.AbstractRungeKutta):
        # The one kind of stage loop that differentiates in both modes.
        solver = eqx.tree_at(lambda s: s.scan_kind, solver, "bounded", is_leaf=lambda x: x is None)
    return solver


def _rms(tree: Any) -> Array:
    return jnp.sqrt(jnp.mean(jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]) ** 2))


def initial_memory(solver: diffrax.AbstractSolver, loop: ClosedLoop, y: State) -> Any:
    """The solver's state before a run. Ours is filled in by the run's first step, which has no length."""
    if isinstance(solver, ImplicitFeedback):
        zero = jax.tree.map(jnp.zeros_like, Evaluation(y, y.delta))
        return Stages(zero, zero.input)
    return jax.tree.map(jnp.asarray, solver.init(TERM, jnp.zeros(()), jnp.ones(()), y, loop))


class Attempt(NamedTuple):
    y: State
    memory: Any
    inputs: tuple[Array, Array]
    """The input at the share `GAMMA` of the step, and at its end."""
    error: Array
    """The error as a share of what is allowed; infinite or NaN if the step failed."""
    between: Callable[[Array], tuple[State, Array]]
    """The state and the input at a time within the step."""


def _excess(error: Array, before: Array, after: Array, settings: SolverSettings) -> Array:
    """The worst row's squared error over its allowance, which grows with that row and with the mean row."""

    def squares(x: Array) -> Array:
        return jnp.sum(x * x, axis=tuple(range(1, x.ndim)))

    size = jnp.maximum(squares(before), squares(after))
    size = jnp.maximum(size, jnp.mean(size))
    return jnp.max(squares(error) / (settings.atol**2 + settings.rtol**2 * size))


def error_size(
    settings: SolverSettings, error: State, impulse: Array, start: tuple[State, Array], end: tuple[State, Array]
) -> Array:
    """An error in the state, and one in the input's integral, as a share of what is allowed between these two
    pairs of a state and an input."""
    excess = _excess(impulse, _INPUT_SECONDS * start[1], _INPUT_SECONDS * end[1], settings)
    error = error._replace(
        delta=error.delta * (1 if error.delta_rate is None else _POSITION_WEIGHT),
        leader=jax.tree.map(lambda x: _LEADER_WEIGHT * x, error.leader),
    )
    # The energy is left out: it follows from the input, and its square would overflow in an escape.
    states: Any = (error, start[0], end[0])
    for leaf, before, after in zip(*(jax.tree.leaves(x._replace(control_energy=None)) for x in states), strict=True):
        excess = jnp.maximum(excess, _excess(leaf, before, after, settings))
    return jnp.sqrt(excess)


def attempt(
    solver: diffrax.AbstractSolver,
    settings: SolverSettings,
    loop: ClosedLoop,
    h: Array,
    y: State,
    u: Array,
    memory: Any,
    fresh: Array,
) -> Attempt:
    """Step by `h` from the state `y` and the input `u`. `fresh` says that the loop has just changed."""
    zero = jnp.zeros_like(h)
    y1, error, dense, memory, result = solver.step(TERM, zero, h, y, loop, memory, fresh)
    ours = isinstance(solver, ImplicitFeedback)
    u1 = memory.end.input if ours else loop.evaluate(h, y1).input
    inner = memory.inner_input if ours else u + GAMMA * (u1 - u)

    size = jnp.zeros_like(h)
    if settings.dt is None:
        assert error is not None
        # While sliding, the state is smooth whatever the input does. Only the input's bend shows that an agent
        # is about to leave the surface.
        bend = h * ((1 - GAMMA) * u - inner + GAMMA * u1)
        size = error_size(settings, error, bend, (y, u), (y1, u1))
    total = sum(jnp.sum(leaf) for leaf in jax.tree.leaves((y1, u1)))
    failed = ~jnp.isfinite(total) if ours else ~jnp.isfinite(total) | ~diffrax.is_okay(result)

    def between(t: Array) -> tuple[State, Array]:
        s = t / jnp.where(h == 0, 1, h)
        start = jnp.where(h == 0, inner, u)
        slope = jnp.where(s < GAMMA, (inner - start) / GAMMA, (u1 - inner) / (1 - GAMMA))
        return solver.interpolation_cls(t0=zero, t1=h, **dense).evaluate(t), inner + (s - GAMMA) * slope

    return Attempt(y1, memory, (inner, u1), jax.lax.stop_gradient(jnp.where(failed, jnp.inf, size)), between)
