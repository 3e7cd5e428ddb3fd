"""Loading the Python objects that a scenario file names. This runs the user's code."""

import hashlib
import importlib
from pathlib import Path
from typing import Any

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.user_code import load_source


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
        raise unknown(f"object in {place}", name, (known for known in vars(module) if not known.startswith("_")))
    return getattr(module, name)
