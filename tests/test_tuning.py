import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handmade import sweep_of
from oracle import KEY, REFERENCE, case
from scipy import stats
from scipy.integrate import quad
from scipy.optimize import minimize_scalar

import neurocoord_jax as nc
from neurocoord_jax.learning.criteria import Criteria
from neurocoord_jax.learning.evidence import sample_of
from neurocoord_jax.learning.multipliers import Multipliers
from neurocoord_jax.learning.optimisation import Optimisation

LAG = """
duration = 5
graph.edges = [[0, 1]]
leader = { kind = "waypoints", times = [0], points = 0 }
agents = { kind = "kernel-paper", a = 0, b = 0, position = { uniform = [[1, 0], [2, 1e-6]] } }
controller = { kind = "no-compensation", k = 1 }
"""
PD = """
duration = 10.0
graph.edges = [[0, 1], [1, 2]]
leader = { kind = "waypoints", times = [0, 3.5, 7, 13], points = [[0, 0], [2.4, 0.4], [4.3, 2.1], [3.1, 6]] }
formation = [{ places = [[-1, 0], [-2, 1]] }]
agents = { kind = "planar-vehicle", mass = { uniform = [0.9, 1.1] }, drag = 0.3, position = { uniform = [-3, 3] } }
controller.kind = "pd"
"""


def lag(unit=1.0, **changes):
    """One first-order agent, `ẋ = u`, that starts at `d`, 1 to 2 units from a leader at rest.

    Under `u = -k x`, its error integral is `d (1 - exp(-5k)) / k`, and its peak input is `k d`.
    """
    parts = {"agents": nc.KernelPaperPlant(0, 0), "position": nc.Uniform([unit, 0], [2 * unit, 1e-6 * unit])}
    return nc.Scenario(
        graph=nc.Graph.from_edges([[0, 1]]), leader=nc.Waypoints([0], 0.0), duration=5, **parts | changes
    )


def error_and_energy(metrics):
    return metrics.error_integral + metrics.control_energy


def best_gain(mean, mean_square):
    """For `error_and_energy`, given these moments of the distance."""

    def expected(k):
        return quad(lambda t: mean * np.exp(-k * t) + mean_square * k**2 * np.exp(-2 * k * t), 0, 5)[0]

    return minimize_scalar(expected, bounds=(0.1, 10)).x


QUICK = {"n": 2000, "objective": nc.Objective(error_and_energy)}
CAPPED = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=6)})


def interrupt_after(steps):
    heard = []

    def progress(count):
        heard.append(count)
        if sum(heard) == steps:
            raise KeyboardInterrupt

    return progress


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "gradient"])
def test_tuning_finds_a_known_optimum_and_resumes(method, tmp_path):
    def tuned(**options):
        return nc.tune(lag(), nc.Consensus(k=6), KEY, **QUICK, method=method, **options)

    whole = tuned()
    assert whole.improved and whole.converged and whole.goal_met and whole.scores[1] < whole.scores[0]
    np.testing.assert_allclose(whole.controller.k, best_gain(1.5, 7 / 3), rtol=0.1)

    checkpoint, heard = nc.CheckpointFile(tmp_path / "c.npz", {"job": 1}, seconds=0), []
    with pytest.raises(KeyboardInterrupt):
        tuned(checkpoint=checkpoint, progress=interrupt_after(10))
    resumed = tuned(checkpoint=checkpoint, progress=heard.append)
    assert heard[0] == 10 and resumed.controller.k == whole.controller.k
    np.testing.assert_array_equal(resumed.history["k"], whole.history["k"])
    with pytest.raises(nc.InputError, match="job was 1 and is now 2"):
        nc.CheckpointFile(tmp_path / "c.npz", {"job": 2})
    with pytest.raises(nc.InputError, match="seconds was None and is now 5"):
        tuned(checkpoint=checkpoint, seconds=5)


@pytest.mark.parametrize(("share", "method"), [(0.99, "auto"), (0.7, "auto"), (0.99, "gradient")])
def test_a_limit_binds_at_its_share_and_its_multiplier_is_found(share, method):
    goal = dataclasses.replace(CAPPED, share=share)
    for seed in range(3):
        result = nc.tune(lag(), nc.Consensus(k=1), jax.random.key(seed), goal=goal, method=method)
        assert result.converged and result.goal_met
        assert 0.95 < result.controller.k / (6 / (1 + share)) < 1.005
        # The error falls as fast as the limit rises.
        np.testing.assert_allclose(result.multipliers["peak_input"], 1, rtol=0.5)


