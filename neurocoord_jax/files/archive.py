"""Our stored files: NumPy archives with a JSON header. Reading one never runs code."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from neurocoord_jax import __version__
from neurocoord_jax.exceptions import InputError

FORMAT = 1
_PACKAGES = ("jax", "jaxlib", "diffrax", "drjit", "equinox", "flax", "optax", "numpy")


def environment() -> dict[str, Any]:
    """The versions, device and precision that results depend on."""
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    device = jax.devices()[0]
    return {
        "versions": {"python": platform.python_version(), "neurocoord-jax": __version__, **versions},
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": jax.local_device_count(),
        },
        "precision": jax.dtypes.canonicalize_dtype(float).name,
    }


def check_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists: choose another name, or ask to overwrite it (--overwrite)")


@contextlib.contextmanager
def writing(path: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """A scratch file that becomes `path` once it is complete, so that a failure damages nothing."""
    path = Path(path)
    check_free(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        check_free(path, overwrite)
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        scratch.unlink(missing_ok=True)


def save(
    path: str | Path,
    content: str,
    header: Mapping[str, Any],
    arrays: Mapping[str, Any],
    overwrite: bool = False,
) -> None:
    text = json.dumps({"content": content, "format": FORMAT, **header})
    with writing(path, overwrite) as scratch, scratch.open("wb") as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), allow_pickle=False, **arrays)


def load(path: str | Path, content: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file that holds `content`."""
    if not Path(path).is_file():
        raise InputError(f"there is no {content} file '{path}'")
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        header = json.loads(arrays.pop("header").tobytes())
        found, version = header["content"], header["format"]
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError, NotImplementedError):
        raise InputError(f"{path} is not a neurocoord {content} file, or it is damaged") from None
    if found != content:
        raise InputError(f"{path} holds {found}, not {content}")
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads format {FORMAT}: upgrade it")
    return header, arrays


def identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a record that decides a job's results."""
    return {key: value for key, value in record.items() if key not in ("versions", "device", "scenario")}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _differences(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and old and isinstance(old[0], dict):
        old, new = (dict(enumerate(items, 1)) for items in (old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}")
    elif digest(old) != digest(new):
        name = name[1:].removeprefix("problem.")
        yield (
            "the weights or data differ"
            if ".variables." in name or ".estimates." in name
            else f"{name} was {old!s:.60} and is now {new!s:.60}"
        )


def check_same(complaint: str, stored: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    """Refuse to continue another job, naming the differences."""
    found = list(dict.fromkeys(_differences(identity(stored), identity(record), "")))
    if found:
        raise InputError(f"{complaint}: {'; '.join(found[:5])}. Choose another --out, or pass --overwrite")
