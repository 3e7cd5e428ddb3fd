import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handmade import sweep_of
from jax.flatten_util import ravel_pytree
from linear import GAIN, KEY, LAW, SCENARIO, drifting, normal_sum
from scipy import stats

import neurocoord_jax as nc
from neurocoord_jax.analysis.ways import STRAIN_TIMES, Ways
from neurocoord_jax.files.scenarios import build_scenario
from neurocoord_jax.problem.cube import Cube, drawn_values


def assert_close(result, truth):
    low, high = result.failure_interval
    assert truth / 1.5 < result.failure_probability < truth * 1.5
    assert low < result.failure_probability < high < 2 * low
    assert result.runs < 500_000


@pytest.mark.slow
@pytest.mark.parametrize("truth", [1e-4, 1e-7])
def test_two_opposite_ways_to_fail_match_the_closed_form(truth):
    result = nc.rare(normal_sum(3 * stats.norm.isf(truth / 2)), LAW, KEY)
    assert_close(result, truth)
    assert {np.sign(sum(each.instance.agents.values.values())).item() for each in result.failures[:2]} == {-1, 1}


def test_each_end_of_a_limit_gets_its_own_probability():
    limits = {"final_error": nc.Limit(at_least=GAIN * (30 - 3 * 4.0), at_most=GAIN * (30 + 3 * 4.2))}
    result = nc.rare(normal_sum(1, mean=30).replace(success=limits), LAW, KEY, n=150_000)
    np.testing.assert_allclose(list(result.causes.values()), stats.norm.sf([4.2, 4.0]), rtol=0.33)


@pytest.mark.slow
def test_a_guide_finds_a_failure_that_its_limit_gives_no_warning_of():
    def beyond(now):
        return jnp.where(now.position[0, 0] < GAIN * (30 - 3 * stats.norm.isf(1e-6)), 1.0, 0.0)

    metrics = {"beyond": nc.Metric(beyond, "final")}
    scenario = normal_sum(1, mean=30).replace(metrics=metrics, success={"beyond": nc.Limit(at_most=0.5)})
    result = nc.rare(scenario, LAW, KEY, n=150_000, guides=["-final_error"], failures=0)
    assert result.failure_probability == pytest.approx(1e-6, rel=0.33)


def test_without_a_failure_it_says_what_is_known():
    result = nc.rare(normal_sum(100), LAW, KEY, n=20_000)
    assert result.failure_probability == 0 == len(result.failures) and result.runs <= 20_000
    assert 3.68 / 20_000 < result.failure_interval[1] < 3.69 / 16_000
    assert "No failure was found" in result.note and "not ruled out" in result.note


def test_runs_without_a_verdict_widen_the_interval():
    scenario = normal_sum(100).replace(solver=nc.SolverSettings(max_steps=1))
    result = nc.rare(scenario, LAW, KEY, n=5000)
    assert result.failure_interval == (0, 1) and result.causes == {"unresolved": 1}


@pytest.mark.slow
def test_escapes_match_the_closed_form():
    """From x = 1, `ẋ = a x² - x` escapes if `a > 1`, and else decays."""

    def drift(position, velocity, t, a):
        return a * position**2

    scenario = drifting(drift, a=nc.Normal(0.1, 0.2)).replace(position=1.0, duration=20)
    result = nc.rare(scenario, LAW, KEY, n=150_000)
    assert_close(result, stats.norm.sf(4.5))
    assert max(result.causes, key=result.causes.get) == "diverged"


def test_the_cube_gives_random_graphs_their_distribution():
    scenario = nc.load_scenario("random-formations", {"graph.followers": 3, "graph.link_probability": 0.3})
    cube = Cube(scenario.template, False)
    graph = cube.sample(np.random.default_rng(0).random((20_000, cube.size))).graph
    links, pins = graph.adjacency.sum(axis=(1, 2)) / 2, graph.pinning.sum(axis=1)
    # Connected graphs of three followers have two links or three.
    assert stats.binomtest(int(np.sum(links == 3)), 20_000, 0.3 / (0.3 + 3 * 0.7)).pvalue > 1e-3 and links.min() == 2
    assert stats.chisquare(np.bincount(pins.astype(int))[1:], np.array([3, 3, 1]) * 20_000 / 7).pvalue > 1e-3


