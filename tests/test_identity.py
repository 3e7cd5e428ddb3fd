"""Results of different models are never mixed."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handmade import mixed_sweep, solve_as
from oracle import KEY

import neurocoord_jax as nc
from neurocoord_jax.learning import training
from neurocoord_jax.simulation.record import identify
from neurocoord_jax.system.fingerprint import fingerprint, model_fingerprints


def job(plant=1.0, leader=1.0, law=1.0, network=1.0):
    """Functions whose names stay the same, whatever constants they close over."""

    class Bias(nc.Compensator):
        def __call__(self, team):
            return network * jnp.ones_like(team.e1)

    table = np.linspace(0, plant, 100)

    def drift(x, v, t):
        jax.debug.callback(lambda t: None, t)
        return -jax.jit(lambda v: jax.nn.relu(v) * jnp.asarray(table)[50])(v)

    scenario = nc.Scenario(
        graph=nc.Graph.from_edges([[0, 1]]),
        leader=nc.PathLeader(lambda t: leader * jnp.sin(t)[None]),
        agents=nc.FunctionPlant(drift, lambda x, v, t: jnp.ones(())),
        position=1.0,
        dimension=1,
        duration=1,
    )
    return scenario, nc.GrowthAware(growth=lambda x, v: law + 0 * v[0], network=Bias())


def traced():
    scenario, controller = job()
    return model_fingerprints(scenario.template, controller)


def test_a_sweep_refuses_a_function_with_another_constant(tmp_path, monkeypatch):
    solve_as(monkeypatch, mixed_sweep())
    nc.sweep_to(tmp_path, *job(), 5, KEY)
    for part in ("plant", "leader", "law", "network"):
        with pytest.raises(nc.InputError, match=f"another sweep: the {part}'s code, or a constant [^;]*$"):
            nc.sweep_to(tmp_path, *job(**{part: 1.000001}), 10, KEY)
    heard = []
    nc.sweep_to(tmp_path, *job(), 10, KEY, progress=heard.append)
    assert heard == [5, 5]


def test_a_constant_that_changes_under_the_same_function_is_noticed():
    constants = {"drag": 1.0}

    def drag(v):
        return constants["drag"] * v

    before = fingerprint(drag, 0.0)
    assert fingerprint(drag, 5.0) == before
    constants["drag"] = 2.0
    assert fingerprint(drag, 0.0) != before


def test_another_process_finds_the_same_fingerprints():
    program = "import test_identity; print(test_identity.traced())"
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment)
    assert printed.decode().strip() == str(traced())


class InterruptedAtTheStart(nc.CheckpointFile):
    def restore(self, start):
        self.store(0, start)
        raise KeyboardInterrupt


def test_tuning_and_training_refuse_the_checkpoint_of_another_model_or_loss(tmp_path, monkeypatch):
    def tune(weight=1.0, **constants):
        objective = nc.Objective(lambda metrics: weight * metrics.error_integral)
        nc.tune(*job(**constants), KEY, objective=objective, checkpoint=InterruptedAtTheStart(tmp_path / "a", {}, 0))

    def train(**constants):
        nc.train(job(**constants)[0], KEY, checkpoint=InterruptedAtTheStart(tmp_path / "b", {}, 0))

    monkeypatch.setattr(training, "expert_data", lambda *_: (np.zeros(0), np.zeros(0)))
    monkeypatch.setattr(training, "fit_network", lambda *arguments: arguments[-1].restore([]))
    for same_job in (tune, tune, train, train):
        with pytest.raises(KeyboardInterrupt):
            same_job()
    for other_job, change, part in ((tune, "law", "law"), (tune, "weight", "loss"), (train, "plant", "plant")):
        with pytest.raises(nc.InputError, match=f"another job: the {part}'s code"):
            other_job(**{change: 2.0})


def test_a_job_is_also_known_by_the_code_of_its_distributions():
    def traced_with(power):
        class Skewed(nc.Distribution):
            def quantile(self, u):
                return u**power

        return identify(job()[0].replace(position=Skewed()), None, KEY)["traced"]

    assert traced_with(2) == traced_with(2) != traced_with(3)


@pytest.mark.slow
def test_variants_with_different_lambdas_each_run_their_own():
    scenario = job()[0].replace(agents=nc.FunctionPlant(lambda x, v, t: 0 * x, lambda x, v, t: jnp.ones(())))
    laws = [nc.GrowthAware(growth=lambda x, v, rho=rho: rho + 0 * v[0]) for rho in (0.0, 5.0)]
    first, second = nc.sweep_variants([(scenario, law) for law in laws], 1, KEY)
    alone = nc.sweep(scenario, laws[1], 1, KEY).metrics.control_energy
    np.testing.assert_allclose(second.metrics.control_energy, alone, rtol=0.01)
    assert second.metrics.control_energy > 2 * first.metrics.control_energy
