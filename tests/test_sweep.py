import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import KEY, case, run

import neurocoord_jax as nc
from neurocoord_jax.engine import stepping
from neurocoord_jax.engine.backends.lanes import over_lanes

MIXED = {"agents.quadratic": {"uniform": [-0.5, 0.5]}}
"""Under the paper's gains, some of these instances escape and some do not."""


@pytest.fixture(scope="module")
def swept():
    scenario = nc.load_scenario("random-formations", MIXED)
    return scenario, nc.sweep(scenario, scenario.controller, 300, KEY, keep_error=True, batch_size=16)


@pytest.mark.slow
def test_a_sweep_agrees_with_single_runs(swept):
    scenario, result = swept
    runs = jax.vmap(nc.simulate, (0, None))(scenario.sample(KEY, np.arange(260, 300)), scenario.controller)
    assert set(result.status[260:]) == {0, 1}
    np.testing.assert_array_equal(result.status[260:], runs.status)
    np.testing.assert_allclose(result.end_time[260:], runs.end_time, rtol=0.01)
    np.testing.assert_allclose(result.metrics.error_integral[260:], runs.metrics.error_integral, rtol=0.01)
    np.testing.assert_array_equal(np.isnan(result.error[260:]), np.isnan(runs.error))


def test_results_repeat_exactly_and_do_not_depend_on_the_count(swept):
    scenario, result = swept
    heard = []
    fewer = nc.sweep(scenario, scenario.controller, 77, KEY, keep_error=True, batch_size=16, progress=heard.append)
    np.testing.assert_array_equal(fewer.error, result.error[:77])
    assert sum(heard) == 77


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("kernel", marks=pytest.mark.kernel), "xla"])
def test_finished_lanes_are_refilled(swept, backend, monkeypatch):
    monkeypatch.setenv("NEUROCOORD_BACKEND", backend)
    scenario = nc.vary(swept[0], {"agents.mass": {"uniform": [0.01, 1]}, "solver.rtol": 3e-3})
    result = nc.sweep(scenario, scenario.controller, 1000, KEY, keep_error=True, batch_size=16)
    without_refill = result.steps.mean() / result.steps.reshape(-1, 20).max(axis=1).mean()
    assert result.steps.sum() / result.lane_steps > 0.85 > 0.65 > without_refill


def test_runs_that_are_not_ok_have_no_metrics(swept):
    _, result = swept
    assert np.isnan(np.array(list(result.metrics.measured().values()))[:, ~result.ok]).all()
    assert not np.isnan(np.array(list(result.metrics.measured().values()))[:, result.ok]).any()


@pytest.mark.slow
def test_a_diverged_instance_changes_no_other_in_its_batch():
    calm, wild = case("paper-gains").sample(KEY), case("escape").sample(KEY)
    broken = eqx.tree_at(lambda i: i.velocity, calm, calm.velocity * jnp.nan)

    def batch(*instances):
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *instances)
        return jax.jit(jax.vmap(nc.simulate, (0, None)))(stacked, nc.Adaptive())

    mixed, clean = batch(wild, calm, broken), batch(calm, calm, calm)
    np.testing.assert_array_equal(mixed.status, [1, 0, 1])
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[1], b[1]), mixed, clean)


def test_new_gains_tolerances_and_durations_do_not_trace_the_step_again(monkeypatch):
    counted = chex.assert_max_traces(stepping.take_step, n=1)
    monkeypatch.setattr(stepping, "take_step", counted)

    class Own(nc.NonAdaptive):
        """A law for which nothing has been compiled yet."""

    scenario = case("one-follower")
    first = run(scenario, Own(k2=5.0))
    assert run(scenario, Own(k2=6)).metrics.error_integral != first.metrics.error_integral
    other = case("one-follower", duration=20, save_every=0.5, solver__accuracy=1e-3)
    assert run(other, Own(k2=5.0)).end_time == 20
    with pytest.raises(AssertionError, match="traced > 1 times"):
        run(case("paper-gains"), Own(k2=5.0))


def test_lanes_agree_with_vmap_in_value_and_gradient():
    def function(weights, x):
        y = jnp.concatenate([jnp.tanh(weights @ x).reshape(2, 3).T, x[:, None]], axis=1)
        z = jnp.linalg.solve(y @ y.T + jnp.eye(3), jnp.stack([x, weights[0]], axis=1))
        z += jnp.einsum("bik,kbj->bij", y.reshape(3, 1, 3), jnp.stack([y, y * y], axis=2))[:, 0]
        return jnp.max(z, axis=0) + jnp.cumsum(y[1])[jnp.argmax(x)] * jax.nn.relu(x[0]) + jnp.sum(weights)

    weights, x = jax.random.normal(KEY, (6, 3)), jax.random.normal(KEY, (3, 7))
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sum(f(*a) ** 2), (0, 1)))(weights, x)
        for f in (over_lanes(function), jax.vmap(function, (None, -1), -1))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, theirs)


def test_sines_in_lanes_are_as_exact_as_float32():
    x = np.random.default_rng(0).uniform(-1, 1, (4, 10_000)).astype(np.float32) * np.float32(
        [[1e-3], [4], [1e3], [1e5]]
    )
    found = jax.jit(over_lanes(lambda _, x: (jnp.sin(x), jnp.cos(x))))(None, x)
    np.testing.assert_allclose(found, [np.sin(x.astype(float)), np.cos(x.astype(float))], rtol=0, atol=3e-7)
