"""The radius (5) of the kernel paper, held against the plant, the leader and a run."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import linalg

from neurocoord_jax.analysis.leader_track import NEAR, Track, follow_leader, motions, octave_times, times_of_interest
from neurocoord_jax.compiling import quick_jit
from neurocoord_jax.control.compensation import KernelCompensation
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.estimate import Grid, KernelEstimate
from neurocoord_jax.control.laws import Consensus
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.graphs import DenseGraph, Graph, SparseGraph, sparse_matrix
from neurocoord_jax.problem.leaders import DynamicLeader
from neurocoord_jax.problem.plants import Plant
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.problem.values import Uniform, check, is_traced
from neurocoord_jax.simulation.simulate import Run, simulate
from neurocoord_jax.system.metrics import Status

_ROUNDING = 1e-5
"""A measured slope or speed refutes the stated one only if it is larger by this share."""


def least_singular_value(graph: Graph) -> Any:
    """σmin(L + B), which is λmin for an undirected graph."""
    if isinstance(graph, DenseGraph):
        return jnp.linalg.svd(graph.matrix, compute_uv=False)[-1]
    matrix = sparse_matrix(graph.to_links())
    if graph.followers < 3:
        return np.linalg.svd(matrix.toarray(), compute_uv=False)[-1]
    factors = linalg.splu(matrix)
    inverse = linalg.LinearOperator(matrix.shape, lambda x: factors.solve(factors.solve(x, "T")), dtype=float)
    return linalg.eigsh(inverse, 1, v0=np.ones(graph.followers), return_eigenvectors=False)[0] ** -0.5


def is_undirected(graph: Any) -> Any:
    return graph.symmetric > 0 if isinstance(graph, SparseGraph) else jnp.all(graph.adjacency == graph.adjacency.T)


class Misfit(NamedTuple):
    """For each agent, where the estimate's true error is largest beside its bound (3)."""

    point: Float[Array, "N n"]
    error: Float[Array, " N"]
    bound: Float[Array, " N"]


class Overshoot(NamedTuple):
    """The saved time at which the run's `‖e‖` is largest beside what the radius allows then."""

    t: Float[Array, ""]
    error: Float[Array, ""]
    allowed: Float[Array, ""]


class Evidence(NamedTuple):
    """What the plant, the leader and the run show, for the certificate's claims to be held against."""

    claimed_radius: Float[Array, ""]
    """The value of (5), whether or not it stands."""
    slope: Float[Array, ""]
    leader_speed: Float[Array, ""]
    misfit: Misfit
    leaves_at: Float[Array, ""]
    """When the leader first takes a follower's place out of the domain; infinite if it is not seen to."""
    overshoot: Overshoot | None


class Certificate(NamedTuple):
    """The kernel paper's bound on the tracking error, as `certify` returns it.

    With probability 1 - δ, `limsup ‖e‖ ≤ radius`, provided that the states stay in the domain and that the stated
    Lipschitz constant, noise and leader's bound are true. The radius is infinite where a test refutes that, or the
    theorem does not apply: `causes` says why.

    >>> import neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> certificate = certify(scenario.sample(jax.random.key(0)), scenario.controller)
    >>> round(float(certificate.gain_for(certificate.radius / 2)))  # Half the radius takes twice the gain of 20.
    40
    """

    radius: Float[Array, ""]
    least_gain: Float[Array, ""]
    lambda_min: Float[Array, ""]
    beta: Float[Array, " N"]
    """Each agent's largest bound on the grid."""
    empty: Array
    """For each agent, which grid points have no sample within the bandwidth."""
    holds: dict[str, Array]
    """Whether each test that was made passed, by the name of its finding in `check`."""
    evidence: Evidence

    @property
    def causes(self) -> list[str]:
        """The tests that failed."""
        return [name for name, holds in self.holds.items() if not np.all(holds)]

    def gain_for(self, epsilon: float) -> Array:
        """The smallest gain, shared by all agents, whose radius is `epsilon`. Infinite without a certificate."""
        check("epsilon", epsilon, positive=True)
        return self.radius * self.least_gain / epsilon


def fitted_compensation(instance: Instance, controller: Controller) -> Any:
    if type(controller) is not Consensus or not isinstance(controller.network, KernelCompensation):
        raise InputError("a certificate is for the Consensus law with kernel compensation")
    controller.check_fits(*instance.team)
    return controller.network.for_run(instance) or controller.network


