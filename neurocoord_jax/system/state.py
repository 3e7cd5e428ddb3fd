"""What the solver integrates."""

from typing import Any, NamedTuple

import optax
from jaxtyping import Array, Float


class State(NamedTuple):
    """The closed loop's state. Positions are relative to the leader, so their precision is that of the error."""

    delta: Float[Array, "N n"]
    """The disagreement (6). Where places move, it is measured from where they would be if they did not."""
    delta_rate: Float[Array, "N n"]
    """Its time derivative, or `None` for first-order agents."""
    law: Any
    leader: Any
    error_integral: Float[Array, ""]
    control_energy: Float[Array, ""]
    vehicle: Any = None
    """The agents' own states, if they are a `Vehicle`. `delta` then follows the positions that these imply."""
    actuator: Float[Array, "N m"] | None = None
    """What a lagging actuator delivers."""
    heading: Any = None
    """Where places turn with the leader, its last heading. It changes only between steps."""

    @property
    def actuated(self) -> Array:
        """The part whose rate the input sets."""
        return self.delta if self.delta_rate is None else self.delta_rate

    def with_actuated(self, value: Array) -> "State":
        return self._replace(delta=value) if self.delta_rate is None else self._replace(delta_rate=value)


class Evaluation(NamedTuple):
    rate: State
    input: Float[Array, "N m"]


def step_along(y: State, h: Any, rate: State) -> State:
    return optax.tree.add_scale(y, h, rate)
