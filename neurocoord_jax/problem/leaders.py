"""Leaders: a path in time, or a system with its own dynamics."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import splines, tracing, values
from neurocoord_jax.problem.arrays import count_reached, pick
from neurocoord_jax.problem.values import numbers

_NEAR = 512
"""Metres from the origin within which float32 resolves a formation."""


class Motion(NamedTuple):
    """Where a leader is at one time, and how it moves there.

    >>> PathLeader(lambda t: jnp.stack([t**2])).motion(jnp.array(3.0)).velocity.tolist()
    [6.0]
    """

    position: Float[Array, " n"]
    velocity: Float[Array, " n"]
    acceleration: Float[Array, " n"]


class Leader(eqx.Module):
    """The base of all leaders. A path needs only `motion`; a system adds `initial_state` and `rate`.

    >>> class Cruise(Leader):
    ...     speed: jax.Array
    ...
    ...     def motion(self, t, state):
    ...         return Motion(self.speed * t, self.speed, 0 * self.speed)
    >>> Cruise(jnp.array([2.0, 0.0])).motion(3.0, None).position.tolist()
    [6.0, 0.0]
    """

    @abc.abstractmethod
    def motion(self, t: Array, state: Any) -> Motion:
        """Position, velocity and acceleration at time `t`."""

    def initial_state(self) -> Any:
        return None

    def rate(self, t: Array, state: Any) -> Any:
        """The time derivative of the leader's state."""
        return None

    def next_break(self, t: Array) -> Array:
        """The first time after `t` at which the path is not smooth. No step jumps over it."""
        return jnp.full_like(t, jnp.inf)

    @property
    def built_in(self) -> bool:
        """Whether all its code ships with the package, so that it is smooth except at each `next_break`."""
        return False

    def prepared(self) -> "Leader":
        """An equivalent leader that is quick to evaluate. Called once per run."""
        return self

    def validated(self, dimension: int, duration: float) -> "Leader":
        """This leader, checked, with its numbers at their full shape."""

        def exercise(key: Array) -> tuple[Motion, Any, Array]:
            leader, t = values.draw(self, key), jnp.zeros(())
            return (
                leader.motion(t, leader.initial_state()),
                leader.rate(t, leader.initial_state()),
                leader.next_break(t),
            )

        motion, _, _ = tracing.shapes_of("the leader", exercise, jax.random.key(0))
        if not isinstance(motion, Motion):
            raise InputError(f"{type(self).__name__}.motion must return a Motion")
        for name, part in motion._asdict().items():
            values.check_returns(f"the leader's {name}", [(dimension,)], lambda x: x, part)
        return self

    def recentred(self) -> tuple["Leader", Any]:
        """The same path, measured from an origin near it, and that origin.

        A leader that starts near 0, or whose start is random or being traced, stays as it is.
        """
        start = _distant_start(self)
        if start is None:
            return self, 0.0
        origin = start.astype(np.float32).astype(np.float64)
        return _Recentred(self, tuple((start - origin).tolist())), origin

    def _displacement(self, t: Array, state_change: Any) -> Array:
        """How far the leader is from its start, once its state has changed by `state_change`."""
        return self.motion(t, _changed_state(self, state_change)).position - _start(self)


def _start(leader: Leader) -> Array:
    return leader.motion(jnp.zeros(()), leader.initial_state()).position


def _changed_state(leader: Leader, change: Any) -> Any:
    return optax.tree.add(leader.initial_state(), change)


def _distant_start(leader: Leader) -> np.ndarray | None:
    """The leader's start in float64, if it is one known point that is far from 0."""
    if values.is_traced(leader) or any(map(values.is_random, jax.tree.leaves(leader, is_leaf=values.is_random))):
        return None

    def evaluate() -> Array:
        return jax.jit(_start)(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), leader))

    with jax.ensure_compile_time_eval(), tracing.explained("the leader"):
        rough = evaluate()
        if values.is_traced(rough) or not _NEAR < np.max(np.abs(rough)) < np.inf:
            return None
        with jax.enable_x64(True):
            return np.asarray(evaluate(), np.float64)


