"""The objective reached for a given time by gradient descent, random search and CMA-ES.

All start from the paper's gains with the compact network, and are scored on the same unseen instances. The two
searches use our batched sweep, on 128 fresh instances for each generation. Like the descent, they solve each run once,
unchecked. Compilation is not counted.
"""

import sys
import time

import cma
import jax
import numpy as np
from common import KEY, OUT, network

import neurocoord_jax as nc
from neurocoord_jax.analysis.plots import style

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 15
NAMES = ("k1", "k2", "mu1", "mu2")
SCENARIO = nc.load_scenario("random-formations", {"solver.rtol": 3e-3, "solver.max_steps": 1200, "solver.escape": 1e3})
START, OBJECTIVE = nc.Adaptive(network=network("random-formations", "compact")), nc.Objective()
MOMENTS = SECONDS * np.array([0.3, 1])


def law(point):
    return START.replace(**dict(zip(NAMES, np.exp(np.clip(point, -9, 9)).reshape(4, -1).squeeze(), strict=True)))


def scores(points, generation):
    return OBJECTIVE.scores(nc.sweep_variants([(SCENARIO, law(x)) for x in points], 128, jax.random.key(generation)))


def search(start, method):
    """The best point so far at each moment."""
    strategy, rng, best, found = (
        cma.CMAEvolutionStrategy(start, 1.5, {"seed": 1, "verbose": -9}),
        np.random.default_rng(1),
        start,
        [],
    )
    scores([start] * strategy.popsize, 0)
    started = time.perf_counter()
    for generation in range(1, 10**6):
        if method == "CMA-ES":
            points = strategy.ask()
            strategy.tell(points, scores(points, generation))
            best = strategy.result.xfavorite
        else:
            points = [best, *start + rng.uniform(-2, 5, (strategy.popsize - 1, len(start)))]
            best = points[np.argmin(scores(points, generation))]
        found += [law(best)] * int(np.sum(time.perf_counter() - started >= MOMENTS[len(found) :]))
        if len(found) == len(MOMENTS):
            return found


def descend(per_agent):
    ticks = []
    nc.tune(
        SCENARIO, START, KEY, per_agent=per_agent, steps=6, n=256, progress=lambda _: ticks.append(time.perf_counter())
    )
    found = []
    for moment in MOMENTS:
        steps = max(1, int(moment / np.median(np.diff(ticks))))
        history = nc.tune(SCENARIO, START, KEY, per_agent=per_agent, steps=steps, n=256).history
        found.append(START.replace(**{name: history[name][-1] for name in NAMES}))
    return found


axes = style.panels(None, 1, 2)
for ax, copies in zip(axes, (1, 5), strict=True):
    start = np.repeat(np.log([START.gains[name] for name in NAMES]), copies)
    methods = {"gradient": descend(copies > 1), **{name: search(start, name) for name in ("CMA-ES", "random search")}}
    unseen = nc.load_scenario("random-formations")
    sweeps = nc.sweep_variants(
        [(unseen, each) for laws in methods.values() for each in laws], 4000, jax.random.key(10**7)
    )
    reached = np.reshape(OBJECTIVE.scores(sweeps), (len(methods), -1))
    for k, (name, row) in enumerate(zip(methods, reached, strict=True)):
        print(
            f"{4 * copies:2} gains, {name:14}",
            "  ".join(f"{t:4.0f} s: {score:6.2f}" for t, score in zip(MOMENTS, row, strict=True)),
            flush=True,
        )
        ax.plot(MOMENTS, row, marker=style.MARKERS[k], label=name, **style.line(k))
    style.label(ax, "Seconds", "Objective on unseen instances", log=True).set_title(f"{4 * copies} gains")
    ax.legend()
nc.save_figure(axes, OUT / "tuning", overwrite=True)