def test_limits_come_from_the_scenario_and_from_the_old_cap():
    from_scenario = nc.tune(lag(success=CAPPED.limits), nc.Consensus(k=1), KEY)
    from_cap = nc.tune(lag(), nc.Consensus(k=1), KEY, objective=nc.Objective(max_input=6))
    assert from_scenario.controller.k == from_cap.controller.k == pytest.approx(6 / 1.99, rel=0.05)
    assert from_scenario.after.succeeded.mean() == from_scenario.verdicts["peak_input"].share


def test_a_lower_limit_and_a_rewarded_metric():
    goal = nc.Goal({"peak_input": -1}, {"error_integral": nc.Limit(at_least=0.25)}, share=0.9)
    result = nc.tune(lag(), nc.Consensus(k=1), KEY, goal=goal)
    assert 0.95 < result.controller.k / (1.1 / 0.25) < 1.005


def test_a_limit_on_the_settling_time_is_reached_from_runs_that_never_settle():
    goal = nc.Goal("peak_input", {"settling_time": nc.Limit(at_most=1)})
    result = nc.tune(lag(), nc.Consensus(k=0.001), KEY, goal=goal)
    assert result.goal_met and 1 <= result.controller.k / np.log(20) < 1.05


def test_the_tail_is_over_the_whole_batch():
    objective = nc.Objective(error_and_energy, tail=0.05)
    result = nc.tune(lag(), nc.Consensus(k=6), KEY, objective=objective)
    np.testing.assert_allclose(result.controller.k, best_gain(1.975, 1.975**2), rtol=0.07)


def test_the_result_does_not_depend_on_the_unit_of_length():
    objective = nc.Objective({"error_integral": 1, "control_energy": 1, "final_error": 0.01})
    large, small = (nc.tune(lag(unit), nc.Consensus(k=1), KEY, objective=objective, steps=6) for unit in (1, 2**-20))
    np.testing.assert_allclose(small.history["k"], large.history["k"], rtol=1e-3)


@pytest.mark.slow
def test_a_search_that_barely_approaches_its_limits_ends_before_its_budget():
    goal = nc.Goal(limits={"peak_input": nc.Limit(at_most=0.2), "error_integral": nc.Limit(at_most=0.05)})
    scenario = nc.load_scenario("random-formations", {"duration": 2})
    result = nc.tune(scenario, nc.Adaptive(), KEY, goal=goal, n=16, batch=32)
    assert result.converged and not result.goal_met


def test_an_impossible_goal_is_reported():
    limits = {"peak_input": nc.Limit(at_most=2), "error_integral": nc.Limit(at_most=0.5)}
    result = nc.tune(lag(), nc.Consensus(k=1), KEY, goal=nc.Goal(limits=limits))
    assert result.converged and not result.goal_met
    assert "missed" in {result.verdicts[name].outcome for name in limits}


def test_the_end_of_a_budget_or_of_a_range_is_reported():
    for budget in ({"steps": 2}, {"seconds": 1e-6}):
        short = nc.tune(lag(), nc.Consensus(k=0.01), KEY, goal=CAPPED, **budget)
        assert not short.converged and len(short.history["k"]) == budget.get("steps", 1)
    stopped = nc.tune(lag(), nc.Consensus(k=1), KEY, goal=CAPPED, ranges={"k": (0.5, 2)})
    assert stopped.at_bounds == ("k",) and 1.9 < stopped.controller.k <= 2
    rounded_up = nc.Consensus(k=np.nextafter(np.float32(2), 3))
    assert nc.tune(lag(), rounded_up, KEY, goal=CAPPED, ranges={"k": (0.5, 2)}).at_bounds == ("k",)


def two_valleys(metrics):
    """The peak input is `2k`. There is a valley at the start, `k = 1`, and a deeper one at `k = e³`."""
    x = jnp.log(metrics.peak_input / 2)
    return jnp.minimum(2 + x**2, 1 + (x - 3) ** 2 * 2)


@pytest.mark.slow
def test_time_that_is_left_over_finds_a_deeper_valley():
    def ends(**budget):
        job = {"objective": nc.Objective(two_valleys), "n": 2, **budget}
        results = [nc.tune(lag(position=[[2, 0]]), nc.Consensus(k=1), jax.random.key(k), **job) for k in range(8)]
        assert all(result.converged for result in results)
        return np.log([result.controller.k for result in results])

    assert abs(ends()).min() < 0.1
    np.testing.assert_allclose(ends(seconds=1e6), 3, atol=0.1)


