"""Every back end is held to plain `vmap`, and where the kernel cannot serve, XLA does and the summary says why."""

import functools
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import KEY

import neurocoord_jax as nc
from neurocoord_jax.engine import batching
from neurocoord_jax.engine.backends import fused, fused_adjoint, placement, reference
from neurocoord_jax.engine.limits import Try
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import outcome
from neurocoord_jax.fusion.kernel import Kernel
from neurocoord_jax.fusion.runtime import dr
from neurocoord_jax.learning import gradients
from neurocoord_jax.problem.safety import ALL_PAIRS_UP_TO
from neurocoord_jax.simulation.sweep import Job

RUNS = reference.CHECKED_RUNS
LANES = 4
"""Fewer than the runs, so that lanes are refilled."""
BACKENDS = ["kernel", "xla"]
PAIR = {"graph": {"kind": "path", "followers": 2}, "duration": 2, "save_every": 0.25}
MILD = {"agents.mass": {"uniform": [0.5, 1]}, "agents.quadratic": {"uniform": [-0.1, 0.1]}}


@pytest.fixture(autouse=True)
def _chosen_automatically(monkeypatch):
    monkeypatch.delenv("NEUROCOORD_BACKEND", raising=False)


def pair(**changes):
    return nc.load_scenario("random-formations", PAIR | changes)


def unit_gain(x, v, t):
    return 1.0


def own_plant(f, followers=2, order=1, **changes):
    return nc.Scenario(
        graph=nc.make_graph("path", followers),
        leader=nc.Waypoints([0], 0.0),
        agents=nc.FunctionPlant(f, unit_gain, order=order),
        position=nc.Uniform(-1, 1),
        dimension=2,
        duration=2,
        save_every=0.25,
        **changes,
    )


def gust_and_wall(x, v, t):
    return jnp.where((t >= 0.7) & (t < 0.8), 5.0, 0.0) + jnp.where(x > 0.3, -20 * (x - 0.3), 0.0)


def plain():
    """Some of these runs escape."""
    scenario = pair(**{"agents.quadratic": {"uniform": [-0.5, 0.5]}})
    return scenario, scenario.controller


def sampled():
    return pair(**MILD, hardware={"rate": 50, "noise": 0.01, "delay": 0.04, "packet_loss": 0.2}), nc.NonAdaptive()


def estimator():
    scenario = nc.load_scenario("kernel-consensus", PAIR | {"kernel.samples": 100, "kernel.spacing": 0.5})
    return scenario, scenario.controller


def compact(network):
    return pair(**MILD), nc.Adaptive(network=network)


def switching():
    return own_plant(gust_and_wall, order=2), nc.PD(2.0, 2.0)


def swept(scenario, controller):
    return nc.sweep(scenario, controller, RUNS, KEY, keep_error=True, batch_size=LANES)


def swept_by_vmap(scenario, controller):
    runs = Job(scenario, controller, KEY, keep_error=True).runs
    plan = Plan.make(runs.template, controller, runs.record, attempt=Try.FIRST)
    ends = reference.progress_after(plan, *runs.source(np.arange(RUNS)), 10**6)
    return jax.device_get(jax.jit(jax.vmap(outcome, (None, 0)))(plan, ends))


def assert_close(found, expected):
    """Rounding may change a run's steps, and so its values within the accuracy. The typical run's it does not."""
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    found, expected = (np.nan_to_num(np.reshape(x, (RUNS, -1))) for x in (found, expected))
    sizes = np.max(abs(expected), axis=1)
    gaps = np.max(abs(found - expected), axis=1)[sizes > 0] / sizes[sizes > 0]
    assert gaps.max() < 0.01
    assert np.median(gaps) < 1e-4


def assert_same_runs(result, expected):
    assert set(expected.status) <= {nc.Status.ok, nc.Status.diverged}
    np.testing.assert_array_equal(result.status, expected.status)
    np.testing.assert_array_equal(result.growing, expected.growing)
    assert_close(result.end_time, expected.end_time)
    assert_close(result.error, expected.records)
    for name in ("final_error", "error_integral", "control_energy", "peak_input"):
        assert_close(getattr(result.metrics, name), getattr(expected.metrics, name))


@functools.cache
def plain_by_vmap():
    return swept_by_vmap(*plain())


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("case", [plain, *slow(sampled, estimator, compact, switching)])
@pytest.mark.kernel
def test_each_back_end_sweeps_as_vmap_does(case, monkeypatch, request):
    job = case(request.getfixturevalue("network")) if case is compact else case()
    expected = plain_by_vmap() if case is plain else swept_by_vmap(*job)
    assert (nc.Status.diverged in expected.status) == (case is plain)
    for backend in BACKENDS:
        monkeypatch.setenv("NEUROCOORD_BACKEND", backend)
        result = swept(*job)
        assert result.backend.name == backend
        assert_same_runs(result, expected)


