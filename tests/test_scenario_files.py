import subprocess
import sys

import jax
import numpy as np
import pytest
from oracle import REFERENCE

import neurocoord_jax as nc

GOOD = REFERENCE / "paper-gains.toml"
CYCLE = (
    "{edge=[1,0],offset=[1,0,0]},{edge=[1,2],offset=[1,0,0]},{edge=[2,3],offset=[1,0,0]},{edge=[3,0],offset=[1,0,0]}"
)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("graph.edges=[[0,1],[1,2],[2,3],[4,5]]", "followers 4, 5 have no path to the leader"),
        ("graph.edges=[[0,1],[1,2],[2,3],[3,4]]", "follower 5 has no path to the leader"),
        ("graph.edges=[[0,1],[1,1]]", "edge [1, 1] must join two different nodes"),
        (f"formation=[{{offsets=[{CYCLE}]}}]", "infeasible: around the cycle 0 -> 3 -> 2 -> 1 -> 0"),
        ("formation.start=3", "formation.start must begin at 0"),
        ("controller.k2=0", "controller.k2 must be positive"),
        ("controller.mu1=[1,1,-1,1,1]", "controller.mu1 must be positive, got -1 at entry 3"),
        ("controller.k1=[1,2]", "controller.k1 has shape (2,)"),
        ("controller.k2=fast", "controller.k2 must be numbers"),
        ("controller.k2=true", "controller.k2 must be numbers"),
        ("agents.mass=-1", "agents.mass must be positive"),
        ("agents.mass={uniform=[-1,1]}", "lower bound of agents.mass must not be negative"),
        ("agents.phase={uniform=[2,1]}", "agents.phase: uniform needs low < high"),
        ("agents.phase={unifrom=[0,1]}", "Did you mean 'uniform'"),
        ("agents.amplitude=[1,2,3]", "agents.amplitude has shape (3,); expected one number or shape (5, 3)"),
        ("agents.velocity=[[1,2,3],[1,2]]", "agents.velocity has a wrong shape"),
        ("agents.frequency=nan", "agents.frequency must be finite, got NaN"),
        ("duration=inf", "duration must be finite"),
        ("save_every=1e-9", "saved times"),
        ("leader.times=[0,12,12,40]", "leader.times must increase"),
        ("controller.mu_1=1", "unknown key 'controller.mu_1'. Did you mean 'mu1'?"),
        ("durration=1", "Did you mean 'duration'?"),
        ("graph.kind='Rin'", "unknown graph.kind 'Rin'. Did you mean 'ring'?"),
        ("graph.columns=2", "graph.columns does not apply to a graph of kind 'edges'"),
        ("graph={kind='Proximity',followers=5}", "the key 'graph.range' is missing"),
        (
            "graph=[{kind='ring',followers=5},{kind='star',followers='5'}]",
            "graph.2.followers: should be",
        ),
        ("graph=[{kind='ring',followers=5},{kind='random',followers=5,start=1}]", "a random graph cannot switch"),
        ("graph=[3]", "graph.1: should be a table"),
        ("graph.edge=[]", "Did you mean 'edges'?"),
        ("controller.kind=adaptiv", "Did you mean 'adaptive'?"),
        ("solver.method=tsit", "Did you mean 'tsit5'?"),
        ("solver.method=Euler", "solver.dt"),
        ("controller.weights=absent.npz", "there is no weights file"),
        ("format=2", "format 2"),
        ("graph={kind='random',followers=5,link_probability=1e-4}", "rarely connected"),
        ("graph={kind='random',followers=1000000000}", "followers, got 1000000000"),
        ("k2", "expected KEY=VALUE"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(setting, cause, cli, caplog):
    with jax.log_compiles():
        assert cause in cli("sweep", GOOD, "--set", setting, status=2)
    assert "Compiling" not in caplog.text


def test_unreadable_files_are_named(cli, tmp_path):
    assert "Did you mean 'stabilization'" in cli("simulate", "stabilisation", status=2)
    assert "no scenario file 'absent.toml'" in cli("simulate", "absent.toml", status=2)
    (tmp_path / "a.toml").write_text("duration = 1\nsave_every 2")
    assert "line 2" in cli("simulate", "a.toml", status=2)
    (tmp_path / "a.toml").write_text(GOOD.read_text(), encoding="utf-16")
    assert "UTF-8" in cli("simulate", "a.toml", status=2)
    assert "not a neurocoord weights file" in cli("simulate", GOOD, "--weights", GOOD, status=2)


def test_letter_case_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path):
    (tmp_path / "a.toml").write_text(GOOD.read_text().upper(), encoding="utf-8-sig", newline="\r\n")
    typed, clean = nc.load_scenario(tmp_path / "a.toml"), nc.load_scenario(GOOD)
    jax.tree.map(np.testing.assert_array_equal, (typed.template, typed.controller), (clean.template, clean.controller))


def test_the_stabilization_preset_has_the_papers_formation_and_start():
    instance = nc.load_scenario("stabilization").sample(jax.random.key(3))
    np.testing.assert_array_equal(instance.formations[0].places[:, :2], [[-1, 1], [0, 2], [1, 1], [1, -1], [-1, -1]])
    away = instance.position - np.array([[5, 2, 10]])
    assert abs(away).max() < 4 and np.ptp(np.asarray(away), axis=1).max() < 1e-5


@pytest.mark.slow
def test_importing_the_package_is_light_and_changes_no_setting():
    program = """
import sys, neurocoord_jax.cli.main
assert "jax" not in sys.modules
for name in [name for name in sys.modules if name.split(".")[0] == "typer"]: del sys.modules[name]
import jax, neurocoord_jax as nc
before = dict(jax.config.values)
nc.simulate, nc.sweep, nc.Adaptive
assert not {"matplotlib", "typer", "pydantic", "xarray"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
[getattr(nc, name) for name in nc.__all__]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
