"""The controller contract: what an agent measures, and what its law returns."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem import values
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.leaders import Motion
from neurocoord_jax.problem.plants import Plant
from neurocoord_jax.problem.proximity import Nearby


class Neighbours(NamedTuple):
    """What one agent has from each of its links. A slot keeps its link for the whole run.

    Rows are zero wherever `heard` is false, so a weighted sum over all slots needs no mask.

    Example:
        >>> def minus_e1(seen):  # In a law's method.
        ...     return seen.neighbours.total(seen.neighbours.position - seen.neighbours.offset)
    """

    node: Int[Array, " slots"]
    """Who sends: 0 is the leader, and followers are 1 to N."""
    heard: Bool[Array, " slots"]
    weight: Float[Array, " slots"]
    position: Float[Array, "slots n"]
    velocity: Float[Array, "slots n"]
    """The neighbour's, less this agent's."""
    offset: Float[Array, "slots n"]
    """What `position` should be."""
    message: Any = None
    """What the neighbour's law sent, with a leading axis of slots."""

    def total(self, rows: Float[Array, "slots ..."]) -> Array:
        """`Σ weight · row` over the links."""
        return jnp.sum(self.weight.reshape((-1,) + (1,) * (rows.ndim - 1)) * rows, axis=0)


class Observation(NamedTuple):
    """What one agent can measure. First-order agents have no `velocity` and no `e1_rate`.

    Example:
        >>> def e2(seen, k1=0.1):  # In a law's method.
        ...     return seen.e1_rate + k1 * seen.e1
    """

    t: Float[Array, ""]
    position: Float[Array, " n"]
    velocity: Float[Array, " n"]
    e1: Float[Array, " n"]
    e1_rate: Float[Array, " n"]
    states: Float[Array, "N+1 2n"]
    """The position and velocity of the leader and each follower, with zeros for those that the agent does not
    hear. On a sparse graph it is built only for a law that reads it, at a cost that grows with N²."""
    plant: Plant | None = None
    leader: Motion | None = None
    """The agent's own plant and the leader's motion, for `privileged` laws only."""
    number: Int[Array, ""] = None  # type: ignore[assignment]
    """The agent's own, from 1."""
    vehicle_state: Any = None
    """If the agent is a `Vehicle`."""
    applied: Float[Array, " m"] | None = None
    """With a lagging actuator, the input that the plant now gets."""
    neighbours: Neighbours = None  # type: ignore[assignment]
    """Built only for a law that reads it."""
    nearby: Nearby = None  # type: ignore[assignment]
    """If agents have bodies, what this one senses."""


class Command(NamedTuple):
    """The input `u = feedforward - linear e - switching e/‖e‖`, to which the network's output is added.

    `e` is `ė1 + slope e1` for second-order agents, and `e1` for first-order ones. Within `‖e‖ < layer`,
    `e/layer` replaces `e/‖e‖`. The solver treats the terms in `e` implicitly, so they may be stiff.

    A vehicle whose input does not push along the position's axes takes only a `feedforward`, of its input's size.

    With a `wall`, and no switching, `linear/(1 - ‖e‖²/wall²)` replaces `linear`. That keeps `‖e‖` below the wall.

    Example:
        >>> Command(linear=5.0, slope=0.4).switching  # PD control, with kd = 5 and kp = 2.
        0.0
    """

    linear: ArrayLike = 0.0
    switching: ArrayLike = 0.0
    slope: ArrayLike = 0.0
    layer: ArrayLike = 0.0
    feedforward: ArrayLike = 0.0
    wall: ArrayLike | None = None
    shift: Any = None
    """What collision avoidance takes from `e`. Laws leave it alone."""


class Compensator(eqx.Module):
    """A learned term of the input, such as a network. Row i of its output depends only on agent i's row.

    Example:
        >>> class AgainstDrag(Compensator):
        ...     def __call__(self, team):
        ...         return 0.3 * team.velocity
        >>> import neurocoord_jax as nc
        >>> law = nc.Adaptive(network=AgainstDrag())
    """

    @abc.abstractmethod
    def __call__(self, team: Observation) -> Float[Array, "N n"]:
        """The term for all agents, given their observations stacked along a leading axis."""

    @property
    def may_jump(self) -> bool:
        """Whether the term may jump with the state, as a table does. Sliding along a jump takes many steps."""
        return True

    @property
    def expensive(self) -> bool:
        """Whether this is a prepared network that costs far more than a step. Sweeps then call it less often."""
        return False

    def stiffness(self, mean_mass: Array) -> Array:
        """A guess of the force against each unit of `e`. The expert's is the agent's mass, which no network sees."""
        return mean_mass

    def check_fits(self, followers: int, dimension: int, order: int) -> None:
        """Refuse a team that this was not made for."""

    def prepared(self) -> "Compensator":
        """An equivalent that is quick to evaluate. Called once per run or sweep."""
        return self

    def for_kernel(self) -> "Compensator | None":
        """The prepared term in the form that suits a fused kernel, or `None` if XLA is faster with it."""
        return self

    def for_run(self, instance: Instance) -> "Compensator | None":
        """The term for one run, if it is learnt anew from each instance."""
        return None

    def for_agent(self, index: int) -> "Compensator":
        """The prepared term for a team that is only the follower in row `index`."""
        return self

    def outside(self, position: Float[Array, "N n"]) -> Array | None:
        """Which followers are outside the domain on which the term is certified, if it has one."""
        return None


