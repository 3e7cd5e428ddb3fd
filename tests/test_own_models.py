import json

import jax.numpy as jnp
import networkx
import numpy as np
import oracle
import pytest
from oracle import KEY, REFERENCE, as_numpy, assert_errors_agree, case, run
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import neurocoord_jax as nc


def planar(agents, graph=None, **changes):
    return nc.Scenario(
        **{
            "graph": graph or nc.make_graph("path", 3),
            "leader": nc.Waypoints([0, 4, 10], [[0, 0.5], [1, -0.5], [0.2, 1]]),
            "agents": agents,
            "position": nc.Uniform(-1, 1),
            "dimension": 2,
            "duration": 10,
            **changes,
        }
    )


def arm_acceleration(agents):
    """Newton's law for the two point masses, projected onto the joints."""

    def one(mass, length, friction, q, v, u):
        angles, rates = np.cumsum(q), np.cumsum(v)
        along = length * np.array([np.cos(angles), np.sin(angles)])
        across = np.array([-along[1], along[0]])
        inertia, torque = np.zeros((2, 2)), u - friction * v
        for k in (1, 2):
            jacobian = across[:, :k] @ np.tril(np.ones((2, 2)))[:k]
            inertia += mass[k - 1] * jacobian.T @ jacobian
            torque += mass[k - 1] * jacobian.T @ (along[:, :k] @ rates[:k] ** 2 - [0, 9.81])
        return np.linalg.solve(inertia, torque)

    return lambda t, *state: np.array(list(map(one, agents.mass, agents.length, agents.friction, *state, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
def test_the_arm_matches_scipy(sparse):
    arms = nc.TwoLinkArm(mass=nc.Uniform(0.5, 1), length=nc.Uniform(0.5, 1), friction=0.1)
    scenario, law = planar(arms, nc.make_graph("path", 3, sparse=sparse)), nc.Adaptive(k1=1, k2=5, mu1=5, mu2=10)
    instance = planar(arms).sample(KEY)
    truth = oracle.solve(instance, law, acceleration=arm_acceleration(as_numpy(instance.agents)), layer=1e-5)
    result = run(scenario, law)
    assert_errors_agree(result.error, truth["error"])
    np.testing.assert_allclose(result.controller_state["d2"][-1], truth["d2"][-1], rtol=0.01)
    np.testing.assert_allclose(result.input, truth["input"], atol=0.02 * abs(truth["input"]).max())


@pytest.mark.slow
def test_the_vehicle_drifts_with_the_wind_as_the_closed_form_says():
    scenario = planar(nc.PlanarVehicle(mass=2, drag=0.5, wind=[[3, 4]] * 3))
    speed = 5 - 1 / (1 / 5 + 0.25 * np.arange(11))
    np.testing.assert_allclose(run(scenario, nc.PD(1e-9, 1e-9)).velocity[:, 0], np.outer(speed, [0.6, 0.8]), atol=0.01)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_weighted_directed_graph_matches_the_matrix_exponential(sparse):
    graph = nc.Graph.from_edges([[0, 1, 2.0], [1, 2, 0.5], [2, 3], [3, 1, 1.5]], directed=True, sparse=sparse)
    scenario = planar(nc.PlanarVehicle(), graph, leader=nc.Waypoints([0], 0.0))
    matrix = np.array([[3.5, 0, -1.5], [-0.5, 0.5, 0], [0, -1, 1]])
    system = np.block([[np.zeros((3, 3)), np.eye(3)], [-2 * matrix, -3 * matrix]])
    start = np.vstack([scenario.sample(KEY).position, np.zeros((3, 2))])
    truth = [(expm(system * t) @ start)[:3] for t in range(11)]
    np.testing.assert_allclose(run(scenario, nc.PD(kp=2, kd=3)).position, truth, atol=2e-3)


def test_every_way_to_give_a_graph_agrees():
    wheel = networkx.DiGraph([("L", "a", {"weight": 2}), ("a", "b"), ("b", "c"), ("c", "a")])
    adjacency = [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    truth = [[3, 0, -1], [-1, 1, 0], [0, -1, 1]]
    np.testing.assert_array_equal(nc.Graph.from_networkx(wheel, leader="L").matrix, truth)
    np.testing.assert_array_equal(nc.Graph.from_adjacency(adjacency, [2, 0, 0]).matrix, truth)
    shapes = {"ring": networkx.cycle_graph(6), "star": networkx.star_graph(5), "complete": networkx.complete_graph(6)}
    for shape, theirs in {**shapes, "grid": networkx.grid_2d_graph(2, 3), "path": networkx.path_graph(6)}.items():
        np.testing.assert_array_equal(nc.make_graph(shape, 6).laplacian, networkx.laplacian_matrix(theirs).toarray())
    with pytest.raises(nc.InputError, match="follower 2 has no path"):
        nc.Graph.from_edges([[0, 1], [2, 1]], directed=True).validate()


def single(law, **changes):
    options = {"graph": nc.make_graph("path", 1), "leader": nc.Waypoints([0], 0.0), "position": [[1, 0]], **changes}
    return run(planar(nc.PlanarVehicle(wind=[[1, 0]], drag=1), **options), law)


def test_sliding_mode_reaches_its_surface_and_decays_along_it():
    x = single(nc.SlidingMode(k1=0.5, switching=5)).position[:, 0, 0]
    np.testing.assert_allclose(x[2:] / x[1], np.exp(-0.5 * np.arange(1, 10)), rtol=0.01)


def test_funnel_control_matches_scipy_and_fails_outside_its_funnel():
    def rate(t, state):
        z = (state[1] + 0.5 * state[0]) / (0.1 + 1.9 * np.exp(-t))
        return [state[1], -abs(state[1] - 1) * (state[1] - 1) - 0.5 * z / (1 - z * z)]

    law = nc.Funnel(k1=0.5, k2=0.5, initial_width=2, final_width=0.1)
    truth = solve_ivp(rate, (0, 10), [1, 0], "Radau", np.arange(11), rtol=1e-8, atol=1e-10).y[0]
    np.testing.assert_allclose(single(law).position[:, 0, 0], truth, atol=3e-3)
    outside = single(law.replace(initial_width=0.3))
    assert (outside.status, outside.end_time) == (nc.Status.diverged, 0)


class Integral(nc.Controller):
    ki: float = nc.gain(1.0)

    def initial_state(self):
        return jnp.zeros(2)

    def rate(self, seen, state, e):
        return seen.e1

    def command(self, seen, state):
        return nc.Command(linear=3.0, slope=1.0, feedforward=-self.ki * state)


def test_a_users_law_with_its_own_state_follows_a_users_path():
    def rate(t, state):
        error, error_rate = state[0] - np.sin(t), state[1] - np.cos(t)
        return [state[1], -abs(state[1] - 1) * (state[1] - 1) - 3 * (error + error_rate) - state[2], error]

    result = single(Integral(), leader=nc.PathLeader(lambda t: jnp.stack([jnp.sin(t), 0 * t])))
    truth = solve_ivp(rate, (0, 10), [1, 0, 0], t_eval=np.arange(11), rtol=1e-8).y
    np.testing.assert_allclose(result.position[:, 0, 0], truth[0], atol=3e-3)
    np.testing.assert_allclose(nc.to_dataset(result)["controller_state"][:, 0, 0], truth[2], rtol=1e-3, atol=3e-3)


@pytest.mark.parametrize(
    ("f", "g", "cause"),
    [
        (lambda x, v, t: x[0], lambda x, v, t: 1.0, r"plant's f returns shape \(\)"),
        (lambda x, v, t: x, lambda x, v, t: jnp.ones(2), r"plant's g returns shape \(2,\)"),
        (lambda x, v, t: x, lambda x, v, t: -1.0, "g is not positive definite for follower 1"),
        (lambda x, v, t: x, lambda x, v, t: jnp.array([[1.0, 2], [2, 1]]), "g is not positive definite"),
        (lambda x, v, t: x / 0, lambda x, v, t: 1.0, "f is not finite"),
    ],
)
def test_a_faulty_plant_is_refused_by_name(f, g, cause):
    with pytest.raises(nc.InputError, match=cause):
        planar(nc.FunctionPlant(f, g))


def test_a_faulty_law_or_leader_is_refused_by_name():
    class Wrong(Integral):
        def rate(self, seen, state, e):
            return seen.t

    with pytest.raises(nc.InputError, match=r"Wrong\.rate returns"):
        single(Wrong())
    with pytest.raises(nc.InputError, match="leader's position returns shape"):
        planar(nc.PlanarVehicle(), leader=nc.PathLeader(jnp.sin))


OWN = """
import pathlib
import jax.numpy as jnp
import neurocoord_jax as nc

pathlib.Path("imported").touch()

def f(x, v, t, mass, amplitude, frequency, phase, quadratic):
    y = jnp.array([v[0] ** 2, v[1] ** 2, v[2] ** 2, v[0] * v[1], v[0] * v[2], v[1] * v[2]])
    return (jnp.array([0, 0, 1.0]) + amplitude * jnp.sin(frequency * t + phase) + quadratic @ y) / mass

shapes = {"amplitude": (3,), "frequency": (3,), "phase": (3,), "quadratic": (3, 6)}
drone = nc.FunctionPlant(f, lambda x, v, t, mass, **_: 1 / mass, shapes=shapes, mass=1, **dict.fromkeys(shapes, 0))
"""


@pytest.mark.slow
def test_a_file_names_a_users_plant_and_its_results_open_without_it(cli, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    text = (REFERENCE / "paper-gains.toml").read_text().replace('"aerial"', '"python"\nobject = "own.py:drone"')
    (tmp_path / "own.toml").write_text(text)
    oracle.assert_meets_reference("paper-gains", cli("simulate", "own.toml", "--out", "run", "--json"))
    assert "Did you mean 'drone'" in cli("simulate", "own.toml", "--set", "agents.object=own.py:dron", status=2)
    (tmp_path / "imported").unlink()
    (tmp_path / "own.py").write_text(OWN + "\n")
    cli("plot", "run", "--out", "again.png")
    assert (
        json.loads(nc.load_results("run/results.nc").attrs["record"])["scenario"]["agents"]["object"] == "own.py:drone"
    )
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_compare_takes_the_policies_that_a_user_lists(cli):
    listed = "policy=[{name='soft [b]',kind='pd',kd=4},{name='hard',kind='pd',kd=9}]"
    job = ("compare", REFERENCE / "one-follower.toml", "-n", 1, "--set", listed)
    assert "soft [b]" in cli(*job)
    policies = cli(*job, "--policy", "hard", "--policy", "sliding-mode", "--json")["policies"]
    assert list(policies) == ["hard", "sliding-mode"]
    truth = run(case("one-follower"), nc.PD(kd=9)).metrics.error_integral
    np.testing.assert_allclose(policies["hard"]["median"]["error_integral"], truth, rtol=1e-3)