@pytest.mark.parametrize("goal", [nc.Goal(), nc.Goal("error_integral")], ids=["default", "stated"])
def test_a_worse_controller_is_never_presented(goal, monkeypatch):
    run = Optimisation.run
    monkeypatch.setattr(Optimisation, "run", lambda *job: dataclasses.replace(run(*job), best=np.array([-0.1])))
    start = nc.Consensus(k=1.1)
    result = nc.tune(lag(), start, KEY, goal=goal, steps=1)
    assert not result.improved and result.controller is start and result.after is result.before


@pytest.mark.parametrize(
    ("end_time", "discrepancy", "outcome"),
    [(5.0, 0.03, "unresolved"), (5.0, 0.9, None), (5.0, np.inf, None), (5.0, np.nan, None), (1.0, 0.03, None)],
    ids=["a spike", "chaos", "two verdicts", "stuck", "an escape"],
)
def test_runs_that_nearly_settled_do_not_cost_a_result_its_place(end_time, discrepancy, outcome, monkeypatch):
    """One in a hundred of the tuned controller's runs is made unresolved. A start that is kept is no optimum."""
    start = nc.Consensus(k=1)

    def spoilt(scenario, law, *job, **options):
        result = nc.sweep(scenario, law, *job, **options)
        rows = (np.arange(len(result)) % 100 == 0) & (law is not start)
        changes = {"status": nc.Status.unresolved, "end_time": end_time, "discrepancy": discrepancy}
        return dataclasses.replace(result, **{k: np.where(rows, x, getattr(result, k)) for k, x in changes.items()})

    monkeypatch.setattr("neurocoord_jax.learning.judging.sweep", spoilt)
    result = nc.tune(lag(), start, KEY, goal=CAPPED)
    assert result.improved == result.converged == bool(outcome)
    assert result.verdicts["bounded"].outcome == (outcome or "met")
    assert result.verdicts["bounded"].share == (0.99 if outcome else 1)


@pytest.mark.parametrize("k", [1, 10], ids=["a start within the limit", "one beyond it"])
def test_a_result_that_just_misses_a_limit_steps_back_inside_it(k, monkeypatch):
    """The best gain is `6 / 1.99`, and the search is made to end 3% above it."""
    run, overshoot = Optimisation.run, np.log([1.03 * 6 / 1.99 / k])
    monkeypatch.setattr(Optimisation, "run", lambda *job: dataclasses.replace(run(*job), best=overshoot))
    result = nc.tune(lag(), nc.Consensus(k=k), KEY, goal=CAPPED)
    assert result.improved and result.converged and result.goal_met
    assert 0.9 < result.controller.k / (6 / 1.99) < 1.005


def unstable(x, v, t, b):
    return b * x


def unit_gain(x, v, t, b):
    return jnp.ones(())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", pytest.param("gradient", marks=pytest.mark.slow)])
def test_rare_growing_runs_are_held_to_the_share_that_is_allowed(method):
    """`ẋ = (b - k) x` grows where `b > k`, and the least input is at the least `k`."""
    scenario = lag(agents=nc.FunctionPlant(unstable, unit_gain, order=1, b=nc.LogNormal(1, 0.5)), dimension=2)
    for seed in range(3):
        result = nc.tune(scenario, nc.Consensus(k=1), jax.random.key(seed), goal=nc.Goal("peak_input"), method=method)
        assert result.before.growing.mean() > 0.4 and result.converged
        assert 0.0003 < stats.lognorm(0.5).sf(result.controller.k) < 0.002


@pytest.mark.slow
def test_the_nearest_miss_is_kept_although_the_starts_few_survivors_tracked_better():
    """With no network, no gains keep the preset's limits. The paper's gains hold only the easiest 4% of its runs."""
    scenario = nc.load_scenario("random-formations")
    result = nc.tune(scenario, scenario.controller, KEY, steps=36, n=1000)
    assert result.before.bounded.mean() < 0.1 and not result.goal_met
    assert result.improved and result.after.bounded.mean() > 0.9


