"""Saving and loading networks."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from neurocoord_jax.control.networks import Architecture, Network
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files import archive


def save_network(
    network: Network, path: str | Path, *, record: Mapping[str, Any] | None = None, overwrite: bool = False
) -> None:
    """Write a network to an `.npz` file. `record` is kept with it, to say how it was made."""
    header = {
        "architecture": dataclasses.asdict(network.architecture),
        **archive.environment(),
        **(record or {}),
    }
    archive.save(path, "weights", header, traverse_util.flatten_dict(network.variables, sep="/"), overwrite)


def load_network(path: str | Path) -> Network:
    """Read a network that `save_network` or `neurocoord train` wrote."""
    header, arrays = archive.load(path, "weights")
    try:
        stored = header["architecture"]
        architecture = Architecture(**{**stored, "hidden": tuple(stored["hidden"])})
        like = jax.eval_shape(architecture.initial_variables, jax.random.key(0))
    except (KeyError, TypeError):
        raise InputError(f"the weights in {path} do not say which network they fit") from None
    wanted = {name: leaf.shape for name, leaf in traverse_util.flatten_dict(like, sep="/").items()}
    for name in sorted(wanted.keys() | arrays.keys()):
        if name not in arrays or arrays[name].shape != wanted.get(name) or arrays[name].dtype.kind != "f":
            raise InputError(f"the weights in {path} do not fit their own architecture, at '{name}'")
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"the weights in {path} hold NaN or infinity, at '{name}'")
    return Network(jax.device_put(traverse_util.unflatten_dict(arrays, sep="/")), architecture)
