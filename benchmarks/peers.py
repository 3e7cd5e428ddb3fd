"""Time against error for us and the peers, on the same unseen instances.

    python benchmarks/peers.py [WORKLOAD ...] [-n OURS] [--shared N] [--stock] [--unchecked]

A solver qualifies with a median error of at most 0.5% and the reference's verdict on at least 99% of instances.
Both are judged on the first instances, which all solvers share. We go on to run many more.
"""

import argparse
import functools
import heapq
import itertools
import json
from typing import NamedTuple

MOST_ERROR, FEWEST_VERDICTS = 0.005, 0.99
ESCAPE = 1e6
"""The speed at which a peer's run counts as an escape, unless the scenario sets one."""
# A probe is rough, so a near miss in its error or its time gets its chance.
NEAR_MISS = 1.25
COMPILED = ("CVODE", "numbalsoda", "LSODA")
LAYERS = (4e-3, 2e-3, 1.4e-3, 1e-3, 7e-4, 4e-4, 2.8e-4, 2e-4, 1.4e-4, 1e-4, 5e-5)


def ladders(thickest, *tolerances):
    """For each pair of `rtol` and `atol`, the boundary layers from `thickest` down."""
    return [[(*pair, layer) for layer in LAYERS if layer <= thickest] for pair in tolerances]


_TIGHT = ladders(2.8e-4, (1e-4, 3e-5), (1e-4, 1e-5), (3e-5, 3e-6))
_LOOSE = ladders(2e-3, (1e-3, 1e-4), (1e-4, 1e-4), (1e-4, 3e-5), (3e-5, 1e-5))
_WIDE = ladders(4e-3, (1e-2, 1e-3), (1e-3, 1e-4), (1e-4, 1e-5), (1e-5, 1e-6))
_NO_LAYER = [[(rtol, rtol / 10, 0.0) for rtol in (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5)]]


class Workload(NamedTuple):
    scenario: str
    network: str | None
    ladders: list
    """The compiled peers' settings. Each ladder grows more accurate."""
    policy: str = "adaptive"
    high_gains: bool = False
    ours: int = 20_000
    shared: int = 256
    probe: int = 64
    """How many instances a compiled peer tries a setting on."""
    by_escape: bool = False
    """Nearly no run stays bounded, so the error is that of the time of escape."""


# Escapes are cheap, and only the bounded runs have an error.
_MOSTLY_ESCAPES = {"shared": 2048, "probe": 1024}
WORKLOADS = {
    "paper": Workload("stabilization", "paper", _TIGHT, high_gains=True, ours=1024, shared=64, probe=16),
    "compact": Workload("stabilization", "compact", _TIGHT, high_gains=True),
    "none": Workload("stabilization", None, _TIGHT, high_gains=True),
    "none-paper-gains": Workload("stabilization", None, _WIDE, **_MOSTLY_ESCAPES),
    # Under high gains, no stock solver finishes the arm.
    "arm": Workload("arm", None, [], ours=4096, shared=64),
    "compare-adaptive": Workload("random-formations", "compact", _LOOSE),
    "compare-no-nn": Workload("random-formations", None, _WIDE, "no-nn", **_MOSTLY_ESCAPES),
    "compare-non-adaptive": Workload(
        "random-formations", "compact", _NO_LAYER, "non-adaptive", by_escape=True, **_MOSTLY_ESCAPES
    ),
    "compare-growth-aware": Workload("random-formations", "compact", _LOOSE, "growth-aware"),
}
# Euler's step or the relative tolerance, the absolute tolerance, the boundary layer, and the most steps. Each ladder
# ends where the solver qualifies, or is already far slower than a peer that does.
_KVAERNO = [(1e-3, 1e-4, 1e-3, 10_000), (1e-3, 1e-5, 2e-4, 10_000), (1e-4, 1e-6, 1.4e-4, 10_000)]
STOCK = {
    "paper": {"Euler": [(1e-3, 0, 1e-3, 60_000)], "Tsit5": [(1e-2, 1e-3, 1e-2, 10_000)], "Kvaerno3": _KVAERNO[1:2]},
    "arm": {
        "Euler": [(2e-4, 0, 1e-3, 600_000), (1e-4, 0, 3e-4, 600_000)],
        "Tsit5": [(1e-3, 1e-5, 1e-3, 600_000)],
        "Kvaerno3": [_KVAERNO[0], (1e-3, 1e-4, 7e-4, 10_000), *_KVAERNO[1:]],
    },
    "other": {
        "Euler": [(1e-3, 0, 1e-3, 60_000), (1e-4, 0, 1e-3, 600_000)],
        "Tsit5": [(1e-2, 1e-3, 1e-2, 100_000)],
        "Kvaerno3": _KVAERNO,
    },
}


