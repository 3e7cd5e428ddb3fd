"""One problem with all its numbers drawn."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from neurocoord_jax.problem.actuators import Actuator
from neurocoord_jax.problem.events import Fault, GraphSwitch
from neurocoord_jax.problem.forces import Force
from neurocoord_jax.problem.formations import Formation
from neurocoord_jax.problem.graphs import Graph
from neurocoord_jax.problem.hardware import Hardware
from neurocoord_jax.problem.leaders import Leader
from neurocoord_jax.problem.metrics import Metric
from neurocoord_jax.problem.plants import Plant
from neurocoord_jax.problem.safety import Safety
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.problem.tasks import Containment


class Instance(eqx.Module):
    """One formation instance, the paper's 𝓕. It holds no controller. Every number is an array leaf.

    The leader's path and `position` are measured from `origin`, which is zero unless the leader starts over
    512 m away: float32 would otherwise round away the formation.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
        >>> scenario.sample(jax.random.key(0)).team
        (4, 2, 1)
    """

    graph: Graph
    leader: Leader
    formations: tuple[Formation, ...]
    agents: Any
    """A `Plant` or a `Vehicle`."""
    position: Float[Array, "... N n"]
    velocity: Float[Array, "... N n"] | None
    origin: Float[Array, "... n"]
    switches: tuple[GraphSwitch, ...]
    faults: tuple[Fault, ...]
    hardware: Hardware | None
    seed: Float[Array, "... 2"]
    duration: float = eqx.field(static=True)
    save_every: float = eqx.field(static=True)
    solver: SolverSettings = eqx.field(static=True)
    actuator: Actuator | None = None
    forces: tuple[Force, ...] = ()
    link_range: Float[Array, "..."] | None = None
    camps: Float[Array, "... N"] | None = None
    """Only without a leader: each follower's side, 1 or -1, once the team agrees, or 0 if it can only meet at 0."""
    containment: Containment | None = None
    present: Float[Array, "... graphs N"] | None = None
    """If followers join or leave, 1 for those that are present under each graph."""
    safety: Safety | None = None
    metrics: dict[str, Metric] = eqx.field(default_factory=dict)
    metrics_after: Float[Array, "..."] | None = None

    @property
    def team(self) -> tuple[int, int, int]:
        """The number of followers, the dimension, and the agents' order."""
        return self.position.shape[-2], self.position.shape[-1], self.agents.order

    @property
    def inputs(self) -> int:
        """The size of one agent's input."""
        return self.agents.input_size(self.position.shape[-1])

    @property
    def is_directly_actuated(self) -> bool:
        """Whether feedback acts on the errors at once, over fixed weights, so that it can be solved implicitly."""
        return isinstance(self.agents, Plant) and self.actuator is None and self.link_range is None

    @property
    def beyond_the_papers(self) -> list[str]:
        """The ways in which the problem is of a kind that neither paper treats."""
        kinds = {
            "the agents are vehicles with a state of their own": not isinstance(self.agents, Plant),
            "the actuator lags or has a limit": self.actuator is not None,
            "outside forces act": bool(self.forces),
            "links depend on distance": self.link_range is not None,
            "there is no leader": self.camps is not None,
            "there are several leaders": self.containment is not None,
            "agents avoid collisions": self.safety is not None and bool(self.safety.avoid),
            "followers join or leave": self.present is not None,
            "the places move": any(each.path or each.frame != "world" for each in self.formations),
        }
        return [kind for kind, found in kinds.items() if found]

    @property
    def key(self) -> PRNGKeyArray:
        """The source of what is random while the instance runs: noise, lost packets and measured data."""
        return jax.random.wrap_key_data(jax.lax.stop_gradient(self.seed).astype(jnp.uint32), impl="threefry2x32")

    @property
    def times(self) -> np.ndarray:
        """The saved times: from 0, every `save_every`, and the end."""
        count = int(np.ceil(self.duration / self.save_every * (1 - 1e-9)))
        return np.append(np.round(np.arange(count) * self.save_every, 12), self.duration)