def gain(default: Any = dataclasses.MISSING, *, positive: bool = True) -> Any:
    """Declare a field of a law that is one number, or one per follower. The law sees its agent's own.

    A gain must be positive, or at least 0 where `positive` is false. Positive gains can be tuned.

    Example:
        >>> import neurocoord_jax as nc
        >>> class Leaky(nc.PD):
        ...     leak: Array = gain(0.0, positive=False)
        >>> Leaky.gain_fields()
        {'kp': True, 'kd': True, 'leak': False}
    """
    return eqx.field(default=default, converter=values.numbers, metadata={"positive": positive})


class Controller(eqx.Module):
    """A law, written for one agent. The library maps it over the graph.

    Example:
        >>> class Proportional(Controller):
        ...     orders = (1,)
        ...     k: Array = gain(2.0)
        ...
        ...     def command(self, seen, state):
        ...         return Command(linear=self.k)
        >>> float(Proportional(k=3).gains["k"])
        3.0
    """

    privileged: ClassVar[bool] = False
    """Whether the law is told its plant and the leader's motion, as no real agent is."""
    orders: ClassVar[tuple[int, ...]] = (2,)
    """The orders of the plants that the law is meant for."""

    network: Compensator | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def command(self, seen: Observation, state: Any) -> Command:
        """The agent's input."""

    def initial_state(self) -> Any:
        """The agent's own continuous state at time 0: any pytree of arrays."""
        return None

    def rate(self, seen: Observation, state: Any, e: Float[Array, " n"]) -> Any:
        """The time derivative of that state. `e` is as in `Command`, and exactly 0 while sliding."""
        return None

    def start(self, seen: Observation) -> Any:
        """As `initial_state`, for a state that depends on the first observation, or that has a row for each link."""
        return self.initial_state()

    def message(self, seen: Observation, state: Any) -> Any:
        """What the agent tells those that hear it: any pytree of arrays. `seen` holds no messages here."""
        return None

    def leader_message(self, leader: Motion, blank: Any) -> Any:
        """What the leader tells those that hear it. `blank` is a message of zeros."""
        return blank

    def trigger(self, seen: Observation, state: Any) -> ArrayLike:
        """The state jumps as soon as this number is positive. Only then does the agent send its message."""
        return -1.0

    def jump(self, seen: Observation, state: Any) -> Any:
        """The state after a trigger. It should bring the trigger back below 0."""
        return state

    @property
    def sends_messages(self) -> bool:
        return type(self).message is not Controller.message

    @property
    def is_triggered(self) -> bool:
        return type(self).trigger is not Controller.trigger

    @property
    def looks_at_start(self) -> bool:
        return type(self).start is not Controller.start

    def __check_init__(self) -> None:
        for name, positive in self.gain_fields().items():
            value = getattr(self, name)
            if values.is_random(value) or value.ndim > 1:
                raise InputError(f"controller.{name} must be one number, or one per follower")
            values.check(f"controller.{name}", value, positive=positive, nonnegative=True)

    @classmethod
    def gain_fields(cls) -> dict[str, bool]:
        """The name of each gain, and whether it must be positive."""
        return {f.name: f.metadata["positive"] for f in dataclasses.fields(cls) if "positive" in f.metadata}

    @property
    def built_in(self) -> bool:
        """Whether all of the law's code ships with the package, so that it is known to hold no switch."""
        return type(self).__module__.startswith("neurocoord_jax.")

    @property
    def gains(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self.gain_fields()}

    def with_gains(self, gains: dict[str, Array]) -> Self:
        """A copy with some gains changed, unchecked, for use inside transformations."""
        return eqx.tree_at(lambda law: [getattr(law, name) for name in gains], self, list(gains.values()))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        names = [field.name for field in dataclasses.fields(self)]
        for name in changes.keys() - names:
            raise unknown("controller field", name, names)
        return dataclasses.replace(self, **changes)

    def check_fits(self, followers: int, dimension: int, order: int) -> None:
        """Refuse a team that the law, its gains or its network do not fit."""
        if order not in self.orders:
            raise InputError(f"the {type(self).__name__} law is not for agents of order {order}")
        for name, value in self.gains.items():
            if jnp.shape(value) not in ((), (followers,)):
                raise InputError(
                    f"controller.{name} has shape {jnp.shape(value)}; expected one number or {followers}, "
                    "one per follower"
                )
        if self.network is not None:
            self.network.check_fits(followers, dimension, order)
