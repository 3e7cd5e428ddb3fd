"""The stepper contract: try one step of a closed loop, and say how good it was."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from neurocoord_jax.solvers.tolerance import Tolerance
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.state import State

GAMMA = 1 - 0.5**0.5
"""The share of a step at which its inner input is taken."""


class Start(NamedTuple):
    """Where a step starts."""

    y: State
    input: Float[Array, "N n"]
    memory: Any
    jumped: Bool[Array, ""]
    """Whether the loop has changed since the stepper's memory was made."""


class Attempt(NamedTuple):
    """A step that has been tried."""

    y: State
    memory: Any
    inputs: tuple[Array, Array]
    """The input at the share `GAMMA` of the step, and at its end."""
    error: State | None
    failed: Bool[Array, ""]
    state_at: Callable[[Array], State]
    """The state at a time within the step."""
    impulse_noise: ArrayLike = 0.0
    """How much of an error in the input's integral may be only rounding."""
    input_jump: ArrayLike = 0.0
    """By how much the input jumps within the step."""

    @property
    def finite(self) -> Bool[Array, ""]:
        return jnp.isfinite(sum(jnp.sum(leaf) for leaf in jax.tree.leaves((self.y, self.inputs[1]))))

    def input_at(self, t: Array, h: Array, start: Start) -> Array:
        inner, end = self.inputs
        share, first = t / jnp.where(h == 0, 1, h), jnp.where(h == 0, inner, start.input)
        return inner + (share - GAMMA) * jnp.where(share < GAMMA, (inner - first) / GAMMA, (end - inner) / (1 - GAMMA))

    def share_used(self, h: Array, start: Start, tolerance: Tolerance) -> Array:
        """The step's error as a share of what is allowed."""
        assert self.error is not None
        inner, end = self.inputs
        # While sliding, the state is smooth whatever the input does. Only the input's bend shows that an agent is
        # about to leave the surface.
        bend = h * ((1 - GAMMA) * start.input - inner + GAMMA * end)
        jump = h * jnp.abs(self.input_jump) * tolerance.jump_weight(start.input, end)
        impulse = jnp.maximum(jnp.maximum(abs(bend), jump) - self.impulse_noise, 0)
        return tolerance.share_used(h, self.error, impulse, (start.y, start.input), (self.y, end))


class Stepper(eqx.Module):
    """A method of integration. It holds no arrays, so that it can be a static argument."""

    plain: ClassVar[bool] = True
    """Whether its step is plain arithmetic and loops, which the back ends can lay out as they like."""
    cheap: ClassVar[bool] = True
    """Whether its step is only a few evaluations of the loop."""
    ramp_share: ClassVar[float] = 0.03
    """The width of a switch's ramp, as a share of the error that a step may make in its level."""

    @property
    def error_order(self) -> float:
        """The power of the step's length with which its error estimate grows."""
        return 3

    def calls_lapack(self, unknowns: int) -> bool:
        """Whether it does so for a loop with this many unknown rates."""
        return False

    @abc.abstractmethod
    def initial_memory(self, loop: ClosedLoop, y: State) -> Any:
        """What it keeps between steps. A run's first step has no length, and may fill this in."""

    @abc.abstractmethod
    def attempt(self, loop: ClosedLoop, h: Array, start: Start, tolerance: Tolerance) -> Attempt:
        """Step by `h` from the loop's epoch."""

    def stretch(self, loop: ClosedLoop, h: Array, start: Start) -> Array:
        """0, with the derivative that the length of a replayed step should have."""
        return jnp.zeros_like(h)
