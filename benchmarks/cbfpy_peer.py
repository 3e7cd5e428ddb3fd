"""The swap of `safety.py`, with cbfpy's one QP for all 20 robots at each step. Prints its seconds as JSON."""

import json
import os
import time

# What cbfpy recommends for speed and accuracy on a CPU.
os.environ.update(JAX_ENABLE_X64="1", XLA_FLAGS="--xla_cpu_multi_thread_eigen=false", OPENBLAS_NUM_THREADS="1")

import jax
import jax.numpy as jnp
import numpy as np
from cbfpy import CBF, CBFConfig

COUNT, STEPS, PERIOD = 20, 1000, 0.033
FIRST, SECOND = np.triu_indices(COUNT, 1)


class Robots(CBFConfig):
    def __init__(self):
        super().__init__(n=2 * COUNT, m=2 * COUNT)

    def f(self, z):
        return jnp.zeros(self.n)

    def g(self, z):
        return jnp.eye(self.n)

    def h_1(self, z):
        x = z.reshape(COUNT, 2)
        return jnp.sum((x[FIRST] - x[SECOND]) ** 2, axis=1) - 0.15**2


if __name__ == "__main__":
    angles = 2 * np.pi * np.arange(COUNT) / COUNT
    start, barrier = np.stack([np.cos(angles), np.sin(angles)], axis=1).ravel(), CBF.from_config(Robots())

    def step(_, z):
        return z + PERIOD * barrier.safety_filter(z, jnp.clip(-start - z, -0.14, 0.14))

    swap = jax.jit(lambda z: jax.lax.fori_loop(0, STEPS, step, z))
    swap(start).block_until_ready()
    started = time.perf_counter()
    swap(start).block_until_ready()
    print(json.dumps(time.perf_counter() - started))
