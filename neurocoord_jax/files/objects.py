"""Loading the Python objects that a scenario file names. This runs the user's code."""

import hashlib
import importlib
import sys
import types
from pathlib import Path
from typing import Any

from neurocoord_jax.exceptions import InputError, unknown

SOURCES: dict[str, tuple[str, bytes]] = {}
"""The file name and code of each module that was loaded from a file, so that other machines can load it too."""


def load_source(name: str, file: str, code: bytes) -> types.ModuleType:
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = file
        try:
            exec(compile(code, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        SOURCES[name] = (file, code)
    return sys.modules[name]


def load_object(reference: str, folder: Path) -> Any:
    """`file.py:Name`, sought from `folder`, or `package.module:Name`."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"an object is named as 'file.py:Name' or 'package.module:Name', got '{reference}'")
    try:
        if place.endswith(".py"):
            code = (folder / place).read_bytes()
            # The name changes with the code, so that a stored sweep notices an edit.
            module = load_source(f"user_{hashlib.sha256(code).hexdigest()[:16]}", str(folder / place), code)
        else:
            module = importlib.import_module(place)
    except Exception as error:
        raise InputError(f"cannot load '{place}': {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise unknown(
            f"object in {place}", name, (known for known in vars(module) if not known.startswith("_"))
        )
    return getattr(module, name)
