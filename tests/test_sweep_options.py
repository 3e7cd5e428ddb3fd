"""Sobol points, stopping rules, kept parameters and runs, and grids without a file."""

import dataclasses
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from linear import GAIN, KEY, LAW, SCENARIO, drifting, normal_sum
from scipy import stats

import neurocoord_jax as nc
from neurocoord_jax.analysis.designs import design_intervals, replicated_interval
from neurocoord_jax.analysis.sequential import StoppingRule
from neurocoord_jax.files.editing import with_keys
from neurocoord_jax.simulation.keeping import worst
from neurocoord_jax.simulation.sampling import REPLICATES, centres, sobol_cells

N = 1024
SUCCESS = 2 * stats.norm.cdf(1) - 1
"""Of `normal_sum(3)`."""


def final_errors(table):
    return GAIN * abs(table.filter(like="agents.").sum(axis=1))


@pytest.mark.parametrize("points", ["random", "sobol"])
def test_kept_parameters_and_runs_are_those_that_ran(points):
    result = nc.sweep(normal_sum(3), LAW, N, KEY, points=points, keep_parameters=True, keep_runs=3)
    table = nc.to_table(result)
    np.testing.assert_allclose(table["final_error"], final_errors(table), rtol=0.01, atol=1e-5)
    np.testing.assert_array_equal(table["succeeded"], table["final_error"] <= 3 * GAIN)
    assert list(result.runs) == table.nlargest(3, "final_error")["instance"].tolist()
    for number, run in result.runs.items():
        assert run.error[-1] == pytest.approx(final_errors(table)[number], rel=0.01)


def test_the_worst_runs_lead_with_those_that_have_no_metrics():
    values = np.array([1, np.nan, 5, np.nan, 3, np.nan, 2])
    status, end_time = np.array([0, 1, 0, 3, 0, 1, 0]), np.array([9, 5, 9, 1, 9, 2, 9])
    metrics = nc.Metrics.of({"error_integral": values, "gap": values})
    runs = nc.Sweep(status, end_time, status, metrics, values == 2, values)
    assert worst([runs], 7, {}) == [5, 1, 6, 3, 2, 4, 0]
    assert worst([runs], 5, {"gap": nc.Limit(at_least=0)}) == worst([runs], 5, {}, "-gap") == [5, 1, 6, 3, 0]
    runs = dataclasses.replace(runs, metrics=nc.Metrics.of({"collision_time": values}))
    assert worst([runs], 5, {}, "collision_time") == [5, 1, 6, 3, 0]


@pytest.mark.slow
def test_sobol_points_narrow_the_interval():
    results = [nc.sweep(normal_sum(3), LAW, 8 * N, jax.random.key(seed), points="sobol") for seed in range(60)]
    low, high = np.array([design_intervals([result])["success_interval"] for result in results]).T
    plain = stats.binomtest(int(results[0].succeeded.sum()), 8 * N).proportion_ci()
    assert np.sum((low < SUCCESS) & (high > SUCCESS)) >= stats.binom.ppf(0.005, 60, 0.95)
    assert np.median(high - low) < 0.75 * (plain.high - plain.low)


@pytest.mark.parametrize(("size", "share"), [(1, 0.2505), (2, 0.3), (2, 0.004), (2, 0.04), (12, 0.1)])
def test_the_interval_of_sobol_points_covers(size, share):
    rng, edge = np.random.default_rng(0), stats.norm.ppf(share) * size**0.5
    points = np.stack([centres(sobol_cells(64, size, rng)) for _ in range(1000)])
    counts = np.sum(stats.norm.ppf(points).sum(axis=2) < edge, axis=1)
    intervals = np.array([replicated_interval(rng.choice(counts, REPLICATES), np.full(16, 64)) for _ in range(2000)])
    assert np.mean((intervals[:, 0] <= share) & (share <= intervals[:, 1])) > 0.94


def test_the_stopping_rule_has_its_exact_coverage_at_every_share():
    sizes, shares = StoppingRule(0.1, 10**6).sizes, np.linspace(0.001, 0.5, 200)
    going, covered, done = np.ones((len(shares), 1)), 0, 0
    for size in sizes:
        steps = stats.binom.pmf(np.arange(size - done + 1), size - done, shares[:, None])
        going, done = np.array([np.convolve(*each) for each in zip(going, steps, strict=True)]), size
        ends = [replicated_interval(np.array([k]), np.array([size]), 0.025 / len(sizes)) for k in range(size + 1)]
        low, high = np.array(ends).T
        stops = high - low <= 0.1
        covered += np.sum(going * stops * (low <= shares[:, None]) * (shares[:, None] <= high), axis=1)
        going = going * ~stops
    assert not going.any() and covered.min() >= 0.95


