"""Knowing a function by what it computes: a hash of its traced program and constants, the same in every process.

A name does not do that. Two lambdas share one, and a function keeps it when a number that it closes over changes.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from neurocoord_jax.control import probing
from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.problem import values
from neurocoord_jax.problem.forces import PairForce
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.leaders import Leader
from neurocoord_jax.problem.metrics import Snapshot
from neurocoord_jax.problem.vehicles.contract import Vehicle, initial_state_of
from neurocoord_jax.system.places import MovingPlaces
from neurocoord_jax.system.survey import example_snapshot

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def _array_token(array: Any) -> str:
    if isinstance(array, jax.core.Tracer):
        return str(array.aval)
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"


def _program_tokens(jaxpr: core.Jaxpr) -> Iterator[str]:
    """Each equation in turn, with variables numbered in the order of their appearance."""
    numbers: dict[Any, int] = {}

    def variables(atoms: Any) -> Iterator[str]:
        for atom in atoms:
            literal = isinstance(atom, core.Literal)
            yield _array_token(atom.val) if literal else f"{numbers.setdefault(atom, len(numbers))}:{atom.aval}"

    yield from variables([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from variables([*equation.invars, *equation.outvars])
        yield from _tokens(sorted(equation.params.items()))
    yield from variables(jaxpr.outvars)


def _tokens(value: Any) -> Iterator[str]:
    """A jaxpr, or an equation's parameter, as text. A printed jaxpr omits constants, and shows memory addresses."""
    if isinstance(value, core.Jaxpr):
        yield from _program_tokens(value)
        yield from map(_array_token, value.consts)
    elif isinstance(value, np.ndarray | jax.Array):
        yield _array_token(value)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _tokens(item)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    elif callable(value) and not isinstance(value, type):
        yield type(value).__name__  # A callback or a derivative rule, which tracing does not enter.
    else:
        yield _ADDRESS.sub("", repr(value))


def fingerprint(function: Callable, *arguments: Any) -> str:
    """The hash of `function`, traced for arguments of these shapes. Their values do not count."""
    # JAX remembers a function's trace, and would miss a changed global. A new lambda is traced anew.
    jaxpr = jax.make_jaxpr(lambda *traced: function(*traced))(*arguments)
    return hashlib.sha256("\n".join(_tokens(jaxpr)).encode()).hexdigest()[:16]


def _plant(agent: Any, seen: Observation, u: Any, pushed: bool) -> Any:
    if not isinstance(agent, Vehicle):
        here = (seen.position, seen.velocity, seen.t)
        return agent.f(*here), agent.g(*here)
    state = initial_state_of(agent, seen.position, seen.velocity)
    outputs = agent.position(state), agent.velocity(state) if agent.order == 2 else None
    return state, agent.rate(state, u, seen.t), outputs, agent.response(state, seen.position) if pushed else None


def _leader(leader: Leader, t: Any) -> Any:
    leader = leader.prepared()
    state = jax.tree.map(jnp.asarray, leader.initial_state())
    return state, leader.motion(t, state), leader.rate(t, state), leader.next_break(t)


def _task(instance: Instance, seen: Observation) -> Any:
    places = MovingPlaces.of(instance)
    forces = [force.between(seen.position) for force in instance.forces if isinstance(force, PairForce)]
    return places and places.paths_at(seen.t), forces


def _metrics(instance: Instance, now: Snapshot) -> Any:
    return [metric.function(now) for metric in instance.metrics.values()]


def _network(network: Any, instance: Instance, team: Observation) -> Any:
    network = network.prepared()
    network = network.for_run(instance) or network
    return network(team), network.outside(team.position)


def model_fingerprints(template: Instance, controller: Controller | None) -> dict[str, str]:
    """The fingerprints of a job's `plant`, `leader`, `task`, `law`, `metrics` and `network`, without their numbers."""
    instance = jax.eval_shape(values.draw, template, jax.random.key(0))
    seen, plant = probing.example_observation(instance), functools.partial(_plant, pushed=bool(instance.forces))
    found = {
        "plant": fingerprint(plant, instance.agents.like_one(), seen, values.like(instance.inputs)),
        "leader": fingerprint(_leader, instance.leader, seen.t),
        "task": fingerprint(_task, instance, seen),
    }
    if controller is None:
        return found
    one = probing.example(instance, controller)
    found["law"] = fingerprint(probing.exercise, *one)
    found["metrics"] = fingerprint(functools.partial(_metrics, instance), example_snapshot(instance, one))
    if controller.network is not None:
        team = jax.tree.map(lambda x: jax.ShapeDtypeStruct((instance.team[0], *x.shape), x.dtype), one.seen)
        found["network"] = fingerprint(_network, controller.network, instance, team)
    return found
