"""Clearance against SciPy, the filter against an independent solver, and teams that pass without contact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_truth import KEY, finished, free_masses, solved, team
from scipy import stats
from scipy.optimize import linear_sum_assignment, nnls
from scipy.spatial.distance import cdist, pdist

import neurocoord_jax as nc
from neurocoord_jax.control.projection import nearest

FINE = np.linspace(0, 10, 200_001)


def loners(start, places, safety, **options):
    """Unit masses that each hear only the leader."""
    graph = nc.Graph.from_edges([[0, i + 1] for i in range(len(start))])
    defaults = {"agents": free_masses(), "dimension": np.shape(start)[1], "formations": [nc.Formation(places)]}
    return team(graph=graph, position=start, safety=safety, **defaults | options)


def swap(count, radius, **options):
    angles = 2 * np.pi * np.arange(count) / count
    start = radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return start, -start, nc.Safety(0.15, avoid=True, **options)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_nearest_safe_input_is_that_of_an_independent_solver(size):
    random = np.random.default_rng(size)
    rows, bounds, points = (
        random.normal(size=(400, 8, size)),
        random.normal(size=(400, 8)) - 1,
        random.normal(size=(400, size)),
    )
    rows /= np.linalg.norm(rows, axis=2, keepdims=True)
    found, feasible = jax.device_get(jax.jit(jax.vmap(nearest))(points, rows, bounds))
    for k, point in enumerate(points):
        # Lawson and Hanson's reduction of a least distance to non-negative least squares.
        matrix, target = np.vstack([rows[k].T, bounds[k] - rows[k] @ point]), np.eye(size + 1)[-1]
        residual = matrix @ nnls(matrix, target)[0] - target
        assert feasible[k] == (np.linalg.norm(residual) > 1e-6)
        if (rows[k] @ point >= bounds[k]).all():
            assert (found[k] == point.astype(np.float32)).all()
        elif feasible[k]:
            np.testing.assert_allclose(found[k], point - residual[:-1] / residual[-1], rtol=1e-3, atol=1e-4)
    assert 20 < feasible.sum() < 380


def box_gap(x, centre, size):
    beyond = abs(x - centre) - np.array(size) / 2
    return np.linalg.norm(np.maximum(beyond, 0), axis=-1) + np.minimum(beyond.max(axis=-1), 0)


BODIES = {
    "leader": ({"leader_radius": 0.3}, lambda x: np.linalg.norm(x, axis=2) - 0.3),
    "ball": (
        {"obstacles": [nc.Ball([-1, -0.6], 0.8, velocity=[0, 0.1])]},
        lambda x: np.linalg.norm(x - [-1, -0.6] - FINE[:, None, None] * [0, 0.1], axis=2) - 0.8,
    ),
    "box": ({"obstacles": [nc.Box([1, 0], [0.2, 1.0])]}, lambda x: box_gap(x, [1, 0], [0.2, 1])),
    "wall": ({"obstacles": [nc.Wall([4.9, 0.5], [-4, 3])]}, lambda x: (x - [4.9, 0.5]) @ [-0.8, 0.6]),
}


@pytest.mark.parametrize("body", BODIES)
def test_clearance_and_the_first_collision_match_scipy(body):
    (options, gap_of), velocity = BODIES[body], np.array([[0.0, 0], [0, 3]])
    for height, hits in [(0.25, True), (1.2, False)]:
        start, places = np.array([[-4.0, height], [4, 4]]), np.array([[4.0, height], [2, 3]])
        x = solved(lambda t, y, places=places: [y[1], places - y[0] - 1.2 * y[1]], [start, velocity], FINE)[:, 0]
        gap = np.minimum(gap_of(x).min(axis=1), np.linalg.norm(x[:, 0] - x[:, 1], axis=1) - 0.1) - 0.1
        metrics = finished(loners(start, places, nc.Safety(0.1, **options), velocity=velocity), nc.PD(1, 1.2)).metrics
        assert (gap.min() < 0) == hits
        assert metrics.least_clearance == pytest.approx(gap.min(), rel=0.01, abs=1e-3)
        assert metrics.collision_time == pytest.approx(FINE[np.argmax(gap < 0)] if hits else np.inf, rel=0.01)


@pytest.mark.slow
def test_neighbour_lists_find_the_closest_pair_and_an_overflow_is_not_silent():
    random = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(np.arange(12.0), np.arange(10.0)), axis=-1).reshape(-1, 2)
    start, places = grid + random.uniform(-0.2, 0.2, (2, 120, 2))
    places[[0, 119]] = places[[119, 0]]
    scenario = loners(start, places, nc.Safety(0.05))
    # All move in step, in straight lines, so each pair's closest approach has a closed form.
    gap, change = (x[:, None] - x[None] for x in (start, places - start))
    share = np.clip(-np.sum(gap * change, axis=2) / (np.sum(change**2, axis=2) + np.eye(120)), 0, 1)
    least = (np.linalg.norm(gap + share[..., None] * change, axis=2) + 9 * np.eye(120)).min() - 0.1
    assert finished(scenario, nc.PD(kp=1, kd=2)).metrics.least_clearance == pytest.approx(least, abs=1e-3)
    crowded = scenario.replace(safety=nc.Safety(0.05, range=3.0, neighbours=32), solver=nc.SolverSettings(dt=0.1))
    with jax.enable_x64(True), pytest.warns(UserWarning, match="over 32 bodies.*safety.neighbours"):
        assert nc.simulate(crowded.sample(KEY), nc.PD()).status == nc.Status.unresolved


@pytest.mark.slow
@pytest.mark.parametrize("obstacles", [(), (nc.Ball([0, 0], 0.5),)], ids=["free", "around a ball"])
@pytest.mark.parametrize(
    "options", [{}, {"actuator": nc.Actuator(limit=2.0), "hardware": nc.Hardware(50)}], ids=["barrier", "filter"]
)
def test_a_symmetric_swap_ends_without_contact(options, obstacles):
    metrics = finished(loners(*swap(4, 2.0, obstacles=obstacles), duration=30, **options), nc.PD(kp=1, kd=2)).metrics
    assert metrics.least_clearance > 0 and metrics.final_position_error < 0.01
    assert ("infeasible_time" in metrics.measured()) == bool(options)


@pytest.mark.slow
def test_the_barrier_needs_no_model_and_follows_its_equation():
    safety = nc.Safety(0.1, obstacles=[nc.Ball([0, 0], 0.4)], avoid=True, range=0.6, rate=2.0, detour=0.3)
    place, boat = np.array([2.0, 0.2]), nc.PlanarVehicle(mass=2.0, drag=0.5)

    def by_scipy(rate):
        def slope(t, y):
            away, gap = y[0] / np.linalg.norm(y[0]), np.linalg.norm(y[0]) - 0.5
            push = 0.1 * rate * 0.6 * max(0.6 / gap - 1, 0) ** 2 * (away + 0.3 * np.array([-away[1], away[0]]))
            force = -3 * (y[1] + y[0] - place - push) - 0.5 * np.linalg.norm(y[1]) * y[1]
            return [y[1], force / 2, [np.linalg.norm(y[0] - place) + np.linalg.norm(y[1]), 0]]

        y = solved(slope, [[-2, 0], [0, 0], [0, 0]], FINE, max_step=0.01)
        return np.array([np.linalg.norm(y[:, 0], axis=1).min() - 0.5, y[-1, 2, 0]])

    def ours(rate):
        instance = loners([[-2.0, 0]], [place], safety, agents=boat).sample(KEY)
        instance = jax.tree.map(lambda x: rate if x is instance.safety.rate else x, instance)
        metrics = nc.simulate(instance, nc.PD(kp=3, kd=3)).metrics
        return jnp.stack([metrics.least_clearance, metrics.error_integral])

    values, slopes = jax.jvp(ours, (2.0,), (1.0,))
    np.testing.assert_allclose(values, by_scipy(2.0), rtol=0.01)
    np.testing.assert_allclose(slopes, (by_scipy(2.02) - by_scipy(1.98)) / 0.04, rtol=0.03)


@pytest.mark.slow
def test_the_filters_gradient_matches_finite_differences(float64):
    scenario = loners(
        [[-2.0, 0.3]], [[2.0, 0]], nc.Safety(0.1, obstacles=[nc.Ball([0, 0], 0.4)], avoid="filter", range=5)
    )
    tight = scenario.replace(solver=nc.SolverSettings(rtol=1e-8))

    def energy(kp, scenario=scenario):
        return nc.simulate(scenario.sample(KEY), nc.PD(kp=kp, kd=2)).metrics.control_energy

    truth = (energy(2.01, tight) - energy(1.99, tight)) / 0.02
    assert float(jax.jvp(energy, (2.0,), (1.0,))[1]) == pytest.approx(float(truth), rel=0.02)


@pytest.mark.slow
def test_a_collision_that_the_limit_makes_certain_is_counted():
    safety, options = nc.Safety(0.1, obstacles=[nc.Wall([1], [-1])], avoid=True, range=2), {"velocity": 3.0}
    options |= {"actuator": nc.Actuator(limit=1.0), "hardware": nc.Hardware(100)}
    metrics = finished(loners([[0.0]], [[0.0]], safety, **options), nc.PD()).metrics
    assert metrics.collision_time == pytest.approx(3 - np.sqrt(9 - 1.8), rel=0.01)
    assert metrics.least_clearance == pytest.approx(0.9 - 4.5, rel=0.01) and metrics.infeasible_time > 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["barrier", "filter"])
def test_a_robot_avoids_as_the_simulator_does(method):
    start, places = np.array([[-0.4, 0.0], [0.4, 0.1]]), np.array([[1.0, 0], [-1, 0]])
    safety, law = nc.Safety(0.15, avoid=method), nc.PD(kp=2, kd=2)
    options = {"actuator": nc.Actuator(limit=2.0), "hardware": nc.Hardware(20), "save_every": 0.05, "duration": 1}
    run = finished(loners(start, places, safety, **options), law)
    robot = nc.Agent(law, 1, 2, rate=20, limit=2.0, safety=safety)
    for t, x, v, u in list(zip(run.t, run.position, run.velocity, run.input, strict=True))[:-1]:
        other = nc.Body(x[1], v[1], 0.15, is_follower=True)
        found = robot.step(t, x[0], v[0], {0: ([0, 0], [0, 0])}, {0: -places[0]}, bodies=[other])
        np.testing.assert_allclose(found, u[0], atol=2e-3)
    assert abs(run.input[:, 0, 1]).max() > 0.3


@pytest.mark.slow
def test_random_starts_are_moved_apart_and_get_the_nearest_places():
    rocks, anywhere = nc.Ball(nc.Uniform(-2, 2), 0.4, count=3), nc.Uniform(-2, 2)
    scenario = team(9, dimension=2, position=anywhere, formations=[nc.Formation(anywhere)])
    spaced = scenario.replace(safety=nc.Safety(0.15, obstacles=[rocks], separation=0.2, assign=True))
    drawn = jax.device_get(spaced.sample(KEY, np.arange(50)))
    for start, places, centres in zip(
        drawn.position, drawn.formations[0].places, drawn.safety.obstacles[0].centre, strict=True
    ):
        for layout in (start, places):
            assert pdist(layout).min() > 0.4999 and cdist(layout, centres).min() > 0.7499
        costs = cdist(start, places, "sqeuclidean")
        assert np.trace(costs) == pytest.approx(costs[linear_sum_assignment(costs)].sum(), rel=1e-4)
    untouched = np.all(drawn.position == np.asarray(scenario.sample(KEY, np.arange(50)).position), axis=2)
    assert untouched.mean() > 0.2


@pytest.mark.parametrize(
    ("start", "places", "safety", "message"),
    [
        ([[0.0], [3], [3.1]], [[1.0], [2], [3]], nc.Safety(0.1), "start, follower 2 overlaps follower 3 by 0.1"),
        ([[0.0], [1], [2]], [[1.0], [2], [1]], nc.Safety(0.1), "from 0 s, follower 1 overlaps follower 3"),
        ([[1.0], [0], [2]], [[1.0], [2], [3]], nc.Safety(0.1, leader_radius=0.1), "follower 2 overlaps the leader"),
        (
            [[0.0], [1], [2]],
            [[1.0], [2], [3]],
            nc.Safety(0.1, obstacles=[nc.Ball([[9], [2]], 0.1, count=2)]),
            "3 overlaps obstacle 2",
        ),
        ([[0.0], [1], [2]], [[1.0], [2], [3]], nc.Safety(0.1, avoid="potential"), "safety.avoid 'potential'"),
        ([[0.0], [1], [2]], [[1.0], [2], [3]], nc.Safety(-0.1), "safety.radius must be positive"),
    ],
)
def test_bad_bodies_are_refused_by_name(start, places, safety, message):
    with pytest.raises(nc.InputError, match=message):
        loners(start, places, safety)


@pytest.mark.slow
def test_a_tuned_setting_of_avoidance_is_written_to_the_scenario(cli, tmp_path):
    """The filter lets the agent close its gap to a wall at `rate`, so a higher rate lowers the error."""
    (tmp_path / "wall.toml").write_text(
        """duration = 4
        graph = { kind = "path", followers = 1 }
        leader = { kind = "waypoints", times = [0], points = [[0]] }
        agents = { kind = "linear", A = [[0]], B = [1], C = [1], order = 1, position = 2 }
        controller = { kind = "consensus", k = 5 }
        safety = { radius = 0.1, avoid = true, rate = 0.5 }
        obstacle = [{ centre = [-0.2], normal = [1] }]
        """
    )
    options = ("--tune", "safety.rate", "--loss", "error_integral", "--range", "safety.rate=0.1,2", "-n", 2)
    report = cli("tune", "wall.toml", *options, "--out", "tuned", "--json")
    assert report["parameters"]["safety.rate"] == pytest.approx(2, rel=0.05)
    saved = nc.load_scenario(tmp_path / "tuned/scenario.toml")
    assert saved.safety.rate == pytest.approx(report["parameters"]["safety.rate"])


@pytest.mark.slow
def test_rare_and_worst_case_hunt_for_collisions():
    """A follower coasts along y = y0 past a ball, and touches it if |y0| < 0.5."""

    def passing(mean):
        return team(
            graph=nc.make_graph("path", 1),
            agents=free_masses(),
            dimension=2,
            position=nc.Normal([-2.0, mean], [1e-3, 0.5]),
            velocity=[[1.0, 0.0]],
            safety=nc.Safety(0.1, obstacles=[nc.Ball([0, 0], 0.4)]),
            success={"least_clearance": nc.Limit(at_least=0.0)},
            duration=4,
        )

    coasting = nc.PD(kp=1e-9, kd=1e-9)
    result = nc.rare(passing(2.5), coasting, KEY, n=60_000)
    assert result.failure_probability == pytest.approx(stats.norm.sf(4), rel=0.33)
    assert nc.simulate(result.failures[0].instance, coasting).metrics.collision_time < 2
    found = nc.find_worst_case(passing(1.9), coasting, KEY, starts=4)
    assert found.run.metrics.least_clearance == pytest.approx(1.9 + 0.5 * stats.norm.ppf(0.001) - 0.5, abs=0.005)
