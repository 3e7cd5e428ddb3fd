"""Options for XLA's compilers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax

REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
"""On a GPU, neither atomic sums nor products chosen by timing give the same bits twice.

With these options, jax 0.11's scatters add an update that is out of range to the next row, unless they are told that
their indices are unique. So every scatter of ours that drops updates says so.
"""
QUICK = {"xla_backend_optimization_level": 1}
"""On a CPU, our programs compile a quarter sooner at this level of LLVM's, and run no more slowly."""


def platform() -> str:
    """That for which JAX now compiles. Unlike `jax.default_backend`, it heeds `jax.default_device`."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def jit_with(
    by_platform: Mapping[str, dict[str, Any]], function: Callable, *, by: Callable = jax.jit, **options: Any
) -> Callable:
    """`jax.jit`, with compiler options for the platform of each call. Within a caller's `jit`, they have no effect.

    Args:
        by: Another transformation that takes the options of `jax.jit`.
    """

    @functools.cache
    def compiled(name: str) -> Callable:
        return by(function, compiler_options=by_platform.get(name), **options)

    return functools.wraps(function)(lambda *arguments, **keywords: compiled(platform())(*arguments, **keywords))


def quick_jit(function: Callable, **options: Any) -> Callable:
    """`jit_with`, for a program whose compilation costs a job more than its run."""
    return jit_with({"cpu": QUICK}, function, **options)


def quick_filter_jit(function: Callable) -> Callable:
    """`quick_jit`, with every argument that is not an array static."""
    return quick_jit(function, by=eqx.filter_jit)
