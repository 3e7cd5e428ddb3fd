"""Training data from logged runs, whose agents may have been sampled at different, irregular times."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neurocoord_jax.control.laws import NonAdaptive
from neurocoord_jax.control.networks import Architecture
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.learning.data import Data
from neurocoord_jax.problem import values
from neurocoord_jax.problem.leaders import Leader, Motion
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.system.places import MovingPlaces

_HELD_OUT = 0.2


class Track(NamedTuple):
    """One agent in one run, at increasing times. The leader has no input, and first-order agents no velocity."""

    t: Float[np.ndarray, " T"]
    position: Float[np.ndarray, "T n"]
    velocity: Any
    input: Any


Log = Sequence[dict[int, Track]]
"""For each run, the track of each node. Node 0 is the leader."""


class _Logged(Leader):
    def motion(self, t: Array, state: Any) -> Motion:
        return Motion(state[0], state[1], jnp.zeros_like(state[1]))


def _states_at(run: dict[int, Track], t: np.ndarray) -> Float[np.ndarray, "T nodes 2 n"]:
    tracks = [(run[node].t, np.hstack([run[node].position, run[node].velocity])) for node in sorted(run)]
    columns = [np.interp(t, known, column) for known, states in tracks for column in states.T]
    return np.stack(columns, axis=1).reshape(len(t), len(run), 2, -1)


def logged_data(scenario: Scenario, architecture: Architecture, log: Log) -> tuple[Data, Data]:
    """Training and held-out data: the last fifth of the runs, or of the times if there is only one run.

    Each follower gives one sample for each of its rows, with its neighbours' states interpolated. The graph
    and the formation are the scenario's.
    """
    template = scenario.template
    if any(map(values.is_random, jax.tree.leaves((template.graph, template.formations), is_leaf=values.is_random))):
        raise InputError("training from logs needs a scenario with a fixed graph and formation")
    if MovingPlaces.of(template) is not None or template.present is not None:
        raise InputError("training from logs needs places that stand still, and a team that no one joins or leaves")
    size = scenario.followers
    times, states, wanted, targets, late = [], [], [], [], []
    for number, run in enumerate(log):
        if sorted(run) != list(range(size + 1)):
            raise InputError(
                f"run {number + 1} of the log has the agents {sorted(run)}; expected 0 (the leader) to {size}"
            )
        if run[0].velocity is None or run[0].position.shape[1] != scenario.dimension:
            raise InputError(f"the log needs positions and velocities of dimension {scenario.dimension}")
        first, last = max(track.t[0] for track in run.values()), min(track.t[-1] for track in run.values())
        t = np.unique(np.concatenate([run[node].t for node in range(1, size + 1)]))
        t = t[(first <= t) & (t <= last)]
        rows = [np.searchsorted(run[node].t, t) for node in range(1, size + 1)]
        wanted.append(np.stack([run[k + 1].t[row] == t for k, row in enumerate(rows)], axis=1))
        targets.append(np.stack([run[k + 1].input[row] for k, row in enumerate(rows)], axis=1))
        times.append(t)
        states.append(_states_at(run, t))
        held_out = number >= len(log) - max(1, round(_HELD_OUT * len(log)))
        late.append(np.full(len(t), held_out) if len(log) > 1 else t > last - _HELD_OUT * (last - first))
    t, state, own, target, held = map(np.concatenate, (times, states, wanted, targets, late))
    state[:, 1:] -= state[:, :1]
    state[:, 0, 0] -= template.origin

    instance = scenario.sample(jax.random.key(0))
    plan = Plan.make(instance, NonAdaptive())
    constants, start = jax.jit(begin)(plan, instance)

    def read(row: tuple[Array, Array]) -> Array:
        t, state = row
        loop = dataclasses.replace(constants.closed_loop(plan.controller, t, t), leader=_Logged())
        y = start.at.y._replace(delta=state[1:, 0] - loop.places, delta_rate=state[1:, 1], leader=state[0])
        return architecture.features(loop.observe(jnp.zeros_like(t), y))

    def part(chosen: np.ndarray) -> Data:
        rows = [np.flatnonzero(column & chosen) for column in own.T]
        if min(map(len, rows)) < 2:
            raise InputError("the log is too short: each follower needs rows at times when all agents are logged")
        # Networks train side by side, so a follower with fewer rows repeats them.
        pick = (np.stack([np.resize(each, max(map(len, rows))) for each in rows], axis=1), np.arange(size))
        return Data(features[pick], target[pick])

    features = (
        np.asarray(jax.jit(lambda *rows: jax.lax.map(read, rows, batch_size=256))(t, state)) if len(t) else target
    )
    return part(~held), part(held)


def drift_samples(log: Log, followers: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each first-order follower's samples of `f = ẋ - u`, midway between rows, with the input held in between."""
    samples = []
    for node in range(1, followers + 1):
        tracks = [run[node] for run in log if node in run and len(run[node].t) > 1]
        if not tracks:
            raise InputError(f"the log has no two rows of follower {node} in one run")
        x = [(track.position[1:] + track.position[:-1]) / 2 for track in tracks]
        y = [np.diff(track.position, axis=0) / np.diff(track.t)[:, None] - track.input[:-1] for track in tracks]
        samples.append((np.concatenate(x), np.concatenate(y)))
    return samples
