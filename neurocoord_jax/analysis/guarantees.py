"""Which assumptions of the papers' theorems a scenario meets, and whether that was proved or only sampled."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.sparse import csgraph

from neurocoord_jax.analysis.certificate import (
    Certificate,
    certify,
    fitted_compensation,
    is_undirected,
    least_singular_value,
)
from neurocoord_jax.analysis.leader_track import Track, follow_leader
from neurocoord_jax.compiling import quick_jit
from neurocoord_jax.control import team
from neurocoord_jax.control.compensation import KernelCompensation
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.laws import Adaptive, Consensus, GrowthAware
from neurocoord_jax.problem.arrays import each_times
from neurocoord_jax.problem.generators import RandomGraph
from neurocoord_jax.problem.leaders import DynamicLeader, Waypoints
from neurocoord_jax.problem.plants import inverse_gain
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.problem.values import Uniform
from neurocoord_jax.simulation.simulate import Run, simulate
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.metrics import Status

_SCALES = (1.0, 1e1, 1e3, 1e4)
_LINEAR = 0.1
"""Growth counts as too fast if its exponent exceeds the allowed one by this much."""


class Finding(NamedTuple):
    name: str
    holds: bool
    basis: str
    """`"proved"`, or `"sampled"`: a sampled test can refute an assumption, but never prove it."""
    detail: str


@dataclasses.dataclass(frozen=True)
class Guarantees:
    """Which of a theorem's assumptions hold, as `check` returns it. Each finding is one assumption.

    >>> pinned = Finding("path to the leader", holds=False, basis="proved", detail="Follower 2 has none.")
    >>> Guarantees("Theorem 1", [pinned], lambda_min=0.0).verdict
    'Theorem 1 does not apply. It fails on: path to the leader.'
    """

    theorem: str
    findings: list[Finding]
    lambda_min: float
    radius: float | None = None
    """The kernel paper's radius for instance 0, or `None` without a certificate."""
    gain: float | None = None
    """The smallest gain that certifies the `epsilon` that was asked for."""

    @property
    def applies(self) -> bool:
        return all(finding.holds for finding in self.findings)

    @property
    def verdict(self) -> str:
        if not self.applies:
            return (
                f"{self.theorem} does not apply. It fails on: "
                f"{'; '.join(f.name for f in self.findings if not f.holds)}."
            )
        sampled = any(finding.basis == "sampled" for finding in self.findings)
        return f"{self.theorem} applies{', as far as sampling can tell' * sampled}."


def _structure(scenario: Scenario, instances: Instance, least: float) -> Iterator[Finding]:
    graph: Any = scenario.template.graph
    if random := isinstance(graph, RandomGraph):
        yield Finding("connectivity", True, "proved", "Every graph is drawn connected and with a pin (Assumption 2).")
    elif not scenario.switches:
        groups = csgraph.connected_components(graph.to_links()[:, 1:], directed=False)[0]
        apart = f" The followers form {groups} groups, against Assumption 2, but the proofs need only the paths."
        yield Finding("connectivity", True, "proved", "Every follower has a path to the leader." + apart * (groups > 1))
    undirected = random or bool(is_undirected(graph))
    yield Finding(
        "undirected graph",
        undirected,
        "proved",
        "L + B is symmetric." if undirected else "The proofs need a symmetric L + B.",
    )
    yield Finding("feasible formation", True, "proved", "The offsets come from one place for each follower.")
    if not scenario.switches:
        name = "λmin(L + B)" if undirected else "σmin(L + B)"
        where = f", the least of {len(instances.position)} graphs" if random else ""
        yield Finding(
            "bound (7)",
            True,
            "sampled" if random else "proved",
            f"{name} = {least:.4g}{where}, so ‖δ‖ ≤ {1 / least:.4g} ‖e1‖.",
        )
    departures = {
        "the graph switches": scenario.switches,
        "a fault changes the plant": scenario.faults,
        "the controller is sampled": scenario.hardware,
    }
    found = ", ".join(name for name, present in departures.items() if present)
    yield Finding(
        "ideal setting",
        not found,
        "proved",
        f"Beyond the theorem: {found}." if found else "Links and plant are fixed, and control is continuous.",
    )