def _steepest_chord(points: Array, drift: Array) -> Array:
    """The largest slope between neighbours on the grid, less rounding. Unlike a derivative, it sees a jump."""
    size = functools.partial(jnp.linalg.norm, axis=-1)
    rounding, slopes = 8 * jnp.finfo(points.dtype).eps, []
    for axis in range(points.shape[-1]):
        x, f = jnp.moveaxis(points, axis, 0), jnp.moveaxis(drift, axis, 0)
        rise = size(f[1:] - f[:-1]) - rounding * size(f[1:])
        slopes.append(jnp.max(rise / (size(x[1:] - x[:-1]) + rounding * size(x[1:]))))
    return jnp.max(jnp.stack(slopes))


def _scattered(grid: Grid, count: int) -> Array:
    return Uniform(grid.low, grid.high, shape=(count, len(grid.low))).draw(jax.random.key(0))


@quick_jit
def _test_plant(instance: Instance, compensation: Any) -> tuple[Array, Misfit, Array]:
    """Over the domain: the largest slope of f, the estimates' misfit, and whether `ẋ = f(x) + u`."""
    grid, zero = compensation.grid, jnp.zeros(())
    nodes = jnp.asarray(grid.points)
    points = jnp.concatenate([_scattered(grid, max(grid.size, 128)), nodes.reshape(grid.size, -1)])
    few, times = points[:128], jnp.linspace(0, instance.duration, 128)

    def one(agent: tuple[Plant, KernelEstimate]) -> tuple[Array, Misfit, Array]:
        plant, estimate = agent

        def f(x: Array, t: Array = zero) -> Array:
            return plant.f(x, None, t)

        def plain(x: Array, t: Array) -> Array:
            return jnp.all(f(x, t) == f(x, 0 * t)) & jnp.all(plant.g(x, None, t) == 1)

        drift, beta = jax.vmap(f)(points), compensation.beta(estimate, len(instance.position))
        tangent = jnp.max(jnp.linalg.norm(jax.vmap(jax.jacfwd(f))(few), 2, axis=(1, 2)))
        chord = _steepest_chord(nodes, drift[-grid.size :].reshape(nodes.shape))
        error = jnp.linalg.norm(jax.vmap(lambda x: estimate(x, compensation.smooth))(points) - drift, axis=1)
        bound = jax.vmap(lambda x: estimate.bound(x, beta, compensation.smooth))(points)
        bound += _ROUNDING * jnp.linalg.norm(drift, axis=1)
        worst = jnp.argmax(jnp.where(error == 0, 0, error / bound))
        misfit = Misfit(points[worst], error[worst], bound[worst])
        return jnp.maximum(tangent, chord), misfit, jnp.all(jax.vmap(plain)(few, times))

    slopes, misfit, plain = jax.lax.map(one, (instance.agents, compensation.estimates))
    return jnp.max(slopes), misfit, jnp.all(plain)


def _formation_at(instance: Instance, t: Array) -> Array:
    """The index of the formation in force at each time."""
    starts = jnp.stack([formation.start for formation in instance.formations])
    return jnp.sum(t[:, None] >= starts[None], axis=1) - 1


def _test_leader(instance: Instance, grid: Grid, track: Track | None) -> tuple[Array, Array]:
    """The leader's top speed, and when it first takes a follower's place out of the domain."""
    leader, t = instance.leader, times_of_interest(instance)
    if leader.initial_state() is None:
        position, velocity, _ = motions(leader, t)
    elif track is not None:
        t, position, velocity = jnp.asarray(track.t), track.motion.position, track.motion.velocity
    else:
        t = t[:1]
        position, velocity, _ = motions(leader, t)
    speed = jnp.nanmax(jnp.linalg.norm(velocity, axis=1))
    if isinstance(leader, DynamicLeader):
        times = octave_times(instance.duration, NEAR)
        anywhere = jax.vmap(leader.dynamics)(_scattered(grid, len(times)), jnp.asarray(times))
        speed = jnp.maximum(speed, jnp.nanmax(jnp.linalg.norm(anywhere, axis=1)))
    places = jnp.stack([formation.places for formation in instance.formations])
    centre, current = instance.origin[None] + position, _formation_at(instance, t)
    below = centre + places.min(axis=1)[current] < jnp.asarray(grid.low)[None]
    above = centre + places.max(axis=1)[current] > jnp.asarray(grid.high)[None]
    return speed, jnp.min(jnp.where(jnp.any(below | above, axis=1), t, jnp.inf))


