import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import KEY, REFERENCE, case, run

import neurocoord_jax as nc
from neurocoord_jax.analysis.certificate import least_singular_value
from neurocoord_jax.analysis.leader_track import follow_leader

FALSE_CERTIFICATE = Path(__file__).parent / "data" / "false-certificate.toml"


def failing(found):
    return [finding.name for finding in found.findings if not finding.holds]


@pytest.mark.slow
def test_theorem_1_on_a_plant_of_linear_growth():
    def f(position, velocity, t):
        return 0.5 * velocity + 0.2 * position + jnp.sin(t)

    base = case("paper-gains", duration=150)
    scenario = base.replace(agents=nc.FunctionPlant(f, lambda x, v, t: 2 + jnp.sin(x[0])))
    law = nc.Adaptive(k1=0.5, mu2=2)
    found = nc.check(scenario, law, KEY)
    assert found.applies and "as far as sampling can tell" in found.verdict
    result = run(scenario, law)
    assert result.error[-1] < 1e-4 * result.error[0]
    for gain in result.controller_state.values():
        assert np.all(gain[-1] > 0.1)
        np.testing.assert_allclose(gain[-1], gain[-40], rtol=1e-4)


@pytest.mark.slow
def test_check_flags_the_papers_own_plant_and_clears_the_growth_aware_law(cli):
    text = cli("check", "random-formations")
    assert "FAILS  sampled  growth (Assumption 3): ‖f + g u_nn‖ grows like ‖x‖^2.0" in text
    assert "holds  proved   connectivity" in text and "Theorem 1 does not apply" in text
    assert cli("check", "random-formations", "--set", "controller.kind=growth-aware", "--json")["applies"]


def test_lambda_min_of_a_path_pinned_at_one_end(cli):
    truth = 2 - 2 * np.cos(np.pi / (2 * np.array([5, 60]) + 1))
    found = [least_singular_value(nc.make_graph("path", size)) for size in (5, 60)]
    np.testing.assert_allclose(found, truth, rtol=1e-4)
    report = cli("check", REFERENCE / "paper-gains.toml", "--set", "graph={kind='path',followers=5}", "--json")
    np.testing.assert_allclose(report["lambda_min"], truth[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"graph__directed": True}, "undirected graph"),
        ({"hardware__rate": 100}, "ideal setting"),
        ({"controller__leakage": 0.1}, "the law (10)"),
    ],
)
def test_check_says_when_the_theorem_no_longer_applies(change, name):
    scenario = case("paper-gains", agents__quadratic=0, **change)
    assert failing(nc.check(scenario, scenario.controller, KEY)) == [name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"kernel.lipschitz": 3}, "Lipschitz constant"),
        ({"kernel.leader_speed": 1}, "leader's bound"),
        ({"kernel.bandwidth": 0.25}, "coverage by the data"),
        ({"agents.position": 4.5}, "states in the domain"),
    ],
)
def test_a_broken_assumption_gives_no_radius(change, name):
    scenario = nc.load_scenario("kernel-consensus", change)
    found = nc.check(scenario, scenario.controller, KEY)
    assert (failing(found), found.radius) == ([name], None)


@pytest.mark.slow
def test_check_designs_a_gain(cli):
    report = cli("check", "kernel-consensus", "--epsilon", 0.5, "--json")
    np.testing.assert_allclose(report["gain"], 20 * report["radius"] / 0.5, rtol=1e-5)


def with_true_data(**changes):
    """The scenario of the false certificate, with the plant's own drift at the same points."""
    scenario = nc.load_scenario(FALSE_CERTIFICATE)
    rows = np.loadtxt(FALSE_CERTIFICATE.with_suffix(".csv"), delimiter=",", skiprows=1)
    x = rows[rows[:, 0] == 1, 1:3]
    y = x[:, :1] * np.column_stack([1.5 * np.sin(x[:, 1]), np.cos(x[:, 1])])
    law = scenario.controller.replace(network=scenario.controller.network.fit([(x, y)] * 2))
    return scenario.replace(controller=law, **changes)


