"""A damaged file gives the same contents or a clear refusal."""

import contextlib
import json
import os
import shutil

import jax
import numpy as np
import pytest
import xarray as xr
from handmade import RELEASED, TINY, mixed_sweep, solve_as
from jax._src.compilation_cache import compress_executable
from oracle import KEY

import neurocoord_jax as nc
from neurocoord_jax.caches import private_cache


def damaged_copies(data):
    """Seeded flips of one bit, half of them near the ends where the headers are; truncations; and a zeroed end."""
    rng = np.random.default_rng(0)
    for place in [*rng.integers(len(data), size=75), *rng.integers(-500, 150, size=75)]:
        flipped = bytearray(data)
        flipped[place % len(data)] ^= 1 << rng.integers(8)
        yield flipped
    for length in [0, *rng.integers(len(data), size=10), -1, -64, -70, -82]:
        yield data[:length]
    yield data[:-300] + bytes(300)


def assert_same_or_refused(path, read):
    whole = read()
    for data in damaged_copies(path.read_bytes()):
        path.write_bytes(data)
        with contextlib.suppress(nc.InputError):
            np.testing.assert_equal(read(), whole)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Stores, or resumes, a sweep of two chunks in `tmp_path / "s"`."""
    solve_as(monkeypatch, mixed_sweep())
    (tmp_path / "tiny.toml").write_text(TINY)
    scenario = nc.load_scenario(tmp_path / "tiny.toml")
    return lambda: nc.sweep_to(tmp_path / "s", scenario, scenario.controller, 10, KEY, chunk_size=8)


def contents(stored):
    result = stored.load()
    return [result.instances, result.status, result.end_time, result.growing, result.metrics, result.record]


def test_results(tmp_path):
    path = tmp_path / "a.nc"
    nc.save_results(mixed_sweep(), path)
    xr.testing.assert_equal(xr.load_dataset(path), nc.to_dataset(mixed_sweep()))
    nc.load_results(path).isel(instance=[1, 2]).to_netcdf(tmp_path / "part.nc", engine="h5netcdf")
    assert list(nc.load_results(tmp_path / "part.nc")["peak_input"]) == [2, 6]
    for data in damaged_copies(path.read_bytes()):
        path.write_bytes(data)
        with pytest.raises(nc.InputError, match="damaged"):
            nc.load_results(path)


@pytest.mark.parametrize("released", [False, True])
def test_weights(released, tmp_path):
    path = tmp_path / "w.npz"
    shutil.copy(RELEASED / "weights.npz", path)
    if not released:
        nc.save_network(nc.load_network(path), path, overwrite=True)
    assert_same_or_refused(path, lambda: jax.device_get(nc.load_network(path).variables))


def test_checkpoints(tmp_path):
    path, state = tmp_path / "c.npz", [np.arange(3.0), np.ones(2)]
    nc.CheckpointFile(path, seconds=0).store(7, state)
    np.testing.assert_equal(nc.CheckpointFile(path).restore([0, 0]), (7, state))
    assert_same_or_refused(path, lambda: nc.CheckpointFile(path).restore([0, 0]))


@pytest.mark.parametrize("name", ["sweep.json", "chunk-0000000000.npz"])
def test_released_sweeps(name, tmp_path):
    folder = shutil.copytree(RELEASED / "sweep", tmp_path / "s")
    # Format 1 has no checksum of the record's remarks, such as the versions.
    assert_same_or_refused(folder / name, lambda: contents(nc.StoredSweep(folder))[:-1])


def test_manifests(store):
    folder = store().folder
    assert_same_or_refused(folder / "sweep.json", lambda: nc.StoredSweep(folder).manifest)


def test_a_damaged_chunk_counts_as_missing_and_runs_again(store):
    stored = store()
    whole, path = contents(stored), stored.folder / "chunk-0000000000.npz"
    for data in damaged_copies(path.read_bytes()):
        path.write_bytes(data)
        if list(stored.load().instances) != [8, 9]:
            np.testing.assert_equal(contents(stored), whole)
    np.testing.assert_equal(contents(store()), whole)


@pytest.mark.parametrize("key", ["format", "job", "instances", "chunk", "record"])
def test_a_missing_or_wrong_key_of_a_manifest_is_named(key, tmp_path, cli):
    manifest = json.loads((RELEASED / "sweep/sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps({**manifest, key: 0}))
    assert key in cli("summary", ".", status=2)
    del manifest[key]
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    assert f"the key '{key}' is missing" in cli("summary", ".", status=2)


def test_a_truncated_entry_leaves_the_compilation_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, program = private_cache(), compress_executable(os.urandom(1000))
    for name, data in {"whole": program, "truncated": program[:500], "empty": b""}.items():
        (folder / f"jit_{name}-0-cache").write_bytes(data)
    assert [path.name for path in private_cache().glob("*-cache")] == ["jit_whole-0-cache"]
