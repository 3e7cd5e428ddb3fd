"""Each feature through the Python API, warm, in a process of its own so that its peak memory shows.

python benchmarks/features.py [NAME ...]
"""

import functools
import os
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from common import HIGH_GAINS, KEY, accuracy, gradient_job, matrix_rate, network, process, seconds, with_solver

import neurocoord_jax as nc

_PAPER_OPERATIONS = 2 * 5 * (36 * 512 + 3 * 512**2 + 512 * 3)


def _rate(scenario, controller, n):
    return n / min(nc.sweep(scenario, controller, n, KEY).run_seconds for _ in range(3))


def sweeps():
    scenario = nc.load_scenario("stabilization")
    for name, count in {"none": 50_000, "compact": 20_000, "paper": 4096}.items():
        law = nc.Adaptive(**HIGH_GAINS, network=None if name == "none" else network("stabilization", name))
        result = nc.sweep(scenario, law, count, KEY)
        useful = result.steps.sum() / result.lane_steps
        print(f"network {name}: {count / result.run_seconds:,.0f} instances a second, {useful:.0%} useful lane-steps")
    # A stride evaluates the network once.
    share = _PAPER_OPERATIONS * result.lane_steps / result.run_seconds / matrix_rate()
    print(f"over that last sweep's whole time, matrix products ran at {share:.0%} of the machine's rate")


def products():
    """At fixed steps there are no strides, so nearly all the time goes to the same matrix products."""
    scenario = nc.load_scenario("stabilization", {"duration": 0.5, "solver.dt": 0.004})
    result = nc.sweep(scenario, nc.Adaptive(**HIGH_GAINS, network=network("stabilization", "paper")), 512, KEY)
    share = 2 * _PAPER_OPERATIONS * result.lane_steps / result.run_seconds / matrix_rate()
    print(f"the paper network's products run at {share:.0%} of the machine's rate")


def _gradient_cost(scenario, controller, count, repeats):
    """Against a sweep at the same tolerance, on the same back end if it serves both."""
    from neurocoord_jax.engine.limits import USUAL_RTOL

    both = seconds(gradient_job(scenario, controller, count), repeats)
    alone = count / _rate(with_solver(scenario, rtol=USUAL_RTOL), controller, count)
    return f"value and gradient of {count} instances take {1e3 * both:,.0f} ms, or {both / alone:.1f} sweeps of them"


def gradient():
    scenario = nc.load_scenario("random-formations")
    for name, learned in {"no network": None, "compact network": network("random-formations", "compact")}.items():
        print(f"{name}: {_gradient_cost(scenario, nc.Adaptive(**HIGH_GAINS, network=learned), 256, 20)}")


def plain_gradient():
    scenario = nc.load_scenario("random-formations")
    for name, learned in {"no network": None, "compact network": network("random-formations", "compact")}.items():
        for count in (1, 64):
            instances, law = (
                scenario.sample(KEY, np.arange(count) if count > 1 else 0),
                nc.Adaptive(**HIGH_GAINS, network=learned),
            )

            def loss(k2, instances, law=law, count=count):
                simulate = jax.vmap(nc.simulate, (0, None)) if count > 1 else nc.simulate
                return jnp.sum(simulate(instances, law.replace(k2=k2)).metrics.error_integral)

            both, alone = (
                seconds(functools.partial(jax.jit(f), 20.0, instances), 10) for f in (jax.value_and_grad(loss), loss)
            )
            print(f"{name}, {count} under plain JAX: {1e3 * both:.0f} ms, {both / alone:.1f} forward runs", flush=True)


def gradient_paper():
    print(
        _gradient_cost(
            nc.load_scenario("stabilization"),
            nc.Adaptive(**HIGH_GAINS, network=network("stabilization", "paper")),
            256,
            3,
        )
    )


def training():
    times = []
    nc.train(
        nc.load_scenario("stabilization"),
        KEY,
        network="paper",
        epochs=3,
        on_epoch=lambda _: times.append(time.perf_counter()),
    )
    operations = _PAPER_OPERATIONS * (3 * 195 * 256 + 10_000)
    print(
        "the paper's networks train at "
        f"{operations / min(np.diff(times)) / matrix_rate():.0%} of the machine's matrix rate"
    )


def kernel_fit():
    grid, rng = nc.Grid([-1, -2], [4, 3], 5 / 199), np.random.default_rng(0)
    data = [(rng.uniform(grid.low, grid.high, (1_000_000, 2)), rng.normal(size=(1_000_000, 2))) for _ in range(4)]
    for h in (0.1, 0.7):
        taken = seconds(lambda h=h: nc.KernelCompensation(grid, h).fit(data))
        print(f"four agents, a million samples each, grid {grid.shape}, bandwidth {h}: {taken:.1f} s with compilation")


def _kernel_peer(job):
    from scipy.integrate import solve_ivp
    from scipy.spatial.distance import cdist

    x, y, start, points, matrix, times, rtol = job
    weights = np.array([cdist(points, samples, "sqeuclidean") <= 0.49 for samples in x], float)
    tables, agents = (weights @ y / np.maximum(weights.sum(2, keepdims=True), 1)).reshape(4, 26, 21, 2), np.arange(4)

    def rate(t, state):
        leader, x = state[:2], state[2:].reshape(4, 2)
        i, j = np.clip(np.rint((x + [1, 2]) / 0.2), 0, [25, 20]).astype(int).T  # noqa: RUF005
        change = (
            x[:, :1] * np.column_stack([1.5 * np.sin(x[:, 1]), np.cos(x[:, 1])])
            - 20 * matrix @ (x - leader)
            - tables[agents, i, j]
        )
        return np.append([np.sin(0.01 * np.pi + leader[1]), np.cos(0.01 * np.pi + leader[0])], change)

    states = solve_ivp(rate, (0, 20), np.append([0, 0], start), "RK23", times, rtol=rtol, atol=rtol).y.T
    return np.linalg.norm(states[:, 2:].reshape(-1, 4, 2) - states[:, None, :2], axis=(1, 2))


