"""Knowing a function by what it computes: a hash of its traced program and constants, the same in every process.

A name does not do that. Two lambdas share one, and a function keeps it when a number that it closes over changes.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.problem import values
from neurocoord_jax.problem.leaders import Leader, Motion
from neurocoord_jax.problem.plants import Plant
from neurocoord_jax.problem.scenario import Instance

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
    if isinstance(value, core.ClosedJaxpr):
        yield from _tokens(value.jaxpr)
        yield from map(_array_token, value.consts)
    elif isinstance(value, core.Jaxpr):
        yield from _program_tokens(value)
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


def _plant(plant: Plant, seen: Observation) -> Any:
    here = (seen.position, seen.velocity, seen.t)
    return plant.f(*here), plant.g(*here)


def _leader(leader: Leader, t: Any) -> Any:
    leader = leader.prepared()
    state = jax.tree.map(jnp.asarray, leader.initial_state())
    return state, leader.motion(t, state), leader.rate(t, state), leader.next_break(t)


def _law(law: Controller, seen: Observation) -> Any:
    state = jax.tree.map(jnp.asarray, law.initial_state())
    return state, law.command(seen, state), law.rate(seen, state, seen.e1)


def _network(network: Any, instance: Instance, team: Observation) -> Any:
    network = network.prepared()
    network = network.for_run(instance) or network
    return network(team), network.outside(team.position)


def model_fingerprints(template: Instance, controller: Controller | None) -> dict[str, str]:
    """The fingerprints of a job's `plant`, `leader`, `law` and `network`. Their parameters are not part of them."""
    instance = jax.eval_shape(values.draw, template, jax.random.key(0))
    followers, dimension, order = instance.team
    t, x = values.like(), values.like(dimension)
    rate: Any = x if order == 2 else None
    plant = jax.tree.map(lambda parameter: values.like(*parameter.shape[1:]), instance.agents)
    seen = Observation(t, x, rate, x, rate, values.like(followers + 1, order * dimension))
    found = {"plant": fingerprint(_plant, plant, seen), "leader": fingerprint(_leader, instance.leader, t)}
    if controller is None:
        return found
    if controller.privileged:
        seen = seen._replace(plant=plant, leader=Motion(x, x, x))
    found["law"] = fingerprint(_law, controller.with_gains(dict.fromkeys(controller.gains, t)), seen)
    if controller.network is not None:
        team = jax.tree.map(lambda entry: values.like(followers, *entry.shape), seen)
        found["network"] = fingerprint(_network, controller.network, instance, team)
    return found
