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
    """Write a network to an `.npz` file, for `load_network` and the commands' `--weights`.

    Args:
        network: From `train`.
        path: The file to write.
        record: JSON values that are kept with it, to say how it was made.
        overwrite: Whether an existing file may be replaced.

    >>> architecture = Architecture("compact", hidden=(4,), followers=5, dimension=3)
    >>> network = Network(jax.jit(architecture.initial_variables)(jax.random.key(0)), architecture)
    >>> save_network(network, "weights.npz", record={"remark": "untrained"})
    """
    header = {
        "architecture": dataclasses.asdict(network.architecture),
        **archive.environment(),
        **(record or {}),
    }
    archive.save(path, "weights", header, traverse_util.flatten_dict(network.variables, sep="/"), overwrite)


def load_network(path: str | Path) -> Network:
    """Read a network. The file holds only numbers, so reading it runs no code.

    Args:
        path: A file that `save_network` or `neurocoord train` wrote.

    Returns:
        The network, to pass as a law's `network`.

    >>> architecture = Architecture("compact", hidden=(4,), followers=5, dimension=3)
    >>> save_network(Network(jax.jit(architecture.initial_variables)(jax.random.key(0)), architecture), "weights.npz")
    >>> load_network("weights.npz").architecture.hidden
    (4,)
    """
    header, arrays = archive.load(path, "weights")
    try:
        stored = header["architecture"]
        architecture = Architecture(**{**stored, "hidden": tuple(stored["hidden"])})
        like = jax.eval_shape(architecture.initial_variables, jax.random.key(0))
    except KeyError, TypeError:
        raise InputError(f"the weights in {path} do not say which network they fit") from None
    wanted = {name: leaf.shape for name, leaf in traverse_util.flatten_dict(like, sep="/").items()}
    for name in sorted(wanted.keys() | arrays.keys()):
        if name not in arrays or arrays[name].shape != wanted.get(name) or arrays[name].dtype.kind != "f":
            raise InputError(f"the weights in {path} do not fit their own architecture, at '{name}'")
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"the weights in {path} hold NaN or infinity, at '{name}'")
    return Network(jax.device_put(traverse_util.unflatten_dict(arrays, sep="/")), architecture)