def test_an_own_distribution_reaches_its_upper_tail_in_float32():
    class Exponential(nc.Distribution):
        def quantile(self, u):
            return -jnp.log1p(-u)

    cube = Cube(drifting(a=Exponential(), b=0, c=0).template, False)
    drawn = cube.sample(np.full((1, cube.size), 1 - 1e-9)).agents.values["a"]
    assert drawn.dtype == np.float32 and drawn.item() == pytest.approx(-np.log(1e-9))


def test_the_command_saves_failures_that_fail(cli):
    Path("s.toml").write_text(SCENARIO)
    command = ("rare", "s.toml", "-n", 20_000, "--save", 2, "--out", "r")
    report = cli(*command, "--json")
    assert report["failure_probability"] == pytest.approx(2 * stats.norm.sf(1 / GAIN), rel=0.1)
    assert report["runs"] <= 20_000 and len(report["failure_interval"]) == len(report["failures"]) == 2
    saved = nc.load_scenario("r/failure-2.toml")
    assert GAIN * abs(sum(jax.tree.leaves(saved.template.agents))) > 3
    assert "already holds files" in cli(*command, status=2)
    assert "Failure probability: 0.1" in cli(*command, "--save", 1, "--overwrite")
    assert not Path("r/failure-2.toml").exists()
    assert "from 5,000 to" in cli("rare", "s.toml", "-n", 10, status=2)


def test_a_saved_instance_fixes_every_kind_of_drawn_key():
    far = {"kind": "waypoints", "times": [0], "points": {"normal": [[9000, 0], 1]}}
    shared = {
        "duration": 1,
        "dimension": 2,
        "agents": {"kind": "planar-vehicle", "position": {"choice": [[9000, 1], [9001, 2]]}},
        "actuator": {"lag": {"log_normal": [0.1, 0.2]}},
        "formation": [{"places": 0}, {"start": 0.5, "places": {"normal": [0, 1]}}],
        "fault": {"follower": 1, "start": {"uniform": [0.1, 0.9]}, "mass": {"log_uniform": [1, 2]}},
    }
    random_graph = {"leader": far, "graph": {"kind": "random", "followers": 3, "range": {"uniform": [5, 9]}}}
    other = {**far, "points": {"normal": [[0, 7000], 1]}, "heard_by": [2]}
    two_leaders = {"leader": [{**far, "heard_by": [1]}, other], "graph": {"kind": "path", "followers": 2}}
    for tables in (random_graph, two_leaders):
        scenario = build_scenario(shared | tables)
        drawn = scenario.draw(KEY)
        fixed = nc.vary(scenario, nc.fixed_keys(scenario, drawn))
        assert list(Cube(fixed.template, False).keys) == ["noise"]
        stated = drawn_values(scenario, drawn)
        np.testing.assert_allclose(stated["agents.position"], np.tile([9000, 1], (scenario.followers, 1)), atol=1)
    np.testing.assert_allclose(stated["leader.2.points"], [[0, 7000]], atol=6)


@pytest.mark.slow
def test_a_saved_instance_keeps_its_bodies_where_they_were_moved():
    crowded = {"graph.followers": 4, "agents.position": {"uniform": [-0.3, 0.3]}}
    scenario = nc.load_scenario("safe-formations", crowded)
    cube = Cube(scenario.template, scenario.relative_start)
    point = np.random.default_rng(0).random((1, cube.size))
    instance, drawn = jax.tree.map(lambda x: x[0], (cube.sample(point), cube.draw(point)))
    assert abs(drawn.position).max() < 0.3
    saved = nc.vary(scenario, nc.fixed_keys(scenario, drawn)).sample(KEY)
    ours, theirs = ((x.position, x.formations, x.safety.obstacles) for x in (instance, saved))
    np.testing.assert_allclose(ravel_pytree(ours)[0], ravel_pytree(theirs)[0], atol=1e-4)


def test_a_large_team_is_refused():
    scenario = dataclasses.replace(normal_sum(1), graph=nc.make_graph("star", 2000))
    with pytest.raises(nc.InputError, match="6,002 drawn numbers"):
        nc.rare(scenario, LAW, KEY)


def test_a_burst_of_speed_in_the_first_millisecond_is_a_sign_of_escape():
    """Both runs have the same largest speed, input and final error."""
    calm = np.linspace(1, 9, len(STRAIN_TIMES))
    burst = calm.copy()
    burst[1] = 8
    strains = np.repeat(np.stack([calm, burst])[..., None], 2, axis=2)
    guides = Ways({}).judged(np.zeros((2, 1)), sweep_of([0, 0], [1, 1]), strains).guides
    assert np.all(guides[1] >= guides[0]) and np.any(guides[1] > 2 * guides[0])
