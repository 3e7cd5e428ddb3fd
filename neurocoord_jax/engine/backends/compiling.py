"""Options for XLA's compilers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
"""On a GPU, neither atomic sums nor products chosen by timing give the same bits twice."""


def jit_with(by_platform: Mapping[str, dict[str, Any]], function: Callable, **options: Any) -> Callable:
    """`jax.jit` for a top-level function, with compiler options for the platform, which is asked at the first call."""

    @functools.cache
    def compiled() -> Callable:
        return jax.jit(function, compiler_options=by_platform.get(jax.default_backend()), **options)

    return functools.wraps(function)(lambda *arguments, **keywords: compiled()(*arguments, **keywords))