def set_up(workload):
    """The scenario and the controller."""
    from common import HIGH_GAINS, arms, network

    import neurocoord_jax as nc

    scenario = arms() if workload.scenario == "arm" else nc.load_scenario(workload.scenario)
    learned = workload.network and network(workload.scenario, workload.network)
    law = nc.Adaptive(**(HIGH_GAINS if workload.high_gains else {}))
    return scenario, nc.paper_policies(law, learned)[workload.policy]


class Trials:
    """One workload's measurements, each judged against `truth` on the instances that they share."""

    def __init__(self, truth, by_escape):
        self.truth, self.by_escape, self.points = truth, by_escape, []

    def note(self, solver, setting, error, end_time, seconds, remark=""):
        import numpy as np
        from common import accuracy

        count, shared = len(error), min(len(error), len(self.truth))
        ok = np.isfinite(error[:shared]).all(1)
        median, verdicts = accuracy(ok, error[:shared], self.truth)
        if self.by_escape:
            median = float(np.median(abs(end_time[:shared] / self.truth.end_time[:shared] - 1)))
        qualifies = median <= MOST_ERROR and verdicts >= FEWEST_VERDICTS and shared == len(self.truth)
        point = {"solver": solver, "setting": setting, "instances": count, "ms": 1e3 * seconds / count}
        self.points.append({**point, "error": median, "verdicts": verdicts, "qualifies": qualifies})
        print(
            f"  {solver:11}{setting!s:32}{count:6} runs {point['ms']:9.3f} ms each  "
            f"error {median:7.3%}  verdicts {verdicts:6.1%} {'qualifies' * qualifies:9} {remark}".rstrip(),
            flush=True,
        )
        return self.points[-1]

    def fastest(self, ours):
        """Our fastest point that qualifies, or the peers'. `None` if there is none."""
        points = [p for p in self.points if p["qualifies"] and (p["solver"] == "ours") == ours]
        return min(points, key=lambda p: p["ms"], default=None)

    def climb(self, solvers, ladders, few, margin):
        """Always go on with the quickest ladder, until each qualifies or takes `margin` times the fastest peer's time.

        A setting is tried on a `few` instances, and on all if it is accurate there.
        """
        queue, order = [], itertools.count()

        def probe(solver, rungs):
            if rungs:
                point = self.note(solver, rungs[0], *solvers[solver](min(few, len(self.truth)), *rungs[0]))
                heapq.heappush(queue, (point["ms"], next(order), point, rungs))

        for solver, ladder in itertools.product(solvers, ladders):
            probe(solver, ladder)
        while queue:
            ms, _, point, rungs = heapq.heappop(queue)
            solver, best = point["solver"], self.fastest(ours=False)
            if best and ms > margin * best["ms"]:
                break
            if point["error"] <= NEAR_MISS * MOST_ERROR and point["instances"] < len(self.truth):
                point = self.note(solver, rungs[0], *solvers[solver](len(self.truth), *rungs[0]))
            if not point["qualifies"]:
                probe(solver, rungs[1:])

    def conclusion(self):
        default, peer, ours = self.points[0], self.fastest(ours=False), self.fastest(ours=True)
        if peer is None:
            return f"no peer qualifies, and at default settings we {'do' if default['qualifies'] else 'do not'}"
        against = f"{peer['solver']} {peer['setting']}, the fastest peer that qualifies, at {peer['ms']:.3g} ms each"
        best = ""
        if ours not in (None, default):
            best = f"; {peer['ms'] / ours['ms']:.1f} times at our fastest setting that qualifies"
        if not default["qualifies"]:
            return f"at default settings we do not qualify against {against}{best}"
        return f"at default settings {peer['ms'] / default['ms']:.1f} times as fast as {against}{best}"


def counts(result):
    return ", ".join(f"{number} {status}" for status, number in result.counts.items() if number)


def try_ours(trials, scenario, controller, count, unchecked):
    """The default settings come first. The `unchecked` ones solve each run only once."""
    from common import KEY, with_solver

    import neurocoord_jax as nc

    looser = {f"unchecked, rtol {rtol}": with_solver(scenario, rtol=rtol) for rtol in (3e-3, 3e-2) if unchecked}
    for setting, variant in {"default": scenario, **looser}.items():
        result, again = (nc.sweep(variant, controller, count, KEY, keep_error=True) for _ in range(2))
        seconds = min(result.run_seconds, again.run_seconds)
        work = f"{result.backend.name}, compile {result.compile_seconds:.1f} s, {result.steps.mean():.0f} steps"
        trials.note("ours", setting, result.error, result.end_time, seconds, f"{work}, {counts(result)}")


