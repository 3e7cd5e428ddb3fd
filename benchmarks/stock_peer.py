"""The other peers: stock diffrax solvers under plain `vmap`, with a boundary layer, on all cores."""

import functools
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from common import KEY
from peers import ESCAPE

import neurocoord_jax as nc
from neurocoord_jax.engine.workers import cores, side_by_side


@functools.partial(jax.jit, static_argnames=("name", "most"))
def _solve(name, most, instances, controller, setting, atol):
    def one(instance):
        loop, start = nc.ClosedLoop.start(instance, controller)
        fixed = name == "Euler"
        curve = diffrax.SubSaveAt(ts=jnp.asarray(instance.times), fn=lambda t, y, loop: loop.error(y))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(nc.vector_field),
            getattr(diffrax, name)(),
            0.0,
            instance.duration,
            setting if fixed else 1e-4,
            start,
            loop,
            saveat=diffrax.SaveAt(subs=[curve, diffrax.SubSaveAt(t1=True, fn=lambda t, y, loop: t)]),
            stepsize_controller=diffrax.ConstantStepSize() if fixed else diffrax.PIDController(setting, atol),
            event=diffrax.Event(lambda t, y, args, **_: ~(jnp.max(jnp.abs(y.delta_rate)) < ESCAPE)),
            max_steps=most,
            throw=False,
        )
        return solution.ys[0], solution.ys[1][0]

    return jax.vmap(one)(instances)


def stock(name, scenario, controller, count, setting, atol, layer, most):
    """`setting` is Euler's step, or the others' `rtol`, and `most` limits the steps. Returns as `Workers.run` does."""
    # Kvaerno3's LAPACK calls spread over the cores by themselves, and deadlock beside a second program.
    threads = cores() if jax.default_backend() == "cpu" and name != "Kvaerno3" else 1
    # In float32, its Newton steps do not converge inside a thin boundary layer.
    with jax.enable_x64(name == "Kvaerno3"):
        folded = controller.network and controller.network.prepared()
        smoothing = {"boundary_layer": layer} if "boundary_layer" in controller.gains else {}
        law = jax.tree.map(jnp.asarray, controller.replace(network=folded, **smoothing))
        parts = [scenario.sample(KEY, part) for part in np.split(np.arange(count), threads)]
        numbers = jnp.asarray(setting, float), jnp.asarray(atol, float)
        compiled = _solve.lower(name, most, parts[0], law, *numbers).compile()
        started = time.perf_counter()
        results = side_by_side(lambda part, _: jax.device_get(compiled(part, law, *numbers)), parts)
    return *map(np.concatenate, zip(*results, strict=True)), time.perf_counter() - started
