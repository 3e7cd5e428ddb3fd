"""Changes during a run, other than those of the formation: switching graphs, and faults."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem import values
from neurocoord_jax.problem.graphs import Graph
from neurocoord_jax.problem.plants import Plant


class GraphSwitch(eqx.Module):
    """From the time `start` on, this graph applies. It may cut followers off."""

    graph: Graph
    start: values.Numbers = eqx.field(converter=values.numbers)


class Fault(eqx.Module):
    """From the time `start` on, one follower (1 to N) has these values of its plant's parameters."""

    follower: int = eqx.field(static=True)
    parameters: dict[str, Any]
    start: values.Numbers = eqx.field(converter=values.numbers)

    def validated(self, agents: Plant, followers: int) -> "Fault":
        if not 1 <= self.follower <= followers:
            raise InputError(f"fault.follower must be 1 to {followers}, got {self.follower}")
        known, checked = agents.parameters, {}
        for name, value in self.parameters.items():
            if name not in known:
                raise unknown("key", f"fault.{name}", known)
            checked[name] = values.fit(f"fault.{name}", value, known[name].shape[1:], positive=name in agents.positive)
        return Fault(self.follower, checked, values.fit("fault.start", self.start, (), positive=True))

    def applied(self, agents: Plant, t: Array) -> Plant:
        """The agents at time `t`."""
        changed = {}
        for name, new in self.parameters.items():
            old = agents.parameters[name]
            hit = (jnp.arange(len(old)) == self.follower - 1) & (self.start <= t)
            changed[name] = jnp.where(hit.reshape((-1,) + (1,) * new.ndim), new[None], old)
        return agents.with_parameters(changed)
