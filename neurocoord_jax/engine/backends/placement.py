"""Which device runs a job. A GPU wins by stepping many runs at once, though each goes several times as slowly."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from neurocoord_jax.compiling import platform
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.workers import cores, side_by_side

SMALL_TEAM = 16
"""The most followers whose step cannot keep a GPU busy by itself."""
_RUNS_FOR_A_CORE = 512
"""A core ends this many runs sooner than a GPU ends the slowest of them."""


def current_device() -> Any:
    """Where JAX puts new arrays."""
    return next(iter(jnp.asarray(np.zeros(0, np.int32)).devices()))


def host() -> Any:
    """The CPU, unless `JAX_PLATFORMS` leaves it out. Then it is `None`."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def device_for(plan: Plan, count: int, threads: int | None = None) -> Any:
    """JAX's default device, or else the CPU for so few runs of so small a team that they end sooner there."""
    device = current_device()
    light = plan.followers <= SMALL_TEAM and not plan.expensive
    if device.platform != "cpu" and light and count <= _RUNS_FOR_A_CORE * (threads or cores()):
        return host() or device
    return device


def computed_on[Result](device: Any, function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)` on this device, with its result back on the default one."""
    if device == current_device():
        return function(*arguments)
    with jax.default_device(device):
        result = function(*jax.device_put(arguments, device))
    return jax.tree.map(jnp.asarray, jax.device_get(result))


def on_all_devices[Result](function: Callable[..., Result], shared: Any, rows: Any) -> Result:
    """`function(shared, rows)`, with the leading axis of `rows` and of the result split among the local devices.

    Each device goes at its own pace, since a loop that they shared would wait for the slowest at every step.
    """
    count = len(jax.tree.leaves(rows)[0])
    devices = jax.local_devices(backend=platform())[:count]
    if len(devices) == 1:
        return function(shared, rows)
    on_the_host = jax.device_get(rows)

    def work(job: tuple[Any, np.ndarray], _: Any) -> Any:
        device, chosen = job
        with jax.default_device(device):
            part = jax.tree.map(lambda x: x[chosen], on_the_host)
            return jax.device_get(function(*jax.device_put((shared, part), device)))

    parts = side_by_side(work, list(zip(devices, np.array_split(np.arange(count), len(devices)), strict=True)))
    return jax.tree.map(lambda *each: jnp.asarray(np.concatenate(each)), *parts)
