"""Options for XLA's compilers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
"""On a GPU, neither atomic sums nor products chosen by timing give the same bits twice.

With these options, jax 0.11's scatters add an update that is out of range to the next row, unless they are told that
their indices are unique. So every scatter of ours that drops updates says so.
"""


def platform() -> str:
    """That for which JAX now compiles. Unlike `jax.default_backend`, it heeds `jax.default_device`."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def jit_with(by_platform: Mapping[str, dict[str, Any]], function: Callable, **options: Any) -> Callable:
    """`jax.jit` for a top-level function, with compiler options for the platform of each call."""

    @functools.cache
    def compiled(name: str) -> Callable:
        return jax.jit(function, compiler_options=by_platform.get(name), **options)

    return functools.wraps(function)(lambda *arguments, **keywords: compiled(platform())(*arguments, **keywords))
