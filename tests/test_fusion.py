import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from primitives import FUNCTIONS, assert_matches_vmap, in_the_kernel

from neurocoord_jax.fusion.scalars import Unsupported

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_primitive_matches_vmap_at_its_edges_too(function, x64):
    with jax.enable_x64(x64):
        assert_matches_vmap(function)


def test_sines_stay_exact_after_many_turns():
    x = np.random.default_rng(0).uniform(-1, 1, (2000, 4)).astype(np.float32) * np.float32([1e-3, 4, 1e3, 1e5])
    found = in_the_kernel(lambda x: (jnp.sin(x), jnp.cos(x)), x)
    np.testing.assert_allclose(found, [np.sin(x.astype(float)), np.cos(x.astype(float))], rtol=0, atol=3e-7)


def test_an_unknown_primitive_is_named_unless_nothing_needs_it():
    x = np.ones((3, 8), np.float32)
    with pytest.raises(Unsupported, match="'sort'"):
        in_the_kernel(jnp.sort, x)
    np.testing.assert_array_equal(in_the_kernel(lambda x: (jnp.sort(x), 2 * x)[1], x), 2 * x)


@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_kernels_are_cached_only_in_a_private_folder(mode, tmp_path):
    (tmp_path / "neurocoord").mkdir()
    (tmp_path / "neurocoord").chmod(mode)
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "CUDA_CACHE_DISABLE": "1"}
    del environment["DRJIT_CACHE_DIR"]
    program = "from neurocoord_jax.fusion.runtime import dr; print(dr.arange(dr.llvm.Float, 5) * 2)"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    stored = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert bool(stored) == (mode == 0o700)
    assert all(path.is_relative_to(tmp_path / "neurocoord") for path in stored)