def _overshoot(instance: Instance, run: Run, radius: Array, gain: Array, least: Array) -> Overshoot:
    """Hold every saved time against the inequality that gives (5), so that a transient refutes nothing.

    From `V̇ ≤ -(3/2) k λ V + v/k`, `‖e‖²` stays below a curve that falls from `2 V/λ` to `radius²` at the rate
    `(3/2) k λ`. Here `2 V ≤ ‖e‖ ‖ξ‖`, and the curve starts anew with each formation.
    """
    changes = jnp.asarray([formation.start for formation in instance.formations[1:]])[None]
    # A row saved at the very time of a change could be of either formation, so it is a stretch of its own.
    stretch = jnp.sum(run.t[:, None] >= changes, axis=1) + jnp.sum(run.t[:, None] > changes, axis=1)
    first = jnp.searchsorted(stretch, stretch)
    start = (run.error * jnp.linalg.norm(run.e1, axis=(1, 2)) / least)[first]
    left = jnp.exp(-1.5 * gain * least * (run.t - run.t[first]))
    curve = jnp.sqrt(radius**2 + jnp.maximum(start - radius**2, 0) * left)
    allowed = (1 + instance.solver.accuracy) * curve
    judged = jnp.arange(len(run.t)) > first
    worst = jnp.argmax(jnp.where(judged, run.error / allowed, -1))
    return Overshoot(run.t[worst], run.error[worst], allowed[worst])


def certify(
    instance: Instance, controller: Controller, *, run: Run | None = None, track: Track | None = None
) -> Certificate:
    """Bound one instance's tracking error by the kernel paper's (5), and test the bound's assumptions.

        radius = 2 √(Σ (β_i + leader_speed)² / 3) / (k λmin)

    Here β_i is the largest error bound of agent i's estimate, k the least gain, and λmin that of `L + B`.

    On a dense graph it works under `jax.jit` and `jax.vmap`. There it simulates nothing, so it tests the run only
    if it is given one, and does not search the leader for growth.

    Args:
        instance: One instance of a scenario with first-order agents.
        controller: A `Consensus` law with `KernelCompensation`.
        run: `simulate(instance, controller)`, if it is at hand.
        track: `follow_leader(instance)`, if it is at hand.

    Returns:
        The radius, and what it was held against: the instance's plant, its leader and its run.

    >>> import neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> certificate = certify(scenario.sample(jax.random.key(0)), scenario.controller)
    >>> round(float(certificate.radius), 1), certificate.causes
    (2.3, [])
    """
    if beyond := instance.beyond_the_papers:
        raise InputError(f"the radius (5) does not apply: {'; '.join(beyond)}")
    compensation, graph = fitted_compensation(instance, controller), instance.graph
    if compensation.leader_speed is None:
        raise InputError("the radius needs kernel.leader_speed")
    beta = jax.vmap(lambda estimate: jnp.max(compensation.beta(estimate, graph.followers)))(compensation.estimates)
    gain, least = jnp.min(jnp.asarray(controller.gains["k"])), least_singular_value(graph)
    radius = 2 * jnp.sqrt(jnp.sum((beta + compensation.leader_speed) ** 2) / 3) / (gain * least)
    if not is_traced((instance, controller, radius)):
        run = simulate(instance, controller) if run is None else run
        track = follow_leader(instance) if track is None else track

    g = jax.vmap(type(instance.agents).g, (0, 0, None, None))(instance.agents, instance.position, None, jnp.zeros(()))
    slope, misfit, plain = _test_plant(instance, compensation)
    speed, leaves_at = _test_leader(instance, compensation.grid, track)
    ideal = not (instance.switches or instance.faults or instance.hardware)
    holds = {
        "undirected graph": is_undirected(graph),
        "ideal setting": jnp.asarray(ideal),
        "plant ẋ = f(x) + u": plain & (jnp.ndim(g) == 1) & jnp.all(g == 1),
        "Lipschitz constant": slope <= (1 + _ROUNDING) * compensation.lipschitz,
        "leader's bound": speed <= (1 + _ROUNDING) * compensation.leader_speed,
        "places in the domain": jnp.isinf(leaves_at),
        "coverage by the data": jnp.all(jnp.isfinite(beta)),
        "data against the plant": jnp.all(misfit.error <= misfit.bound),
    }
    if track is not None:
        holds["bounded leader"] = jnp.asarray(track.fault is None)
    overshoot = None
    if run is not None:
        overshoot = _overshoot(instance, run, radius, gain, least)
        holds["states in the domain"] = (run.status == Status.ok) & (run.metrics.time_outside == 0)
        holds["radius against the run"] = ~(overshoot.error > overshoot.allowed)
    stands = jnp.all(jnp.stack(list(holds.values())))
    evidence = Evidence(radius, slope, speed, misfit, leaves_at, overshoot)
    empty = compensation.estimates.kappa == 0
    return Certificate(jnp.where(stands, radius, jnp.inf), gain, least, beta, empty, holds, evidence)