def try_compiled(trials, scenario, controller, workload):
    import jax
    import numpy as np
    from common import KEY
    from compiled_peer import Workers
    from cvode_peer import cvode
    from lsoda_peer import numba_lsoda, scipy_lsoda

    solvers = dict(zip(COMPILED, (cvode, numba_lsoda, scipy_lsoda), strict=True))
    instances = jax.tree.map(lambda x: np.asarray(x, np.float64), scenario.sample(KEY, np.arange(workload.shared)))
    workers = Workers(solvers.values(), instances, controller, scenario.solver.escape or ESCAPE)
    with workers.pool:
        runs = {name: functools.partial(workers.run, solver) for name, solver in solvers.items()}
        trials.climb(runs, workload.ladders, workload.probe, NEAR_MISS)


def try_stock(trials, scenario, controller, ladders):
    from stock_peer import stock

    for solver, ladder in ladders.items():
        run = functools.partial(stock, solver, scenario, controller)
        # A larger batch can be much quicker for each instance.
        trials.climb({solver: run}, [ladder], few=16 if solver == "Kvaerno3" else 32, margin=4)


def measure(name, workload, all_stock, unchecked):
    import jax
    from common import KEY

    import neurocoord_jax as nc
    from neurocoord_jax.analysis.audit import tightened

    scenario, controller = set_up(workload)
    with jax.enable_x64(True):
        truth = nc.sweep(tightened(scenario), controller, workload.shared, KEY, keep_error=True)
    print(f"\n{name}: the reference has {counts(truth)}, in {truth.run_seconds:.1f} s", flush=True)
    trials, stock = Trials(truth, workload.by_escape), STOCK.get(name, STOCK["other"])
    try_ours(trials, scenario, controller, max(workload.ours, workload.shared), unchecked)
    if workload.ladders:
        try_compiled(trials, scenario, controller, workload)
    if all_stock or not workload.ladders:
        try_stock(trials, scenario, controller, stock if all_stock else {"Kvaerno3": stock["Kvaerno3"]})
    print(f"  => {trials.conclusion()}", flush=True)
    return trials.points


def draw(results, path):
    """Filled marks qualify on all instances."""
    import neurocoord_jax as nc
    from neurocoord_jax.analysis.plots import style

    columns = min(len(results), 3)
    axes = style.panels(None, -(-len(results) // columns), columns, squeeze=False).ravel()
    for ax in axes[len(results) :]:
        ax.set_visible(False)
    for ax, (name, points) in zip(axes, results.items(), strict=False):
        for k, solver in enumerate(("ours", *COMPILED, "Euler", "Tsit5", "Kvaerno3")):
            for filled in (True, False):
                chosen = [p for p in points if p["solver"] == solver and p["qualifies"] == filled]
                look = {"fillstyle": "full" if filled else "none", "label": solver if filled else None}
                errors, times = [100 * p["error"] for p in chosen], [p["ms"] for p in chosen]
                ax.plot(errors, times, (style.MARKERS + "X")[k], color=style.colour(k), **look)
        ax.axvline(100 * MOST_ERROR, color="0.6", zorder=0)
        ax.tick_params(axis="x", which="minor", labelbottom=False)
        style.label(ax, "Median error (%)", "Milliseconds an instance", log=True).set(xscale="log", title=name)
    axes[columns - 1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    nc.save_figure(axes, path, overwrite=True)


def main():
    from common import OUT

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("-n", dest="ours", type=int, help="how many instances we run")
    parser.add_argument("--shared", type=int, help="how many all solvers run; a multiple of the cores for --stock")
    parser.add_argument("--stock", action="store_true", help="also try every stock diffrax solver, which takes minutes")
    parser.add_argument("--unchecked", action="store_true", help="also try us with one solve at a given tolerance")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    sizes = {size: getattr(options, size) for size in ("ours", "shared") if getattr(options, size)}
    results = {
        name: measure(name, WORKLOADS[name]._replace(**sizes), options.stock, options.unchecked)
        for name in options.workloads or WORKLOADS
    }
    name = "-".join(["peers", *options.workloads])
    (OUT / f"{name}.json").write_text(json.dumps(results))
    draw(results, OUT / name)


if __name__ == "__main__":
    main()