def test_losing_every_run_is_no_way_to_keep_a_limit():
    criteria = Criteria.of(CAPPED, {}, accuracy=0, start_holds=False)
    far_beyond, lost = np.full((50, 2), 5.0), np.full((50, 2), np.nan)
    bounded = np.repeat([True, False], 50)
    sample = sample_of(np.vstack([far_beyond, lost]), bounded, np.ones(100), np.full(50, 0.02), resolution=0)
    holding, losing = Multipliers.start(2).merit(criteria.estimate(sample))
    assert holding < losing


def test_an_escape_is_the_worst_outcome():
    sweeps = [sweep_of([0, 0, 1], [1, 2, 3]), sweep_of([0, 0, 0], [1, 2, 1e9]), sweep_of([0, 0, 0], [1, 2, 3])]
    named = [{"error_integral": each.error[:, 0], "peak_input": each.error[:, 0]} for each in sweeps]
    sweeps = [dataclasses.replace(each, metrics=nc.Metrics.of(x)) for each, x in zip(sweeps, named, strict=True)]
    scores = nc.Objective().scores(sweeps)
    assert scores[0] > scores[1] > scores[2]


@pytest.mark.slow
def test_a_pd_law_is_not_switched_off(cli):
    Path("pd.toml").write_text(PD)
    report = cli("tune", "pd.toml", "--out", "t", "--json")
    before, after = (each["median"] for each in report["policies"].values())
    assert report["improved"] and report["converged"] and report["goal_met"] and not report["at_bounds"]
    assert after["error_integral"] < 0.9 * before["error_integral"]
    assert after["peak_input"] < 1.03 * before["peak_input"]
    assert nc.load_scenario("t/scenario.toml").controller.kp == report["gains"]["kp"] > 1


def test_the_command_takes_a_goal_and_says_how_it_ended(cli):
    Path("lag.toml").write_text(LAG)
    limits = ("--minimise", "error_integral", "--at-most", "peak_input=6", "--share", "peak_input=0.7")
    report = cli("tune", "lag.toml", *limits, "--seconds", 60, "--json")
    assert report["gains"]["k"] == pytest.approx(6 / 1.7, rel=0.05)
    assert report["limits"]["peak_input"]["wanted"] == 0.7 and report["seconds"] < 60
    printed = cli("tune", "lag.toml", "--at-most", "error_integral=0.1", "--range", "k=0.5,2")
    assert "GOAL NOT MET. It seems impossible" in printed and "At an end of its range: k" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tune kk", "Did you mean 'k'"),
        ("--with-network", "no neural network"),
        ("--at-most peak_inputs=3", "Did you mean 'peak_input'"),
        ("--at-most peak_input=high", "needs a number"),
        ("--loss chattering", "not measured in this scenario"),
        ("--share peak_input=0.9", "has a share but no limit"),
        ("--bounded 99.9", "above 0 and below 1"),
        ("--seconds 0", "seconds must be positive"),
        ("--range k=2,3", "outside its range"),
        ("--range k=2", "two rising numbers"),
        ("--method newton", "unknown method"),
        ("--tune agents.a --set agents.a={uniform=[0,1]}", "drawn at random"),
    ],
)
def test_a_bad_goal_is_refused_by_name(cli, words, message):
    Path("lag.toml").write_text(LAG)
    assert message in cli("tune", "lag.toml", *words.split(), status=2)
    assert not Path("results").exists()


@pytest.mark.parametrize("method", ["auto", pytest.param("gradient", marks=pytest.mark.slow)])
def test_places_and_the_plant_are_tuned_and_written(cli, method):
    """The best place is the middle of the starts. At the origin, the plant's drift is `b x1` across, and only harms."""
    Path("lag.toml").write_text(LAG + "formation.offsets = [{ edge = [1, 0], offset = [-1, -1] }]")
    names = ("--tune", "formation.places", "--tune", "agents.b", "--set", "agents.b=-0.5", "--loss", "control_energy")
    report = cli("tune", "lag.toml", *names, "--tail", 0.5, "--method", method, "--out", "t", "--json")
    tuned = nc.load_scenario("t/scenario.toml").template
    np.testing.assert_allclose(tuned.formations[0].places, [[1.5, 0]], atol=0.06)
    np.testing.assert_allclose(tuned.agents.b, [report["parameters"]["agents.b"]])
    assert abs(tuned.agents.b[0]) < 0.03