def test_a_sweep_stops_when_its_interval_is_narrow():
    result = nc.sweep_until(normal_sum(3), LAW, 0.003, KEY, most=8 * N)
    assert len(result) == 8 * N and not design_intervals([result])["stopping"]["reached"]
    result = nc.sweep_until(normal_sum(9), LAW, 0.006, KEY)
    low, high = design_intervals([result])["success_interval"]
    assert high - low <= 0.006 and low < 2 * stats.norm.cdf(3) - 1 < high and len(result) <= 8 * N
    np.testing.assert_array_equal(result.succeeded[:N], nc.sweep(normal_sum(9), LAW, N, KEY).succeeded)


@pytest.mark.slow
def test_the_command_stores_what_it_keeps(cli):
    Path("s.toml").write_text(SCENARIO)
    command = ("sweep", "s.toml", "--points", "sobol", "--out", "s", "--json")
    cli(*command, "-n", N)
    report = cli(*command, "--until", 0.06, "--keep-parameters", "--keep-runs", 2)
    low, high = report["success_interval"]
    assert report["stopping"]["reached"] and low < 2 * stats.norm.cdf(1 / GAIN) - 1 < high <= low + 0.06
    longer = cli(*command, "-n", 2 * N, "--set", "success.final_error.at_most=1")
    assert cli("summary", "s", "--out", "s.csv", "--json")["success_interval"] == longer["success_interval"]
    table = pd.read_csv("s.csv")
    np.testing.assert_allclose(table["final_error"], final_errors(table), rtol=0.01, atol=1e-5)
    assert longer["succeeded"] == table["succeeded"].sum() == np.sum(table["final_error"] <= 1)
    number = report["kept_runs"][0]
    assert nc.load_results(f"s/runs/instance-{number}.nc")["final_error"] == pytest.approx(table["final_error"][number])
    assert "points was sobol" in cli("sweep", "s.toml", "--out", "s", status=2)
    for options, message in {
        ("--until", 2): "between 1e-9 and 1",
        ("--points", "sobel"): "Did you mean 'sobol'",
        ("--keep-runs", "[5000]"): "instances 0 to 999",
        ("--keep-runs", "worst"): "takes a count",
        ("--keep-runs", 2, "--worst-by", "speed"): "unknown metric",
    }.items():
        assert message in cli("sweep", "s.toml", *options, status=2)


@pytest.mark.slow
def test_sobol_points_are_the_same_on_a_worker_and_in_an_audit(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    Path("s.toml").write_text(SCENARIO)
    command = ("sweep", "s.toml", "--points", "sobol", "-n", N, "--json")
    here, there = cli(*command), cli(*command, "--workers", 1, "--audit", 16)
    assert here["success_interval"] == there["success_interval"] and here["median"] == there["median"]
    assert there["audit"]["relative_error"]["final_error"]["largest"] < 0.01


@pytest.mark.slow
def test_a_grid_varies_a_scenario_built_in_python():
    axes = {"agents.a": [1.0, 4.0], "agents.b.mean": [0.0, 2.0], "agents.c": [nc.Normal(0, 1e-9), nc.Normal(5, 1e-9)]}
    scenario = drifting(a=0, b=nc.Normal(0, 1e-9), c=0)
    errors = nc.to_dataset(nc.sweep_grid(scenario, LAW, axes, N // 8, KEY))["final_error"].mean("instance")
    np.testing.assert_allclose(errors, GAIN * sum(np.ix_([1, 4], [0, 2], [0, 5])), rtol=0.01)
    assert len(set(errors["agents.c"].values)) == 2


def test_dotted_keys_reach_every_part():
    scenario = nc.load_scenario("random-formations").replace(hardware=nc.Hardware(10), position=np.zeros((5, 3)))
    changes = {"agents.mass.low": 2, "agents.mass.high": 3, "agents.position.2.1": 7, "formation.places": 1.5}
    changes |= {"hardware.delay": {"uniform": [0, 0.2]}, "solver.accuracy": 1e-3, "graph.link_probability": 1.0}
    template = with_keys(scenario, changes).template
    assert (template.agents.mass.low, template.position[1, 0], template.formations[0].places[0, 0]) == (2, 7, 1.5)
    assert (template.hardware.delay.high, template.solver.accuracy, template.graph.link_probability) == (0.2, 1e-3, 1)
    with pytest.raises(nc.InputError, match="Did you mean 'mass'"):
        with_keys(scenario, {"agents.mas": 1})


@pytest.mark.slow
def test_an_impossible_draw_for_an_own_plant_is_named():
    def gain(position, velocity, t, a, b, c):
        return a

    scenario = drifting(gain=gain, a=nc.Choice([1, -1], [2000, 1]), b=0, c=1)
    with pytest.warns(UserWarning, match="very start.*truncated_normal"):
        result = nc.sweep(scenario, LAW, 16 * N, jax.random.key(1), keep_parameters=True)
    np.testing.assert_array_equal(result.status == nc.Status.diverged, result.parameters["agents.a.1"] < 0)
