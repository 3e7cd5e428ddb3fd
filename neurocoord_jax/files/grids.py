"""Sweeping a grid of scenario keys, and writing the scenario of a single instance."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.files import tables
from neurocoord_jax.files.scenarios import source_of, vary
from neurocoord_jax.problem.generators import RandomGraph
from neurocoord_jax.problem.scenario import Instance, Scenario
from neurocoord_jax.simulation.sweep import OnProgress, check_size
from neurocoord_jax.simulation.variants import GridSweep, sweep_variants

MAX_CELLS = 10_000


def sweep_grid(
    scenario: Scenario,
    controller: Controller | None,
    axes: Mapping[str, Sequence[Any]],
    n: int,
    key: PRNGKeyArray,
    *,
    batch_size: int | None = None,
    progress: OnProgress | None = None,
) -> GridSweep:
    """Sweep the same `n` draws at each combination of values, such as `{"controller.k2": [1, 2], ...}`.

    Without a `controller`, the scenario's own is used.
    """
    axes = {name: values.tolist() if hasattr(values, "tolist") else list(values) for name, values in axes.items()}
    cells = math.prod(map(len, axes.values()))
    if not axes or not 1 <= cells <= MAX_CELLS:
        raise InputError(f"a grid has 1 to {MAX_CELLS:,} cells, got {cells * bool(axes):,}")
    check_size(n * cells)
    law = controller or scenario.controller
    gains = {f"controller.{name}": name for name in (law.gains if law else ())}
    for name in axes.keys() - gains.keys():
        if controller is not None and name.startswith(("controller.", "kernel.")):
            raise unknown("gain of the given controller", name, gains.values())
    variants, scenarios = [], {"{}": scenario}
    for values in itertools.product(*axes.values()):
        cell = dict(zip(axes, values, strict=True))
        others = {name: value for name, value in cell.items() if name not in gains}
        if repr(others) not in scenarios:
            scenarios[repr(others)] = vary(scenario, others)
        varied = scenarios[repr(others)]
        if (law := controller or varied.controller) is None:
            raise InputError("the scenario has no [controller] table")
        variants.append((varied, law.replace(**{gains[name]: cell[name] for name in cell if name in gains})))
    return GridSweep(dict(axes), sweep_variants(variants, n, key, batch_size=batch_size, progress=progress))


def fixed_keys(scenario: Scenario, drawn: Instance) -> dict[str, Any]:
    """The keys that replace each random part of a loaded scenario by its value in `scenario.draw(...)`."""
    source, drawn = source_of(scenario), jax.tree.map(lambda x: np.asarray(x, np.float64), drawn)
    origin = drawn.origin
    start = {"position": drawn.position + origin * (not scenario.relative_start), "velocity": drawn.velocity}
    parts = {
        "agents": [{**drawn.agents.parameters, **start}],
        "leader": [{name: x + origin if name == "points" else x for name, x in vars(drawn.leader).items()}],
        "formation": [vars(formation) for formation in drawn.formations],
        "fault": [{"start": fault.start, **fault.parameters} for fault in drawn.faults],
        "hardware": [vars(drawn.hardware)] if drawn.hardware else [],
    }
    keys: dict[str, Any] = {"dimension": scenario.dimension}
    for name, each in parts.items():
        given = source.get(name, [])
        for k, (table, numbers) in enumerate(zip(given if isinstance(given, list) else [given], each, strict=False)):
            prefix = f"{name}.{k + 1}" if isinstance(given, list) else name
            # A Python object may hold ranges that its table does not mention.
            fix = [
                key
                for key, x in numbers.items()
                if isinstance(x, np.ndarray) and ("object" in table or isinstance(table.get(key.lower()), dict))
            ]
            keys |= {f"{prefix}.{key}": numbers[key] for key in fix}
    if isinstance(scenario.graph, RandomGraph):
        to, source_node = drawn.graph.to_links().nonzero()
        keys["graph"] = {"edges": [[int(j), int(i) + 1] for i, j in zip(to, source_node, strict=True) if j <= i]}
    return keys


def parse_axes(assignments: Sequence[str]) -> dict[str, list[Any]]:
    """`KEY=[a, b, c]` or `KEY=a,b,c` texts. A key that is repeated gets all of its values, each once."""
    axes: dict[str, list[Any]] = {}
    for assignment in assignments:
        ((key, given),) = tables.parse_assignments([assignment]).items()
        if isinstance(given, str):
            given = [tables.parse_assignments([f"item={item}"])["item"] for item in given.split(",")]
        axis = axes.setdefault(key.lower().replace("-", "_"), [])
        for value in given if isinstance(given, list) else [given]:
            if value not in axis:
                axis.append(value)
    return axes
