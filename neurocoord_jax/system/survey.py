"""The functions of a model that users may write, and what a look at their code shows before any run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.control import team
from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.problem.leaders import Motion
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.problem.values import is_random, like
from neurocoord_jax.system.switches import Source, Watched, watch

_TIME, _POSITION, _STATE = Source.TIME, Source.POSITION, Source.STATE
_SEEN: Any = Observation(_TIME, _POSITION, _STATE, _STATE, _STATE, _STATE | Source.NEIGHBOURS, Source.FIXED, _STATE)  # type: ignore[arg-type]


class Part(NamedTuple):
    """A method of one agent's plant, of its law, or of the leader."""

    call: Callable
    """Given the plant, law or leader, and then the method's arguments."""
    sources: tuple

    def watched(self, widths: Array | None, owner: Any, *arguments: Any) -> Watched:
        return watch(functools.partial(self.call, owner), arguments, self.sources, widths)


PARTS = {
    "f": Part(lambda plant, *here: plant.f(*here), (_POSITION, _STATE, _TIME)),
    "g": Part(lambda plant, *here: plant.g(*here), (_POSITION, _STATE, _TIME)),
    "command": Part(team.command_of, (_SEEN, _STATE)),
    "law_rate": Part(team.rate_of, (_SEEN, _STATE, _STATE)),
    "motion": Part(lambda leader, t, state: leader.motion(t, state), (_TIME, _POSITION)),
    "leader_rate": Part(lambda leader, t, state: leader.rate(t, state), (_TIME, _POSITION)),
}


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the solver must allow for in a model. The default is a model that is smooth."""

    timed: tuple[str, ...] = ()
    """The parts that switch in time."""
    switched: tuple[str, ...] = ()
    """The parts that switch with the state."""
    sharp: bool = False
    """Whether a narrow pulse could hide between long steps."""
    reads_neighbours: bool = False
    known: bool = True
    """Whether the plant and the law are our own, and so known not to be stiff."""


def survey(instance: Instance, controller: Controller) -> Survey:
    """Trace the users' parts of a model on shapes alone. The instance may be a scenario's template."""
    own_plant = not instance.agents.built_in
    own_law = not controller.built_in or (controller.privileged and own_plant)
    names = ["f", "g"] if own_plant else []
    names += ["command", "law_rate"] if own_law else []
    names += [] if instance.leader.built_in else ["motion", "leader_rate"]
    if not names:
        return Survey()

    def look(plant: Any, law: Controller, leader: Any) -> dict[str, Watched]:
        followers, dimension, order = instance.team
        t, x = jnp.zeros(()), jnp.zeros(dimension)
        v: Any = x if order == 2 else None
        privileges = (plant, Motion(x, x, x)) if law.privileged else ()
        seen = Observation(t, x, v, x, v, jnp.zeros((followers + 1, order * dimension)), *privileges)
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), law.initial_state())
        arguments = {
            **dict.fromkeys(("f", "g"), (plant, x, v, t)),
            "command": (law, seen, state),
            "law_rate": (law, seen, state, x),
        }
        if "motion" in names:
            leader = leader.prepared()
            arguments |= dict.fromkeys(("motion", "leader_rate"), (leader, t, leader.initial_state()))
        return {name: PARTS[name].watched(None, *arguments[name]) for name in names}

    plant = jax.tree.map(lambda leaf: like(*leaf.shape[1:]), instance.agents, is_leaf=is_random)
    leader = jax.tree.map(lambda leaf: like(*np.shape(leaf)), instance.leader, is_leaf=is_random)
    found = jax.eval_shape(look, plant, controller.with_gains(dict.fromkeys(controller.gains, like())), leader)
    reads_neighbours = any(part.reads_neighbours for part in found.values())
    if instance.hardware is not None:
        # A sampled law acts only at its samples.
        found = {name: part for name, part in found.items() if name not in ("command", "law_rate")}
    return Survey(
        timed=tuple(name for name, part in found.items() if part.timed),
        switched=tuple(name for name, part in found.items() if part.switched),
        sharp=any(part.sharp for part in found.values()),
        reads_neighbours=reads_neighbours,
        known=not (own_plant or own_law),
    )
