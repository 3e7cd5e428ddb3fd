"""Default settings against float64 at a tight tolerance, for each policy of `compare` on `random-formations`.

python benchmarks/accuracy.py [INSTANCES [POLICY ...]]
"""

import sys

import jax
import numpy as np
from common import network, with_solver

import neurocoord_jax as nc

KEY = jax.random.key(7)
"""Not the seed on which the solver's checks were developed."""
METRICS = ("error_integral", "control_energy", "peak_input")


def tight(scenario, law, count):
    """Float64, checked to a tenth of the default accuracy. The method is given, which spares a long stiff try."""
    with jax.enable_x64(True):
        return nc.sweep(with_solver(scenario, accuracy=1e-3, method="implicit-feedback"), law, count, KEY)


def row(name, found, truth):
    judged = [result.status != nc.Status.unresolved for result in (found, truth)]
    differing = judged[0] & judged[1] & ((found.status != truth.status) | (found.growing != truth.growing))
    both = found.bounded & truth.bounded
    errors = np.max([abs(getattr(found.metrics, m) / getattr(truth.metrics, m) - 1)[both] for m in METRICS], axis=0)
    cells = [name, f"{both.sum():,}", differing.sum(), f"{np.mean(errors <= 0.02):.2%}", f"{np.median(errors):.2%}"]
    cells += [f"{errors.max():.1%}", np.sum(~judged[0]), np.sum(~judged[1])]
    return "| " + " | ".join(map(str, cells)) + " |"


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20_000
    scenario = nc.load_scenario("random-formations")
    policies = nc.paper_policies(scenario.controller, network("random-formations", "compact"))
    print("| Policy | Bounded | Verdicts that differ | Within 2% | Median | Worst | Unresolved | In float64 |")
    print("| --- " * 8 + "|")
    for name in sys.argv[2:] or policies:
        law = policies[name]
        print(row(name, nc.sweep(scenario, law, count, KEY), tight(scenario, law, count)), flush=True)
