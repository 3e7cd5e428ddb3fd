"""What the terminal's tables and the plots show, on results that are written down and not solved."""

import dataclasses
import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from handmade import RELEASED
from presented import NAMES, runs_of

import neurocoord_jax as nc
from neurocoord_jax.analysis import labels
from neurocoord_jax.analysis.plots import papers, style
from neurocoord_jax.analysis.restoring import restore_comparison, summarise_cells
from neurocoord_jax.analysis.statistics import summarise_run
from neurocoord_jax.cli import output
from neurocoord_jax.simulation.record import plain

MANY = runs_of(np.arange(1, 42))
"""41 bounded runs whose metrics are 1 to 41. Those up to 30 succeed."""
TWO = runs_of([777, 777] + [0] * 39, status=[0, 0] + [1] * 39)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def printed(capsys):
    def of(**policies):
        output.comparison(nc.Comparison(policies).summary())
        text = capsys.readouterr().out
        assert max(map(len, text.splitlines())) <= 100
        return " ".join(text.split())

    return of


def test_every_built_in_metric_has_a_label():
    assert set(nc.Metrics._fields) - {"others"} <= labels.LABELS.keys()


def test_tables_lead_with_success_and_give_units(printed):
    text = printed(a=MANY)
    assert text.index("success share (95% interval) 73.2%") < text.index("bounded share")
    assert "with peak input at most 30 N." in text
    assert "peak input (N) 21 (3 to 39)" in text and "my_tilt (rad) -21 (-39 to -3)" in text


def test_statistics_of_two_survivors_are_withheld_but_counted(printed):
    text = printed(a=MANY, b=TWO)
    assert "777" not in text and "too few" in text and "bounded 41 2" in text and "diverged 0 39" in text
    assert nc.summarise(TWO)["median"]["peak_input"] == 777


def test_infinite_values_and_differences_are_put_in_words(printed):
    never = dataclasses.replace(MANY, metrics=MANY.metrics._replace(settling_time=np.full(41, np.inf)))
    text = printed(a=never, b=MANY)
    assert "settling time (s) never" in text and "settling time (s) lower" in text
    assert "inf" not in text.replace("infinite", "")


def test_many_long_names_fit_and_no_column_is_lost(printed):
    policies = {f"{'long name ' * k}#{k}": runs_of(np.full(41, 1.25e7 * (k + 1))) for k in range(7)}
    text = printed(**policies, **{"\x1b[31m[red]": MANY})
    assert all(f"#{k}" in text for k in range(7)) and "8.75e7" in text
    assert r"\x1b[31m[red]" in text and "\x1b" not in text


def test_only_default_gains_are_called_untuned(printed):
    laws = {"a": nc.Adaptive(), "b": nc.Adaptive(k2=0.6), "c": nc.PD(), "d": nc.GrowthAware(k1=[0.1, 0.2])}
    policies = {name: runs_of([1], controller=plain(law)) for name, law in laws.items()}
    assert "Gains are untuned: the paper's for a; the defaults for c." in printed(**policies)
    assert "untuned" not in printed(b=policies["b"])


@pytest.mark.parametrize(
    ("value", "status", "succeeded", "words"),
    [
        (30, 0, True, "The run succeeded"),
        (31, 0, False, "misses the limit on peak input"),
        (1, 1, False, "it diverged"),
        (1, 3, False, "is unknown"),
    ],
)
def test_a_run_says_whether_it_succeeded(value, status, succeeded, words, capsys):
    run = runs_of(value, status)
    summary = summarise_run(run, run.record)
    output.run(summary)
    assert summary["succeeded"] is succeeded and words in " ".join(capsys.readouterr().out.split())


def test_saved_results_are_summarised_as_new_ones_are(tmp_path):
    comparison = nc.Comparison({"a": MANY, "b": TWO})
    nc.save_results(comparison, tmp_path / "a.nc")
    restored = restore_comparison(nc.load_results(tmp_path / "a.nc"))
    assert output.to_json(restored.summary()) == output.to_json(comparison.summary())


def test_each_cell_of_a_grid_is_judged_by_its_own_limit(capsys):
    cells = summarise_cells(nc.GridSweep({"k": [1, 2], "success.peak_input.at_most": [30, 5]}, [MANY, MANY, TWO, MANY]))
    assert [cell["succeeded"] for cell in cells] == [30, 5, 0, 5]
    assert cells[1]["at"] == {"k": 1, "success.peak_input.at_most": 5}
    output.grid(cells)
    assert "1 5 12.2%" in " ".join(capsys.readouterr().out.split())


