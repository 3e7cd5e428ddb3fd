import dataclasses

import jax
import numpy as np
import pytest
from oracle import KEY, REFERENCE, case
from scipy.integrate import quad
from scipy.optimize import minimize_scalar

import neurocoord_jax as nc
from neurocoord_jax.learning import tuning


def lag(**changes):
    """One first-order agent, `ẋ = u`, that starts 1 to 2 m from a leader at rest."""
    return nc.Scenario(
        graph=nc.Graph.from_edges([[0, 1]]),
        leader=nc.Waypoints([0], 0.0),
        agents=nc.KernelPaperPlant(0, 0),
        position=nc.Uniform([1, 0], [2, 1e-6]),
        duration=5,
        **changes,
    )


def error_and_energy(metrics):
    return metrics.error_integral + metrics.control_energy


QUICK = {"steps": 40, "batch": 32, "n": 64, "objective": nc.Objective(error_and_energy)}


def test_tuning_finds_a_known_optimum_and_resumes(tmp_path):
    def expected(k):
        return quad(lambda t: 1.5 * np.exp(-k * t) + 7 / 3 * k**2 * np.exp(-2 * k * t), 0, 5)[0]

    whole = nc.tune(lag(), nc.Consensus(k=6), KEY, **QUICK)
    assert whole.improved and whole.scores[1] < whole.scores[0]
    np.testing.assert_allclose(whole.controller.k, minimize_scalar(expected, bounds=(0.1, 10)).x, rtol=0.1)

    def interrupt(count, done=[]):  # noqa: B006
        done.append(count)
        if sum(done) == 25:
            raise KeyboardInterrupt

    checkpoint = nc.CheckpointFile(tmp_path / "c.npz", {"job": 1}, seconds=0)
    with pytest.raises(KeyboardInterrupt):
        nc.tune(lag(), nc.Consensus(k=6), KEY, **QUICK, checkpoint=checkpoint, progress=interrupt)
    heard = []
    resumed = nc.tune(lag(), nc.Consensus(k=6), KEY, **QUICK, checkpoint=checkpoint, progress=heard.append)
    assert heard[0] == 25
    np.testing.assert_array_equal(resumed.history["k"], whole.history["k"])
    with pytest.raises(nc.InputError, match="job was 1 and is now 2"):
        nc.CheckpointFile(tmp_path / "c.npz", {"job": 2})


def test_a_worse_controller_is_never_presented(monkeypatch):
    descent = tuning.descent
    monkeypatch.setattr(tuning, "descent", lambda *job: (*descent(*job)[:2], ({"k": np.float32(-1)}, None)))
    start = nc.Consensus(k=1.1)
    result = nc.tune(lag(), start, KEY, **QUICK)
    assert result.history["k"][-1] > 5
    assert not result.improved and result.controller is start and result.after is result.before


def test_a_cap_on_the_input_binds_for_the_tail():
    objective = nc.Objective({"error_integral": 1}, tail=0.5, max_input=6)
    result = nc.tune(lag(), nc.Consensus(k=1), KEY, **{**QUICK, "objective": objective}, per_agent=True)
    assert result.controller.k.shape == (1,)
    np.testing.assert_allclose(np.quantile(result.after.metrics.peak_input, 0.97), 6, rtol=0.05)


def test_an_escape_is_the_worst_outcome():
    def swept(*errors):
        values = np.array(errors, np.float32)
        return nc.Sweep(np.isnan(values).astype(int), values, values, nc.Metrics(*[values] * 6), values < 0, values * 0)

    scores = nc.Objective().scores([swept(1, 2, np.nan), swept(1, 2, 1e9), swept(1, 2, 3)])
    assert scores[0] > scores[1] > scores[2]


@pytest.mark.slow
def test_the_command_tunes_from_escapes_and_its_scenario_runs(cli, network, tmp_path):
    nc.save_network(network, "w.npz")
    job = ("tune", "random-formations", "--weights", "w.npz", "--steps", 25, "--batch", 32, "-n", 128, "--out", "t")
    report = cli(*job, "--learning-rate", 0.4, "--json")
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


def test_fronts_trade_error_for_effort():
    points = nc.fronts(lag(), {"P": nc.Consensus(k=1)}, 64, KEY, weights=[0.3, 3], steps=15, batch=32)
    cheap, dear = (point["median"] for point in points["P"][::-1])
    assert cheap["control_energy"] < dear["control_energy"] and cheap["error_integral"] > dear["error_integral"]
    assert len(nc.plot_fronts(points).lines[0].get_xdata()) == 2


def test_a_grid_compiles_once_and_its_cells_match_plain_sweeps(cli, caplog):
    mild = "agents.quadratic={uniform=[-0.2,0.2]}"
    grid = ("--grid", "controller.k2=0.5,3", "--grid", "agents.amplitude=[0,2,4]")
    with jax.log_compiles():
        cells = cli("sweep", "random-formations", "-n", 20, "--set", mild, *grid, "--out", "g", "--json")["cells"]
    assert caplog.text.count("Compiling jit(_work)") <= 1
    assert cells[4]["at"] == {"controller.k2": 3, "agents.amplitude": 2}
    same = ("--set", "controller.k2=3", "--set", "agents.amplitude=2")
    plain = cli("sweep", "random-formations", "-n", 20, "--set", mild, *same, "--batch-size", 128, "--json")
    assert plain["ok"] == cells[4]["ok"]
    np.testing.assert_allclose(plain["median"]["control_energy"], cells[4]["median"]["control_energy"], rtol=1e-3)
    saved = nc.load_results("g/results.nc")
    axes = nc.plot_heat_map(saved, "control_energy")
    np.testing.assert_allclose(axes.images[0].get_array()[1, 1], cells[4]["median"]["control_energy"], rtol=1e-5)


def test_the_worst_case_is_the_known_corner():
    scenario = dataclasses.replace(lag(), agents=nc.KernelPaperPlant(0, nc.Uniform(-0.1, 0.5)))
    found = nc.find_worst_case(scenario, nc.Consensus(k=1), KEY, starts=4, steps=15)
    np.testing.assert_allclose([found.drawn.position[0, 0], found.drawn.agents.b[0]], [2, 0.5], atol=0.01)
    assert found.loss > found.typical_loss


def test_the_worst_case_command_writes_a_scenario_that_escapes(cli):
    ranges = ["agents.quadratic={uniform=[-0.2,0.2]}", "agents.position={uniform=[-4,4],per='agent'}", "duration=5"]
    settings = [word for text in (*ranges, "agents.relative_start=true") for word in ("--set", text)]
    job = ("worst-case", REFERENCE / "one-pinned.toml", *settings, "--starts", 16, "--steps", 12)
    report = cli(*job, "--out", "worst.toml", "--json")
    assert report["status"] == "diverged" and report["escaped_at_end"] > report["escaped_at_start"]
    replay = cli("simulate", "worst.toml", "--seed", 9, "--json")
    np.testing.assert_allclose(replay["end_time"], report["end_time"], rtol=1e-3)
    assert abs(nc.load_scenario("worst.toml").template.agents.quadratic).max() < 0.2
