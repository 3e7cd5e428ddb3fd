"""The measurements behind `device.py`, which runs each in a process of its own, on one back end.

python benchmarks/device_cells.py NAME
"""

import dataclasses
import hashlib
import sys
import tempfile

import jax
import numpy as np
from common import HIGH_GAINS, KEY, gradient_job, network, seconds

import neurocoord_jax as nc
from neurocoord_jax.engine.workers import cores

_ONCE_IS_ENOUGH = 15
"""Seconds. A longer measurement is not repeated."""


def sized(on_a_gpu, on_a_cpu):
    return on_a_cpu if jax.default_backend() == "cpu" else on_a_gpu


def law(name, gains=HIGH_GAINS, scenario="stabilization"):
    return nc.Adaptive(**gains, network=None if name == "none" else network(scenario, name))


def _report(title, result, costs):
    counts = ", ".join(f"{number:,} {status}" for status, number in result.counts.items() if number)
    print(
        f"{title}: {len(result) / costs.run_seconds:,.0f} instances a second, {len(result):,} in "
        f"{costs.run_seconds:.3f} s after {costs.compile_seconds:.1f} s of compiling; "
        f"{result.steps.sum() / costs.lane_steps:.0%} busy lanes, {result.steps.mean():.0f} steps a run; {counts}"
    )


def _throughput(title, controller, count):
    scenario = nc.load_scenario("stabilization")
    result = nc.sweep(scenario, controller, count, KEY)
    if result.run_seconds < _ONCE_IS_ENOUGH:
        again = nc.sweep(scenario, controller, count, KEY)
        result = dataclasses.replace(result, run_seconds=min(result.run_seconds, again.run_seconds))
    _report(title, result, result.costs)


def none():
    """A large sweep without a network."""
    _throughput("high gains", law("none"), sized(2**21, 1024))


def paper_gains():
    """The same under the paper's gains, where most runs escape."""
    _throughput("the paper's gains", law("none", {}), sized(2**20, 1024))


def latency():
    """A sweep of 1,000 instances, warm: where it goes by itself, and kept on the default device by a batch size."""
    job, results = (nc.load_scenario("stabilization"), law("none"), 1000, KEY), []
    for size in (None, 1024):
        whole = seconds(lambda size=size: results.append(nc.sweep(*job, batch_size=size)), sized(10, 2))
        solving, note = min(result.run_seconds for result in results), results[-1].backend.note
        print(f"1,000 instances: {1e3 * solving:.1f} ms to solve, {1e3 * whole:.1f} ms for the whole call ({note})")
        results.clear()


def compact():
    """A large sweep with the compact network."""
    _throughput("the compact network", law("compact"), sized(2**20, 512))


def paper():
    """A large sweep with the paper's network."""
    _throughput("the paper's network", law("paper"), sized(2**15, 16))


def gradient():
    """Value and gradient as in a step of tuning: of 256 runs, which go to the CPU, and of 4,096, which do not."""
    scenario = nc.load_scenario("random-formations")
    for count in (256, 4096):
        job = gradient_job(scenario, law("none"), count)
        first = seconds(job)
        print(f"{count:,} runs: {1e3 * seconds(job, sized(10, 2)):.1f} ms, and {first:.1f} s the first time")


def _stored(title, client=None):
    with tempfile.TemporaryDirectory() as folder:
        scenario = nc.load_scenario("stabilization")
        stored = nc.sweep_to(folder, scenario, law("none"), sized(2**22, 2048), KEY, client=client)
        _report(title, stored.load(), stored.costs)


def stored():
    """Busy lanes in a sweep to a folder."""
    _stored("to a folder")


def dask():
    """Busy lanes in a sweep to a folder, on one Dask worker."""
    from dask import distributed

    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=cores(), **private) as local,
        distributed.Client(local) as client,
    ):
        _stored("through Dask", client)


def _team(followers, duration):
    changes = {
        "graph": {"kind": "grid", "followers": followers, "pin_every": 10, "sparse": True},
        "agents.quadratic": {"uniform": [-0.2, 0.2]},
        "controller.k2": 2,
        "duration": duration,
    }
    scenario = nc.load_scenario("random-formations", changes)
    return scenario.sample(KEY), scenario.controller


def team():
    """One run of 10,000 followers for 40 s."""
    followers, runs = sized(10_000, 100), []
    job = _team(followers, 40)
    for call in ("first", "second"):
        taken = seconds(lambda: runs.append(jax.block_until_ready(nc.simulate(*job))))
        ending = f"{nc.Status(int(runs[-1].status)).name} after {runs[-1].steps} steps"
        print(f"{followers:,} followers, {call} call: {taken:.2f} s, {ending}")


def _print_digest(title, tree):
    contents = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    print(f"{title}: {hashlib.sha256(contents).hexdigest()[:16]}")


def _swept(name, count):
    result = nc.sweep(nc.load_scenario("stabilization"), law(name, {}), count, KEY, keep_error=True)
    _print_digest(f"sweep, network {name}", (result.status, result.end_time, result.metrics, result.error))


def sweep_digests():
    """There are more runs than lanes, so lanes race for them."""
    _swept("none", sized(2**17, 300))
    _swept("compact", sized(2**17, 300))


def gradient_digests():
    _print_digest("gradient", gradient_job(nc.load_scenario("random-formations"), law("none"), sized(1024, 16))())


def xla_digests():
    """What has large products or scattered sums, and never runs in the kernel."""
    _swept("paper", sized(1024, 8))
    _print_digest("a sparse team", nc.simulate(*_team(sized(1000, 40), 2)))
    recipe = dataclasses.replace(nc.RECIPES["compact"], runs=2000, validation_runs=200, epochs=2)
    _print_digest("training", nc.train(nc.load_scenario("random-formations"), KEY, network=recipe))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
