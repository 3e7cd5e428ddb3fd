import shutil
import sys

import numpy as np
import pytest
from dask import distributed
from oracle import KEY, REFERENCE

import neurocoord_jax as nc
from neurocoord_jax.files.objects import load_object

GOOD = REFERENCE / "one-follower.toml"
OWN = """
import math
import jax.numpy as jnp
import numpy as np
import neurocoord_jax as nc

def wrong(x, t):
    {line}

class Law(nc.Controller):
    def command(self, seen, state):
        return nc.Command(feedforward=wrong(seen.position, seen.t))

class Lead(nc.Leader):
    def motion(self, t, state):
        return nc.Motion(*[wrong(t * jnp.ones(3), t)] * 3)

class Body(nc.Aerial):
    def f(self, position, velocity, t):
        return wrong(position, t)

path = nc.PathLeader(lambda t: wrong(t * jnp.ones(3), t))
dynamic = nc.DynamicLeader(wrong, 0.0)
growth = lambda position, velocity: wrong(position, position[0])[0]
"""
USES = [
    ["agents.kind=python", "agents.object=own.py:Body"],
    ["controller={kind='python',object='own.py:Law'}"],
    ["controller={kind='growth-aware',growth='own.py:growth'}"],
    *([f"leader={{kind='python',object='own.py:{name}'}}"] for name in ("Lead", "path", "dynamic")),
]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("return x if t > 1 else -x", "jnp.where(t > 1, a, b)"),
        ("return np.sin(x)", "jnp.sin for np.sin"),
        ("return x * math.sin(t)", "jnp.sin for math.sin"),
        ("x[0] = 1", ".at[idx].set"),
        ("raise KeyError('no such gain')", "raises KeyError: 'no such gain'"),
        ("return x * jnp.exp(1j * t)", "returns complex values"),
    ],
)
def test_an_error_in_a_users_function_shows_the_line_and_the_jax_way(line, advice, cli, tmp_path):
    (tmp_path / "own.py").write_text(OWN.format(line=line))
    (tmp_path / "s.toml").write_text(GOOD.read_text())
    for settings in USES:
        message = cli("simulate", "s.toml", *(word for setting in settings for word in ("--set", setting)), status=2)
        assert f"own.py, line 8:\n    {line}\n" in message and advice in message, settings


def test_an_error_on_import_shows_the_line(tmp_path):
    (tmp_path / "plant.py").write_text("import helpers\n")
    (tmp_path / "helpers.py").write_text("\nMASS = 1 / 0\n")
    with pytest.raises(nc.InputError, match=r"ZeroDivisionError.*\n.*helpers\.py, line 2:\n    MASS = 1 / 0"):
        load_object("plant.py:Body", tmp_path)


PLANT = """
import neurocoord_jax as nc
from forces import drag

class Body(nc.Aerial):
    def f(self, position, velocity, t):
        import tools.wind
        return drag(velocity) + tools.wind.PUSH
"""


def write_plant(folder, drag):
    (folder / "tools").mkdir(parents=True, exist_ok=True)
    (folder / "plant.py").write_text(PLANT)
    (folder / "forces.py").write_text("import constants\n\ndef drag(v):\n    return -constants.DRAG * v\n")
    (folder / "constants.py").write_text(f"DRAG = {drag}\n")
    (folder / "tools" / "wind.py").write_text("PUSH = 0.5\n")
    return load_object("plant.py:Body", folder)(1.0)


def test_each_plant_imports_the_modules_beside_it(tmp_path):
    path = list(sys.path)
    plants = [write_plant(tmp_path / folder, drag) for folder, drag in [("a", 1), ("b", 2), ("a", 3)]]
    assert [plant.f(0, 1.0, 0) for plant in plants] == [-0.5, -1.5, -2.5]
    assert load_object("plant.py:Body", tmp_path / "a") is type(plants[2])
    assert sys.path == path and "forces" not in sys.modules


def test_a_file_runs_again_when_its_data_file_differs(tmp_path):
    code = "from pathlib import Path\nMASS = float((Path(__file__).parent / 'mass.txt').read_text())\n"
    for folder, mass in [("a", "1"), ("b", "2"), ("b", "2.5")]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "plant.py").write_text(code)
        (tmp_path / folder / "mass.txt").write_text(mass)
        assert load_object("plant.py:MASS", tmp_path / folder) == float(mass)


@pytest.mark.slow
def test_workers_without_the_files_import_the_modules_beside_a_plant(tmp_path):
    write_plant(tmp_path / "own", 2)
    scenario = nc.load_scenario(GOOD, {"agents.kind": "python", "agents.object": f"{tmp_path}/own/plant.py:Body"})
    shutil.rmtree(tmp_path / "own")
    job = (scenario, scenario.controller, 2, KEY)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path / "dask"}
    with distributed.LocalCluster(n_workers=1, **local) as cluster, distributed.Client(cluster) as client:
        remote = nc.sweep(*job, client=client)
    assert remote.ok.all()
    np.testing.assert_allclose(remote.metrics.error_integral, nc.sweep(*job).metrics.error_integral, rtol=1e-4)
