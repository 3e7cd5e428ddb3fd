# ruff: noqa: E402
import dataclasses
import gc
import json
import os
import tempfile

os.environ["MPLBACKEND"] = "Agg"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# One cache for all test processes and the commands that they start, so that each program compiles once.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
    os.environ.setdefault("DRJIT_CACHE_DIR", os.path.join(_cache.name, "kernels"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"

import shapes

shapes.check_from_now_on("neurocoord_jax")

import hypothesis
import jax
import jax.extend
import pytest

import neurocoord_jax as nc
from neurocoord_jax.cli.main import main
from neurocoord_jax.fusion.runtime import dr

gc.set_threshold(50_000)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that neither worker is left with a long one at the end."""
    slow = ["guarantees", "gradients", "stored_sweeps", "tuning", "learning", "safety", "examples", "own_models"]
    slow += ["large_teams", "solver", "switches", "vehicles", "backends", "own_systems"]
    rank = {f"test_{name}": k for k, name in enumerate(slow)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(slow)))


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Each compiled program holds hundreds of memory maps, and Linux ends a process that reaches 65,530."""
    yield
    if len(jax.extend.backend.get_backend().live_executables()) > 300:
        jax.clear_caches()
        gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernel") and jax.default_backend() == "cpu" and not dr.has_backend(dr.JitBackend.LLVM):
        pytest.skip("the kernel back end needs LLVM 18 or later")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def xla(monkeypatch):
    monkeypatch.setenv("NEUROCOORD_BACKEND", "xla")


@pytest.fixture(scope="session")
def network():
    """A compact network, trained briefly."""
    recipe = dataclasses.replace(nc.RECIPES["compact"], runs=2000, validation_runs=200, epochs=4)
    return nc.train(nc.load_scenario("random-formations"), jax.random.key(0), network=recipe)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder. Returns its output (parsed, with --json), or its error message."""
    monkeypatch.chdir(tmp_path)

    def refuse_constant(name):
        raise AssertionError(f"{name} is not strict JSON")

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        out, error = capsys.readouterr()
        assert stopped.value.code == status, error
        if status:
            return error
        return json.loads(out, parse_constant=refuse_constant) if "--json" in arguments else out

    return run
