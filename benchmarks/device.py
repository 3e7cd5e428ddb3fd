"""Check and time this machine's accelerator: the reference cases, verdicts against the CPU's, and throughput.

python benchmarks/device.py

Without an accelerator it runs on the CPU, with fewer instances.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from common import HIGH_GAINS, KEY, accuracy, network, network_file
from stock_peer import stock

import neurocoord_jax as nc

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracle import REFERENCE, assert_meets_reference

# The commands below share the device with this process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def command(*arguments, **environment):
    words = [sys.executable, "-m", "neurocoord_jax", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, env={**os.environ, **environment}, capture_output=True, check=True).stdout)


print(jax.devices()[0].device_kind)
for path in sorted(REFERENCE.glob("*.toml")):
    assert_meets_reference(path.stem, command("simulate", path))
print("All reference cases are met.")

scenario, on_cpu = nc.load_scenario("stabilization"), jax.default_backend() == "cpu"
for name, count in {"compact": 2048, "paper": 512}.items():
    with tempfile.TemporaryDirectory() as folder:
        weights = network_file("stabilization", name)
        command("sweep", "stabilization", "-n", count, "--weights", weights, "--out", folder, JAX_PLATFORMS="cpu")
        there = nc.StoredSweep(folder).load()
    here = nc.sweep(scenario, nc.Adaptive(network=network("stabilization", name)), count, jax.random.key(0))
    agreeing, gaps = (
        np.mean(here.status == there.status),
        here.metrics.error_integral / there.metrics.error_integral - 1,
    )
    print(f"Network {name}: {agreeing:.2%} of verdicts are the CPU's; median gap {np.nanmedian(abs(gaps)):.1e}.")
    assert agreeing >= 0.99

for name, count in {"none": 2**20, "compact": 2**19, "paper": 2**18}.items():
    count //= 512 if on_cpu else 1
    law = nc.Adaptive(**HIGH_GAINS, network=None if name == "none" else network("stabilization", name))
    result = nc.sweep(scenario, law, count, KEY, keep_error=True)
    rate = count / result.run_seconds
    print(f"Network {name}: {rate:,.0f} instances a second; compilation {result.compile_seconds:.0f} s.", flush=True)
    # Kvaerno3 is the one stock solver that reaches the accuracy of `peers.py`.
    few = max(2, count // (2048 if name == "paper" else 256))
    ok, error, taken = stock("Kvaerno3", scenario, law, few, 1e-4, 1e-6, 1.4e-4, 10_000)
    gap = accuracy(ok, error, result)[0]
    print(
        f"  {rate * taken / few:.0f} times stock Kvaerno3 on {few} instances, which differs by {gap:.2%}.", flush=True
    )
