"""Check and time this machine's accelerator. It runs from a checkout, installed or not.

    python benchmarks/device.py [PART ...]

Each part takes under five minutes. Without an accelerator it runs on the CPU, with fewer instances. The timings are at
default settings, on each back end in turn, or on the one that NEUROCOORD_BACKEND names. Networks that are missing from
results/benchmarks are trained first.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(ROOT), str(ROOT / "tests")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
# The commands below share the device with this process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import device_cells as cells  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
from common import network_file  # noqa: E402
from oracle import REFERENCE, assert_meets_reference  # noqa: E402

import neurocoord_jax as nc  # noqa: E402
from neurocoord_jax.engine.workers import cores  # noqa: E402

_SECONDS_FOR_A_PART = 280
BACKENDS = ("kernel", "xla")
ONLY_THE_DEVICE = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
"""Otherwise a small job would go to the CPU."""


def command(*arguments, **environment):
    """A command's JSON. Its errors go to our own error stream."""
    words = [sys.executable, "-m", "neurocoord_jax", *map(str, arguments), "--json"]
    finished = subprocess.run(words, env={**os.environ, **environment}, stdout=subprocess.PIPE, check=True)
    return json.loads(finished.stdout)


def reference():
    """The cases that SciPy solved."""
    paths = sorted(REFERENCE.glob("*.toml"))
    with ThreadPoolExecutor(min(cores(), 8)) as threads:
        results = threads.map(lambda path: command("simulate", path, JAX_PLATFORMS=ONLY_THE_DEVICE), paths)
        for path, result in zip(paths, results, strict=True):
            assert_meets_reference(path.stem, result)
    print(f"All {len(paths)} reference cases are met.")


def verdicts():
    """Sweeps under the paper's gains, where many runs escape, against the CPU's."""
    for name, count in {"none": 8192, "compact": 2048, "paper": 512}.items():
        count = cells.sized(count, count // 64)
        weights = [] if name == "none" else ["--weights", network_file("stabilization", name)]
        with tempfile.TemporaryDirectory() as folder:
            command("sweep", "stabilization", "-n", count, *weights, "--out", folder, JAX_PLATFORMS="cpu")
            there = nc.StoredSweep(folder).load()
        job = (nc.load_scenario("stabilization"), cells.law(name, {}), count, jax.random.key(0))
        # A batch size keeps even a few runs on the GPU.
        here = nc.sweep(*job, batch_size=count)
        agreeing = np.mean(here.status == there.status)
        gaps = abs(here.metrics.error_integral / there.metrics.error_integral - 1)
        print(
            f"Network {name}: {agreeing:.2%} of {count} verdicts are the CPU's; the error integral differs by "
            f"{np.nanmedian(gaps):.1e} in the median, and by {np.nanmax(gaps):.1e} at most."
        )
        assert agreeing >= 0.99


def run_cell(cell, backend, limit, **options):
    """A measurement in a process of its own, so that a crash or a hang costs no other. Its errors go to our stream."""
    words = [sys.executable, "-u", "-X", "faulthandler", cells.__file__, cell.__name__]
    environment = {**os.environ, "NEUROCOORD_BACKEND": backend}
    return subprocess.run(words, env=environment, timeout=limit, check=True, text=True, **options)


def repeated(cell, backend, limit):
    """Two processes, which each compile for themselves, must print the same digests."""
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: run_cell(cell, backend, limit, stdout=subprocess.PIPE).stdout, range(2))
    print(first, end="")
    assert first, "nothing was computed"
    assert first == second, f"a second process found\n{second}"
    print("A second process found the same bits.")


def succeeds(function):
    try:
        function()
    except subprocess.SubprocessError as error:
        print(f"FAILED: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    else:
        return True
    return False


def on_each(backends, measure, cell):
    """A part that goes on to the next back end after a failure."""

    def part():
        wanted = os.environ.get("NEUROCOORD_BACKEND")
        chosen, failed = [wanted] if wanted in backends else backends, []
        for backend in chosen:
            print(f"[{backend}]")
            if not succeeds(functools.partial(measure, cell, backend, _SECONDS_FOR_A_PART // len(chosen))):
                failed.append(backend)
        assert not failed, f"{cell.__name__} failed on {' and '.join(failed)}"

    return part


PARTS = {
    "reference": reference,
    "verdicts": verdicts,
    "none": on_each(BACKENDS, run_cell, cells.none),
    "paper-gains": on_each(BACKENDS, run_cell, cells.paper_gains),
    "latency": on_each(BACKENDS, run_cell, cells.latency),
    "compact": on_each(BACKENDS, run_cell, cells.compact),
    "gradient": on_each(BACKENDS, run_cell, cells.gradient),
    "stored": on_each(BACKENDS, run_cell, cells.stored),
    "dask": on_each(BACKENDS, run_cell, cells.dask),
    "repeat-sweeps": on_each(BACKENDS, repeated, cells.sweep_digests),
    "repeat-gradient": on_each(BACKENDS, repeated, cells.gradient_digests),
    # The kernel serves neither the paper's network nor a large team.
    "paper": on_each(["xla"], run_cell, cells.paper),
    "team": on_each(["xla"], run_cell, cells.team),
    "repeat-large": on_each(["xla"], repeated, cells.xla_digests),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    names = parser.parse_args().parts or PARTS
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    sys.stdout.reconfigure(line_buffering=True)
    print(jax.devices()[0].device_kind, "with jax", jax.__version__)
    failed = []
    for name in names:
        print(f"\n== {name}")
        if not succeeds(PARTS[name]):
            failed.append(name)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
