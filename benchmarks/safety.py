"""Collision avoidance: how often it works, and what it costs. Usage: safety.py [PART ...]."""

import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from common import from_peer
from scipy.spatial import KDTree

import neurocoord_jax as nc
from neurocoord_jax.engine.workers import cores

KEY = jax.random.key(2027)


def no_drift(position, velocity, t, mass):
    return 0 * position


def per_mass(position, velocity, t, mass):
    return 1 / mass


def loners(start, places, safety, mass=1.0, **options):
    """Point masses that each know only their own goal."""
    return nc.Scenario(
        graph=nc.Graph.from_edges([[0, i + 1] for i in range(len(places))]),
        leader=nc.Waypoints([0], 0.0),
        agents=nc.FunctionPlant(no_drift, per_mass, mass=mass),
        position=start,
        formations=[nc.Formation(places)],
        dimension=2,
        safety=safety,
        **options,
    )


def ring(count, radius):
    angles = 2 * np.pi * np.arange(count) / count
    return radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def swaps():
    """Exactly antipodal, on a circle that is a quarter full, at default settings."""
    limited = {"actuator": nc.Actuator(limit=2.0), "hardware": nc.Hardware(50)}
    for count in (2, 10, 32):
        start = ring(count, max(2, 0.2 * count))
        for method, options in {"barrier": {}, "filter": limited}.items():
            for obstacles in [(), (nc.Ball([0, 0], 0.5),)]:
                safety = nc.Safety(0.15, avoid=True, obstacles=obstacles)
                run = nc.simulate(loners(start, -start, safety, duration=40, **options).sample(KEY), nc.PD(kp=1, kd=2))
                print(
                    f"{count} agents, {method}, {len(obstacles)} obstacles: {nc.Status(int(run.status)).name}, "
                    f"clearance {run.metrics.least_clearance:.3f}, final error {run.metrics.final_position_error:.3f}"
                )


def _report(name, result):
    collided = np.sum(result.metrics.least_clearance < 0)
    print(f"{name}: {result.succeeded.mean():.2%} succeed, {collided} collide, {result.counts}")


def formations(n=10_000):
    for avoid in (True, False):
        scenario = nc.load_scenario("safe-formations", {"safety.avoid": avoid})
        _report(f"safe-formations, avoid={avoid}, {n:,} instances", nc.sweep(scenario, scenario.controller, n, KEY))


def rare_collisions(n=30_000):
    scenario = nc.load_scenario("safe-formations", {"success": {"least_clearance": {"at_least": 0.0}}})
    print(nc.rare(scenario, scenario.controller, KEY, n=n, failures=0))


def presets(n=1000):
    """As they ship, and in antipodal swaps from starts that are up to 2 cm off."""
    for name in ("crazyflies", "robotarium", "platoon"):
        scenario = nc.load_scenario(name)
        _report(name, nc.sweep(scenario, scenario.controller, n, KEY))
    for name, rest in {"crazyflies": [0.0, 0.0, 1.0], "robotarium": [0.0, 0.0]}.items():
        places = np.asarray(nc.load_scenario(name).template.formations[0].places)
        changes = {"leader.times": [0.0], "leader.points": [rest], "safety.avoid": True, "metrics.after": None}
        changes["agents.position"] = {"uniform": [(-places - 0.02).tolist(), (-places + 0.02).tolist()]}
        changes["success"] = {"least_clearance": {"at_least": 0.0}, "final_position_error": {"at_most": 0.2}}
        scenario = nc.load_scenario(name, changes)
        _report(f"{name}, swapping", nc.sweep(scenario, scenario.controller, n, KEY))


class Puck(nc.Vehicle):
    """GCBF+'s double integrator, whose speed is cut at 0.5 m/s an axis. The input is the force over the mass."""

    top_speed: jax.Array = 0.5

    def initial_state(self, position, velocity):
        return position, velocity

    def rate(self, state, u, t):
        return state[1], jnp.clip(u, (-self.top_speed - state[1]) / 0.03, (self.top_speed - state[1]) / 0.03)

    def position(self, state):
        return state[0]

    def velocity(self, state):
        return state[1]


class Cruise(nc.Controller):
    """Heads straight for its goal, at up to 0.5 m/s an axis."""

    def command(self, seen, state):
        wanted = -4 * seen.e1
        return nc.Command(feedforward=12 * (wanted / jnp.maximum(1, 2 * jnp.max(abs(wanted))) - seen.velocity))


def _scattered(random, side, boxes, near=None):
    """Points at least two diameters from one another, and one from the boxes."""
    centres, sizes, count = boxes
    points = np.zeros((0, 2))
    while len(points) < count:
        point = random.uniform(0, side, 2) if near is None else near[len(points)] + random.uniform(-2, 2, 2)
        clear = np.linalg.norm(np.maximum(abs(point - centres) - sizes / 2, 0), axis=1).min() > 0.2
        if clear and (np.linalg.norm(points - point, axis=1) > 0.2).all() and ((point > 0) & (point < side)).all():
            points = np.vstack([points, point])
    return points


def gcbf_scenario(count, side, seed):
    """GCBF+'s double integrator (arXiv 2401.14554), with goals up to 2 m away on each axis."""
    random = np.random.default_rng(seed)
    boxes = (random.uniform(0, side, (8, 2)), random.uniform(0.1, 0.5, (8, 2)), count)
    start = _scattered(random, side, boxes)
    safety = nc.Safety(0.05, obstacles=[nc.Box(*boxes[:2], count=8)], avoid=True, range=0.4, rate=10.0)
    options = {"hardware": nc.Hardware(1 / 0.03), "actuator": nc.Actuator(limit=1 / 0.1), "save_every": 0.03}
    scenario = loners(start, _scattered(random, side, boxes, start), safety, duration=256 * 0.03, **options)
    return scenario.replace(agents=Puck())


