import jax.numpy as jnp
import numpy as np
import pytest
from oracle import KEY, REFERENCE, case, run

import neurocoord_jax as nc
from neurocoord_jax.analysis.certificate import least_singular_value


def failing(found):
    return [finding.name for finding in found.findings if not finding.holds]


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


def test_check_designs_a_gain(cli):
    report = cli("check", "kernel-consensus", "--epsilon", 0.5, "--json")
    np.testing.assert_allclose(report["gain"], 20 * report["radius"] / 0.5, rtol=1e-5)
