"""Loading Dr.Jit, with its cache in a private folder. Import it from here, so that this happens first."""

import os
import sys
import tempfile
from typing import Any

from neurocoord_jax.caches import private_cache
from neurocoord_jax.fusion.scalars import Unsupported

if "drjit" not in sys.modules and "DRJIT_CACHE_DIR" not in os.environ:
    if (_folder := private_cache()) is not None:
        os.environ["DRJIT_CACHE_DIR"] = str(_folder / "kernels")
    else:
        _scratch = tempfile.TemporaryDirectory()
        os.environ["DRJIT_CACHE_DIR"] = _scratch.name

import drjit as dr

__all__ = ["array_types", "dr"]


def array_types(device: Any) -> Any:
    """Dr.Jit's module of arrays for this JAX device."""
    if device.platform == "cpu":
        if not dr.has_backend(dr.JitBackend.LLVM):
            raise Unsupported("LLVM 18 or later was not found: install its library, or name it in DRJIT_LIBLLVM_PATH")
        if dr.thread_count() == 1:
            # Without a second thread, Dr.Jit warns at exit that some tasks were not completed, though all were.
            dr.set_thread_count(2)
        return dr.llvm
    if "cuda" not in device.client.platform_version.lower() or not dr.has_backend(dr.JitBackend.CUDA):
        raise Unsupported(f"Dr.Jit does not run on the {device.device_kind}")
    if device.local_hardware_id:
        raise Unsupported("the kernel runs on the first GPU that is visible: set CUDA_VISIBLE_DEVICES")
    return dr.cuda
