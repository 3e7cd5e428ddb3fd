"""Our stored files: NumPy archives with a JSON header. Reading one never runs code."""

import contextlib
import importlib.metadata
import io
import json
import os
import platform
import struct
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from neurocoord_jax import __version__
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files import checksums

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
    with writing(path, overwrite) as scratch:
        with scratch.open("wb") as file:
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), allow_pickle=False, **arrays)
        checksums.seal(scratch)


def _unpack(data: bytes) -> dict[str, np.ndarray]:
    """The arrays of an archive. A zip file's own checks are made in full, since an older file has no other."""
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as stored:
        # A damaged entry of the directory can hide those after it, so count them against its end record.
        (listed,) = struct.unpack_from("<H", data, data.rindex(b"PK\x05\x06") + 10)
        if len(set(stored.files)) != listed or zipfile.ZipFile(io.BytesIO(data)).testzip() is not None:
            raise zipfile.BadZipFile
        return dict(stored)


def load(path: str | Path, content: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file that holds `content`."""
    if not Path(path).is_file():
        raise InputError(f"there is no {content} file '{path}'")
    data = checksums.read_checked(Path(path))
    try:
        arrays = _unpack(data)
        header = json.loads(arrays.pop("header").tobytes())
        found, version = header["content"], header["format"]
    except Exception:  # Parsers raise nearly anything for a damaged file.
        raise InputError(f"{path} is not a neurocoord {content} file, or it is damaged") from None
    if found != content:
        raise InputError(f"{path} holds {found}, not {content}")
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads format {FORMAT}: upgrade it")
    return header, arrays
