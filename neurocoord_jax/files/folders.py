"""A folder of results: its sweep's manifest, the lock of its one writer, and clearing it for other results."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import pydantic

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files import archive
from neurocoord_jax.files.identity import digest, identity

FORMAT = 2
MANIFEST = "sweep.json"


class _Manifest(pydantic.BaseModel, strict=True):
    format: int
    job: str
    """The digest of the job's identity, which each of its chunks repeats."""
    instances: pydantic.PositiveInt
    chunk: pydantic.PositiveInt
    record: dict[str, Any]


def read_manifest(folder: Path) -> dict[str, Any]:
    """What sweep the folder holds, how many `instances` are wanted, and how many make a `chunk`."""
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} does not hold a sweep")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError, RecursionError:
        manifest = None
    if not isinstance(manifest, dict):
        raise InputError(f"{path} is damaged: it is not a JSON object")
    if manifest.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(f"{folder} has format {manifest['format']!r:.20}, and this release reads up to {FORMAT}")
    try:
        _Manifest.model_validate(manifest)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        cause = "is missing" if fault["type"] == "missing" else "has a wrong value"
        raise InputError(f"{path} is damaged: the key '{fault['loc'][0]}' {cause}") from None
    checksum = manifest.pop("checksum", None)
    if manifest["format"] == 1 and checksum is None:
        whole = manifest["job"] == digest(identity(manifest["record"]))
    else:
        whole = checksum == digest(manifest)
    if not whole:
        raise InputError(f"{path} is damaged, or was changed after it was written: it does not match its checksum")
    return manifest


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    with archive.writing(folder / MANIFEST, overwrite=True) as scratch:
        scratch.write_text(json.dumps({**manifest, "checksum": digest(manifest)}))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer, or refuse."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another sweep is writing to {folder}") from None
    try:
        yield
    finally:
        lock.release()


def _holds_sweep(folder: Path) -> bool:
    try:
        read_manifest(folder)
    except InputError:
        return any(folder.glob("chunk-*.npz"))
    return True


def earlier_results(folder: Path) -> list[Path]:
    """The files that say what the folder's results are, and so must not lie beside those of another job.

    A lone `sweep.json` that is no manifest, or a lone `summary.json`, may well be the user's own.
    """
    patterns = []
    if _holds_sweep(folder):
        patterns += [MANIFEST, "chunk-*.npz"]
    if (folder / "results.nc").exists():
        patterns += ["results.nc", "results-seed-*.nc", "summary.json"]
    return [path for pattern in patterns for path in folder.glob(pattern)]


def remove_results(folder: Path) -> None:
    """Delete the earlier results. Where a sweep may be running, the caller holds the lock."""
    for path in earlier_results(folder):
        path.unlink()