def gradient_job():
    scenario, controller = plain()
    log_gains = {name: jnp.full(RUNS, np.log(controller.gains[name]), float) for name in ("k1", "k2", "mu1", "mu2")}
    plan = gradients.descent_plan(scenario, controller)
    return gradients.BY_LOG_GAINS, plan, log_gains, scenario.sample(KEY, np.arange(RUNS)), nc.Objective()


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("kernel", marks=pytest.mark.kernel), "xla"])
def test_each_back_end_differentiates_as_vmap_does(backend, monkeypatch):
    monkeypatch.setenv("NEUROCOORD_BACKEND", backend)
    (losses, (status, _)), found = gradients.each_gradient(*gradient_job())
    (expected_losses, (expected_status, _)), expected = reference.losses_and_gradients(*gradient_job())
    np.testing.assert_array_equal(status, expected_status)
    assert_close(losses, expected_losses)
    assert_close(*(np.column_stack(jax.tree.leaves(tree)) for tree in (found, expected)))


def assert_fell_back(result, reason):
    summary = nc.summarise(result)
    assert summary["backend"] == "xla"
    assert reason in summary["backend_note"]


@pytest.mark.kernel
def test_the_kernel_is_chosen_unasked():
    summary = nc.summarise(swept(*plain()))
    assert (summary["backend"], summary["backend_note"]) == ("kernel", None)


@pytest.mark.kernel
def test_a_pool_with_fewer_rows_than_lanes_is_not_stepped_a_round_at_a_time(monkeypatch):
    scenario, controller = plain()
    launches, launch = [], Kernel.launch
    batch = Job(scenario, controller, KEY, keep_error=True).runs.batch(Try.FIRST, RUNS, threads=8)
    monkeypatch.setattr(Kernel, "launch", lambda *arguments: launches.append(1) or launch(*arguments))
    batch.run(range(3 * batch.backend.rows))
    assert len(launches) == 3


def test_only_a_few_runs_of_a_small_team_leave_the_gpu(monkeypatch):
    gpu, cpu = types.SimpleNamespace(platform="gpu"), jax.devices("cpu")[0]
    monkeypatch.setattr(placement, "current_device", lambda: gpu)
    small, large = (
        Plan.make(s.template, s.controller) for s in (pair(), pair(graph={"kind": "path", "followers": 40}))
    )
    assert [placement.device_for(small, count, threads=4) for count in (1, 1000, 10_000)] == [cpu, cpu, gpu]
    assert placement.device_for(large, 1) is gpu


def test_a_job_that_leaves_the_default_device_says_so_and_keeps_its_results(monkeypatch):
    monkeypatch.setattr(batching, "current_device", lambda: types.SimpleNamespace(platform="gpu"))
    result = nc.sweep(*plain(), RUNS, KEY, keep_error=True)
    assert "ran on the CPU" in nc.summarise(result)["backend_note"]
    assert_same_runs(result, plain_by_vmap())


def test_scatters_that_drop_updates_have_unique_indices():
    """On a GPU, XLA's repeatable scatter otherwise adds a dropped update to the next run's saved values."""
    crowd = pair(graph={"kind": "path", "followers": ALL_PAIRS_UP_TO + 1}, safety={"radius": 0.01})
    runs = Job(crowd, crowd.controller, KEY, keep_error=True).runs
    plan = Plan.make(runs.template, runs.controller, runs.record)
    text = jax.jit(reference.progress_after).lower(plan, *runs.source(np.arange(2)), 1).as_text()
    scatters = [line for line in text.splitlines() if '"stablehlo.scatter"' in line]
    assert len(scatters) >= 2
    assert all("unique_indices = true" in line for line in scatters)


@pytest.mark.kernel
def test_a_kernel_is_traced_once_wherever_its_inputs_lie(monkeypatch):
    swept(*plain())
    traces, trace, clutter = [], Kernel._trace, []
    monkeypatch.setattr(Kernel, "_trace", lambda *arguments: traces.append(1) or trace(*arguments))
    for _ in range(6):
        clutter += [np.zeros(size, np.uint32) for size in range(1, 300)]
        swept(*plain())
    assert not traces


