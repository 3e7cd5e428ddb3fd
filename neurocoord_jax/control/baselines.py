"""The baselines that a referee asks for."""

import jax.numpy as jnp
from jaxtyping import Array

from neurocoord_jax.control.contract import Command, Controller, Observation, gain


class PD(Controller):
    """PD consensus, `u = -kp e1 - kd ė1`."""

    kp: Array = gain(2.0)
    kd: Array = gain(5.0)

    def command(self, seen: Observation, state: None) -> Command:
        return Command(linear=self.kd, slope=self.kp / self.kd)


class SlidingMode(Controller):
    """Sliding mode with fixed gains, `u = -k2 e2 - switching e2/max(‖e2‖, boundary_layer)`."""

    k1: Array = gain(0.1)
    k2: Array = gain(0.5)
    switching: Array = gain(10.0)
    boundary_layer: Array = gain(0.0, positive=False)

    def command(self, seen: Observation, state: None) -> Command:
        return Command(self.k2, self.switching, self.k1, self.boundary_layer)


class Funnel(Controller):
    """Funnel control, `u = -k2 z/(1 - ‖z‖²)` with `z = e2/ρ(t)`.

    The funnel `ρ` shrinks from `initial_width` to `final_width` at the rate `decay`. The input is unbounded
    at its wall and undefined beyond, so a run that finds itself outside has diverged.
    """

    k1: Array = gain(0.1)
    k2: Array = gain(20.0)
    initial_width: Array = gain(100.0)
    final_width: Array = gain(0.5)
    decay: Array = gain(1.0)

    def command(self, seen: Observation, state: None) -> Command:
        width = self.final_width + (self.initial_width - self.final_width) * jnp.exp(-self.decay * seen.t)
        return Command(linear=self.k2 / width, slope=self.k1, wall=width)
