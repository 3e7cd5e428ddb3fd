"""The closed loop's matrices, for the tools of linear control."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from neurocoord_jax.control import probing
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.engine.plan import check_job, in_default_precision
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.state import State
from neurocoord_jax.system.survey import survey

MAX_STATES = 5000


class Linearisation(NamedTuple):
    """`ẋ = A x + B w` and `y = C x + D w`. `control.ss(*matrices)` makes a python-control system of it.

    `w` is a disturbance that adds to what each plant gets, and `y` holds the position errors. Both run through
    follower 1's entries first. The state lists the positions and then the velocities (or else the vehicles' own
    states), the actuators' states, and the laws'.

    Example:
        >>> matrices = Linearisation(A=np.array([[-2.0]]), B=np.ones((1, 1)), C=np.ones((1, 1)), D=np.zeros((1, 1)))
        >>> np.linalg.eigvals(matrices.A).real.tolist()
        [-2.0]
    """

    A: Float[np.ndarray, "x x"]
    B: Float[np.ndarray, "x w"]
    C: Float[np.ndarray, "y x"]
    D: Float[np.ndarray, "y w"]


def _check_linearisable(instance: Instance, controller: Controller) -> None:
    check_job(instance, controller)
    if instance.hardware is not None or controller.is_triggered:
        raise InputError("a loop with samples or triggers has no continuous linearisation: leave out [hardware]")


def _check_no_switching(loop: ClosedLoop, y: State) -> None:
    command = loop.commands(loop.observe(jnp.zeros(()), y), y)
    if np.any((command.switching != 0) & (command.layer == 0)):
        raise InputError("a switching term has no slope at e = 0: give the law a boundary layer")


def linearise(instance: Instance, controller: Controller, t: float = 0.0) -> Linearisation:
    """The closed loop's Jacobians, in float64, with every follower in its place and moving with it.

    The laws and the leader have their initial states. The point is an equilibrium only if the law holds the team there.

    Args:
        t: The time whose formation, graph and plants apply.

    Example:
        >>> import neurocoord_jax as nc
        >>> lone = nc.Scenario(
        ...     graph=nc.make_graph("path", 1), leader=nc.Waypoints([0], 0.0), agents=nc.Aerial(mass=1.0),
        ...     position=0.0, dimension=1, duration=1,
        ... )
        >>> linearise(lone.sample(jax.random.key(0)), nc.PD(kp=2, kd=3)).A.round(6).tolist()
        [[0.0, 1.0], [-2.0, -3.0]]
    """
    _check_linearisable(instance, controller)
    if not 0 <= t <= instance.duration:
        raise InputError(f"t must lie within the run, 0 to {instance.duration:g}, got {t}")
    size = instance.team[0] * probing.state_size(instance, controller)
    if size > MAX_STATES:
        raise InputError(f"the loop has about {size:,} states, and linearise takes up to {MAX_STATES:,}")
    with jax.enable_x64(True):
        instance, controller = in_default_precision((instance, controller))
        loop, y = _in_formation(instance, controller, jnp.asarray(float(t)))
        _check_no_switching(loop, y)
        return Linearisation(*map(np.asarray, jax.jit(_jacobians)(loop, y)))


def _in_formation(instance: Instance, controller: Controller, t: Array) -> tuple[ClosedLoop, State]:
    found = dataclasses.replace(survey(instance, controller), switched=())
    constants = RunConstants.of(instance, controller, {}, found)
    loop, zero = constants.closed_loop(controller, t, t), jnp.zeros(())
    leader, places = loop.motion(zero, constants.start), loop.places_at(zero, constants.start)
    velocity: Any = None if instance.velocity is None else leader.velocity[None] + places.velocity
    placed = dataclasses.replace(instance, position=leader.position[None] + places.position, velocity=velocity)
    y = RunConstants.of(placed, controller, {}, found).start
    rate: Any = None if velocity is None else places.velocity
    return loop, y._replace(delta=places.position - loop.places, delta_rate=rate)


def _own_parts(y: State) -> tuple:
    """Of a state or a rate, the parts that do not follow from the others."""
    return (y.delta, y.delta_rate) if y.vehicle is None else y.vehicle, y.actuator, y.law


def _jacobians(loop: ClosedLoop, at: State) -> tuple[Array, ...]:
    zero, (point, unflatten) = jnp.zeros(()), ravel_pytree(_own_parts(at))

    def state(x: Array) -> State:
        bodies, actuator, law = unflatten(x)
        y = at._replace(actuator=actuator, law=law)
        if at.vehicle is None:
            return y._replace(delta=bodies[0], delta_rate=bodies[1])

        def moved(method: Any) -> Array:
            return jax.vmap(method)(loop.agents, bodies) - jax.vmap(method)(loop.agents, at.vehicle)

        kind = type(loop.agents)
        rate: Any = None if at.delta_rate is None else at.delta_rate + moved(kind.velocity)
        return y._replace(vehicle=bodies, delta=at.delta + moved(kind.position), delta_rate=rate)

    def system(x: Array, w: Array) -> tuple[Array, Array]:
        y = state(x)
        rate = loop.evaluate(zero, y, w.reshape(loop.no_input().shape)).rate
        return ravel_pytree(_own_parts(rate))[0], loop.position_errors(zero, y).ravel()

    rates, outputs = jax.jacfwd(system, (0, 1))(point, loop.no_input().ravel())
    return *rates, *outputs
