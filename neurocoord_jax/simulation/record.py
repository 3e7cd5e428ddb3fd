"""Describing a job, so that its results say what made them."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.problem.graphs import Links
from neurocoord_jax.problem.scenario import Scenario


def _name(thing: Any) -> str:
    ours = thing.__module__.startswith("neurocoord_jax.")
    return thing.__qualname__ if ours else f"{thing.__module__}.{thing.__qualname__}"


def plain(value: Any) -> Any:
    """Any part of a job as JSON values. A large array stands as its hash."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": _name(type(value)), **fields}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        if array.size <= 32:
            return array.tolist()
        return f"{array.shape} sha256:{hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Links):
        return repr(value)
    return _name(value if hasattr(value, "__qualname__") else type(value))


def describe(scenario: Scenario, controller: Controller, key: PRNGKeyArray) -> dict[str, Any]:
    """The scenario's file (if it has one), the problem and controller as they ran, and the key."""
    data = jax.random.key_data(key).tolist()
    return {
        "scenario": scenario.source,
        "problem": {**plain(scenario.template), "relative_start": scenario.relative_start},
        "controller": plain(controller),
        "key": data,
        "seed": data[1] if len(data) == 2 and data[0] == 0 else None,
    }
