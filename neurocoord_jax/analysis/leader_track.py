"""Following the leader far beyond the run, to tell whether it is bounded, as both theorems need."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Command, Controller, Observation
from neurocoord_jax.problem.generators import make_graph
from neurocoord_jax.problem.leaders import Leader, Motion, Waypoints
from neurocoord_jax.problem.plants import FunctionPlant
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.simulation.simulate import Run, simulate
from neurocoord_jax.system.metrics import Status

NEAR = 10
"""The leader is held against stated numbers for 2^NEAR durations. Much later, float32 loses a wave's phase."""
_FAR = 48
"""A path is searched for growth for 2^_FAR durations, by when even a slow bounded one has shown its extent."""
_PER_OCTAVE = 256


class Track(NamedTuple):
    """The leader's motion at increasing times from 0, which reach far beyond the run. NaN where unknown."""

    t: Float[np.ndarray, " T"]
    motion: Motion
    fault: str | None = None
    """Why the leader cannot be followed, if it cannot."""


def octave_times(duration: float, octaves: int) -> np.ndarray:
    """Times in the run and in each doubling of it, scattered so that no period hides between them."""
    count = (octaves + 1) * _PER_OCTAVE
    place = (np.arange(count) + np.random.default_rng(0).random(count)) / _PER_OCTAVE
    place[0] = 0
    return duration * np.where(place < 1, place, 2 ** (place - 1))


@jax.jit
def motions(leader: Leader, times: Array) -> Motion:
    """The motion at these times, with any state of the leader held at its start."""
    ready = leader.prepared()
    return jax.lax.map(lambda t: ready.motion(t, ready.initial_state()), times, batch_size=1024)


def times_of_interest(instance: Instance) -> Array:
    """Times to test a path at. Each piece of a spline gets its own, however short or late it is."""
    times = jnp.asarray(octave_times(instance.duration, NEAR))
    if not isinstance(instance.leader, Waypoints):
        return times
    knots = jnp.asarray(instance.leader.times)
    within = knots[:-1, None] + jnp.diff(knots)[:, None] * jnp.linspace(0, 1, 65)[None]
    return jnp.concatenate([times, jnp.maximum(within.ravel(), 0)])


class _Escort(Controller):
    """Copies the leader's acceleration, so that a run of one double integrator records the leader's motion."""

    privileged: ClassVar[bool] = True

    def command(self, seen: Observation, state: None) -> Command:
        assert seen.leader is not None
        return Command(feedforward=seen.leader.acceleration)


_DOUBLE_INTEGRATOR = FunctionPlant(lambda x, v, t: jnp.zeros_like(x), lambda x, v, t: jnp.ones(()))


def _escorted(instance: Instance, horizon: float) -> Run:
    """A run of the leader alone, accurate enough that an orbit does not drift."""
    leader = instance.leader
    start = leader.motion(jnp.zeros(()), leader.initial_state())
    scenario = Scenario(
        graph=make_graph("path", 1),
        leader=leader,
        agents=_DOUBLE_INTEGRATOR,
        dimension=len(start.position),
        position=start.position[None],
        velocity=start.velocity[None],
        duration=horizon,
        save_every=horizon / 32749,  # A prime, so that round periods do not alias.
        solver=SolverSettings("Tsit5", rtol=1e-6, max_dt=horizon / 1024, max_steps=100_000),
    )
    return simulate(scenario.sample(jax.random.key(0)), _Escort())


def _integrated(instance: Instance, horizon: float) -> Track:
    """The track of a leader with a state: up to `horizon`, or as far as the solver's steps reach."""
    run = _escorted(instance, horizon)
    if run.status == Status.step_limit and (reached := 0.8 * float(run.end_time)) >= instance.duration:
        run = _escorted(instance, reached)
    assert run.velocity is not None
    motion = Motion(run.leader_path, run.velocity[:, 0], run.input[:, 0])
    fault = f"A run of the leader alone ends as {Status(int(run.status)).name} at {run.end_time:.3g} s."
    return Track(np.asarray(run.t), jax.device_get(motion), None if run.status == Status.ok else fault)


