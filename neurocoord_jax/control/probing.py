"""Tracing a law for one agent without running it: to check it, and to learn what it reads and what it uses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from neurocoord_jax.control.contract import Command, Controller, Neighbours, Observation
from neurocoord_jax.control.projection import MOST_VARIABLES
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.leaders import Motion
from neurocoord_jax.problem.proximity import Nearby
from neurocoord_jax.problem.safety import ALL_PAIRS_UP_TO, Safety
from neurocoord_jax.problem.tracing import check_same_shapes, explained, shapes_of
from neurocoord_jax.problem.values import like
from neurocoord_jax.problem.vehicles.contract import Vehicle, as_floats, initial_state_of


class Example(NamedTuple):
    """Stand-ins for one agent's law, for what it sees, and for its state."""

    law: Controller
    seen: Observation
    state: Any


def example_observation(instance: Instance, privileged: bool = False) -> Observation:
    """Stand-ins for what one agent of an instance, or of a template, sees. There are no messages yet."""
    (followers, dimension, order), agent = instance.team, instance.agents.like_one()
    slots, x = getattr(instance.graph, "slots", followers + 1), like(dimension)
    velocity: Any = x if order == 2 else None
    rows, whole = like(slots, dimension), jax.ShapeDtypeStruct((slots,), jnp.int32)
    links: Any = (whole, jax.ShapeDtypeStruct((slots,), bool), like(slots), rows, velocity and rows, rows)
    lags = instance.actuator is not None and instance.actuator.lag is not None
    return Observation(
        t=like(),
        position=x,
        velocity=velocity,
        e1=x,
        e1_rate=velocity,
        states=like(followers + 1, order * dimension),
        plant=agent if privileged else None,  # type: ignore[arg-type]
        leader=Motion(x, x, x) if privileged else None,
        number=jax.ShapeDtypeStruct((), jnp.int32),  # type: ignore[arg-type]
        vehicle_state=jax.eval_shape(initial_state_of, agent, x, velocity) if isinstance(agent, Vehicle) else None,
        applied=like(instance.inputs) if lags else None,
        neighbours=Neighbours(*links),
        nearby=None if instance.safety is None else _example_nearby(instance.safety, followers, dimension),  # type: ignore[arg-type]
    )


def _example_nearby(safety: Safety, followers: int, dimension: int) -> Nearby:
    bodies = followers if followers <= ALL_PAIRS_UP_TO else safety.neighbours
    bodies += (safety.leader_radius is not None) + sum(obstacle.count for obstacle in safety.obstacles)
    flags: Any = jax.ShapeDtypeStruct((bodies,), bool)
    return Nearby(flags, like(bodies), like(bodies), like(bodies, dimension), like(bodies, dimension), flags)


def example(instance: Instance, controller: Controller) -> Example:
    law = controller.with_gains(dict.fromkeys(controller.gains, like()))
    seen = example_observation(instance, controller.privileged)

    def begin(law: Controller, seen: Observation) -> tuple[Any, Any]:
        state = as_floats(law.start(seen))
        return state, as_floats(law.message(seen, state))

    state, message = shapes_of(f"the law {type(law).__name__}", begin, law, seen)
    heard = jax.tree.map(lambda x: like(len(seen.neighbours.weight), *x.shape), message)
    return Example(law, seen._replace(neighbours=seen.neighbours._replace(message=heard)), state)


def state_size(instance: Instance, controller: Controller) -> int:
    """How many rates one agent has that are not themselves a part of its state."""
    _, seen, state = example(instance, controller)
    return sum(leaf.size for leaf in jax.tree.leaves((seen.position, seen.vehicle_state, seen.applied, state)))


def exercise(law: Controller, seen: Observation, state: Any) -> dict[str, Any]:
    """What each of the law's methods returns."""
    unheard = seen._replace(neighbours=seen.neighbours._replace(message=None))
    message = as_floats(law.message(unheard, state))
    return {
        "start": law.start(unheard),
        "command": law.command(seen, state),
        "rate": law.rate(seen, state, seen.e1),
        "message": message,
        "leader_message": law.leader_message(Motion(*[seen.position] * 3), message),
        "trigger": law.trigger(seen, state),
        "jump": law.jump(seen, state),
    }


