"""Kernel launches and waits for the host in a step of each XLA program, as compiled for an H100. It needs no GPU.

    python benchmarks/launches.py [PROGRAM ...] [--loops]

It needs `jax[cuda13]`. Nothing is run, so it shows what compiles and how it is fused, and
not its speed. The host waits at each pass of a loop of unknown length, and at each conditional.
"""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from common import HIGH_GAINS, KEY, descent_inputs
from jax.experimental import topologies

import neurocoord_jax as nc
from neurocoord_jax.compiling import REPEATABLE
from neurocoord_jax.engine.backends import xla
from neurocoord_jax.engine.limits import Try
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.learning import gradients
from neurocoord_jax.simulation import simulate
from neurocoord_jax.simulation.sweep import drawn_from

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""
_LANES = 2**16
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.S | re.M)
_OPERATION = re.compile(r" (fusion|custom-call|copy|sort|while|conditional|call)\(")


class Block(NamedTuple):
    """A program, or one pass of a loop."""

    launches: int
    conditionals: int
    """These two leave out the inner loops."""
    loops: list["Block"]
    passes: int | None = 1
    """`None` if only the data tell."""

    @property
    def cost(self):
        """The launches and waits of one pass, if each inner loop of unknown length makes one pass too."""
        own = np.array([self.launches, self.conditionals + (self.passes is None)], float)
        return own + sum((loop.passes or 1) * loop.cost for loop in self.loops)


def parse(text):
    """The `Block` of an optimised HLO module. Both branches of a conditional count."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def block(names, passes=1):
        launches, conditionals, loops = 0, 0, []
        for line in "".join(bodies[name] for name in names).splitlines():
            if not (operation := _OPERATION.search(line)):
                continue
            called = [name for name in re.findall(r"%([\w.-]+)", line[operation.end() :]) if name in bodies]
            if operation[1] == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                loops.append(block(called, known and int(known[1])))
            elif operation[1] in ("conditional", "call"):
                inner = block(called)
                launches += inner.launches
                conditionals += inner.conditionals + (operation[1] == "conditional")
                loops += inner.loops
            else:
                launches += 1
        return Block(launches, conditionals, loops, passes)

    return block([name for entry, name, _ in found if entry])


def compiled(function, arguments, options):
    """The HLO for an H100 of a function that takes its paths for a GPU."""
    device = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]
    there = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments)
    # CUB's sort asks the device how much room it needs.
    options = {**options, "xla_gpu_enable_cub_radix_sort": False}
    jax.clear_caches()
    with mock.patch("jax.default_backend", return_value="gpu"):
        return jax.jit(function, compiler_options=options).lower(*shapes).compile().as_text()


def _dearest(block):
    return max(block.loops, key=lambda loop: loop.cost[0])


def sweep(record=None):
    """A sweep's step at 65,536 lanes, with its share of the round's refilling and checking."""
    scenario = nc.load_scenario("stabilization")
    plan = Plan.make(scenario.template, nc.Adaptive(**HIGH_GAINS), record, attempt=Try.FIRST)

    def lanes(count):
        numbers = jax.ShapeDtypeStruct((count,), np.int32)
        source = drawn_from(scenario, KEY)
        return jax.eval_shape(lambda k: xla._fill_pool(plan, k, *source(k)), numbers)

    arguments = (plan, lanes(_LANES), lanes(4 * _LANES), *np.zeros(3, np.int32))
    program = parse(compiled(xla._work.__wrapped__, arguments, REPEATABLE))
    one_round = _dearest(program)
    steps = _dearest(one_round)
    return program, {"the step alone": steps.cost, "with its share of a round": one_round.cost / steps.passes}


def sweep_with_curves():
    """The same with `keep_error`."""
    return sweep(lambda loop, t, y, u: loop.error(y))


def tuning():
    """Value and gradient of 256 runs."""
    with mock.patch("jax.default_backend", return_value="gpu"):
        plan, log_gains, (instances,) = descent_inputs(
            nc.load_scenario("random-formations"), nc.Adaptive(**HIGH_GAINS), 256
        )

    def gradient(*arguments):
        return gradients._by_xla.__wrapped__(gradients.BY_LOG_GAINS, *arguments)

    each = jax.tree.map(lambda x: np.full(256, x), log_gains)
    arguments = plan, each, instances, jax.tree.map(jax.numpy.asarray, nc.Objective())
    program = parse(compiled(gradient, arguments, REPEATABLE))
    forward, backward = (loop for loop in program.loops if loop.passes is None)
    return program, {"forward": forward.cost, "backward": backward.cost}


def _one_run(scenario, function, options):
    program = parse(compiled(function, simulate._job(scenario.sample(KEY), scenario.controller, Try.FIRST), options))
    solves = _dearest(program)
    return program, {"a step": _dearest(solves).cost}


def one_run():
    """`simulate` for five followers."""
    return _one_run(nc.load_scenario("stabilization"), simulate._PLAIN, {})


def team():
    """`simulate` for 10,000 followers. Each iteration after the first of an inner loop comes on top."""
    scenario = nc.load_scenario("random-formations", {"graph": {"kind": "grid", "followers": 10_000, "pin_every": 10}})
    return _one_run(scenario, simulate._IN_A_LANE.__wrapped__, REPEATABLE)


PROGRAMS = {"sweep": sweep, "curves": sweep_with_curves, "tuning": tuning, "simulate": one_run, "team": team}


def print_loops(block, depth=1):
    for loop in block.loops:
        length = f"{loop.passes} passes" if loop.passes else "unknown length"
        print(f"{'  ' * depth}loop of {length}: {loop.launches} launches, {loop.conditionals} conditionals")
        print_loops(loop, depth + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"by default all: {', '.join(PROGRAMS)}")
    parser.add_argument("--loops", action="store_true", help="also list every loop")
    options = parser.parse_args()
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"no program is called {', '.join(unknown)}; choose from {', '.join(PROGRAMS)}")
    for name in options.programs or PROGRAMS:
        print(f"{name}: {PROGRAMS[name].__doc__}", flush=True)
        program, costs = PROGRAMS[name]()
        for part, (launches, waits) in costs.items():
            print(f"  {part}: {launches:.0f} launches, {waits:.2g} waits", flush=True)
        if options.loops:
            print_loops(program)


if __name__ == "__main__":
    main()
