"""How well `rare` does: against a closed form, and against plain runs of a tuned `random-formations`.

python benchmarks/rare.py coverage [REPEATS] [EXPONENT ...]
python benchmarks/rare.py formula [REPEATS] [EXPONENT ...]
python benchmarks/rare.py plain [RUNS] [REPEATS]
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import OUT
from scipy import stats

import neurocoord_jax as nc
from neurocoord_jax.analysis.rare import _descents, _estimate
from neurocoord_jax.analysis.subsets import Population
from neurocoord_jax.analysis.ways import Ways

GOAL = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=600)}, bounded=0.9999)
"""What the gains are tuned for."""


def drift(position, velocity, t, pushes):
    return jnp.sum(pushes, keepdims=True) / 3


def gain(position, velocity, t, pushes):
    return 1.0


def closed_form(probability):
    """`ẋ = z - x` for a standard normal z, a sum of nine draws. It ends at `(1 - 1/e) z`, and fails to either side."""
    return nc.Scenario(
        graph=nc.make_graph("path", 1),
        leader=nc.Waypoints([0.0], [[0.0]]),
        agents=nc.FunctionPlant(drift, gain, order=1, shapes={"pushes": (9,)}, pushes=nc.Normal(0, 1)),
        position=0.0,
        dimension=1,
        duration=1.0,
        success={"final_error": nc.Limit(at_most=(1 - np.exp(-1)) * stats.norm.isf(probability / 2))},
    )


def solved(truth, seed):
    return nc.rare(closed_form(truth), nc.Consensus(1.0), jax.random.key(seed), failures=0)


def by_formula(truth, seed):
    """The same estimator on the same problem, with the closed form in place of the solver, which is far cheaper."""
    ways = Ways({"final_error": nc.Limit(at_most=1.0)})

    def evaluate(scores):
        error = abs(scores.sum(axis=1, dtype=float)) / 3
        causes = np.zeros((len(scores), len(ways.causes)), bool)
        causes[:, 0] = error > stats.norm.isf(truth / 2)
        return Population(scores, np.column_stack([error] * 5), causes)

    pilot, main = _descents(evaluate, np.zeros(9, bool), ways, None, np.random.default_rng(seed))
    return _estimate(main, ways.causes, pilot.runs + main.runs)


def coverage(estimator, repeats=100, *exponents):
    for truth in 10.0 ** -np.array(exponents or (4, 7)):
        results = [estimator(truth, seed) for seed in range(repeats)]
        ratios = np.array([result.failure_probability for result in results]) / truth
        covered = sum(low <= truth <= high for low, high in (result.failure_interval for result in results))
        print(
            f"{truth:.0e}: covered {covered} of {repeats}; estimate / truth {ratios.min():.2f} to {ratios.max():.2f}, "
            f"mean {ratios.mean():.3f}; at most {max(result.runs for result in results):,} runs",
            flush=True,
        )


def plain(runs=10_000_000, repeats=3):
    """The plain runs are stored, so a later call resumes them."""
    # Without limits, only a run that is not bounded counts as a failure.
    scenario = nc.load_scenario("random-formations", {"success": {}})
    tuning = nc.tune(scenario, scenario.controller, jax.random.key(100), goal=GOAL)
    scenario = scenario.replace(controller=tuning.controller)
    print(f"Tuned: {tuning.summary()['gains']}, converged {tuning.converged}", flush=True)
    for seed in range(101, 101 + repeats):
        started = time.perf_counter()
        result = nc.rare(scenario, scenario.controller, jax.random.key(seed), failures=0)
        print(f"rare, in {time.perf_counter() - started:.0f} s: {result}", flush=True)
    summary = nc.sweep_to(OUT / "rare-plain", scenario, scenario.controller, runs, jax.random.key(0)).summary()
    counts = {name: summary[name] for name in ("diverged", "growing", "unresolved")}
    low, high = (1 - end for end in reversed(summary["success_interval"]))
    print(f"{runs:,} plain runs: {1 - summary['success_share']:.3g} ({low:.3g} to {high:.3g}), {counts}")


if __name__ == "__main__":
    modes = {"coverage": partial(coverage, solved), "formula": partial(coverage, by_formula), "plain": plain}
    if len(sys.argv) < 2 or sys.argv[1] not in modes:
        sys.exit(__doc__)
    modes[sys.argv[1]](*map(int, sys.argv[2:]))
