"""One agent's controller on its own, as it would run on a robot."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from neurocoord_jax.control import team
from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.exceptions import InputError

_sample = jax.jit(team.sample)


class Agent:
    """Follower number `follower` (1 to `followers`) of a team, sampled `rate` times a second.

    It holds the law's `state`, and computes the same inputs as the simulator's sampled mode.
    """

    def __init__(
        self,
        controller: Controller,
        follower: int,
        followers: int,
        rate: float,
        saturation: float | None = None,
    ) -> None:
        if controller.privileged:
            raise InputError(f"{type(controller).__name__} needs the plant, which an agent does not know")
        if not 1 <= follower <= followers or not rate > 0:
            raise InputError(f"an agent needs a follower in 1 to {followers} and a positive rate")
        gains = {name: jnp.broadcast_to(x, (followers,))[follower - 1] for name, x in controller.gains.items()}
        self._whole, self.law = controller, controller.with_gains(gains)
        if controller.network is not None:
            self.law = eqx.tree_at(
                lambda law: law.network, self.law, controller.network.prepared().for_agent(follower - 1)
            )
        self.follower, self.followers, self.period, self.saturation = (
            follower,
            followers,
            1 / rate,
            saturation,
        )
        self.state = team.initial_states(self.law, 1)

    def step(
        self,
        t: float,
        position: ArrayLike,
        velocity: ArrayLike | None,
        neighbours: Mapping[int, tuple[Any, Any]],
        offsets: Mapping[int, ArrayLike],
        weights: Mapping[int, float] | None = None,
    ) -> Array:
        """The input to hold until the next sample.

        `neighbours` maps each node that is heard (0 is the leader) to its position and velocity. `offsets`
        maps it to `c_ij`: its wanted position less this agent's. First-order agents have no velocities.
        """
        order, dimension = (1 if velocity is None else 2), np.size(position)
        self._whole.check_fits(self.followers, dimension, order)
        states, errors = np.zeros((self.followers + 1, order, dimension)), np.zeros((2, dimension))
        own = states[self.follower] = np.array([position, velocity][:order])
        for node, heard in neighbours.items():
            if not 0 <= node <= self.followers or node == self.follower or node not in offsets:
                raise InputError(f"neighbour {node} must be another node in 0 to {self.followers}, with an offset")
            states[node] = np.array(heard[:order])
            gap = own - states[node]
            gap[0] += np.asarray(offsets[node])
            errors[:order] += (1 if weights is None else weights[node]) * gap
        if not np.isfinite(states).all():
            raise InputError("a measurement is NaN or infinite")
        moving: Any = (own[1], errors[1]) if order == 2 else (None, None)
        fields: Any = (
            np.float64(t),
            own[0],
            moving[0],
            errors[0],
            moving[1],
            states.reshape(len(states), -1),
        )
        seen = jax.tree.map(lambda x: x[None], Observation(*fields))
        u, self.state = _sample(self.law, seen, self.state, self.period, self.saturation)
        return u[0]