class _Recentred(Leader):
    """A distant leader, measured from an origin that lies `offset` short of its start.

    The state is the change of the distant leader's state, since float32 cannot add small steps to a large number.
    """

    distant: Leader
    offset: tuple[float, ...] = eqx.field(static=True)

    def initial_state(self) -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, float), self.distant.initial_state())

    def rate(self, t: Array, state: Any) -> Any:
        return self.distant.rate(t, _changed_state(self.distant, state))

    def motion(self, t: Array, state: Any = None) -> Motion:
        motion = self.distant.motion(t, _changed_state(self.distant, state))
        return motion._replace(position=jnp.asarray(self.offset) + self.distant._displacement(t, state))

    def next_break(self, t: Array) -> Array:
        return self.distant.next_break(t)

    def prepared(self) -> Leader:
        return _Recentred(self.distant.prepared(), self.offset)


def _round_origin(start: Any) -> np.ndarray:
    """A multiple of 1024 near `start`. It is exact in float32, and is 0 for paths that need no help."""
    return 2 * _NEAR * np.round(np.asarray(start) / (2 * _NEAR))


class Polynomials(Leader):
    """A leader on polynomial pieces, as planners give them. It is at rest before the first time and after the last.

        x(t) = Σ coefficients[k, p] (t - times[k])^p,    from times[k] to times[k + 1]

    Args:
        times: The ends of the pieces, in increasing order.
        coefficients: With the shape (pieces, powers, axes). The pieces must meet, in position and in velocity.

    >>> parabola = Polynomials(times=[0, 4], coefficients=[[[1.0], [0.0], [2.0]]])
    >>> parabola.motion(3.0).position.tolist()
    [19.0]
    """

    times: values.Numbers = eqx.field(converter=numbers)
    coefficients: values.Numbers = eqx.field(converter=numbers)

    def motion(self, t: Array, state: None = None) -> Motion:
        times = jnp.asarray(self.times)
        piece = count_reached(times[1:-1], t)
        terms = list(pick(jnp.asarray(self.coefficients), piece))
        s = jnp.clip(t, times[0], times[-1]) - pick(times[:-1], piece)
        moving = (times[0] <= t) & (t <= times[-1])
        position, velocity, acceleration = (splines.derivative(terms, s, order) for order in range(3))
        return Motion(position, jnp.where(moving, velocity, 0), jnp.where(moving, acceleration, 0))

    def next_break(self, t: Array) -> Array:
        return splines.next_knot(jnp.asarray(self.times), t)

    @property
    def built_in(self) -> bool:
        return type(self) is Polynomials

    def validated(self, dimension: int, duration: float) -> "Polynomials":
        splines.check_times(self.times, fewest=2)
        shape = np.shape(self.coefficients)
        if len(shape) != 3 or shape[::2] != (len(self.times) - 1, dimension) or not shape[1]:
            wanted = f"{len(self.times) - 1} pieces, their powers, and the scenario's {dimension} axes"
            raise InputError(f"the leader's polynomials have the shape {shape}; expected {wanted}")
        values.check("leader.coefficients", self.coefficients)
        if not values.is_traced(self):
            splines.check_rests(self.times, self.coefficients, duration)
        return self

    def recentred(self) -> tuple[Leader, Any]:
        if values.is_traced(self):
            return self, 0.0
        moved = np.array(self.coefficients, np.float64)
        origin = _round_origin(moved[0, 0])
        moved[:, 0] -= origin
        return eqx.tree_at(lambda leader: leader.coefficients, self, moved), origin


