"""Growing and unresolved runs in summaries, files and plots."""

import dataclasses

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from handmade import mixed_sweep, solve_as, sweep_of
from linear import LAW, normal_sum
from oracle import KEY
from scipy import stats

import neurocoord_jax as nc
from neurocoord_jax.analysis.plots.design import grid_values
from neurocoord_jax.analysis.statistics import paired
from neurocoord_jax.cli import output
from neurocoord_jax.engine import checking
from neurocoord_jax.engine.plan import Plan

MIXED = mixed_sweep()
CAVEATS = "2 growing, 3 unresolved, 1 at the step limit"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_a_summary_leaves_out_growing_runs_and_allows_for_those_without_a_verdict():
    summary = nc.summarise(MIXED)
    counts = {"ok": 5, "bounded": 3, "growing": 2, "diverged": 1, "step_limit": 1, "unresolved": 3}
    assert {name: summary[name] for name in counts} == counts
    assert (summary["bounded_share"], summary["median"]["peak_input"]) == (0.3, 2)
    interval = stats.binomtest(3, 10).proportion_ci().low, stats.binomtest(7, 10).proportion_ci().high
    np.testing.assert_allclose(summary["bounded_interval"], interval)
    assert summary["measured_accuracy"] == 0.004


@pytest.mark.parametrize("status", [[0, 0], [1, 3]])
def test_an_accuracy_that_was_not_measured_is_not_claimed(status, capsys):
    summary = nc.summarise(sweep_of(status, [1, 2]))
    output.sweep(summary)
    assert summary["measured_accuracy"] is None and "Accuracy: not checked." in capsys.readouterr().out


def test_differences_are_paired_by_instance_and_over_bounded_runs():
    ours = sweep_of([0, 0, 0, 0], [0, 21, 31, 99], growing=[3], numbers=np.array([0, 2, 3, 4]))
    theirs = sweep_of([0, 0, 0, 0, 0], [10, 20, 30, 40, 50], numbers=np.arange(1, 6))
    pair = paired(ours, theirs)
    assert (pair["instances"], pair["only_this"], pair["only_baseline"]) == (2, 0, 1)
    assert pair["differences"]["peak_input"]["median"] == 1
    table = nc.to_table(nc.Comparison({"a": ours, "b": theirs}))
    assert list(table["instance"]) == [2, 3, 4] * 2 and list(table["peak_input"]) == [21, 31, 99, 20, 30, 40]


def test_tuning_prefers_any_bounded_run_to_a_growing_one():
    scores = nc.Objective().scores([sweep_of([0, 0], [1, 1000]), sweep_of([0, 0], [1, 1], growing=[1])])
    assert scores[0] < scores[1]


def test_a_folder_and_its_exports_keep_both_fields(monkeypatch, cli):
    solve_as(monkeypatch, MIXED)
    scenario = nc.load_scenario("random-formations")
    for count in (6, 10):
        stored = nc.sweep_to("s", scenario, scenario.controller, count, KEY, chunk_size=4)
    in_memory = dataclasses.replace(MIXED, record=stored.manifest["record"])
    assert stored.summary() == {**nc.summarise(in_memory), "wanted": 10, "partial": False}
    printed = " ".join(cli("summary", "s", "--out", "a.nc").split())
    assert "bounded 3 growing 2 diverged 1 unresolved 3" in printed and "solving twice is 0.4%." in printed
    cli("summary", "s", "--out", "a.csv")
    for loaded in (vars(stored.load()), nc.load_results("a.nc"), xr.load_dataset("a.nc"), pd.read_csv("a.csv")):
        np.testing.assert_array_equal(loaded["growing"], MIXED.growing, strict=True)
        np.testing.assert_array_equal(loaded["discrepancy"], MIXED.discrepancy)
    assert pd.read_csv("a.csv")["status"][9] == "unresolved"


def test_plots_use_bounded_runs_and_count_the_others():
    share, (success, error, _) = nc.plot_bounded_share(MIXED), nc.plot_comparison(MIXED)
    assert list(share.lines[0].get_ydata()[[0, -2, -1]]) == [100, 50, 30] and share.texts[0].get_text() == CAVEATS
    assert CAVEATS in success.texts[0].get_text() and [line.get_ydata()[0] for line in error.lines] == [1, 2, 6]
    assert list(nc.plot_distribution(MIXED).lines[0].get_xydata()[-1]) == [6, 30]
    assert "2 growing" in nc.plot_fronts({"a": [nc.summarise(MIXED)]}).get_legend().texts[-1].get_text()

    grid = nc.GridSweep({"k": [1, 2]}, [MIXED, dataclasses.replace(MIXED, growing=np.zeros(10, bool))])
    assert list(grid_values(grid)) == [0.3, 0.5] and list(grid_values(grid, "peak_input")) == [2, 6]
    assert nc.plot_heat_map(grid, "success_share").texts[0].get_text().split("\n") == ["30%", *CAVEATS.split(", ")]


@pytest.mark.parametrize(("row", "words"), [(3, "still growing"), (9, "could not be solved")])
def test_simulate_reports_the_verdict(row, words, monkeypatch, cli):
    def simulate(instance, controller):
        fields = {field.name: np.zeros((2, 3)) for field in dataclasses.fields(nc.Run)}
        ending = {name: getattr(MIXED, name) for name in fields.keys() & vars(MIXED).keys() - {"t", "error"}}
        fields |= dict.fromkeys(("velocity", "e1_rate", "heading")) | {"t": np.zeros(2), "error": np.zeros(2)}
        fields |= dict.fromkeys(
            ("relative_position", "e1", "input", "network_output", "position_error"), np.zeros((2, 1, 3))
        )
        fields["origin"] = np.zeros(3)
        return nc.Run(**fields | jax.tree.map(lambda rows: rows[row], ending))

    monkeypatch.setattr("neurocoord_jax.simulation.simulate.simulate", simulate)
    report = cli("simulate", "random-formations", "--json")
    found = [report[name] for name in ("bounded", "growing", "unresolved", "measured_accuracy")]
    assert found == {3: [False, True, False, 0.004], 9: [False, False, True, None]}[row]
    assert words in cli("simulate", "random-formations")


@pytest.mark.parametrize("verdicts", ["oo", "doo", "ddd", "doddd", "ddooo"])
def test_a_verdict_that_was_overturned_needs_two_more_solves(verdicts):
    """Each letter is a solve that ends `ok` or `diverged`. The first is too rough to count as an escape."""
    instance = normal_sum(1).sample(KEY)
    plan = Plan.make(instance, LAW)
    constants, p = checking.begin(plan, instance)
    for verdict in verdicts:
        assert not p.check.settled
        status = {"o": nc.Status.ok, "d": nc.Status.diverged}[verdict]
        p = checking.review(plan, constants, p._replace(status=np.int32(status)))
    assert p.check.settled and p.status == status