def _probe(instance: Instance, controller: Controller, key: Array, scale: Array) -> tuple[Array, Array]:
    """At a random state of this size: the worst agent's `‖f + g u_nn‖` over what the law can cover, and whether
    `g` is positive definite."""
    loop, y = ClosedLoop.start(instance, controller)
    delta, rate = scale * jax.random.normal(key, (2, *y.delta.shape))
    t = instance.duration * jax.random.uniform(jax.random.fold_in(key, 1))
    seen = loop.observe(t, y._replace(delta=delta, delta_rate=rate))
    here = (loop.agents, seen.position, seen.velocity, seen.t)
    f, g = (jax.vmap(method)(*here) for method in (type(loop.agents).f, type(loop.agents).g))
    size = jnp.linalg.norm(f + each_times(g, team.compensation(controller, seen)), axis=1)
    covered = scale + (jax.vmap(controller.weight)(seen) if isinstance(controller, GrowthAware) else 0)
    return jnp.max(size / covered), jnp.isfinite(jax.vmap(inverse_gain)(*here)).all()


def _neuro_adaptive(
    scenario: Scenario, instances: Instance, controller: Controller, key: PRNGKeyArray
) -> Iterator[Finding]:
    exact = type(controller) in (Adaptive, GrowthAware)
    altered = [name for name in ("boundary_layer", "dead_zone", "leakage") if exact and np.any(controller.gains[name])]
    detail = (
        f"With {' and '.join(altered)}, the errors need not vanish."
        if altered
        else f"The law is {type(controller).__name__}."
    )
    yield Finding("the law (10)", exact and not altered, "proved", detail)

    keys = jax.random.split(key, len(instances.position))
    probe = jax.vmap(jax.vmap(_probe, (0, None, 0, None)), (None, None, None, 0))
    ratios, definite = jax.device_get(quick_jit(probe)(instances, controller, keys, jnp.asarray(_SCALES)))
    if scenario.agents.built_in:
        yield Finding(
            "positive definite g",
            True,
            "proved",
            "It follows from positive masses and lengths (Assumption 1).",
        )
    else:
        yield Finding(
            "positive definite g",
            bool(definite.all()),
            "sampled",
            f"It is so at {definite.sum()} of {definite.size} random states (Assumption 1).",
        )
    excess = float(np.nan_to_num(np.log10((ratios[-1].max() + 1e-30) / (ratios[-2].max() + 1e-30)), nan=np.inf))
    if isinstance(controller, GrowthAware):
        detail = (
            f"‖f + g u_nn‖/(ρ + ‖x‖) grows like ‖x‖^{max(excess, 0):.1f} between 1e3 and 1e4; it must stay bounded."
        )
    else:
        detail = f"‖f + g u_nn‖ grows like ‖x‖^{max(1 + excess, 0):.1f} between 1e3 and 1e4; (8) allows linear growth."
    yield Finding("growth (Assumption 3)", excess < _LINEAR, "sampled", detail)
    instance = scenario.sample(key)
    yield _bounded_leader(instance, follow_leader(instance))


def _bounded_leader(instance: Instance, track: Track) -> Finding:
    if isinstance(instance.leader, Waypoints):
        return Finding("bounded leader", True, "proved", "It follows a spline through finitely many points.")
    reach = np.abs(track.motion.position).max()
    detail = track.fault or f"Its coordinates stay within {reach:.3g}, and nothing grows, up to {track.t[-1]:.3g} s."
    return Finding("bounded leader", track.fault is None, "sampled", detail)


