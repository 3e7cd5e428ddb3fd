"""How large an error one step may make. The scales come from the run itself, so nothing here has units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from neurocoord_jax.system.state import State

FLOOR = 0.03
"""A value below this share of its mean so far is resolved only as finely as one of that size."""
_POSITION_WEIGHT = 4
"""The feedback soon removes an error in a velocity, but errors in the positions add up."""
_LEADER_WEIGHT = 30
"""Nothing ever removes an error in the leader's own state."""
_INPUT_SPANS = 3
"""The input is resolved as well as its integral over this many time scales would be, were it a state."""
_JUMP_RTOL, _MOST_JUMP_WEIGHT = 3e-5, 100
"""A jump that may set the peak input is resolved to this tolerance, or else to the solve's divided by that weight."""


def _squares(x: Array) -> Float[Array, " *rows"]:
    return jnp.sum(x * x, axis=tuple(range(1, x.ndim)))


def _controlled(y: State) -> State:
    """The state without its integrals, which follow from the rest."""
    integrals: dict[str, Any] = dict.fromkeys(("error_integral", "control_energy"))
    return y._replace(**integrals)


class Scales(NamedTuple):
    """The mean so far of the size of a typical row, for each array of the state and for the input."""

    state: State
    input: Float[Array, ""]
    rounding: Float[Array, ""]
    """The most that rounding alone could have made of the actuated state."""
    peak_input: Float[Array, ""]
    """The largest square of an input at the end of a step."""

    @classmethod
    def start(cls, y: State) -> "Scales":
        zero = jnp.zeros(())
        return cls(jax.tree.map(lambda _: zero, _controlled(y)), zero, zero, zero)

    def after(self, share: Array, y: State, u: Array) -> "Scales":
        """The scales after a step to `y` and `u` that took this share of the time so far."""

        def updated(mean: Array, x: Array) -> Array:
            return jax.lax.stop_gradient(mean + share * (jnp.sqrt(jnp.mean(_squares(x))) - mean))

        peak = jnp.maximum(self.peak_input, jax.lax.stop_gradient(jnp.max(_squares(u))))
        return Scales(jax.tree.map(updated, self.state, _controlled(y)), updated(self.input, u), self.rounding, peak)

    @property
    def at_rest(self) -> Bool[Array, ""]:
        """Whether the team has so far left its formation by no more than rounding."""
        return self.state.actuated < self.rounding


class Tolerance(NamedTuple):
    """An entry's error may be `atol + rtol max(size, floor mean)`, in the sense of squares."""

    rtol: Float[Array, ""]
    atol: Float[Array, ""]
    floor: Float[Array, ""]
    time_scale: Float[Array, ""]
    first_step: Float[Array, ""]
    """A value that has always been 0 has no scale, so any step this short may bring it to life."""
    scales: Scales

    @property
    def least_speed(self) -> Array:
        """The size below which the actuated state is not resolved relative to itself."""
        return self.atol / self.rtol + self.floor * self.scales.state.actuated + self.scales.rounding

    def jump_weight(self, before: Array, after: Array) -> Array:
        """How much more finely than a bend a jump between these two inputs is resolved.

        As an agent's error closes in on 0 it turns, ever faster, and the neighbours' inputs may spike just before the
        jump. That matters only if they are above half the peak so far.
        """
        near_peak = 4 * jnp.max(jnp.maximum(_squares(before), _squares(after))) > self.scales.peak_input
        return jnp.where(near_peak, jnp.clip(self.rtol / _JUMP_RTOL, 1, _MOST_JUMP_WEIGHT), 1)

    def _excess(self, h: Array, error: Array, before: Array, after: Array, mean: Array) -> Array:
        """The worst row's squared error over its allowance, which grows with that row and with the mean row."""
        size = jnp.maximum(_squares(before), _squares(after))
        size = jnp.maximum(size, jnp.mean(size))
        least = (self.atol / self.rtol) ** 2 + (self.floor * mean) ** 2 + jnp.finfo(size.dtype).tiny
        newborn = (mean == 0) & (h <= 1.001 * self.first_step)
        return jnp.where(newborn, 0, jnp.max(_squares(error) / (least + size)))

    def share_used(
        self, h: Array, error: State, impulse: Array, start: tuple[State, Array], end: tuple[State, Array]
    ) -> Array:
        """An error in the state, and one in the input's integral, as a share of what is allowed in a step of length
        `h` between these two pairs of a state and an input."""
        weighted = error._replace(
            delta=error.delta * (1 if error.delta_rate is None else _POSITION_WEIGHT),
            leader=optax.tree.scale(_LEADER_WEIGHT, error.leader),
        )
        trees = (*map(_controlled, (weighted, start[0], end[0])), self.scales.state)
        excess = jax.tree.map(lambda *leaves: self._excess(h, *leaves), *trees)
        team = jnp.max(jnp.stack(jax.tree.leaves(excess._replace(leader=None))))
        only_rounding = self.scales.at_rest & (jnp.max(_squares(end[0].actuated)) < self.scales.rounding**2)
        of_input = self._excess(h, impulse / (_INPUT_SPANS * self.time_scale), start[1], end[1], self.scales.input)
        shares = [jnp.where(only_rounding, 0, team), of_input, *jax.tree.leaves(excess.leader)]
        return jax.lax.stop_gradient(jnp.sqrt(jnp.max(jnp.stack(shares))) / self.rtol)
