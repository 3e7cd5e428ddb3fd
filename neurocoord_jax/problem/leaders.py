"""Leaders: a path in time, or a system with its own dynamics."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import values
from neurocoord_jax.problem.arrays import count_reached, pick, solve_tridiagonal
from neurocoord_jax.problem.values import numbers


class Motion(NamedTuple):
    position: Float[Array, " n"]
    velocity: Float[Array, " n"]
    acceleration: Float[Array, " n"]


class Leader(eqx.Module):
    """The leader contract. A path needs only `motion`; a system adds `initial_state` and `rate`."""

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

    def prepared(self) -> "Leader":
        """An equivalent leader that is quick to evaluate. Called once per run."""
        return self

    def validated(self, dimension: int, duration: float) -> "Leader":
        """This leader, checked, with its numbers at their full shape."""
        return self

    def recentred(self) -> tuple["Leader", Any]:
        """The same path, measured from an origin near it, and that origin."""
        return self, 0.0


class _Cubics(Leader):
    """Cubic pieces between `times`, at rest before the first time and after the last."""

    times: Float[Array, " K"]
    coefficients: Float[Array, "K-1 4 n"]

    def motion(self, t: Array, state: None) -> Motion:
        piece = count_reached(self.times[1:-1], t)
        a, b, c, d = pick(self.coefficients, piece)
        s = jnp.clip(t, self.times[0], self.times[-1]) - pick(self.times[:-1], piece)
        moving = (self.times[0] <= t) & (t <= self.times[-1])
        return Motion(
            a + s * (b + s * (c + s * d)),
            jnp.where(moving, b + s * (2 * c + s * 3 * d), 0),
            jnp.where(moving, 2 * c + s * 6 * d, 0),
        )

    def next_break(self, t: Array) -> Array:
        return pick(jnp.append(self.times, jnp.inf), count_reached(self.times, t))


class Waypoints(Leader):
    """The C² cubic spline through `points` at `times`, at rest at both ends by default.

    With `stop=True` the leader comes to rest at every point, and moves straight between them.
    """

    times: Float[Array, " K"] = eqx.field(converter=numbers)
    points: Float[Array, "K n"] = eqx.field(converter=numbers)
    start_velocity: Float[Array, " n"] = eqx.field(converter=numbers, default=0.0)
    end_velocity: Float[Array, " n"] = eqx.field(converter=numbers, default=0.0)
    stop: bool = eqx.field(static=True, default=False)

    def motion(self, t: Array, state: None = None) -> Motion:
        return self.prepared().motion(t, state)

    def prepared(self) -> Leader:
        times, points = jnp.asarray(self.times), jnp.asarray(self.points)
        if len(times) == 1:
            times, points = jnp.append(times, times + 1), jnp.concatenate([points, points])
        span = jnp.diff(times)[:, None]
        slope = jnp.diff(points, axis=0) / span
        first, last = (jnp.broadcast_to(v, slope[:1].shape) for v in (self.start_velocity, self.end_velocity))
        if self.stop or len(times) == 2:
            velocity = jnp.concatenate([first, jnp.zeros_like(slope[1:]), last])
        else:
            before, after = span[:-1], span[1:]
            velocity = solve_tridiagonal(
                jnp.pad(after[:, 0], 1),
                jnp.pad(2 * (before + after)[:, 0], 1, constant_values=1),
                jnp.pad(before[:, 0], 1),
                jnp.concatenate([first, 3 * (after * slope[:-1] + before * slope[1:]), last]),
            )
        start, end = velocity[:-1], velocity[1:]
        square, cube = (3 * slope - 2 * start - end) / span, (start + end - 2 * slope) / span**2
        return _Cubics(times, jnp.stack([points[:-1], start, square, cube], axis=1))

    def validated(self, dimension: int, duration: float) -> "Waypoints":
        if values.is_random(self.times) or self.times.ndim != 1 or self.times.size == 0:
            raise InputError("leader.times must be a list of at least one time")
        values.check("leader.times", self.times)
        leader = Waypoints(
            self.times,
            values.fit("leader.points", self.points, (len(self.times), dimension)),
            values.fit("leader.start_velocity", self.start_velocity, (dimension,)),
            values.fit("leader.end_velocity", self.end_velocity, (dimension,)),
            self.stop,
        )
        if values.is_traced(leader):
            return leader
        if np.any(np.diff(self.times.astype(np.float32)) <= 0):
            raise InputError(f"leader.times must increase, got {self.times}")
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
        # A multiple of 1024 is exact in float32, and is 0 for paths that need no help.
        origin = 1024 * np.round(np.asarray(values.middle(self.points))[0] / 1024)
        return eqx.tree_at(lambda leader: leader.points, self, values.shifted(self.points, -origin)), origin


class DynamicLeader(Leader):
    """A leader that obeys `ẋ = dynamics(x, t)` from the position `start`."""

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
        return DynamicLeader(self.dynamics, values.fit("leader.start", self.start, (dimension,)))


class PathLeader(Leader):
    """A leader at `path(t)`, a twice differentiable JAX function."""

    path: Callable[[Array], Array] = eqx.field(static=True)

    def motion(self, t: Array, state: None = None) -> Motion:
        def with_rate(function: Callable) -> Callable:
            return lambda t: jax.jvp(function, (t,), (jnp.ones_like(t),))

        (position, velocity), (_, acceleration) = with_rate(with_rate(self.path))(t)
        return Motion(position, velocity, acceleration)