class Waypoints(Leader):
    """A leader on the C² cubic spline through some points. Outside their times it is at rest.

    Args:
        times: When it is at each point, in increasing order.
        points: A row for each time.
        start_velocity: Its velocity at the first point.
        end_velocity: Its velocity at the last.
        stop: Whether it comes to rest at every point, and moves straight between them.

    >>> leader = Waypoints(times=[0, 8], points=[[0, 0], [4, 2]])
    >>> leader.motion(4.0).position.tolist()
    [2.0, 1.0]
    """

    times: values.Numbers = eqx.field(converter=numbers)
    points: values.Numbers = eqx.field(converter=numbers)
    start_velocity: Float[Array, " n"] = eqx.field(converter=numbers, default=0.0)
    end_velocity: Float[Array, " n"] = eqx.field(converter=numbers, default=0.0)
    stop: bool = eqx.field(static=True, default=False)

    def motion(self, t: Array, state: None = None) -> Motion:
        return self._cubics().motion(t, state)

    def next_break(self, t: Array) -> Array:
        return splines.next_knot(jnp.asarray(self.times), t)

    @property
    def built_in(self) -> bool:
        return type(self) is Waypoints

    def prepared(self) -> Leader:
        # A subclass may move otherwise than the spline does.
        return self._cubics() if self.built_in else self

    def _cubics(self) -> Polynomials:
        times, points = jnp.asarray(self.times), jnp.asarray(self.points)
        return Polynomials(*splines.cubic_pieces(times, points, self.start_velocity, self.end_velocity, self.stop))

    def validated(self, dimension: int, duration: float) -> "Waypoints":
        splines.check_times(self.times, fewest=1)
        fitted = (
            values.fit("leader.points", self.points, (len(self.times), dimension)),
            values.fit("leader.start_velocity", self.start_velocity, (dimension,)),
            values.fit("leader.end_velocity", self.end_velocity, (dimension,)),
        )
        leader = eqx.tree_at(lambda leader: (leader.points, leader.start_velocity, leader.end_velocity), self, fitted)
        if not self.built_in:
            Leader.validated(leader, dimension, duration)
        if values.is_traced(leader):
            return leader
        waits = {"start_velocity": self.times[0] > 0, "end_velocity": self.times[-1] < duration}
        for name, waiting in waits.items():
            velocity = getattr(leader, name)
            if (waiting or len(self.times) == 1) and (values.is_random(velocity) or np.any(velocity)):
                raise InputError(
                    f"leader.{name} must be 0 unless leader.times cover the run (0 to {duration:g} s): "
                    "outside them the leader is at rest"
                )
        return leader

    def recentred(self) -> tuple[Leader, Any]:
        if values.is_traced(self):
            return self, 0.0
        origin = _round_origin(values.middle(self.points)[0])
        return eqx.tree_at(lambda leader: leader.points, self, values.shifted(self.points, -origin)), origin


class DynamicLeader(Leader):
    """A leader that obeys a differential equation, `ẋ = dynamics(x, t)`.

    Args:
        dynamics: A JAX function of the position and the time.
        start: The position at time 0.

    >>> circling = DynamicLeader(lambda x, t: jnp.stack([-x[1], x[0]]), start=[1.0, 1.0])
    >>> circling.rate(0.0, circling.initial_state()).tolist()
    [-1.0, 1.0]
    """

    dynamics: Callable[[Array, Array], Array] = eqx.field(static=True)
    start: values.Numbers = eqx.field(converter=numbers)

    def initial_state(self) -> Array:
        return self.start

    def rate(self, t: Array, state: Array) -> Array:
        return self.dynamics(state, t)

    def motion(self, t: Array, state: Array) -> Motion:
        tangent = (self.dynamics(state, t), jnp.ones_like(t))
        return Motion(state, *jax.jvp(self.dynamics, (state, t), tangent))

    def validated(self, dimension: int, duration: float) -> "DynamicLeader":
        here = (values.like(dimension), values.like())
        values.check_returns("the leader's dynamics", [(dimension,)], self.dynamics, *here)
        return eqx.tree_at(lambda leader: leader.start, self, values.fit("leader.start", self.start, (dimension,)))

    def _displacement(self, t: Array, state_change: Array) -> Array:
        return state_change if type(self) is DynamicLeader else super()._displacement(t, state_change)


class PathLeader(Leader):
    """A leader at `path(t)`. Its velocity and acceleration come from differentiating that function.

    Args:
        path: A twice differentiable JAX function of the time.

    >>> PathLeader(lambda t: jnp.stack([t, t**2])).motion(jnp.array(3.0)).acceleration.tolist()
    [0.0, 2.0]
    """

    path: Callable[[Array], Array] = eqx.field(static=True)

    def motion(self, t: Array, state: None = None) -> Motion:
        def with_rate(function: Callable) -> Callable:
            return lambda t: jax.jvp(function, (t,), (jnp.ones_like(t),))

        (position, velocity), (_, acceleration) = with_rate(with_rate(self.path))(t)
        return Motion(position, velocity, acceleration)
