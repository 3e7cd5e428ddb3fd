"""One agent's controller on its own, as it would run on a robot."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from neurocoord_jax.control import team
from neurocoord_jax.control.contract import Controller, Neighbours, Observation
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.obstacles import direction
from neurocoord_jax.problem.plants import Plant
from neurocoord_jax.problem.proximity import Nearby
from neurocoord_jax.problem.safety import Safety
from neurocoord_jax.problem.values import like


class Readings(NamedTuple):
    """What an agent has at one sample. Rows are nodes: the leader, and then the followers."""

    t: Float[ArrayLike, ""]
    states: Float[ArrayLike, "N+1 k"]
    """Positions, and then any velocities. The agent's own row is its own measurement."""
    offsets: Float[ArrayLike, "N+1 n"]
    """Each node's wanted position, less this agent's."""
    weights: Float[ArrayLike, " N+1"]
    """0 for a node that is not heard."""
    messages: Any = None
    vehicle_state: Any = None


def _observation(readings: Any, follower: int) -> Observation:
    """Works on NumPy's arrays too, whose precision keeps small errors far from the origin."""
    t, states, offsets, weights, messages, vehicle_state = readings
    dimension, heard, own = offsets.shape[1], (weights != 0)[:, None], states[follower]
    relative, offsets = heard * (states - own[None]), heard * offsets
    moving, nodes = len(own) > dimension, np.arange(len(weights), dtype=np.int32)
    # A negative weight asks for the opposite of the neighbour's state.
    against = (abs(weights) - weights).sum() * own
    errors = against - (weights[:, None] * relative).sum(axis=0)
    links: Any = (nodes, heard[:, 0], weights, relative[:, :dimension], relative[:, dimension:] if moving else None)
    return Observation(
        t=t,
        position=own[:dimension],
        velocity=own[dimension:] if moving else None,  # type: ignore[arg-type]
        e1=errors[:dimension] + (weights[:, None] * offsets).sum(axis=0),
        e1_rate=errors[dimension:] if moving else None,  # type: ignore[arg-type]
        states=(heard | (nodes == follower)[:, None]) * states,
        number=np.int32(follower),  # type: ignore[arg-type]
        vehicle_state=vehicle_state,
        neighbours=Neighbours(*links, offsets, messages),  # type: ignore[call-arg]
    )


class Body(NamedTuple):
    """Something that an `Agent` senses. For a box or a wall, give its nearest point, with the radius 0.

    >>> other_robot = Body(position=[1.0, 0.0], velocity=[-0.2, 0.0], radius=0.1, is_follower=True)
    """

    position: ArrayLike
    velocity: ArrayLike
    radius: float
    is_follower: bool = False
    """Whether it avoids this agent too."""


def _padded(bodies: Sequence[Body], dimension: int) -> Float[np.ndarray, "rows 2*{dimension}+2"]:
    """In a power of two of rows, since each number of them compiles."""
    rows = np.full((max(8, 1 << len(bodies).bit_length()), 2 * dimension + 2), -1.0)
    for row, body in zip(rows, bodies, strict=False):
        row[:] = np.hstack(body)  # type: ignore[arg-type]
    if not np.isfinite(rows).all():
        raise InputError("a sensed body is NaN or infinite")
    return rows


def _sensed(safety: Safety, position: Any, rows: Any) -> Nearby:
    dimension = len(position)
    (distance, away), radius = direction(jnp.asarray(position[None] - rows[:, :dimension])), rows[:, -2]
    clearance = distance - radius - safety.radius[0]
    return Nearby(radius >= 0, clearance, distance, away, rows[:, dimension:-2], rows[:, -1] > 0).within(safety.range)


def _as_team(seen: Observation) -> Observation:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], seen)


class _Setup(eqx.Module):
    period: Any
    limit: Any
    saturation: Any
    safety: Safety | None
    plant: Plant | None