def causes(scenario):
    """Why `check` and `certify` refuse, on which they must agree."""
    found = nc.check(scenario, scenario.controller, KEY)
    certificate = nc.certify(scenario.sample(KEY), scenario.controller)
    assert sorted(failing(found)) == sorted(certificate.causes)
    assert certificate.radius == (found.radius if found.applies else np.inf)
    return failing(found)


@pytest.mark.slow
def test_data_of_the_wrong_sign_and_unit_get_no_certificate(cli):
    report = cli("check", FALSE_CERTIFICATE, "--epsilon", 0.01, "--json")
    assert (report["applies"], report["radius"], report["gain"]) == (False, None, None)
    assert report["verdict"].endswith("data against the plant; radius against the run.")
    assert "‖e‖ = 0.89 at 20 s, where the radius 0.0569" in report["findings"][-1]["detail"]
    scenario = nc.load_scenario(FALSE_CERTIFICATE)
    assert causes(scenario) == ["data against the plant", "radius against the run"]
    traced = jax.jit(nc.certify)(scenario.sample(KEY), scenario.controller)
    assert (traced.radius, traced.causes) == (np.inf, ["data against the plant"])


@pytest.mark.slow
def test_true_data_get_their_certificate():
    scenario = with_true_data()
    assert causes(scenario) == []
    radius = nc.certify(scenario.sample(KEY), scenario.controller).radius
    np.testing.assert_allclose(radius, 0.05691, rtol=1e-3)
    assert run(scenario).error[-1] < radius


@pytest.mark.slow
def test_data_that_are_wrong_only_where_the_run_does_not_go_get_no_certificate():
    scenario = with_true_data()
    network = scenario.controller.network
    estimates = dataclasses.replace(network.estimates, values=network.estimates.values.at[1, 0, 0].add(10))
    law = scenario.controller.replace(network=dataclasses.replace(network, estimates=estimates))
    assert causes(scenario.replace(controller=law)) == ["data against the plant"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"duration": 0.005, "save_every": 0.001},
        {"formations": [nc.Formation(0.0), nc.Formation(1.0, start=10.0), nc.Formation(-1.0, start=19.99)]},
    ],
)
def test_a_transient_does_not_refute_the_radius(change):
    scenario = with_true_data(**change)
    found = nc.check(scenario, scenario.controller, KEY)
    assert found.applies and run(scenario).error[-1] > found.radius
    assert "transient" in found.findings[-1].detail


@pytest.mark.slow
def test_a_run_that_does_not_finish_gives_no_certificate():
    assert causes(with_true_data(solver=nc.SolverSettings(max_steps=3))) == ["states in the domain"]


@pytest.mark.parametrize(
    ("leader", "names"),
    [
        (nc.PathLeader(lambda t: jnp.stack([jnp.sin(0.1 * t), jnp.cos(0.1 * t)])), []),
        (nc.PathLeader(lambda t: 1e-7 * t * jnp.ones(2)), ["bounded leader"]),
        (
            nc.PathLeader(lambda t: 1e-4 * t**2 * jnp.ones(2)),
            ["leader's bound", "bounded leader", "places in the domain"],
        ),
        (nc.Waypoints([0, 3.001, 3.011], [[0, 0], [0, 0], [0.01, 0]], stop=True), ["leader's bound"]),
        (nc.Waypoints([0, 200], [[0, 0], [5, 0]]), ["places in the domain"]),
    ],
    ids=["circle", "creep", "t²", "brief dash", "leaves later"],
)
@pytest.mark.slow
def test_the_radius_needs_a_leader_that_stays_slow_and_inside(leader, names):
    assert causes(with_true_data(leader=leader)) == names