def _evaluated(instance: Instance) -> Track:
    """The track of a path, up to where its formula overflows."""
    t = octave_times(instance.duration, _FAR)
    motion = jax.device_get(motions(instance.leader, jnp.asarray(t)))
    overflow = np.min(t[~np.isfinite(np.hstack(motion)).all(axis=1)], initial=np.inf)
    defined = np.logical_and.accumulate(np.isfinite(motion.position).all(axis=1))
    if overflow <= instance.duration or np.isinf(motion.position[defined.argmin()]).any():
        return Track(t, motion, f"Its motion is not finite at {overflow:.3g} s.")
    # The derivatives of a quotient of exponentials divide by its powers, and so go wrong well before it overflows.
    trusted = t[:, None] <= max(instance.duration, overflow / 4)
    rates: list[Any] = [np.where(trusted, rate, np.nan) for rate in motion[1:]]
    track = Track(t[defined], Motion(*(part[defined] for part in (motion.position, *rates))))
    return track._replace(fault=_pole(instance.leader, track))


def _pole(leader: Leader, track: Track) -> str | None:
    """Zoom in on the path's peak in each early octave. A smooth peak levels off, and a pole keeps rising."""
    octaves = min(NEAR, len(track.t) // _PER_OCTAVE)
    times = track.t[: octaves * _PER_OCTAVE].reshape(octaves, _PER_OCTAVE)
    rows, peaks = np.arange(octaves), []
    for _ in range(4):
        position = np.asarray(motions(leader, jnp.asarray(times.ravel())).position)
        size = np.nan_to_num(np.abs(position).max(axis=1), posinf=np.inf).reshape(times.shape)
        best = size.argmax(axis=1)
        peaks.append(size[rows, best])
        before, after = (times[rows, np.clip(best + side, 0, _PER_OCTAVE - 1)] for side in (-1, 1))
        times = np.linspace(before, after, _PER_OCTAVE, axis=1)
    rising = np.isinf(peaks).any(axis=0) | (peaks[-1] > 4 * np.maximum.accumulate(np.maximum(*peaks[:2])))
    return f"Its position has a pole near {times[rising.argmax(), 0]:.4g} s." if rising.any() else None


def _growth(track: Track, duration: float, order: int) -> str | None:
    """What keeps growing along the track. Only ratios count, so the answer is the same in any units.

    Beyond the run, the track is cut in three on a logarithmic axis. A quantity grows if its record doubles in the last
    part, or rises by a tenth in both of the last two, as `log t` does.
    """
    if track.fault:
        return track.fault
    motion = track.motion._replace(position=track.motion.position - track.motion.position[:1])
    for name, part in zip(Motion._fields[: order + 1], motion, strict=False):
        horizon = track.t[np.isfinite(np.asarray(part)).all(axis=1)][-1]
        ends = horizon / max(2, (horizon / duration) ** (1 / 3)) ** np.array([2, 1, 0])
        early, middle, late = (float(np.abs(part[track.t <= end]).max()) for end in ends)
        if late > 2 * middle or (late > 1.1 * middle and middle > 1.1 * early):
            return f"Its {name} keeps growing: {middle:.3g} by {ends[1]:.3g} s, and {late:.3g} by {ends[2]:.3g} s."
    return None


def follow_leader(instance: Instance) -> Track:
    """The leader's track, whose `fault` says why it is not bounded, if it is not.

    Both theorems need a bounded position and velocity. For second-order agents, so must the acceleration be.
    """
    duration, order = instance.duration, instance.agents.order
    if isinstance(instance.leader, Waypoints):
        t = np.sort(times_of_interest(instance))
        return Track(t, jax.device_get(motions(instance.leader, jnp.asarray(t))))
    if instance.leader.initial_state() is None:
        track = _evaluated(instance)
        return track._replace(fault=_growth(track, duration, order))
    track = _integrated(instance, 2**NEAR * duration)
    fault = _growth(track, duration, order)
    if fault and not track.fault and track.t[-1] > 0.9 * 2**NEAR * duration:
        # A slow orbit looks like growth until it has come round.
        longer = _integrated(instance, 4**NEAR * duration)
        if not _growth(longer, duration, order):
            return longer
    return track._replace(fault=fault)
