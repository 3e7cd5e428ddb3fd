"""Check and time this machine's accelerator: the reference cases, verdicts against the CPU's, and throughput."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from common import HIGH_GAINS, KEY, accuracy, network
from stock_peer import stock

import neurocoord_jax as nc

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracle import REFERENCE, assert_meets_reference

COUNT = 2048
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def command(*arguments, **environment):
    words = [sys.executable, "-m", "neurocoord_jax", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, env={**os.environ, **environment}, capture_output=True, check=True).stdout)


print(jax.devices()[0].device_kind)
for path in sorted(REFERENCE.glob("*.toml")):
    assert_meets_reference(path.stem, command("simulate", path))
print("All reference cases are met.")

scenario, on_cpu = nc.load_scenario("stabilization"), jax.default_backend() == "cpu"
with tempfile.TemporaryDirectory() as folder:
    command("sweep", "random-formations", "-n", COUNT, "--out", folder, JAX_PLATFORMS="cpu")
    here = nc.sweep(nc.load_scenario("random-formations"), nc.Adaptive(), COUNT, jax.random.key(0))
    print(f"{np.mean(here.status == nc.StoredSweep(folder).load().status):.2%} of verdicts agree with the CPU's.")

for name, count in {"none": 2**20, "compact": 2**19, "paper": 2**17}.items():
    count //= 512 if on_cpu else 1
    law = nc.Adaptive(**HIGH_GAINS, network=None if name == "none" else network("stabilization", name))
    result = nc.sweep(scenario, law, count, KEY, keep_error=True)
    print(
        f"Network {name}: {count / result.run_seconds:,.0f} instances "
        f"a second; compilation {result.compile_seconds:.0f} s."
    )
    for solver, setting in {"Tsit5": 1e-3, "Kvaerno3": 1e-2}.items() if name == "none" else ():
        ok, error, taken = stock(solver, scenario, law, count // 64, setting, 1e-2)
        print(
            f"  {64 * taken / result.run_seconds:.0f} times {solver}, which "
            f"differs from us by {accuracy(ok, error, result)[0]:.2%}."
        )
