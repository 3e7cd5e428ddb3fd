"""Describing a job, so that its results say what made them."""

import copy
import dataclasses
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.problem.cube import random_parts
from neurocoord_jax.problem.graphs import Links
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.problem.values import Distribution, like
from neurocoord_jax.system.fingerprint import fingerprint, model_fingerprints

SOLVER_VERSION = 5
"""Raise it whenever the same job's results change, so that no stored job is continued. A record without it has 1."""
_FILE_KEYS = ("weights", "file", "data")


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


def named_files(tables: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each place where a scenario's tables name a file, as `(dotted key, table, name)`. The path is `table[name]`."""
    if isinstance(tables, dict):
        for name, value in tables.items():
            if isinstance(value, str) and (name in _FILE_KEYS or ".py:" in value):
                yield f"{prefix}{name}", tables, name
            elif name in _FILE_KEYS and isinstance(value, list):
                yield from (
                    (f"{prefix}{name}.{k + 1}", value, k) for k, item in enumerate(value) if isinstance(item, str)
                )
            yield from named_files(value, f"{prefix}{name}.")
    elif isinstance(tables, list) and tables and isinstance(tables[0], dict):
        for number, table in enumerate(tables, 1):
            yield from named_files(table, f"{prefix}{number}.")


def _without_home(file: str, scenario_folder: Path) -> str:
    """An absolute path from the scenario's folder or the working folder. A file in neither keeps only its name."""
    path = Path(os.path.normpath(file))
    if not path.is_absolute():
        return file
    home = Path(os.path.expanduser("~"))
    for folder in (Path(os.path.abspath(scenario_folder)), Path.cwd()):
        if path.is_relative_to(folder) and folder not in home.parents:
            return path.relative_to(folder).as_posix()
    return path.name


def shareable_source(scenario: Scenario) -> dict[str, Any] | None:
    """The tables of the scenario's file, without the absolute paths that would give away a user's folders."""
    source = copy.deepcopy(scenario.source)
    for _, table, name in named_files(source):
        table[name] = _without_home(table[name], scenario.folder)
    return source


def describe(scenario: Scenario, controller: Controller | None, key: PRNGKeyArray) -> dict[str, Any]:
    """The scenario's file (if it has one), the problem and controller as they ran, the key and the solver's version."""
    data = jax.random.key_data(key).tolist()
    return {
        "scenario": shareable_source(scenario),
        "problem": {**plain(scenario.template), "relative_start": scenario.relative_start},
        "controller": plain(controller),
        "success": {name: dataclasses.asdict(limit) for name, limit in scenario.success.items()},
        "units": {name: metric.unit for name, metric in scenario.metrics.items()},
        "key": data,
        "seed": data[1] if len(data) == 2 and data[0] == 0 else None,
        "solver_version": SOLVER_VERSION,
    }


def identify(scenario: Scenario, controller: Controller | None, key: PRNGKeyArray) -> dict[str, Any]:
    """`describe`, with the fingerprints of the job's functions: all that must agree for stored work to be continued."""
    traced = model_fingerprints(scenario.template, controller)
    for name, random, *_ in random_parts(scenario.template):
        if isinstance(random, Distribution) and not random.built_in:
            traced[f"{name} distribution"] = fingerprint(random.at, like(random.coordinates))
    return {**describe(scenario, controller, key), "traced": traced}