@jax.jit
def _step(law: Controller, seen: Observation, state: Any, setup: _Setup) -> tuple:
    """The input, the next state, the message, and whether that is due to be sent."""
    seen, due = _as_team(seen), jnp.ones(1, bool)
    if law.is_triggered:
        due = team.triggers(law, seen, state) > 0
        state = team.jumped(law, seen, state, due)

    def plant() -> tuple[Array, Array]:
        assert setup.plant is not None
        here = jax.tree.map(lambda x: x[0], (seen.position, seen.velocity, seen.t))
        return setup.plant.f(*here)[None], jnp.asarray(setup.plant.g(*here), float)[None]

    method: Any = setup.safety and setup.safety.avoid
    shaping = team.Shaping(setup.limit, setup.saturation, setup.safety, method, setup.plant and plant)  # type: ignore[arg-type]
    u, state = team.sample(law, seen, state, setup.period, shaping)
    return u[0], state, jax.tree.map(lambda x: x[0], team.messages(law, seen, state)), due[0]


class Agent:
    """Follower number `follower` (1 to `followers`) of a team, sampled `rate` times a second.

    It holds the law's `state`, and computes the same inputs as the simulator's sampled mode.

    Args:
        saturation: The largest length of the input.
        limit: The largest size of each of its entries.
        safety: The agent's radius, and how it avoids what it senses. With `avoid=True`, that is by the filter.
        plant: The model for the filter. By default, the input is the agent's acceleration, or else its velocity.

    Attributes:
        message: After a step, what to send to those that hear this agent, or `None` if nothing is due.

    Example:
        >>> import neurocoord_jax as nc
        >>> agent = Agent(nc.PD(kp=2, kd=1), follower=1, followers=1, rate=100)
        >>> agent.step(0.0, [1.0], [0.0], neighbours={0: ([0.0], [0.0])}, offsets={0: [0.0]}).tolist()
        [-2.0]
    """

    def __init__(
        self,
        controller: Controller,
        follower: int,
        followers: int,
        rate: float,
        saturation: float | None = None,
        *,
        limit: ArrayLike | None = None,
        safety: Safety | None = None,
        plant: Plant | None = None,
    ) -> None:
        if controller.privileged:
            raise InputError(f"{type(controller).__name__} needs the plant, which an agent does not know")
        if not 1 <= follower <= followers or not rate > 0:
            raise InputError(f"an agent needs a follower in 1 to {followers} and a positive rate")
        gains = {name: jnp.broadcast_to(x, (followers,))[follower - 1] for name, x in controller.gains.items()}
        self._whole, self.law = controller, controller.with_gains(gains)
        if controller.network is not None:
            own = controller.network.prepared().for_agent(follower - 1)
            self.law = eqx.tree_at(lambda law: law.network, self.law, own)
        self.follower, self.followers = follower, followers
        limit = None if limit is None else np.atleast_2d(np.asarray(limit, float))
        if safety is not None:
            if safety.obstacles or np.ndim(safety.radius):
                raise InputError("an agent's safety has its own radius, and no obstacles: give `step` what it senses")
            method = "filter" if safety.avoid is True else safety.avoid
            safety = dataclasses.replace(safety.validated(1, 1).with_range(method or None, followers), avoid=method)
        self._setup = _Setup(1 / rate, limit, saturation, safety, plant)
        self.state = None if controller.looks_at_start else team.initial_states(self.law, 1, None)
        self.message: Any = None
        self._blank_message: Any = None
        self._started = False

    def step(
        self,
        t: float,
        position: ArrayLike,
        velocity: ArrayLike | None,
        neighbours: Mapping[int, tuple[Any, Any]],
        offsets: Mapping[int, ArrayLike],
        weights: Mapping[int, float] | None = None,
        *,
        messages: Mapping[int, Any] | None = None,
        vehicle_state: Any = None,
        bodies: Sequence[Body] = (),
    ) -> Array:
        """The input to hold until the next sample.

        Args:
            velocity: `None` for a first-order agent.
            neighbours: Each node that is heard (0 is the leader), with its position and velocity.
            offsets: Each such node's `c_ij`: its wanted position less this agent's.
            weights: Each such node's. By default they are 1.
            messages: For a law that sends them, each such node's latest. A node without one is not heard.
            vehicle_state: For a law that reads it.
            bodies: With `safety`, those that the agent senses.
        """
        order, dimension = (1 if velocity is None else 2), np.size(position)
        self._whole.check_fits(self.followers, dimension, order)
        nodes = self.followers + 1
        states, wanted, heard = np.zeros((nodes, order, dimension)), np.zeros((nodes, dimension)), np.zeros(nodes)
        states[self.follower] = np.array([position, velocity][:order])
        for node, packet in neighbours.items():
            if not 0 <= node <= self.followers or node == self.follower or node not in offsets:
                raise InputError(f"neighbour {node} must be another node in 0 to {self.followers}, with an offset")
            states[node], wanted[node] = np.array(packet[:order]), offsets[node]
            heard[node] = 1 if weights is None else weights[node]
        if not np.isfinite(states).all():
            raise InputError("a measurement is NaN or infinite")
        readings = Readings(np.float64(t), states.reshape(nodes, -1), wanted, heard, None, vehicle_state)
        seen = _observation(readings, self.follower)
        if self._setup.safety is not None:
            seen = seen._replace(nearby=_sensed(self._setup.safety, seen.position, _padded(bodies, dimension)))
        first = not self._started
        if first:
            self._start(seen)
        if self.law.sends_messages:
            seen = seen._replace(neighbours=self._told(readings, messages or {}))
        u, self.state, message, due = _step(self.law, seen, self.state, self._setup)
        self.message = message if self.law.sends_messages and (first or due) else None
        return u

    def _start(self, seen: Observation) -> None:
        if self.law.looks_at_start:
            self.state = team.initial_states(self.law, 1, _as_team(seen))
        sent = jax.eval_shape(team.messages, self.law, _as_team(seen), self.state)
        self._blank_message, self._started = jax.tree.map(lambda x: np.zeros(x.shape[1:]), sent), True

    def _told(self, readings: Readings, messages: Mapping[int, Any]) -> Neighbours:
        nodes, weights = range(self.followers + 1), np.asarray(readings.weights)
        weights = np.where([node in messages for node in nodes], weights, 0)
        each = [messages[node] if weights[node] else self._blank_message for node in nodes]
        rows = jax.tree.map(lambda blank, *each: np.array(each, float), self._blank_message, *each)
        return _observation(readings._replace(weights=weights, messages=rows), self.follower).neighbours

    def export(self, dimension: int, order: int = 2, vehicle_state: Any = None, bodies: int = 8) -> jax.export.Exported:
        """One step, with the gains and any network inside, as a program that needs neither Python nor this package.

        Its arguments are the law's `state`, then `t`, `states`, `offsets`, `weights`, `messages` and `vehicle_state` as
        in `Readings`, and then the sensed bodies. It returns the input, the next state, the message, and whether that
        is due.

        Args:
            vehicle_state: An example of one, for a law that reads it.
            bodies: With `safety`, the rows of what is sensed: a `Body`'s fields side by side, and a radius of -1 in
                a row that is not needed.
        """
        self._whole.check_fits(self.followers, dimension, order)
        nodes = self.followers + 1
        readings = Readings(like(), like(nodes, order * dimension), like(nodes, dimension), like(nodes))
        readings = readings._replace(vehicle_state=vehicle_state)

        def first(readings: Readings) -> tuple[Any, Any]:
            seen = _as_team(_observation(readings, self.follower))
            state = team.initial_states(self.law, 1, seen)
            return state, team.messages(self.law, seen, state)

        def step(state: Any, *fields: Any) -> tuple:
            seen = _observation(fields[:-1], self.follower)
            if self._setup.safety is not None:
                seen = seen._replace(nearby=_sensed(self._setup.safety, seen.position, fields[-1]))
            return _step(self.law, seen, state, self._setup)

        rows = None if self._setup.safety is None else like(bodies, 2 * dimension + 2)
        state, sent = jax.eval_shape(first, readings)
        readings = readings._replace(messages=jax.tree.map(lambda x: like(nodes, *x.shape[1:]), sent))
        return jax.export.export(jax.jit(step))(state, *readings, rows)
