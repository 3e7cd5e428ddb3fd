"""Loading the Python objects that a scenario file names. This runs the user's code."""

import importlib
from pathlib import Path
from typing import Any

from neurocoord_jax.exceptions import InputError, unknown, users_line_in
from neurocoord_jax.user_code import load_file


def load_object(reference: str, folder: Path) -> Any:
    """`file.py:Name`, sought from `folder`, or `package.module:Name`."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"an object is named as 'file.py:Name' or 'package.module:Name', got '{reference}'")
    try:
        module = load_file(folder / place) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise InputError(f"cannot load '{place}': {type(error).__name__}: {error}{users_line_in(error)}") from error
    if not hasattr(module, name):
        raise unknown(f"object in {place}", name, (known for known in vars(module) if not known.startswith("_")))
    return getattr(module, name)
