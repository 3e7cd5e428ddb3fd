"""A scenario, and the instances that are drawn from it."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from neurocoord_jax.compiling import quick_filter_jit
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem import spacing, values
from neurocoord_jax.problem.actuators import Actuator
from neurocoord_jax.problem.events import Fault, GraphSwitch
from neurocoord_jax.problem.forces import Force
from neurocoord_jax.problem.formations import Formation
from neurocoord_jax.problem.generators import RandomGraph
from neurocoord_jax.problem.graphs import Graph, SparseGraph
from neurocoord_jax.problem.hardware import Hardware
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.leaders import Leader, Motion
from neurocoord_jax.problem.metrics import PAIRS_UP_TO, STANDARD_METRICS, Metric, window_edge
from neurocoord_jax.problem.plants import Dynamics
from neurocoord_jax.problem.safety import Safety
from neurocoord_jax.problem.schedule import check_starts, final_graphs
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.problem.success import Limit
from neurocoord_jax.problem.tasks import Containment, Leaders, NoLeader, Presence

MAX_SAVED_TIMES = 1_000_000
MAX_DIMENSION = 12


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scenario:
    """A distribution of instances. Any number of the leader, the formations, the agents and the start may
    be a distribution, such as `Uniform`, and one number stands for every follower and axis.

    Attributes:
        leader: `None` for a team that only seeks agreement. The graph's links from node 0 are then left out.
        dimension: By default the plant's own, or 3.
        relative_start: Whether `position` is measured from the leader's start.
        switches, faults: Changes of the graph and of an agent's parameters during the run.
        hardware: Runs the controller in the sampled mode.
        presence: The followers that join late or leave early.
        forces: From the other agents, and from chance.
        link_range: A link fades out over the last tenth of this distance. On a complete graph, that gives a graph
            by proximity.
        safety: Bodies, obstacles, and how collisions are avoided.
        metrics: Your own, by name.
        metrics_after: The time from which `largest_position_error` counts.
        success: Limits on metrics. A run succeeds if it is bounded and meets them all.
        controller: The controller that the scenario's file names, if any.
        policies: The controllers that it lists for a comparison.
        source, folder: The tables of that file, which saved results record, and where it lies.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> scenario = Scenario(
        ...     graph=nc.make_graph("ring", 4), leader=nc.Waypoints([0, 10], [[0, 0], [5, 5]]),
        ...     agents=nc.PlanarVehicle(mass=nc.Uniform(1, 2)), position=nc.Uniform(-3, 3), duration=20,
        ... )
        >>> scenario.followers, scenario.dimension
        (4, 2)
    """

    graph: Graph | RandomGraph
    leader: Leader | Leaders | None
    agents: Dynamics
    position: Any
    duration: float
    velocity: Any = 0.0
    formations: Sequence[Formation] = (Formation(0.0),)
    dimension: Any = None
    relative_start: bool = False
    switches: Sequence[GraphSwitch] = ()
    faults: Sequence[Fault] = ()
    hardware: Hardware | None = None
    actuator: Actuator | None = None
    presence: Sequence[Presence] = ()
    forces: Sequence[Force] = ()
    link_range: Any = None
    safety: Safety | None = None
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    metrics_after: float | None = None
    save_every: float = 1.0
    solver: SolverSettings = dataclasses.field(default_factory=SolverSettings)
    success: Mapping[str, Limit] = dataclasses.field(default_factory=dict)
    controller: Any = None
    source: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    policies: dict[str, Any] = dataclasses.field(default_factory=dict)
    folder: Path = Path()
    template: Instance = dataclasses.field(init=False, repr=False)
    """An instance whose random parts are not yet drawn."""

    def __post_init__(self) -> None:
        graphs = final_graphs(self.graph, self.switches, self.leader, self.presence)
        values.check("duration", self.duration, positive=True)
        values.check("save_every", self.save_every, positive=True)
        if self.duration / self.save_every > MAX_SAVED_TIMES:
            raise InputError(f"duration / save_every gives over {MAX_SAVED_TIMES:,} saved times: raise save_every")
        if self.dimension is None:
            object.__setattr__(self, "dimension", self.agents.dimension or 3)
        if not 1 <= self.dimension <= MAX_DIMENSION:
            raise InputError(f"the dimension must be 1 to {MAX_DIMENSION}, got {self.dimension}")
        shape = (self.followers, self.dimension)
        leader, origin = self._first_leader().validated(self.dimension, self.duration).recentred()
        origin = values.fit("the leader's origin", origin, shape[1:])
        position = values.fit("agents.position", self.position, shape)
        agents = self.agents.validated(*shape)
        template = Instance(
            graph=graphs.first,
            leader=leader,
            formations=self._validated_formations(shape),
            agents=agents,
            position=position if self.relative_start else values.shifted(position, -origin),
            velocity=values.fit("agents.velocity", self.velocity, shape) if self.agents.order == 2 else None,
            origin=origin,
            switches=graphs.switches,
            faults=tuple(fault.validated(agents, self.followers) for fault in self.faults),
            hardware=None if self.hardware is None else self.hardware.validated(self.duration, agents.order),
            seed=values.Uniform(0, 2**23, shape=(2,)),  # type: ignore[arg-type]
            duration=float(self.duration),
            save_every=float(self.save_every),
            solver=self.solver,
            actuator=self.actuator and self.actuator.validated(self.followers, agents.input_size(self.dimension)),
            forces=tuple(force.validated(*shape, self.duration) for force in self.forces),
            link_range=self._validated_range(),
            camps=graphs.camps,  # type: ignore[arg-type]
            containment=self._containment(graphs.first, origin),
            present=graphs.present,  # type: ignore[arg-type]
            metrics={name: metric.validated(name, self.duration) for name, metric in self.metrics.items()},
            metrics_after=window_edge("metrics.after", self.metrics_after, self.duration),
        )
        if self.safety is not None:
            if self.leader is None and self.safety.leader_radius is not None:
                raise InputError("safety.leader_radius does not apply to a team without a leader")
            safety = spacing.with_spacing(self.safety.validated(*shape), template)
            template = dataclasses.replace(template, safety=safety)
        object.__setattr__(self, "template", template)
        self._check_success()
        if agents.may_be_undefined and not values.is_traced(template):
            _check_start(self.sample(jax.random.key(0), np.arange(max(1, 160 // self.followers))))
        if self.safety is not None and not values.is_traced((template, jnp.zeros(()) + 0)):
            spacing.check_room(template, self.sample(jax.random.key(0)))

    def _check_success(self) -> None:
        for name in self.success.keys() - self.metrics.keys():
            if name not in STANDARD_METRICS:
                raise unknown("metric in success", name, [*STANDARD_METRICS, *self.metrics])
            if name == "chattering" and self.hardware is None:
                raise InputError("success.chattering needs the sampled mode, with a [hardware] table")
            if name in ("least_clearance", "collision_time", "infeasible_time") and self.safety is None:
                raise InputError(f"success.{name} needs bodies: set safety.radius")
            if name == "least_distance" and self.followers > PAIRS_UP_TO:
                raise InputError(f"success.least_distance needs a team of at most {PAIRS_UP_TO}")

    def _first_leader(self) -> Leader:
        if isinstance(self.leader, Leaders):
            return self.leader.leaders[0]
        return NoLeader(self.dimension) if self.leader is None else self.leader

    def _containment(self, graph: Graph, origin: np.ndarray) -> Containment | None:
        if not isinstance(self.leader, Leaders) or len(self.leader.leaders) == 1:
            return None
        imperfections = [getattr(self.hardware, name, None) for name in ("delay", "packet_loss", "range")]
        if any(each is not None for each in (*imperfections, self.link_range)):
            raise InputError("several leaders need links without delay, loss or range: the graph decides the places")
        return Containment.of(self.leader, graph.to_links(), origin, self.duration)

    def _validated_range(self) -> Any:
        if self.link_range is None:
            return None
        if isinstance(self.graph, SparseGraph):
            raise InputError("graph.range needs a dense graph: set graph.sparse = false")
        return values.fit("graph.range", self.link_range, (), positive=True)

    def _validated_formations(self, shape: tuple[int, int]) -> tuple[Formation, ...]:
        check_starts("formation.start", [formation.start for formation in self.formations])
        return tuple(formation.validated(shape, isinstance(self.leader, Leader)) for formation in self.formations)

    @property
    def followers(self) -> int:
        return self.graph.followers

    def replace(self, **changes: Any) -> "Scenario":
        """A copy with some fields changed. It no longer claims to be its file."""
        changes.setdefault("source", None)
        return dataclasses.replace(self, **changes)

    def sample(self, key: PRNGKeyArray, index: ArrayLike = 0) -> Instance:
        """Instance number `index` of the stream `key`, as every sweep with that key meets it.

        An array of indices gives a batch of instances, with a leading axis.
        """
        return sample(self.template, self.relative_start, key, jnp.asarray(index, jnp.uint32))

    def draw(self, key: PRNGKeyArray, index: ArrayLike = 0) -> Instance:
        """As `sample`, but with the numbers as the scenario states them: a relative start stays relative, and
        nothing is moved apart.
        """
        return sample(self.template, None, key, jnp.asarray(index, jnp.uint32))


def _leader_start(leader: Leader) -> Motion:
    return leader.motion(jnp.zeros(()), leader.initial_state())


def _check_start(instances: Instance) -> None:
    """Refuse dynamics that are unsound where runs start."""

    def one(agent: Dynamics, position: Array, velocity: Array) -> dict[str, Array]:
        return collections.OrderedDict(agent.faults_at(position, velocity, jnp.zeros(())))

    position = instances.origin[:, None] + instances.position
    for fault, found in jax.jit(jax.vmap(jax.vmap(one)))(instances.agents, position, instances.velocity).items():
        for k, i in np.argwhere(np.asarray(found))[:1]:
            raise InputError(f"the plant's {fault} for follower {i + 1}, starting at {position[k, i]}")


def placed(drawn: Instance, relative_start: bool) -> Instance:
    """The instance with these drawn numbers."""
    if relative_start:
        drawn = dataclasses.replace(drawn, position=drawn.position + _leader_start(drawn.leader).position[None])
    return spacing.arranged(drawn)


@quick_filter_jit
def sample(template: Instance, relative_start: bool | None, key: PRNGKeyArray, index: Any) -> Instance:
    def one(index: Array) -> Instance:
        drawn = values.draw(template, jax.random.fold_in(key, index))
        return drawn if relative_start is None else placed(drawn, relative_start)

    return jax.vmap(one)(index) if index.ndim else one(index)
