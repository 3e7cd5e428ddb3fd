"""Value and gradient of the mean error integral by the four gains: gradsolve against `jax.grad` of `simulate`.

    python benchmarks/gradsolve_peer.py [-n 256] [--layer 0.01]

Both solve `stabilization` under high gains and the same boundary layer. gradsolve takes its stiff
engine, Rodas5P in float64, at ever tighter tolerances until its gradient is within 0.5% of ours at a tight tolerance.
Compilation is left out.
"""

import argparse
import dataclasses
import os
import types

import jax
import jax.numpy as jnp
import numpy as np
from common import HIGH_GAINS, KEY, seconds
from jax.flatten_util import ravel_pytree
from peers import MOST_ERROR

import neurocoord_jax as nc
from neurocoord_jax.analysis.audit import tightened

GAINS = ("k1", "k2", "mu1", "mu2")


def with_gains(law, gains):
    return law.replace(**dict(zip(GAINS, gains, strict=True)))


def gains_of(law):
    return jnp.array([law.gains[name] for name in GAINS], float)


def ours(scenario, law, count):
    """A function that returns the value and gradient."""
    instances = scenario.sample(KEY, np.arange(count))

    @jax.jit
    @jax.value_and_grad
    def loss(gains):
        return jax.vmap(nc.simulate, (0, None))(instances, with_gains(law, gains)).metrics.error_integral.mean()

    return lambda: loss(gains_of(law))


def peer(scenario, law, count, rtol):
    """A function that records gradsolve's steps, and one that replays them for the value and gradient."""
    import gradsolve

    loops, starts = jax.vmap(nc.ClosedLoop.start, (0, None))(scenario.sample(KEY, np.arange(count)), law)

    def flat(y):
        """Without the control energy, which would only shorten the steps."""
        return ravel_pytree(y._replace(control_energy=None))

    y0, unravel = jax.vmap(lambda y: flat(y)[0])(starts), flat(jax.tree.map(lambda x: x[0], starts))[1]

    def params(gains):
        """Each run's row holds the gains and its number."""
        return jnp.column_stack([jnp.tile(gains, (count, 1)), jnp.arange(count)])

    def field(t, y, p):
        loop = jax.tree.map(lambda x: x[p[-1].astype(int)], loops)
        loop = dataclasses.replace(loop, controller=with_gains(law, p[:-1]))
        return flat(nc.vector_field(t, unravel(y), loop))[0]

    span = {"t0": 0.0, "t1": float(scenario.template.duration)}
    problem = types.SimpleNamespace(name="formation", dim=y0.shape[1], is_stiff=True, f_jax=field, **span)

    def record():
        return gradsolve.grad_closure(problem, y0, params(gains_of(law)), rtol=rtol, atol=rtol / 100)

    final_states = record()

    @jax.jit
    @jax.value_and_grad
    def loss(gains):
        return jax.vmap(unravel)(final_states(params(gains))).error_integral.mean()

    return record, lambda: loss(gains_of(law))


def measure(name, function, exact, gains):
    """Print the errors. Returns the seconds taken, and the error of the gradient by the gains' logarithms."""
    value, gradient = jax.device_get(function())
    error = np.linalg.norm(gains * (gradient - exact[1])) / np.linalg.norm(gains * exact[1])
    worst, taken = np.max(abs(gradient / exact[1] - 1)), seconds(function, repeats=2)
    errors = f"value {abs(value / exact[0] - 1):.3%}, gradient {error:.3%}, its worst entry {worst:.3%}"
    print(f"{name:24}{taken:8.3f} s  errors: {errors}", flush=True)
    return taken, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=256)
    parser.add_argument("--layer", type=float, default=1e-2)
    parser.add_argument("--rtol", type=float, nargs="+", default=[1e-3, 1e-4, 1e-5], help="gradsolve's, loosest first")
    options = parser.parse_args()
    # Otherwise its import switches on float64 for us too, and it records under 32 runs in a Python loop.
    os.environ.update(GRADSOLVE_X64="0", GRADSOLVE_RECORDER="jax")
    scenario, law = nc.load_scenario("stabilization"), nc.Adaptive(**HIGH_GAINS, boundary_layer=options.layer)
    with jax.enable_x64(True):
        truth = jax.device_get((ours(tightened(scenario), law, options.n)(), gains_of(law)))
    our_seconds, _ = measure("ours", ours(scenario, law, options.n), *truth)
    for rtol in options.rtol:
        with jax.enable_x64(True):
            record, replay = peer(scenario, law, options.n, rtol)
            replaying, error = measure(f"gradsolve, rtol {rtol:g}", replay, *truth)
            if error <= MOST_ERROR:
                both = replaying + seconds(record)
                print(f"With the recording that new gains need, it takes {both:.3f} s")
                print(f"=> {both / our_seconds:.1f} times our time, or {replaying / our_seconds:.1f} for the replay")
                return
    print("=> gradsolve's gradient does not qualify")


if __name__ == "__main__":
    main()
