"""Check and time this machine's accelerator. It runs from a checkout, installed or not.

    python benchmarks/device.py [PART ...]

Each part takes under five minutes. Without an accelerator it runs on the CPU, with fewer instances.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(ROOT), str(ROOT / "tests")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
# The commands below share the device with this process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax  # noqa: E402
import numpy as np  # noqa: E402
from common import HIGH_GAINS, network, network_file  # noqa: E402
from oracle import REFERENCE, assert_meets_reference  # noqa: E402

import neurocoord_jax as nc  # noqa: E402
from neurocoord_jax.engine.workers import cores  # noqa: E402


def command(*arguments, **environment):
    """A command's JSON. Its errors go to our own error stream."""
    words = [sys.executable, "-m", "neurocoord_jax", *map(str, arguments), "--json"]
    finished = subprocess.run(words, env={**os.environ, **environment}, stdout=subprocess.PIPE, check=True)
    return json.loads(finished.stdout)


def scaled(count):
    return count // 256 if jax.default_backend() == "cpu" else count


def law(name, gains=HIGH_GAINS):
    return nc.Adaptive(**gains, network=None if name == "none" else network("stabilization", name))


def reference():
    """The cases that SciPy solved."""
    paths = sorted(REFERENCE.glob("*.toml"))
    with ThreadPoolExecutor(min(cores(), 8)) as threads:
        for path, result in zip(paths, threads.map(lambda path: command("simulate", path), paths), strict=True):
            assert_meets_reference(path.stem, result)
    print(f"All {len(paths)} reference cases are met.")


def verdicts():
    """Sweeps under the paper's gains, where many runs escape, against the CPU's."""
    for name, count in {"none": 8192, "compact": 2048, "paper": 512}.items():
        weights = [] if name == "none" else ["--weights", network_file("stabilization", name)]
        with tempfile.TemporaryDirectory() as folder:
            command("sweep", "stabilization", "-n", count, *weights, "--out", folder, JAX_PLATFORMS="cpu")
            there = nc.StoredSweep(folder).load()
        here = nc.sweep(nc.load_scenario("stabilization"), law(name, {}), count, jax.random.key(0))
        agreeing = np.mean(here.status == there.status)
        gaps = abs(here.metrics.error_integral / there.metrics.error_integral - 1)
        print(
            f"Network {name}: {agreeing:.2%} of {count} verdicts are the CPU's; the error integral differs by "
            f"{np.nanmedian(gaps):.1e} in the median, and by {np.nanmax(gaps):.1e} at most."
        )
        assert agreeing >= 0.99


PARTS = [reference, verdicts]

if __name__ == "__main__":
    known = {part.__name__: part for part in PARTS}
    print(jax.devices()[0].device_kind, "with jax", jax.__version__, flush=True)
    for name in sys.argv[1:] or known:
        known[name]()
