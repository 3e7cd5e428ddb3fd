"""A scenario, and the instances that are drawn from it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import values
from neurocoord_jax.problem.formations import Formation
from neurocoord_jax.problem.graphs import Graph, RandomGraph
from neurocoord_jax.problem.leaders import Leader
from neurocoord_jax.problem.plants import Plant
from neurocoord_jax.problem.settings import SolverSettings

MAX_SAVED_TIMES = 1_000_000
MAX_DIMENSION = 12


class Instance(eqx.Module):
    """One formation instance, the paper's 𝓕. It holds no controller. Every number is an array leaf.

    The leader's path and `position` are measured from `origin`, which is zero unless the leader starts over
    512 m away: float32 would otherwise round away the formation.
    """

    graph: Graph
    leader: Leader
    formations: tuple[Formation, ...]
    agents: Plant
    position: Float[Array, "N n"]
    velocity: Float[Array, "N n"] | None
    origin: Float[Array, " n"]
    duration: float = eqx.field(static=True)
    save_every: float = eqx.field(static=True)
    solver: SolverSettings = eqx.field(static=True)

    @property
    def times(self) -> np.ndarray:
        """The saved times: from 0, every `save_every`, and the end."""
        count = int(np.ceil(self.duration / self.save_every * (1 - 1e-9)))
        return np.append(np.round(np.arange(count) * self.save_every, 12), self.duration)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scenario:
    """A distribution of instances. Any number of the leader, the formations, the agents and the start may
    be a `Uniform`, and one number stands for every follower and axis.

    Attributes:
        relative_start: Whether `position` is measured from the leader's start.
        controller: The controller that the scenario's file names, if any.
        source: The tables of that file, which saved results record.
    """

    graph: Graph | RandomGraph
    leader: Leader
    agents: Plant
    position: Any
    duration: float
    velocity: Any = 0.0
    formations: Sequence[Formation] = (Formation(0.0),)
    dimension: int = 3
    relative_start: bool = False
    save_every: float = 1.0
    solver: SolverSettings = dataclasses.field(default_factory=SolverSettings)
    controller: Any = None
    source: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    template: Instance = dataclasses.field(init=False, repr=False)
    """An instance whose random parts are not yet drawn."""

    def __post_init__(self) -> None:
        self.graph.validate()
        values.check("duration", self.duration, positive=True)
        values.check("save_every", self.save_every, positive=True)
        if self.duration / self.save_every > MAX_SAVED_TIMES:
            raise InputError(
                f"duration / save_every gives over {MAX_SAVED_TIMES:,} saved times: raise save_every"
            )
        if not 1 <= self.dimension <= MAX_DIMENSION:
            raise InputError(f"the dimension must be 1 to {MAX_DIMENSION}, got {self.dimension}")
        shape = (self.followers, self.dimension)
        leader, origin = self.leader.fitted(self.dimension, self.duration).recentred()
        origin = np.broadcast_to(origin, shape[1:])
        position = values.fit("agents.position", self.position, shape)
        template = Instance(
            graph=self.graph,  # type: ignore[arg-type]
            leader=leader,
            formations=self._fitted_formations(shape),
            agents=self.agents.fitted(*shape),
            position=position if self.relative_start else values.shifted(position, -origin),
            velocity=values.fit("agents.velocity", self.velocity, shape) if self.agents.order == 2 else None,
            origin=origin,
            duration=float(self.duration),
            save_every=float(self.save_every),
            solver=self.solver,
        )
        object.__setattr__(self, "template", template)

    def _fitted_formations(self, shape: tuple[int, int]) -> tuple[Formation, ...]:
        starts = [formation.start for formation in self.formations]
        if not values.is_traced(starts):
            values.check("formation.start", np.array(starts))
            if not starts or starts[0] != 0 or any(a >= b for a, b in itertools.pairwise(starts)):
                raise InputError(
                    f"formation.start must begin at 0 and increase, got {np.array(starts).tolist()}"
                )
        return tuple(
            Formation(values.fit("formation.places", formation.places, shape), formation.start)
            for formation in self.formations
        )

    @property
    def followers(self) -> int:
        return self.graph.followers

    def replace(self, **changes: Any) -> "Scenario":
        """A copy with some fields changed. It no longer claims to be its file."""
        return dataclasses.replace(self, **{"source": None, **changes})

    def sample(self, key: PRNGKeyArray, index: ArrayLike = 0) -> Instance:
        """Instance number `index` of the stream `key`, as every sweep with that key meets it.

        An array of indices gives a batch of instances, with a leading axis.
        """
        return _sample(self.template, self.relative_start, key, jnp.asarray(index, jnp.uint32))


@eqx.filter_jit
def _sample(template: Instance, relative_start: bool, key: PRNGKeyArray, index: Array) -> Instance:
    def one(index: Array) -> Instance:
        instance = values.draw(template, jax.random.fold_in(key, index))
        if not relative_start:
            return instance
        start = instance.leader.motion(jnp.zeros(()), instance.leader.initial_state()).position
        return eqx.tree_at(lambda i: i.position, instance, instance.position + start[None])

    return jax.vmap(one)(index) if index.ndim else one(index)