class Habits(NamedTuple):
    """What a law's code shows."""

    reads_states: bool
    reads_neighbours: bool
    terms: frozenset[str]
    """The fields of its `Command` that it sets."""


def habits(one: Example) -> Habits:
    terms: set[str] = set()

    def traced(law: Controller, seen: Observation, state: Any) -> Any:
        found = exercise(law, seen, state)
        terms.update(name for name, x in found["command"]._asdict().items() if isinstance(x, jax.Array) or np.any(x))
        return found

    with explained(f"the law {type(one.law).__name__}"):
        jaxpr = jax.make_jaxpr(traced)(*one).jaxpr
    read = jax.tree.unflatten(jax.tree.structure(one), dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]).seen
    # The shape of a state with a row for each link is read without any of the links' values.
    linked = any(jax.tree.leaves(read.neighbours)) or one.law.looks_at_start or one.law.sends_messages
    return Habits(read.states, linked, frozenset(terms))


def avoidance_method(instance: Instance, terms: frozenset[str]) -> str | None:
    """How agents avoid collisions, given the terms that their law's commands have."""
    asked = instance.safety is not None and instance.safety.avoid
    if not asked:
        return None
    has_surface, dimension = bool(terms & {"linear", "switching"}), instance.team[1]
    if not instance.agents.is_steered_along_axes:
        raise InputError("safety.avoid needs agents whose input pushes along the position's axes")
    if asked == "barrier" and not has_surface:
        raise InputError("the barrier acts through a command's linear or switching term, and this law has neither")
    # The barrier relies on forces without bound, applied at once.
    unbounded = has_surface and "wall" not in terms and instance.is_directly_actuated and instance.hardware is None
    method = asked if isinstance(asked, str) else "barrier" if unbounded else "filter"
    if method == "filter" and dimension > MOST_VARIABLES:
        raise InputError(f"the safety filter takes up to {MOST_VARIABLES} dimensions, got {dimension}")
    return method


def _check_shapes(one: Example, inputs: int) -> None:
    name = type(one.law).__name__
    found = shapes_of(f"the law {name}", exercise, *one)
    if not isinstance(found["command"], Command):
        raise InputError(f"{name}.command must return a Command")
    for field, value in found["command"]._asdict().items():
        allowed = [(), (inputs,)] if field == "feedforward" else [()]
        if value is not None and getattr(value, "shape", None) not in allowed:
            raise InputError(
                f"{name}.command returns a {field} of the wrong shape, {jax.tree.map(jnp.shape, value)}; "
                f"expected {' or '.join(map(str, allowed))}"
            )
    for method, wanted, whose in [
        ("rate", one.state, "its state has"),
        ("jump", one.state, "its state has"),
        ("leader_message", found["message"], "its message has"),
        ("trigger", like(), "it must be one number, of shape"),
    ]:
        check_same_shapes(f"{name}.{method}", found[method], wanted, whose)


def check_law(controller: Controller, instance: Instance) -> None:
    """Refuse a law that JAX cannot trace, that returns the wrong shapes, or that does not fit the agents."""
    agents, name = instance.agents, type(controller).__name__
    vehicle = type(agents).__name__
    if controller.privileged and isinstance(agents, Vehicle):
        raise InputError(f"the {name} law needs a plant's f and g, and {vehicle} is a vehicle, which has none")
    if controller.built_in and agents.is_steered_along_axes:
        return
    one = example(instance, controller)
    _check_shapes(one, instance.inputs)
    if agents.is_steered_along_axes:
        return
    command = jax.eval_shape(exercise, *one)["command"]
    along_axes = controller.network is not None or habits(one).terms & {"linear", "switching"}
    if along_axes or not command.feedforward.shape:
        raise InputError(
            f"the {name} law pushes along the position's axes, but the {instance.inputs} inputs of this {vehicle} are "
            f"its own: it needs a law, with no network, that returns Command(feedforward=...) of that size"
        )
