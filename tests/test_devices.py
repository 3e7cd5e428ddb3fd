"""Sweeps, gradients and training give the same results on several devices as on one. Two CPU devices stand in."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import neurocoord_jax as nc
from neurocoord_jax.control.networks import Architecture, Network
from neurocoord_jax.engine.backends.placement import on_all_devices
from neurocoord_jax.engine.plan import without_settings
from neurocoord_jax.learning import gradients
from neurocoord_jax.learning.data import Data
from neurocoord_jax.learning.training import fit_network

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
RUNS = 4
SCENARIO = nc.Scenario(
    graph=nc.make_graph("path", 1),
    leader=nc.Waypoints([0], 0.0),
    agents=nc.PlanarVehicle(mass=nc.Uniform(1, 2)),
    position=nc.Uniform(1, 2),
    duration=1,
)


def trained():
    """Three networks, so that the devices get unequal shares."""
    architecture = Architecture("paper", (4,), 3, 2)
    rng = np.random.default_rng(0)
    data = Data(*(rng.normal(size=(8, 4, 3, size)) for size in (architecture.inputs, 2)))
    recipe = dataclasses.replace(nc.RECIPES["paper"], epochs=2, batch=8)
    return fit_network(architecture, recipe, data, data, KEY).variables


def descended(law, network=None):
    instances = without_settings(SCENARIO.sample(KEY, np.arange(RUNS)))
    plan, objective = gradients.descent_plan(SCENARIO, law), nc.Objective({"error_integral": 1.0})
    losses, _, slopes = gradients.descent(plan, {"k1": np.float32(0)}, network, instances, objective)
    return losses, slopes


def with_a_large_network():
    architecture = Architecture("paper", (320, 320), 1, 2)
    network = Network(architecture.initial_variables(KEY), architecture)
    assert network.prepared().expensive
    return descended(nc.Adaptive(network=network), network)


def results():
    found = {
        "training": trained(),
        "gains": descended(nc.Adaptive()),
        "weights": with_a_large_network(),
        "sweep": nc.sweep(SCENARIO, nc.Adaptive(), 2 * RUNS, KEY, batch_size=RUNS).metrics.error_integral,
    }
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(found)}


def test_two_devices_give_the_results_of_one(xla, tmp_path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    with subprocess.Popen([sys.executable, __file__, tmp_path / "two.npz"], env=environment) as child:
        expected = results()
    assert child.returncode == 0
    with np.load(tmp_path / "two.npz") as found:
        assert found["devices"].tolist() == [0, 0, 1]
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, atol=1e-3 * abs(value).max(), err_msg=name)


if __name__ == "__main__":
    devices = on_all_devices(lambda _, rows: np.full(len(rows), rows.device.id), None, np.zeros(3))
    np.savez(sys.argv[1], devices=devices, **results())