def gcbf():
    """An agent is safe if it touches nothing at any sample, and arrives if it comes within a diameter of its goal."""
    for count, side, seeds in [(8, 4, 32), (64, 4, 8), (1024, 16, 1)]:
        safe, arrived, speed = [], [], 0
        for seed in range(seeds):
            scenario = gcbf_scenario(count, side, seed)
            run = jax.device_get(nc.simulate(scenario.sample(KEY), Cruise()))
            box = scenario.safety.obstacles[0]
            beyond = np.maximum(abs(run.position[:, :, None] - box.centre) - box.size / 2, 0)
            gaps = [KDTree(x).query(x, 2)[0][:, 1] - 0.1 for x in np.nan_to_num(run.position)]
            gaps = np.minimum(gaps, np.linalg.norm(beyond, axis=3).min(axis=2) - 0.05)
            safe.append(gaps.min(axis=0) > 0)
            arrived.append(np.linalg.norm(run.position_error, axis=2).min(axis=0) < 0.1)
            speed = max(speed, abs(run.velocity).max())
        print(
            f"{count} agents, {count / side**2:g} a m², {seeds} layouts: {np.mean(safe):.2%} safe, "
            f"{np.mean(arrived):.2%} arrive, top speed {speed:.2f} an axis"
        )


def _warm_seconds(job):
    jax.block_until_ready(job())
    started = time.perf_counter()
    return jax.block_until_ready(job()), time.perf_counter() - started


def cost():
    """A sweep's time with avoidance, over its time with the same bodies and no avoidance."""
    for name, n in {"safe-formations": 1024, "robotarium": 1024, "crazyflies": 512}.items():
        scenarios = [nc.load_scenario(name, {"safety.avoid": avoid}) for avoid in (True, False)]
        on, off = (nc.sweep(scenario, scenario.controller, n, KEY) for scenario in scenarios)
        print(
            f"{name}: {on.run_seconds / off.run_seconds:.2f} times the time ({on.run_seconds:.1f} s), "
            f"{on.steps.sum() / off.steps.sum():.2f} times the steps, by {on.backend.name} and {off.backend.name}"
        )


def growth():
    """At one agent a m². The memory is the process's peak so far, so run this part by itself."""
    for count in (100, 1000, 10_000):
        random, side = np.random.default_rng(0), int(np.ceil(count**0.5))
        grid = np.stack(np.divmod(np.arange(count), side), axis=1).astype(float)
        start, places = grid + random.uniform(-0.4, 0.4, (2, count, 2))
        options = {"hardware": nc.Hardware(1 / 0.03), "actuator": nc.Actuator(limit=10.0), "duration": 3}
        instance = loners(start, places, nc.Safety(0.05, avoid=True, range=0.4), **options).sample(KEY)
        run, seconds = _warm_seconds(lambda instance=instance: nc.simulate(instance, Cruise()))
        each, memory = 1e6 * seconds / count / run.steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{count:,} agents: {each:.1f} µs an agent and step, {run.steps} steps, {memory:.2f} GB")


def _central_qp_swap(start, steps, period):
    """The Robotarium's barrier certificate: one QP for all robots at each step, `ḣ ≥ -100 h³`."""
    import cvxopt

    cvxopt.solvers.options.update(show_progress=False, reltol=1e-2, feastol=1e-2, maxiters=50)
    x, (first, second) = start.copy(), np.triu_indices(len(start), 1)
    for _ in range(steps):
        gaps, rows = x[first] - x[second], np.zeros((len(first), len(x), 2))
        rows[np.arange(len(first)), first], rows[np.arange(len(first)), second] = -2 * gaps, 2 * gaps
        bounds, wanted = 100 * (np.sum(gaps**2, axis=1) - 0.15**2) ** 3, np.clip(-start - x, -0.14, 0.14)
        problem = (2 * np.eye(x.size), -2 * wanted.ravel(), rows.reshape(len(rows), -1), bounds)
        x += period * np.reshape(cvxopt.solvers.qp(*map(cvxopt.matrix, problem))["x"], x.shape)
    return x


def central_qp():
    """In a sweep, a peer is credited with one process a core."""
    start, period, steps = ring(20, 1.0), 0.033, 1000
    options = {"hardware": nc.Hardware(1 / period), "actuator": nc.Actuator(limit=0.14), "duration": steps * period}
    scenario = loners(start, -start, nc.Safety(0.075, avoid=True), **options)
    scenario, law = scenario.replace(agents=nc.FunctionPlant(no_drift, per_mass, order=1, mass=1.0)), nc.Consensus(k=1)
    run, alone = _warm_seconds(lambda: nc.simulate(scenario.sample(KEY), law))
    print(f"20 robots: clearance {run.metrics.least_clearance:.3f}, final error {run.metrics.final_position_error:.3f}")
    many = nc.sweep(scenario.replace(position=nc.Uniform(start - 0.02, start + 0.02)), law, 512, KEY)
    print(f"In a sweep by {many.backend.name}, the least clearance is {many.metrics.least_clearance.min():.3f}")
    _, central = _warm_seconds(lambda: _central_qp_swap(start, steps, period))
    for name, theirs in {"a central QP": central, "cbfpy": from_peer("cbfpy_peer.py")}.items():
        swept = theirs / cores() / (many.run_seconds / len(many))
        print(f"Against {name}, {theirs:.2f} s: {theirs / alone:.0f} times for one run, {swept:.0f} times in a sweep")


PARTS = {part.__name__: part for part in (swaps, formations, rare_collisions, presets, gcbf, cost, growth, central_qp)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