def _drift_tests(instance: Instance, compensation: KernelCompensation, key: Array) -> tuple[Array, ...]:
    """At random points of the domain: the largest slope of f, the leader's top speed, and whether `ẋ = f(x) + u`."""
    grid, kind, count = compensation.grid, type(instance.agents), max(16, 2048 // len(instance.position))
    x = Uniform(grid.low, grid.high, shape=(count, len(grid.low))).draw(key)
    times, leader = jnp.linspace(0, instance.duration, count), instance.leader.prepared()

    def at(plant: Any, x: Array, t: Array) -> tuple[Array, Array]:
        plain = jnp.all(kind.f(plant, x, None, t) == kind.f(plant, x, None, 0 * t)) & jnp.all(
            kind.g(plant, x, None, t) == 1
        )  # type: ignore[arg-type]
        return jnp.linalg.norm(jax.jacfwd(kind.f, 1)(plant, x, None, t), 2), plain

    def speed(x: Array, t: Array) -> Array:
        return jnp.linalg.norm(
            leader.motion(t, x if isinstance(leader, DynamicLeader) else leader.initial_state()).velocity
        )

    # A plant without parameters has no leaf to tell the team's size.
    each_agent = jax.vmap(jax.vmap(at, (None, 0, 0)), (0, None, None), axis_size=len(instance.position))
    slopes, plain = each_agent(instance.agents, x, times)
    return jnp.max(slopes), jnp.max(jax.vmap(speed)(x, times)), jnp.all(plain)


def _stated_bounds(
    instances: Instance, compensation: KernelCompensation, certificate: Certificate | None, key: PRNGKeyArray
) -> Iterator[Finding]:
    """The plant's form, L and the leader's bound: coarsely over many instances, and closely on the certified one."""
    slopes, speeds, plain = quick_jit(jax.vmap(_drift_tests, (0, None, None)))(instances, compensation, key)
    causes = [] if certificate is None else certificate.causes
    name = "plant ẋ = f(x) + u"
    holds = bool(plain.all()) and name not in causes
    yield Finding(name, holds, "sampled", "g must be 1, and f must not depend on time.")
    closely = (0, 0) if certificate is None else (certificate.evidence.slope, certificate.evidence.leader_speed)
    for name, key_name, found, close in (
        ("Lipschitz constant", "lipschitz", slopes, closely[0]),
        ("leader's bound", "leader_speed", speeds, closely[1]),
    ):
        stated, largest = getattr(compensation, key_name), float(found.max())
        said = f"kernel.{key_name} is not given" if stated is None else f"the stated one is {stated:g}"
        yield Finding(
            name,
            stated is not None and largest <= stated and name not in causes,
            "sampled",
            f"The largest value found is {np.maximum(largest, close):.4g}; {said}.",
        )


def _coverage(compensation: Any) -> Finding:
    empty = np.argwhere(np.asarray(compensation.estimates.kappa) == 0)
    cells = "; ".join(
        f"follower {i + 1} at {np.round(compensation.grid.low + cell * compensation.grid.step, 6).tolist()}"
        for i, cell in ((row[0], row[1:]) for row in empty[:5])
    )
    detail = (
        f"{len(empty)} grid points have no sample within the bandwidth, such as {cells}."
        if len(empty)
        else "Every grid point has a sample within the bandwidth."
    )
    return Finding("coverage by the data", not len(empty), "proved", f"Instance 0: {detail}")


def _states_in_domain(run: Run) -> Finding:
    name = "states in the domain"
    if run.status != Status.ok:
        return Finding(name, False, "sampled", f"Instance 0 ends as {Status(int(run.status)).name}.")
    outside: Any = run.metrics.time_outside
    return Finding(name, bool(outside == 0), "sampled", f"Instance 0 spends {outside:.3g} s outside it.")


def _claims(certificate: Certificate, run: Run) -> Iterator[Finding]:
    """What the certificate of instance 0 claims, beside what its leader, plant and run show."""
    evidence, causes = jax.device_get(certificate.evidence), certificate.causes

    def finding(name: str, detail: str) -> Finding:
        return Finding(name, name not in causes, "sampled", detail)

    if np.isinf(evidence.leaves_at):
        yield finding("places in the domain", "The leader keeps every follower's place inside it, after the run too.")
    else:
        yield finding("places in the domain", f"The leader takes a place out of it by {evidence.leaves_at:.3g} s.")

    point, error, bound = evidence.misfit
    i = int(np.argmax(error / np.maximum(bound, np.finfo(bound.dtype).tiny)))
    where = ", ".join(f"{x:.3g}" for x in point[i])
    detail = f"At [{where}], follower {i + 1}'s estimate is {error[i]:.3g} from the drift, and β is {bound[i]:.3g}."
    advice = " Check the data's sign, units and columns, and kernel.noise_variance."
    yield finding("data against the plant", detail + advice * ("data against the plant" in causes))

    radius, (t, error, allowed) = evidence.claimed_radius, evidence.overshoot
    if run.status != Status.ok or not np.isfinite(radius):
        return
    if "radius against the run" in causes:
        detail = f"Instance 0 has ‖e‖ = {error:.3g} at {t:.4g} s, where the radius {radius:.3g} allows {allowed:.3g}."
    elif run.error[-1] > radius:
        detail = f"Instance 0 ends at ‖e‖ = {run.error[-1]:.3g}, in a transient that the radius {radius:.3g} allows."
    else:
        detail = f"Instance 0 ends at ‖e‖ = {run.error[-1]:.3g}, within {radius:.3g}."
    yield finding("radius against the run", detail)


def _kernel(
    scenario: Scenario, instances: Instance, controller: Controller, key: PRNGKeyArray
) -> tuple[list[Finding], Certificate | None]:
    """The kernel theorem's findings, and the certificate of instance 0 if the bounds that it needs are stated."""
    compensation = controller.network
    if type(controller) is not Consensus or not isinstance(compensation, KernelCompensation):
        return [Finding("the kernel law", False, "proved", "The radius is for the law with kernel compensation.")], None
    instance = scenario.sample(key)
    run, track = simulate(instance, controller), follow_leader(instance)
    stated = compensation.lipschitz is not None and compensation.leader_speed is not None
    certificate = certify(instance, controller, run=run, track=track) if stated else None
    findings = [
        *_stated_bounds(instances, compensation, certificate, key),
        _bounded_leader(instance, track),
        _coverage(fitted_compensation(instance, controller)),
        _states_in_domain(run),
        *(() if certificate is None else _claims(certificate, run)),
    ]
    return findings, certificate


def check(scenario: Scenario, controller: Controller, key: PRNGKeyArray, *, epsilon: float | None = None) -> Guarantees:
    """Test whether a paper's theorem applies: Theorem 1 for second-order agents, the radius (5) for first-order ones.

    Args:
        scenario: Its graph, leader and plant are tested.
        controller: The law that the theorem should cover.
        key: The random key of the instances that are sampled.
        epsilon: For the kernel paper, also find the least gain that certifies this radius.

    Returns:
        A finding for each assumption, and the `verdict`.

    >>> import neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> check(scenario, scenario.controller, jax.random.key(0)).verdict
    'The radius (5) applies, as far as sampling can tell.'
    """
    controller.check_fits(*scenario.template.team)
    theorem = "The growth-aware variant of Theorem 1" if isinstance(controller, GrowthAware) else "Theorem 1"
    theorem = theorem if scenario.agents.order == 2 else "The radius (5)"
    if beyond := scenario.template.beyond_the_papers:
        finding = Finding("the paper's problem", False, "proved", f"Beyond the theorem: {'; '.join(beyond)}.")
        return Guarantees(theorem, [finding], np.nan)
    instances = scenario.sample(key, np.arange(int(np.clip(1280 // scenario.followers, 2, 256))))
    if isinstance(scenario.graph, RandomGraph):
        least = float(jax.vmap(least_singular_value)(instances.graph).min())
    else:
        least = np.nan if scenario.switches else float(least_singular_value(scenario.graph))
    findings = list(_structure(scenario, instances, least))
    if scenario.agents.order == 2:
        return Guarantees(theorem, [*findings, *_neuro_adaptive(scenario, instances, controller, key)], least)
    own, certificate = _kernel(scenario, instances, controller, key)
    result = Guarantees(theorem, [*findings, *own], least)
    if certificate is None or not result.applies:
        return result
    gain = None if epsilon is None else float(certificate.gain_for(epsilon))
    return dataclasses.replace(result, radius=float(certificate.radius), gain=gain)
