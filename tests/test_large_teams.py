import tracemalloc

import jax
import numpy as np
import oracle
import pytest
from oracle import KEY, REFERENCE, assert_errors_agree, assert_meets_reference, run

import neurocoord_jax as nc
from neurocoord_jax.problem.graphs import MAX_FOLLOWERS


def team(followers, **graph):
    changes = {"agents.quadratic": {"uniform": [-0.2, 0.2]}, "controller.k2": 2, "duration": 3, "save_every": 1}
    return nc.load_scenario(
        "random-formations", {**changes, "graph": {"kind": "grid", "followers": followers, "pin_every": 10, **graph}}
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=() if path.stem == "twelve-followers" else pytest.mark.slow)
        for path in sorted(REFERENCE.glob("*.toml"))
    ],
)
def test_the_sparse_path_meets_the_reference_case(name, cli):
    assert_meets_reference(name, cli("simulate", REFERENCE / f"{name}.toml", "--set", "graph.sparse=true", "--json"))


@pytest.mark.slow
def test_a_hundred_followers_match_scipy():
    changes = {"controller.boundary_layer": 0.02, "agents.mass": {"uniform": [0.3, 1]}}
    scenario, dense = (nc.vary(team(100, sparse=sparse), changes) for sparse in (True, False))
    truth = oracle.solve(dense.sample(KEY), scenario.controller, layer=0.02, method="RK45")
    result = run(scenario)
    assert_errors_agree(result.error, truth["error"])
    np.testing.assert_allclose(result.position, truth["position"], atol=0.01)
    np.testing.assert_allclose(result.controller_state["d2"], truth["d2"], atol=0.01 * truth["d2"].max())


@pytest.mark.slow
def test_a_network_trained_on_five_agents_sweeps_a_team_with_a_hub(network):
    scenario = team(40, kind="star")
    controller = nc.GrowthAware(network=network)
    result = nc.sweep(scenario, controller, 2, KEY)
    dense = run(team(40, kind="star", sparse=False), controller, 1)
    np.testing.assert_allclose(result.metrics.error_integral[1], dense.metrics.error_integral, rtol=3e-3)


def test_nothing_grows_with_the_square_of_the_team():
    tracemalloc.start()
    scenario = team(20_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000**2 / 8

    def sizes(jaxpr):
        for eqn in jaxpr.eqns:
            yield from (var.aval.size for var in eqn.outvars)
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from sizes(inner)

    def traced(scenario):
        return list(
            sizes(jax.make_jaxpr(lambda key: nc.simulate(scenario.sample(key), scenario.controller))(KEY).jaxpr)
        )

    large, small = traced(scenario), traced(team(10_000))
    assert len(large) == len(small) and max(large) == 2 * max(small)


@pytest.mark.slow
def test_the_largest_team_that_the_limit_allows_runs():
    result = run(nc.vary(team(MAX_FOLLOWERS), {"duration": 0.25, "save_every": 0.25}))
    assert result.status == nc.Status.ok and result.end_time == 0.25
    assert result.error[-1] < result.error[0]