@pytest.mark.slow
def test_compare_tunes_at_equal_effort_and_marks_what_did_not_converge(cli):
    policy = '[[policy]]\nname = "{}"\nkind = "no-compensation"\nk = {}\n'
    Path("lag.toml").write_text(LAG + policy.format("slow", 1) + policy.format("fast", 30))
    report = cli("compare", "lag.toml", "--tune", "--front", "--effort", "peak_input", "-n", 2000, "--json")
    assert all(each["converged"] for each in report["tuning"].values())
    np.testing.assert_allclose(report["gains"]["fast"]["k"], report["gains"]["slow"]["k"], rtol=0.05)
    for point in (point for front in report["fronts"].values() for point in front):
        assert point["converged"] and 0.93 < point["gains"]["k"] / (point["level"] / 1.5) < 1.01
    printed = cli("compare", "lag.toml", "--tune-steps", 2, "-n", 2000, "--out", "c")
    assert printed.count("not converged") == 2 and "k = " in printed


def test_a_front_by_weights_marks_its_doubtful_points():
    """`log(error) + w log(energy)` is `(w - 1) log k + log(1 - exp(-5k)) + w log(1 - exp(-10k))`, least at an end."""
    points = nc.fronts(lag(), {"P": nc.Consensus(k=1)}, 2000, KEY, weights=[0.3, 3], ranges={"k": (0.5, 4)})["P"]
    np.testing.assert_allclose([point["gains"]["k"] for point in points], [4, 0.5], rtol=0.05)
    assert [point["weight"] for point in points] == [0.3, 3] and points[0]["at_bounds"] == ("k",)
    axes = nc.plot_fronts({"P": [points[0], points[1] | {"converged": False}]})
    assert [(text.get_text(), text.xy[0]) for text in axes.texts] == [("1", points[1]["median"]["control_energy"])]
    assert [text.get_text() for text in axes.get_legend().texts] == ["P", "1: not converged"]


def test_a_front_never_gets_worse_with_more_effort_on_a_short_budget():
    for seed in range(3):
        job = {"effort": "peak_input", "levels": [9, 3, 7, 5], "steps": 2}
        points = nc.fronts(lag(), {"P": nc.Consensus(k=0.1)}, 2000, jax.random.key(seed), **job)["P"]
        assert [point["level"] for point in points] == [3, 5, 7, 9]
        assert np.all(np.diff([point["median"]["error_integral"] for point in points]) <= 0)


@pytest.mark.slow
def test_compare_tunes_for_each_training_seed(cli):
    job = ("compare", REFERENCE / "one-follower.toml", "--set", "duration=2", "--policy", "non-adaptive", "-n", 4)
    report = cli(*job, "--set", "agents.quadratic=0", "--epochs", 1, "--training-seeds", 2, "--tune-steps", 3, "--json")
    assert report["tuning"]["non-adaptive"]["converged_by_seed"] == [False, False]
    first, second = report["training_seeds"]["non-adaptive"]["error_integral"]
    assert first == report["policies"]["non-adaptive"]["median"]["error_integral"] != second


@pytest.mark.slow
def test_the_command_tunes_from_escapes_and_its_scenario_runs(cli, network, tmp_path):
    nc.save_network(network, "w.npz")
    job = ("tune", "random-formations", "--weights", "w.npz", "--steps", 18, "--batch", 32, "-n", 128, "--out", "t")
    report = cli(*job, "--json")
    before, after = report["policies"].values()
    assert before["bounded_share"] < 0.85 and after["bounded_share"] > 0.95
    assert set(report["gains"]) == {"k1", "k2", "mu1", "mu2"}
    (tmp_path / "w.npz").unlink()
    again = cli("sweep", tmp_path / "t" / "scenario.toml", "-n", 128, "--json")
    np.testing.assert_allclose(again["median"]["error_integral"], after["median"]["error_integral"], rtol=0.01)
    assert (tmp_path / "t" / "history.png").exists()
    assert "already holds files" in cli(*job, status=2)
    assert "Did you mean 'mu1'" in cli("tune", "random-formations", "--tune", "mu_1", status=2)


@pytest.mark.slow
def test_fine_tuning_moves_the_weights_and_not_the_batch_statistics(network):
    scenario = case("one-follower", duration=5)
    start = nc.NonAdaptive(k2=5, network=network)
    result = nc.tune(scenario, start, KEY, tune=["network"], steps=15, batch=2, n=1)
    assert result.improved and result.controller.k2 == 5
    old, new = network.variables, result.controller.network.variables
    jax.tree.map(np.testing.assert_array_equal, old["batch_stats"], new["batch_stats"])
    assert not np.allclose(old["params"]["output"]["kernel"], new["params"]["output"]["kernel"])