def test_without_llvm_xla_serves_unless_the_kernel_is_demanded(monkeypatch):
    monkeypatch.setattr(dr, "has_backend", lambda backend: False)
    result = swept(*plain())
    reason = "LLVM" if jax.default_backend() == "cpu" else "Dr.Jit does not run"
    assert_fell_back(result, reason)
    assert_same_runs(result, plain_by_vmap())
    monkeypatch.setenv("NEUROCOORD_BACKEND", "kernel")
    with pytest.raises(nc.InputError, match=f"asks for the kernel, but .*{reason}"):
        swept(*plain())


@pytest.fixture
def untried(monkeypatch):
    """No kernel counts as launched or checked, and what a test finds about one is forgotten."""
    for name in ("_agreed", "_warmed"):
        monkeypatch.setattr(fused, name, weakref.WeakKeyDictionary())


@pytest.mark.kernel
def test_xla_serves_when_drjit_fails(untried, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("see above") from RuntimeError("jit_llvm_compile(): no such target\nand more")

    monkeypatch.setattr(Kernel, "launch", fail)
    result = swept(*plain())
    assert_fell_back(result, "Dr.Jit failed (jit_llvm_compile(): no such target)")
    assert_same_runs(result, plain_by_vmap())


@pytest.fixture
def checked_as_on_a_gpu(untried, monkeypatch):
    needs_check, gpu = fused.needs_check, types.SimpleNamespace(platform="gpu")
    for module in (fused, fused_adjoint):
        monkeypatch.setattr(module, "needs_check", lambda kernel, device: needs_check(kernel, gpu))


def stop_the_kernel_early(monkeypatch, module):
    shared_row = module.shared_row

    def halved(plan):
        return shared_row(eqx.tree_at(lambda plan: plan.limits.duration, plan, plan.limits.duration / 2))

    monkeypatch.setattr(module, "shared_row", halved)


@pytest.mark.kernel
def test_a_kernel_that_agrees_with_vmap_is_trusted(checked_as_on_a_gpu):
    assert swept(*plain()).backend.name == "kernel"
    assert list(fused._agreed.values()) == [True]


@pytest.mark.kernel
def test_a_kernel_that_disagrees_with_vmap_is_never_trusted(checked_as_on_a_gpu, monkeypatch):
    stop_the_kernel_early(monkeypatch, fused)
    for _ in range(2):
        result = swept(*plain())
        assert_fell_back(result, "did not agree with plain vmap")
        assert_same_runs(result, plain_by_vmap())


@pytest.mark.slow
@pytest.mark.kernel
def test_a_kernel_whose_gradients_disagree_with_vmap_is_not_trusted(checked_as_on_a_gpu, monkeypatch):
    stop_the_kernel_early(monkeypatch, fused_adjoint)
    monkeypatch.setenv("NEUROCOORD_BACKEND", "kernel")
    with pytest.raises(nc.InputError, match="did not agree with plain vmap"):
        gradients.each_gradient(*gradient_job())


def quickly_swept(f, followers=2):
    """At fixed steps, which compile soonest."""
    return nc.sweep(own_plant(f, followers, solver=nc.SolverSettings(dt=0.25)), nc.Consensus(), 2, KEY)


@pytest.mark.slow
@pytest.mark.kernel
def test_the_summary_names_an_unknown_primitive():
    result = quickly_swept(lambda x, v, t: -jnp.sort(x))
    assert_fell_back(result, "'sort'")
    assert result.ok.all()


@pytest.mark.slow
def test_the_summary_says_that_a_team_is_too_large():
    result = quickly_swept(lambda x, v, t: -x, followers=17)
    assert_fell_back(result, "up to 16 followers")
    assert result.ok.all()


@pytest.mark.slow
def test_a_users_function_prints_in_a_sweep(capsys):
    def f(x, v, t):
        jax.debug.print("drift at {t:.2f}", t=t)
        return -x

    result = quickly_swept(f)
    jax.effects_barrier()
    assert "drift at 2.00" in capsys.readouterr().out
    assert_fell_back(result, "print")


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("kernel", marks=pytest.mark.kernel), "xla"])
def test_lanes_stay_busy_in_a_stored_sweep_whose_chunks_are_fewer_runs_than_lanes(backend, monkeypatch, tmp_path):
    """A GPU's 65,536 lanes get 64 runs each from a sweep of four million."""
    lanes = 32
    monkeypatch.setenv("NEUROCOORD_BACKEND", backend)
    monkeypatch.setattr("neurocoord_jax.engine.batching.cores", lambda: 1)
    monkeypatch.setattr(fused, "default_lanes", lambda device, threads: lanes)
    scenario = pair(**MILD, duration=40)
    stored = nc.sweep_to(tmp_path, scenario, scenario.controller, 64 * lanes, KEY, chunk_size=16, batch_size=lanes)
    assert 0.9 <= stored.load().steps.sum() / stored.costs.lane_steps <= 1
