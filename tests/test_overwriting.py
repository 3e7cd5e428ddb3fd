"""Commands destroy no input, leave no stale results, and record no absolute paths."""

import json
import shutil
import tomllib
from pathlib import Path

import filelock
import numpy as np
import pytest
from handmade import RELEASED, TINY, mixed_sweep, solve_as, sweep_of
from oracle import KEY

import neurocoord_jax as nc
from neurocoord_jax.files.grids import parse_axes
from neurocoord_jax.simulation.record import describe, named_files

OWN_PLANT = """
import numpy as np
import neurocoord_jax as nc

DRAG = np.loadtxt("drag.txt")

class Own(nc.KernelPaperPlant):
    pass
"""


@pytest.mark.parametrize(
    "command",
    [
        "train dir/scenario.toml --log log.csv --out log.csv",
        "train dir/scenario.toml --out dir/weights.npz",
        "worst-case tiny.toml --out dir/../tiny.toml",
        "worst-case tiny.toml --set leader={kind='waypoints',file='path.csv'} --out path.csv",
        "worst-case tiny.toml --loss loss.py:loss --out loss.py",
        "worst-case tiny.toml --set agents.kind=python --set agents.object=own.py:Own --out drag.txt",
        "tune dir/scenario.toml --out dir",
        "tune random-formations --weights dir/weights.npz --out dir",
    ],
)
def test_no_command_overwrites_its_own_input(command, cli, tmp_path):
    shutil.copytree(RELEASED, "dir")
    texts = {
        "tiny.toml": TINY,
        "log.csv": "t,agent,x1,u1\n0,0,0,\n1,0,0,\n0,1,0,1\n1,1,1,1\n",
        "path.csv": "t,x,y\n0,0,0\n1,1,1\n2,2,2\n",
        "loss.py": "loss = lambda metrics: metrics.peak_input",
        "own.py": OWN_PLANT,
        "drag.txt": "1",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "is an input of this command" in cli(*command.split(), "--overwrite", status=2)
    assert all(path.read_bytes() == data for path, data in before.items())


def test_a_grid_and_a_sweep_replace_each_other_whole(cli, monkeypatch):
    solve_as(monkeypatch, mixed_sweep())
    monkeypatch.setattr("neurocoord_jax.files.grids.sweep_variants", lambda *_, **__: [mixed_sweep()])
    Path("s").mkdir()
    Path("s/scenario.toml").write_text(TINY)
    Path("s/summary.json").write_text("the user's own")
    sweep = ("sweep", "s/scenario.toml", "-n", 10, "--out", "s", "--overwrite")
    grid = (*sweep, "--grid", "controller.k=1", "--grid", "agents.a=0", "--grid", "agents.b=0")
    cli(*sweep)
    with filelock.FileLock("s/.lock"):
        assert "another sweep is writing" in cli(*grid, status=2)
    cli(*grid)
    assert {path.name for path in Path("s").glob("[!.]*")} == {"scenario.toml", "summary.json", "results.nc"}
    assert "does not hold a sweep" in cli("summary", "s", status=2)
    cli(*sweep)
    assert not Path("s/results.nc").exists() and cli("summary", "s", "--json")["instances"] == 10


def test_a_repeated_grid_key_keeps_all_its_values():
    axes = parse_axes(["controller.k2=1,2", "save-every=1", "Controller.K2=[2,3]", "save_every=2"])
    assert axes == {"controller.k2": [1, 2, 3], "save_every": [1, 2]}


def test_records_hold_no_absolute_paths(cli, tmp_path, monkeypatch):
    solve_as(monkeypatch, mixed_sweep())
    Path("nets").mkdir()
    shutil.copy(RELEASED / "weights.npz", "nets/w.npz")
    cli("sweep", "random-formations", "--weights", "nets/w.npz", "-n", 10, "--out", "s")
    assert nc.StoredSweep("s").manifest["record"]["scenario"]["controller"]["weights"] == "nets/w.npz"
    assert tmp_path.name not in Path("s/sweep.json").read_text()

    elsewhere = nc.load_scenario("random-formations", {"controller.weights": str(RELEASED / "weights.npz")})
    assert describe(elsewhere, None, KEY)["scenario"]["controller"]["weights"] == "weights.npz"
    files = [str(tmp_path / folder / "w.npz") for folder in "ab"]
    grid = nc.to_dataset(nc.GridSweep({"controller.weights": files}, [mixed_sweep()] * 2))
    assert json.loads(grid.attrs["record"])["grid"] == {"controller.weights": ["a/w.npz", "b/w.npz"]}


def test_files_are_found_in_lists_and_in_lists_of_tables():
    tables = {"kernel": {"data": ["a.csv", "b.csv"]}, "policy": [{"kind": "pd"}, {"object": "law.py:Law"}]}
    found = {key: table[name] for key, table, name in named_files(tables)}
    assert found == {"kernel.data.1": "a.csv", "kernel.data.2": "b.csv", "policy.2.object": "law.py:Law"}


def test_a_tuned_scenario_names_its_files_by_relative_paths(cli, monkeypatch):
    result, history = sweep_of([0], [1]), {"median_loss": np.ones(1), "bounded_share": np.ones(1)}
    tuning = nc.Tuning(nc.Consensus(k=3), True, ("k",), result, result, (1, 0), history)
    monkeypatch.setattr("neurocoord_jax.learning.tuning.tune", lambda *_, **__: tuning)
    monkeypatch.setattr("neurocoord_jax.files.figures.save_figure", lambda *_, **__: None)
    Path("tiny.toml").write_text(TINY)
    Path("path.csv").write_text("t,x,y\n0,0,0\n1,1,1\n2,2,2\n")
    cli("tune", "tiny.toml", "--set", "leader={kind='waypoints',file='path.csv'}", "--out", "a/b")
    assert tomllib.loads(Path("a/b/scenario.toml").read_text())["leader"]["file"] == "../../path.csv"
    assert nc.load_scenario("a/b/scenario.toml").controller.k == 3
