from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import neurocoord_jax as nc
from neurocoord_jax.cli import training

EXAMPLE = Path(__file__).parents[1] / "examples" / "logs"
COLUMNS, UNITS = {"t": "stamp", "x1": "east", "x2": "north"}, {"t": "ns"}


@pytest.fixture
def robots(tmp_path):
    """The example's log as its robots would write it: a file each, in Unix nanoseconds and millimetres."""
    table = pd.read_csv(EXAMPLE / "flights.csv")
    table["t"] = 1_700_000_000 * 10**9 + (1e6 * table["t"]).round().astype("int64") * 1000
    table[["x1", "x2"]] *= 1000
    table = table.rename(columns={"t": "stamp", "x1": "east [mm]", "x2": "north [mm]"})
    for agent, rows in table.groupby("agent"):
        own = rows.drop(columns="agent").dropna(axis=1)
        text = "# " + " ".join(own.columns) + "\n" + own.to_csv(sep=" ", index=False, header=False)
        (tmp_path / f"robot{agent}.txt").write_text(text)
    return sorted(tmp_path.glob("robot*.txt"))


def assert_is_the_example(log):
    expected = nc.read_log(EXAMPLE / "flights.csv")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), log, expected)


def test_one_file_a_robot_reads_as_one_log(robots):
    assert_is_the_example(nc.read_log(robots, COLUMNS, UNITS))
    assert_is_the_example(nc.read_log(dict(reversed(list(enumerate(robots)))), COLUMNS, UNITS))


def test_robots_that_start_at_different_times_share_one_clock(tmp_path):
    (tmp_path / "0").write_text("t x\n1700000000.25 0\n1700000001 1\n")
    (tmp_path / "1").write_text("t x u1\n1700000000.5 0 0\n1700000002 1 0\n")
    (run,) = nc.read_log([tmp_path / "0", tmp_path / "1"])
    assert (run[0].t.tolist(), run[1].t.tolist()) == ([0, 0.75], [0.25, 1.75])


def test_the_command_line_describes_a_log(robots, cli, monkeypatch):
    def train(*_, log, **__):
        assert_is_the_example(log)
        raise nc.InputError("the log was read")

    monkeypatch.setattr(training, "train_with_progress", train)
    job = ["train", EXAMPLE / "vehicles.toml", "--out", "w.npz", *(word for file in robots for word in ("--log", file))]
    described = ["--columns", "t=stamp,x1=east", "--columns", "x2=north", "--units", "t=ns"]
    assert "the log was read" in cli(*job, *described, status=2)
    assert "'east [mm]'" in cli(*job, status=2)


def test_files_that_do_not_belong_together_are_refused(robots):
    with pytest.raises(nc.InputError, match="both hold agent 0"):
        nc.read_log([EXAMPLE / "flights.csv"] * 2)
    with pytest.raises(nc.InputError, match=r"robot0\.txt has no column 'u1'"):
        nc.read_log(robots[::-1], COLUMNS, UNITS)
    robots[1].write_text(robots[1].read_text().replace("run", "trial"))
    with pytest.raises(nc.InputError, match="differ in having a column 'run'"):
        nc.read_log(robots, COLUMNS, UNITS)


def test_a_scenario_names_one_file_of_samples_a_robot(tmp_path):
    names = [f"{follower}.csv" for follower in range(1, 5)]
    for follower, name in enumerate(names, 1):
        (tmp_path / name).write_text(f"e,n,f1,f2\n100,0,{follower},2\n0,50,{follower},3\n")
    options = {"columns": {"x1": "e", "x2": "n"}, "units": {"x1": "cm", "x2": "cm"}}
    x, drift = nc.read_samples([tmp_path / name for name in names], **options)[2]
    assert (x.tolist(), drift.tolist()) == ([[1, 0], [0, 0.5]], [[3, 2], [3, 3]])
    nc.save_scenario(nc.load_scenario("kernel-consensus"), tmp_path / "s.toml")
    keys = {"kernel.data": names, "kernel.columns": options["columns"], "kernel.units": options["units"]}
    (tmp_path / "elsewhere").mkdir()
    nc.save_scenario(nc.load_scenario(tmp_path / "s.toml", keys), tmp_path / "elsewhere" / "s.toml")
    fitted = nc.load_scenario(tmp_path / "elsewhere" / "s.toml").controller.network
    samples = nc.read_samples([tmp_path / name for name in names], **options)
    expected = nc.load_scenario("kernel-consensus").controller.network.fit(samples)
    jax.tree.map(np.testing.assert_array_equal, fitted, expected)
