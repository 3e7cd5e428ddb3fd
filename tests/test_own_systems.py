"""Systems as users write them, at default settings, against SciPy's answers in `own-systems/`."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from oracle import KEY

import neurocoord_jax as nc
from neurocoord_jax.engine.backends import fused
from neurocoord_jax.fusion.scalars import Unsupported

FOLDER = Path(__file__).parent / "own-systems"
NAMES = sorted(path.stem for path in FOLDER.glob("*.toml"))
GROWING = {"feedback-just-loses", "micrometres-unstable"}


def load(name, **solver):
    return nc.load_scenario(FOLDER / f"{name}.toml", {f"solver.{key}": value for key, value in solver.items()})


def assert_met(name, error, metrics):
    truth = json.loads((FOLDER / f"{name}.json").read_text())
    curve = np.array(truth["error"])
    np.testing.assert_allclose(error, curve, rtol=0.02, atol=0.02 * 0.01 * curve.max())
    for metric, wanted in truth["metrics"].items():
        np.testing.assert_allclose(metrics[metric], wanted, rtol=0.02)


@pytest.mark.parametrize("name", NAMES)
def test_the_command_meets_each_case(cli, name):
    result = cli("simulate", FOLDER / f"{name}.toml", "--json")
    assert (result["status"], result["growing"]) == ("ok", name in GROWING)
    assert_met(name, result["error"], result["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smooth-gust", "dry-friction", "gust", "leader-jumps", "near-escape-2"])
def test_cases_are_met_under_jit_and_vmap(name):
    scenario = load(name)
    runs = jax.jit(jax.vmap(nc.simulate, (0, None)))(scenario.sample(KEY, np.arange(2)), scenario.controller)
    assert (runs.status == nc.Status.ok).all()
    assert_met(name, runs.error[1], {metric: values[1] for metric, values in runs.metrics.measured().items()})


@pytest.mark.slow
def test_under_jit_a_run_that_needs_float64_is_unresolved_unless_a_high_order_method_is_given():
    usual, given = (
        jax.jit(nc.simulate)(scenario.sample(KEY), scenario.controller)
        for scenario in (load("barely-damped"), load("barely-damped", method="Tsit5"))
    )
    assert (usual.status, given.status) == (nc.Status.unresolved, nc.Status.ok) and given.discrepancy <= 0.01
    assert_met("barely-damped", given.error, given.metrics.measured())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stiff-plant", "near-escape-1"])
def test_a_sweep_gives_its_unresolved_runs_further_tries(name, tmp_path):
    scenario = load(name)
    result = nc.sweep(scenario, scenario.controller, 3, KEY, keep_error=True)
    assert result.bounded.all() and (result.discrepancy <= 0.01).all() and result.error.dtype == np.float32
    assert_met(name, result.error[2], {metric: values[2] for metric, values in result.metrics.measured().items()})
    stored = nc.sweep_to(tmp_path, scenario, scenario.controller, 3, KEY, chunk_size=2).load()
    assert stored.bounded.all()
    np.testing.assert_allclose(stored.metrics.error_integral, result.metrics.error_integral, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.kernel
def test_a_further_try_goes_to_xla_although_the_kernel_is_demanded(monkeypatch):
    def only_float32(plan, for_kernel=fused.for_kernel):
        if jax.config.jax_enable_x64:
            raise Unsupported("it is too large")
        return for_kernel(plan)

    monkeypatch.setenv("NEUROCOORD_BACKEND", "kernel")
    monkeypatch.setattr(fused, "for_kernel", only_float32)
    scenario = load("stiff-plant")
    assert nc.sweep(scenario, scenario.controller, 3, KEY).bounded.all()
    run = nc.simulate(scenario.sample(KEY), scenario.controller)
    assert_met("stiff-plant", run.error, run.metrics.measured())


def test_a_tolerance_below_float32_is_obeyed_and_is_no_divergence():
    scenario = load("gust-while-sliding", rtol=1e-7)
    run = nc.simulate(scenario.sample(KEY), scenario.controller)
    assert run.status == nc.Status.ok and np.isnan(run.discrepancy)
    assert_met("gust-while-sliding", run.error, run.metrics.measured())


def test_a_run_that_the_given_method_cannot_solve_is_unresolved_and_has_no_metrics():
    scenario = nc.vary(load("stiff-plant", method="implicit-feedback"), {"agents.damping": 1e9, "controller.kp": 1e8})
    run = nc.simulate(scenario.sample(KEY), scenario.controller)
    assert run.status == nc.Status.unresolved and np.isnan(jax.tree.leaves(run.metrics)).all()