def test_the_figure_shows_success_the_errors_band_and_the_effort():
    success, error, effort = nc.plot_comparison(nc.Comparison({"a": MANY, "b": TWO}))
    np.testing.assert_allclose([bar.get_width() for bar in success.patches], np.array([30, 11, 0, 2]) / 0.41)
    (median,), (band,) = error.lines, error.collections
    assert list(median.get_ydata()) == [21, 21] and set(band.get_paths()[0].vertices[:, 1]) == {3, 39}
    np.testing.assert_allclose(effort.lines[0].get_xydata()[1:], [[k, k / 0.41] for k in range(1, 42)])
    np.testing.assert_allclose(effort.lines[1].get_xydata()[-1], [777, 2 / 0.41])
    assert effort.get_xlabel() == "Peak input (N)" and list(effort.lines[2].get_xdata()) == [30, 30]


@pytest.mark.parametrize(
    ("runs", "shown"),
    [
        (runs_of(np.arange(1, 21)), [False, True, True]),
        (runs_of([1, 2], status=[1, 1]), [True, False, False]),
        (runs_of([50, 50]), [True, True, False]),
    ],
)
def test_a_panel_that_says_nothing_is_left_out(runs, shown):
    axes = nc.plot_comparison(runs)
    assert [ax in axes[0].figure.axes for ax in axes] == shown


def test_a_negative_metric_is_drawn_whole():
    ax = nc.plot_distribution(MANY, "my_tilt")
    assert ax.get_xlim()[0] < -41 < -1 < ax.get_xlim()[1] and ax.get_xlabel() == "my_tilt (rad)"


@pytest.mark.filterwarnings("ignore:Glyph")
def test_long_and_odd_names_leave_the_legend_inside_the_figure():
    figure = nc.plot_comparison(nc.Comparison(dict.fromkeys([*NAMES, "a long name " * 30], MANY)))[0].figure
    figure.canvas.draw()
    box = figure.legends[0].get_window_extent()
    assert len(figure.legends[0].texts) == len(NAMES) + 1
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1 and box.y1 <= figure.bbox.y1
    assert all(ax.bbox.y1 <= box.y0 and ax.bbox.height > 2 * figure.dpi for ax in figure.axes)


def test_eight_followers_get_eight_looks_and_inputs_have_their_own_size():
    run = nc.load_results(RELEASED / "run/results.nc").isel(follower=[0, 1, 2, 3, 4, 0, 1, 2])
    inputs = xr.DataArray(np.full((11, 8, 4), 3.0), dims=("t", "follower", "input_axis"))
    run = run.assign_coords(follower=range(1, 9)).assign(input=inputs, network_output=inputs)
    paths, _, sizes = nc.plot_run(run)
    looks = [
        (line.get_color(), line.get_marker(), style.line(k)["linestyle"]) for k, line in enumerate(paths.lines[1:])
    ]
    assert [len(set(each)) for each in zip(*looks, strict=True)] == [8, 8, 8]
    assert set(sizes.lines[0].get_ydata()) == {6} and papers.plot_input_axes(run).shape == (4, 2)


def test_one_value_near_zero_does_not_stretch_an_axis_but_a_long_decay_does():
    def decades(values):
        ax = plt.subplots()[1]
        ax.plot(values)
        low, high = style.label(ax, "", "", log=True).get_ylim()
        return math.log10(high / low)

    assert 2 < decades([1e-12, *np.geomspace(1, 100, 20)]) < 2.5
    assert decades(np.geomspace(100, 1e-12, 80)) > 14


def test_runs_that_a_metric_ends_early_count_in_the_median_until_then():
    errors = MANY.error.copy()
    errors[:20, 1] = np.nan
    assert list(nc.plot_comparison(dataclasses.replace(MANY, error=errors))[1].lines[0].get_ydata()) == [21, 31]


def test_the_papers_fig_5_draws_each_run_where_too_few_are_bounded_for_a_mean():
    many, few = papers.plot_training_and_test(MANY, TWO)
    assert [list(line.get_ydata()) for line in many[1].lines] == [[21, 21]] and many[2].axison
    assert [list(line.get_ydata()) for line in few[1].lines] == [[], [777, 777], [777, 777]]
    assert not few[2].axison and "no deviation" in few[2].texts[0].get_text()
