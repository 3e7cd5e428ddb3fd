"""What the first release stored still opens whole."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr
from handmade import RELEASED
from oracle import assert_errors_agree

import neurocoord_jax as nc


def stored_json(name):
    return json.loads((RELEASED / name).read_text())


@pytest.mark.parametrize("name", ["run", "comparison", "tuned"])
def test_results_open_whole(name):
    path = RELEASED / name / "results.nc"
    results = nc.load_results(path)
    xr.testing.assert_identical(results.drop_vars(["growing", "discrepancy"]), xr.load_dataset(path))
    assert not results["growing"].any() and results["discrepancy"].isnull().all()
    if name != "run":
        table = nc.to_table(results).groupby("policy")["peak_input"].median()
        for policy, summary in stored_json(f"{name}/summary.json")["policies"].items():
            assert table[policy] == pytest.approx(summary["median"]["peak_input"] or np.nan, nan_ok=True)


def test_the_sweep_has_its_summary_and_is_not_continued(cli, tmp_path):
    shutil.copytree(RELEASED / "sweep", "s")
    refusal = cli("sweep", RELEASED / "scenario.toml", "--seed", 3, "-n", 400, "--out", "s", status=2)
    assert "made by solver version 1, and this release has version" in refusal
    summary, then = cli("summary", "s", "--out", "s.nc", "--json"), stored_json("sweep.json")
    assert all(summary[name] == then[name] for name in then if not name.endswith("_seconds"))
    assert (summary["growing"], summary["unresolved"], summary["measured_accuracy"]) == (0, 0, None)
    assert "solver_version" not in json.loads(nc.load_results("s.nc").attrs["record"])


def test_the_weights_and_the_tuned_scenario_load():
    network = nc.load_network(RELEASED / "weights.npz")
    with np.load(RELEASED / "weights.npz") as arrays:
        np.testing.assert_array_equal(network.variables["params"]["dense1"]["kernel"], arrays["params/dense1/kernel"])
    gains = nc.load_scenario(RELEASED / "tuned/scenario.toml").controller.gains
    assert all(gains[name] == value for name, value in stored_json("tuned/summary.json")["gains"].items())


@pytest.mark.slow
def test_the_instance_replays(cli):
    record, then = json.loads(nc.load_results(RELEASED / "run/results.nc").attrs["record"]), stored_json("run.json")
    replay = cli("simulate", RELEASED / "scenario.toml", "--seed", record["seed"], "--index", record["index"], "--json")
    assert replay["status"] == "ok"
    assert_errors_agree(replay["error"], then["error"])
    np.testing.assert_allclose(replay["final"]["position"], then["final"]["position"], atol=0.01)
    for name in ("error_integral", "control_energy"):
        assert replay["metrics"][name] == pytest.approx(then["metrics"][name], rel=0.02)