def kernel_sweep():
    from neurocoord_jax.engine.workers import cores

    scenario = nc.load_scenario("kernel-consensus")
    compensation, count = scenario.controller.network, 8
    with jax.enable_x64(True):
        # The estimate jumps from cell to cell, so one tight solve costs far less than two that agree as closely.
        truth = nc.sweep(with_solver(scenario, rtol=1e-5), scenario.controller, count, KEY, keep_error=True)
    instances = [scenario.sample(KEY, k) for k in range(count)]
    shared = (compensation.grid.points.reshape(-1, 2), np.asarray(instances[0].graph.matrix, float), truth.t)
    data = [[np.asarray(a, float) for a in (*compensation.measure(each), each.position)] for each in instances]
    for rtol in (1e-4, 3e-5, 1e-5, 3e-6):
        started = time.perf_counter()
        error = np.array([_kernel_peer((*own, *shared, rtol)) for own in data])
        # The peer is credited with perfect scaling over the cores.
        theirs, median = (
            (time.perf_counter() - started) / count / cores(),
            accuracy(np.ones(count, bool), error, truth)[0],
        )
        if median <= 0.005:
            break
    print(f"NumPy and SciPy (RK23, tolerance {rtol}): {1e3 * theirs:.0f} ms an instance, error {median:.2%}")
    for setting, variant in {"default": scenario, "one solve at rtol 0.003": with_solver(scenario, rtol=3e-3)}.items():
        result = nc.sweep(variant, scenario.controller, 2048, KEY, keep_error=True)
        median = accuracy(result.ok[:count], result.error[:count], truth)[0]
        print(f"ours ({setting}): {theirs * 2048 / result.run_seconds:.0f} times as fast, error {median:.2%}")


def own_plant():
    def f(x, v, t, mass, amplitude, frequency, phase, quadratic):
        y = jnp.array([v[0] ** 2, v[1] ** 2, v[2] ** 2, v[0] * v[1], v[0] * v[2], v[1] * v[2]])
        return (jnp.array([0, 0, 1.0]) + amplitude * jnp.sin(frequency * t + phase) + quadratic @ y) / mass

    scenario, law = nc.load_scenario("stabilization"), nc.Adaptive(**HIGH_GAINS)
    copy = nc.FunctionPlant(
        f, lambda x, v, t, mass, **_: 1 / mass, shapes=scenario.agents.shapes(3), **scenario.agents.parameters
    )
    ours, theirs = (_rate(each, law, 20_000) for each in (scenario, scenario.replace(agents=copy)))
    print(
        f"a user's copy of the aerial plant sweeps at {theirs / ours:.2f} "
        f"times the built-in's {ours:,.0f} instances a second"
    )


def _speed(now):
    return jnp.linalg.norm(now.velocity, axis=1)


def own_metric():
    scenario, law = nc.load_scenario("stabilization"), nc.Adaptive(**HIGH_GAINS)
    for reduce in ("largest", "integral"):
        measured = scenario.replace(metrics={"speed": nc.Metric(_speed, reduce, after=10)})
        ratios = [_rate(scenario, law, 8192) / _rate(measured, law, 8192) for _ in range(3)]
        print(f"a metric of one's own ({reduce}) takes {np.median(ratios):.3f} times the time")


def storing():
    scenario, law, plain, stored = nc.load_scenario("stabilization"), nc.Adaptive(**HIGH_GAINS), [], []
    for _ in range(2):
        plain.append(nc.sweep(scenario, law, 50_000, KEY).run_seconds)
        with tempfile.TemporaryDirectory() as folder:
            sweep = nc.sweep_to(folder, scenario, law, 50_000, KEY)
            stored.append(sweep.costs.run_seconds)
            busy = sweep.load().steps.sum() / sweep.costs.lane_steps
    print(f"storing adds {min(stored) / min(plain) - 1:.1%} to a sweep's time, and {busy:.0%} of lanes are busy")


def _pin(core):
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


def cluster():
    from dask import distributed

    scenario, law, rates = nc.load_scenario("stabilization"), nc.Adaptive(**HIGH_GAINS), []
    for workers in (1, 2):
        with (
            distributed.LocalCluster(
                n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
            ) as local,
            distributed.Client(local) as client,
        ):
            for address, core in zip(client.nthreads(), sorted(os.sched_getaffinity(0)), strict=False):
                client.run(_pin, core, workers=[address])
            count = 32_768 * workers
            sweeps = [nc.sweep(scenario, law, count, KEY, client=client) for _ in range(2)]
            rates.append(count / min(each.run_seconds for each in sweeps))
    busy = sweeps[-1].steps.sum() / sweeps[-1].lane_steps
    print(
        f"two Dask workers on one core each reach {rates[1] / rates[0]:.2f} times one, and {busy:.0%} of lanes are busy"
    )


FEATURES = [
    sweeps,
    products,
    gradient,
    plain_gradient,
    gradient_paper,
    training,
    kernel_fit,
    kernel_sweep,
    own_plant,
    own_metric,
    storing,
    cluster,
]

if __name__ == "__main__":
    known = {feature.__name__: feature for feature in FEATURES}
    if sys.argv[1:2] == ["--here"]:
        known[sys.argv[2]]()
    else:
        for name in sys.argv[1:] or known:
            taken, memory, status = process([sys.executable, __file__, "--here", name])
            print(f"  [{name}: {taken:.0f} s in all, {memory:.2f} GB, exit {status}]", flush=True)
