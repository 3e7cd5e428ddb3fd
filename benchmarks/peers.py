"""Time against error for us and the peers, on the same unseen instances.

    python benchmarks/peers.py [paper] [compact] [none] [arm] [--gains high|paper] [--skip-stock]

A solver qualifies with a median error of at most 0.5% and the reference's verdict on at least 99% of instances.
Each peer tries its settings on a few instances, and then runs its fastest accurate ones on all until one qualifies.
"""

import argparse
import functools
import json

LSODA_TOLERANCES = [(1e-4, 3e-5), (1e-4, 1e-5), (1e-5, 1e-5), (1e-4, 3e-6), (1e-5, 1e-6)]
LSODA_LAYERS = [4e-4, 2.8e-4, 2e-4, 1.4e-4, 1e-4]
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


def workload(name, gains):
    from common import HIGH_GAINS, arms, network

    import neurocoord_jax as nc

    scenario = arms() if name == "arm" else nc.load_scenario("stabilization")
    learned = network("stabilization", name) if name in ("paper", "compact") else None
    return scenario, nc.Adaptive(**(HIGH_GAINS if gains == "high" else {}), network=learned)


def measure(name, gains, count, skip_stock):
    import jax
    import numpy as np
    from common import KEY, accuracy, with_solver
    from lsoda_peer import Lsoda
    from stock_peer import stock

    import neurocoord_jax as nc
    from neurocoord_jax.analysis.audit import tightened

    # Under high gains, no stock solver finishes the arm.
    gains = "paper" if name == "arm" else gains
    scenario, controller = workload(name, gains)
    with jax.enable_x64(True):
        truth = nc.sweep(with_solver(tightened(scenario), max_dt=0.25), controller, count, KEY, keep_error=True)
    print(f"\n{name} ({gains} gains): {count} instances, {truth.ok.mean():.1%} bounded", flush=True)
    points = []

    def note(solver, setting, ok, error, taken, remark=""):
        median, verdicts = accuracy(ok, error, truth)
        point = {
            "solver": solver,
            "setting": setting,
            "instances": len(ok),
            "ms": 1e3 * taken / len(ok),
            "error": median,
        }
        points.append(
            {**point, "verdicts": verdicts, "qualifies": median <= 0.005 and verdicts >= 0.99 and len(ok) == count}
        )
        print(
            f"  {solver:9}{setting!s:32}{len(ok):6} runs {point['ms']:9.3f} "
            f"ms each  error {median:7.3%}  verdicts {verdicts:6.1%} {remark}",
            flush=True,
        )
        return points[-1]

    for rtol in (3e-3, 3e-2, 1e-1):
        settings = with_solver(scenario, rtol=rtol, atol=rtol / 30)
        result = nc.sweep(settings, controller, count, KEY, keep_error=True)
        best = min(
            [result.run_seconds]
            + [
                nc.sweep(settings, controller, count, KEY, keep_error=True).run_seconds
                for _ in range(2 * (result.run_seconds < 2))
            ]
        )
        remark = (
            f"compile {result.compile_seconds:.1f} s, {result.steps.mean():.0f} "
            f"steps, {result.steps.sum() / result.lane_steps:.0%} useful"
        )
        note("ours", rtol, result.ok, result.error, best, remark)

    def best(solver):
        return min(
            (p["ms"] for p in points if p["qualifies"] and (p["solver"] == "ours") == (solver == "ours")),
            default=np.inf,
        )

    def try_peer(solver, run, ladders, few):
        """Each ladder of settings grows more accurate, and is climbed until one is."""
        probes = []
        for ladder in ladders:
            for setting in ladder:
                probes.append(note(solver, setting, *run(few, *setting)))
                if probes[-1]["error"] <= 0.005:
                    break
        # A probe is rough: a near miss gets its chance, and a larger batch can be quicker for each instance.
        for probe in sorted((p for p in probes if p["error"] <= 0.0055), key=lambda p: p["ms"]):
            if probe["ms"] > 4 * best("peer"):
                break
            if note(solver, probe["setting"], *run(count, *probe["setting"]))["qualifies"]:
                break

    if name != "arm":
        instances = jax.tree.map(lambda x: np.asarray(x, np.float64), scenario.sample(KEY, np.arange(count)))
        layers = controller.network and jax.device_get(controller.network.prepared().layers)
        lsoda = Lsoda(instances, [float(controller.gains[gain]) for gain in ("k1", "k2", "mu1", "mu2")], layers)
        ladders = [[(*tolerances, layer) for layer in LSODA_LAYERS] for tolerances in LSODA_TOLERANCES]
        try_peer("LSODA", lsoda, ladders, 24 if name == "paper" else 128)
        lsoda.pool.terminate()
    for solver, ladder in {} if skip_stock else STOCK.get(name, STOCK["other"]).items():
        few = {"paper": 32, "arm": 32}.get(name, 64) // (4 if solver == "Kvaerno3" else 1)
        try_peer(solver, functools.partial(stock, solver, scenario, controller), [ladder], few)
    if best("peer") == np.inf:
        quickest = min((p["ms"] for p in points if p["solver"] != "ours"), default=np.nan)
        print(f"  => no peer qualifies; the quickest takes {quickest / points[0]['ms']:.1f} times our default's time")
        return points
    default = f", and {best('peer') / points[0]['ms']:.1f} times at default settings" * points[0]["qualifies"]
    print(f"  => {best('peer') / best('ours'):.1f} times the fastest peer that qualifies{default}", flush=True)
    return points


def draw(results, path):
    """Filled marks qualify on all instances."""
    import neurocoord_jax as nc
    from neurocoord_jax.analysis.plots import style

    axes = style.panels(None, 1, len(results), squeeze=False)[0]
    for ax, (name, points) in zip(axes, results.items(), strict=True):
        for k, solver in enumerate(("ours", "LSODA", "Euler", "Tsit5", "Kvaerno3")):
            for filled in (True, False):
                chosen = [p for p in points if p["solver"] == solver and p["qualifies"] == filled]
                look = {"fillstyle": "full" if filled else "none", "label": solver if filled else None}
                errors, times = [100 * p["error"] for p in chosen], [p["ms"] for p in chosen]
                ax.plot(errors, times, style.MARKERS[k], color=style.colour(k), **look)
        ax.axvline(0.5, color="0.6", zorder=0)
        style.label(ax, "Median error (%)", "Milliseconds an instance", log=True).set(xscale="log", title=name)
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    nc.save_figure(axes, path, overwrite=True)


def main():
    from common import OUT

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["paper", "compact", "none", "arm"])
    parser.add_argument("--gains", choices=["high", "paper"], default="high")
    parser.add_argument("-n", type=int, help="an even number of instances")
    parser.add_argument("--skip-stock", action="store_true")
    options = parser.parse_args()
    counts = {"paper": 256, "arm": 256}
    results = {
        name: measure(name, options.gains, options.n or counts.get(name, 2048), options.skip_stock)
        for name in options.workloads
    }
    name = f"peers-{'-'.join(results)}-{options.gains}"
    draw(results, OUT / name)
    (OUT / f"{name}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