@pytest.mark.slow
def test_a_jump_in_the_drift_refutes_the_lipschitz_constant():
    plant = nc.FunctionPlant(lambda x, v, t: jnp.where(x > 1.55, 1.0, 0.0), lambda x, v, t: 1.0, order=1)
    scenario = with_true_data(agents=plant)
    law = scenario.controller.replace(network=dataclasses.replace(scenario.controller.network, estimates=None))
    assert "Lipschitz constant" in causes(scenario.replace(controller=law))


@pytest.mark.slow
def test_a_plant_without_parameters_is_certified_like_one_with_them():
    def f(x, v, t):
        return x[0] * jnp.stack([1.5 * jnp.sin(x[1]), jnp.cos(x[1])])

    scenario = with_true_data(agents=nc.FunctionPlant(f, lambda x, v, t: 1.0, order=1))
    np.testing.assert_allclose(nc.check(scenario, scenario.controller, KEY).radius, 0.05691, rtol=1e-3)


def test_theorem_1_does_not_apply_to_the_leader_t_squared():
    scenario = case("paper-gains", agents__quadratic=0).replace(leader=nc.PathLeader(lambda t: t**2 * jnp.ones(3)))
    assert failing(nc.check(scenario, scenario.controller, KEY)) == ["bounded leader"]


def leader_fault(leader, duration=20.0):
    scenario = nc.Scenario(
        graph=nc.make_graph("path", 1),
        leader=leader,
        agents=nc.Aerial(1.0),
        position=0,
        dimension=2,
        duration=duration,
        save_every=duration,
    )
    return follow_leader(scenario.sample(KEY)).fault


PATHS = {
    "rest": (lambda t: 0 * t + 5, True),
    "wave": (jnp.sin, True),
    "slow wave": (lambda t: jnp.sin(1e-5 * t), True),
    "harmonics": (lambda t: sum(jnp.sin(k**0.5 * t + k) for k in range(1, 9)), True),
    "late step": (lambda t: jnp.tanh(t - 300), True),
    "overflowing formula": (lambda t: jnp.exp(t / 9) / (1 + jnp.exp(t / 9)), True),
    "early overflow": (lambda t: jnp.exp(t - 10) / (1 + jnp.exp(t - 10)), True),
    "exponential chirp": (lambda t: jnp.sin(jnp.exp(t)), False),
    "t": (lambda t: t, False),
    "t²": (lambda t: t**2, False),
    "log": (lambda t: 1000 + jnp.log1p(t), False),
    "exp": (jnp.exp, False),
    "wave with a creep": (lambda t: jnp.sin(t) + 1e-6 * t, False),
    "spiral": (lambda t: t * jnp.sin(t), False),
    "chirp": (lambda t: jnp.sin(t**2), False),
    "growing acceleration": (lambda t: jnp.sin(t**2) / (1 + t), False),
    "pole": (lambda t: 1 / (77.7 - t), False),
    "tan": (lambda t: jnp.tan(t / 30), False),
}


@pytest.mark.parametrize(("length", "time"), [(1, 1), (1e-6, 1e3), (1e6, 1e-3)])
@pytest.mark.parametrize("name", PATHS)
def test_a_path_is_bounded_or_not_in_any_units(name, length, time):
    path, bounded = PATHS[name]
    fault = leader_fault(nc.PathLeader(lambda t: length * path(t / time) * jnp.ones(2)), 20 * time)
    assert (fault is None) == bounded, fault


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dynamics", "bounded"),
    [
        (lambda x, t: 3 * jnp.stack([-x[1], x[0]]), True),
        (lambda x, t: 1e-4 * jnp.stack([-x[1], x[0]]), True),
        (lambda x, t: 1e-3 * jnp.ones(2), False),
        (lambda x, t: 0.01 * x, False),
    ],
    ids=["orbit", "slow orbit", "drift", "unstable"],
)
def test_a_leader_with_dynamics_is_followed_beyond_the_run(dynamics, bounded):
    fault = leader_fault(nc.DynamicLeader(dynamics, [1.0, 0.0]))
    assert (fault is None) == bounded, fault
