import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from oracle import KEY, case, run

import neurocoord_jax as nc
from neurocoord_jax.control.networks import Architecture
from neurocoord_jax.learning.logs import logged_data

CLEAN = "t,x1,x2\n0,0.5,1\n1,1.25,2\n2.5,-3.125,4\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.upper(),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Flight 7, Tuesday\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        'note,"Time (s)",Y [m],X [m],\n"a, b",1,2,1.25,\nc,0,1,0.5,\n,2.5,4,-3.125,',
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    path = nc.read_path(tmp_path / "a.csv")
    np.testing.assert_array_equal(
        np.column_stack([path.times, path.points]), [[0, 0.5, 1], [1, 1.25, 2], [2.5, -3.125, 4]]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("title\n\n" + CLEAN.replace("1.25", "l.25"), "row 5, column 'x1': 'l.25' is not a finite number"),
        (CLEAN.replace(",4", ","), "row 4, column 'x2': the cell is empty"),
        (CLEAN.replace("0.5", "NaN"), "row 2, column 'x1'"),
        (CLEAN.replace("2.5,", "1,"), "row 4, column 't': row 3 has the same time"),
        (CLEAN.replace("1.25", "1,25"), "row 3: there are more cells"),
        (CLEAN.replace("t,", "t (days),"), "'days' is not a unit of t"),
        (CLEAN.replace("x2", "X1"), "more than one column 'x1'"),
        ("t;x1\n0;1,234\n1;2\n", "row 2, column 'x1': '1,234' is not a finite number"),
        ("t;x1\n0;1,5\n1.500;2\n", "row 2, column 'x1'"),
        ("t,x1\n", "no rows"),
        ("", "no column"),
    ],
)
def test_a_bad_cell_is_named(text, cause, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(nc.InputError, match=cause):
        nc.read_path(tmp_path / "a.csv")


def test_a_leader_follows_its_csv_file(tmp_path):
    t = np.sort(np.append([0, 10], np.random.default_rng(0).uniform(0, 10, 200)))
    pd.DataFrame({"t": t, "x": np.sin(t), "y": t, "z": 5}).to_csv(tmp_path / "path.csv", index=False)
    result = run(case("one-follower", duration=10, leader={"kind": "waypoints", "file": str(tmp_path / "path.csv")}))
    t = np.arange(11)
    np.testing.assert_allclose(result.leader_position, np.column_stack([np.sin(t), t, 5 + 0 * t]), atol=1e-3)


def expert_log(path, count, **changes):
    """Expert runs, each agent logged at its own irregular times, in shuffled rows."""
    scenario = nc.load_scenario("stabilization", {"duration": 5, "save_every": 0.01, "agents.mass": 1, **changes})
    runs = [jax.device_get(run(scenario, nc.Expert(), k)) for k in range(count)]
    rng, rows = np.random.default_rng(0), []
    for k, result in enumerate(runs):
        leader_velocity = np.gradient(result.leader_position, 0.01, axis=0)
        rows += [
            [f"R{k}", t, 0, *x, *v, *[None] * 3]
            for t, x, v in zip(result.t, result.leader_position, leader_velocity, strict=True)
        ]
        for i in range(5):
            table = np.column_stack([result.position[:, i], result.velocity[:, i], result.input[:, i]])
            rows += [
                [f"R{k}", result.t[j], i + 1, *table[j]] for j in range(501) if j in (0, 500) or rng.random() < 0.7
            ]
    columns = ["run", "t", "agent", *(f"{letter}{axis}" for letter in "xvu" for axis in (1, 2, 3))]
    pd.DataFrame(rows, columns=columns).sample(frac=1, random_state=0).sort_values("run").to_csv(path, index=False)
    return scenario, runs, path


def test_a_log_gives_the_features_that_the_simulator_saw(tmp_path):
    scenario, runs, path = expert_log(tmp_path / "log.csv", 5)
    log = nc.read_log(path)
    _, held_out = logged_data(scenario, Architecture("compact", (8,), 5, 3), log)
    rows, last = np.round(log[4][3].t / 0.01).astype(int), runs[4]
    truth = np.concatenate([last.velocity, last.e1, last.e1_rate], axis=2)[rows, 2]
    np.testing.assert_allclose(held_out.features[: len(rows), 2], truth, atol=0.03)
    np.testing.assert_allclose(held_out.targets[: len(rows), 2], last.input[rows, 2], atol=1e-5)


def test_training_from_a_log_learns_and_resumes(cli, tmp_path):
    """The runs are of one fleet, and enough to cover the states that the held-out ones visit."""
    fleet = {"agents.quadratic": 0.5, "agents.amplitude": 0.1}
    scenario, _, path = expert_log(tmp_path / "log.csv", 30, **fleet)
    report = cli("train", "stabilization", "--log", path, "--epochs", 30, "--out", "w.npz", "--json")
    variance = np.nanvar(pd.read_csv(path)[["u1", "u2", "u3"]].to_numpy())
    assert max(report["training_loss"], report["validation_loss"]) < 0.2 * variance
    assert "fixed graph" in cli("train", "random-formations", "--log", path, "--out", "x.npz", status=2)

    def interrupt(epoch):
        if epoch.number == 12:
            raise KeyboardInterrupt

    job = {"log": nc.read_log(path), "epochs": 30, "checkpoint": nc.CheckpointFile(tmp_path / "c", {}, seconds=0)}
    with pytest.raises(KeyboardInterrupt):
        nc.train(scenario, KEY, **job, on_epoch=interrupt)
    jax.tree.map(np.testing.assert_array_equal, nc.train(scenario, KEY, **job), nc.load_network("w.npz"))


def test_the_kernel_estimator_fits_samples_and_logs(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for agent in range(1, 5):
        t, u = np.cumsum(rng.uniform(0.05, 0.1, 30 + agent)), rng.normal(size=(30 + agent, 2))
        x = np.cumsum(np.vstack([[1, 0], np.diff(t)[:, None] * (u[:-1] + np.array([0.1 * agent, -0.2]))]), axis=0)
        rows += [[time, agent, *state, *held] for time, state, held in zip(t, x, u, strict=True)]
    table = pd.DataFrame(rows, columns=["t", "agent", "x1", "x2", "u1", "u2"])
    table.to_csv(tmp_path / "log.csv", index=False)
    table.drop(columns=["t", "u1", "u2"]).assign(f1=0.1 * table["agent"], f2=-0.2).to_csv(
        tmp_path / "f.csv", index=False
    )
    for name in ("log.csv", "f.csv"):
        scenario = nc.load_scenario("kernel-consensus", {"kernel.data": str(tmp_path / name), "duration": 1})
        start = run(dataclasses.replace(scenario, position=[[1, 0]] * 4)).network_output[0]
        np.testing.assert_allclose(start, [[-0.1 * agent, 0.2] for agent in range(1, 5)], atol=1e-5)
