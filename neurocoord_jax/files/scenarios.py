"""Building a scenario from the tables of its file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neurocoord_jax.control import laws
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.files import schema, tables
from neurocoord_jax.problem.formations import Formation
from neurocoord_jax.problem.graphs import Graph, RandomGraph
from neurocoord_jax.problem.leaders import Waypoints
from neurocoord_jax.problem.plants import Aerial
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.problem.values import Uniform, numbers

KINDS: dict[str, dict[str, Any]] = {
    "leader": {"waypoints": Waypoints},
    "agents": {"aerial": Aerial},
    "controller": {
        "adaptive": laws.Adaptive,
        "non-adaptive": laws.NonAdaptive,
        "growth-aware": laws.GrowthAware,
        "expert": laws.Expert,
    },
}
_START_KEYS = ("position", "velocity", "relative_start")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers(key: str, value: Any) -> Any:
    """A number, nested lists of numbers, or a table that draws them."""
    if isinstance(value, dict):
        table = schema.validate(schema.UniformTable, value, key)
        low, high = (_numbers(key, bound) for bound in table.uniform)
        return Uniform(low, high, table.per.lower())
    if not _is_numeric(value):
        raise InputError(f"{key} must be numbers, or a table like {{ uniform = [0, 1] }}; got {value!r:.80}")
    try:
        return numbers(value)
    except InputError:
        raise InputError(f"{key} has a wrong shape: its rows differ in length") from None


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{key} must be true or false, got {value!r:.80}")
    return value


def _kind(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _part(table: str, part: schema.Part, others: tuple[str, ...] = ()) -> Any:
    """The leader, plant or controller that a table describes. Its `others` keys are read elsewhere."""
    if _kind(part.kind) not in KINDS[table]:
        raise unknown(f"{table}.kind", part.kind, KINDS[table])
    kind, given = KINDS[table][_kind(part.kind)], part.model_extra or {}
    fields = {field.name: field for field in dataclasses.fields(kind) if field.name != "network"}
    parameters = {}
    for name, value in given.items():
        if name in fields:
            read = _flag if fields[name].type is bool else _numbers
            parameters[name] = read(f"{table}.{name}", value)
        elif name not in others:
            raise unknown("key", f"{table}.{name}", [*fields, *others])
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"the key '{table}.{name}' is missing")
    return kind(**parameters)


def _graph(table: schema.GraphTable, listed: set[int]) -> Graph | RandomGraph:
    """`listed` holds the lengths of the per-follower lists, which reveal a last follower with no edge."""
    kind = _kind(table.kind)
    keys = {"edges": {"edges"}, "random": {"link_probability", "pin_probability"}}
    if kind not in keys:
        raise unknown("graph.kind", table.kind, keys)
    if stray := table.model_fields_set - keys[kind] - {"kind", "followers"}:
        raise InputError(f"graph.{min(stray)} does not apply to a graph of kind '{kind}'")
    if kind == "random":
        if table.followers is None:
            raise InputError("the key 'graph.followers' is missing")
        return RandomGraph(table.followers, table.link_probability, table.pin_probability)
    if table.edges is None:
        raise InputError("the key 'graph.edges' is missing")
    followers = table.followers
    if followers is None and len(listed) == 1:
        followers = max([*listed, *(node for edge in table.edges for node in edge)])
    return Graph.from_edges(table.edges, followers)


def _formation(table: schema.FormationTable, followers: int) -> Formation:
    if (table.places is None) == (table.offsets is None):
        raise InputError("each formation needs either 'places' or 'offsets'")
    if table.offsets is None:
        return Formation(_numbers("formation.places", table.places), table.start)
    offsets = {(row.edge[0], row.edge[1]): row.offset for row in table.offsets}
    if len(offsets) < len(table.offsets):
        raise InputError("formation.offsets lists an edge twice")
    return Formation.from_offsets(offsets, followers, table.start)


def _shapes(*values: Any) -> list[tuple[int, ...]]:
    return [value.shape for value in values if getattr(value, "ndim", 0) == 2]


def _controller(part: schema.Part, folder: Path) -> Controller:
    if _kind(part.kind) == "non-adaptive":
        # So that switching the kind of an adaptive scenario's controller is enough.
        adaptation = laws.Adaptive.gain_fields().keys() - laws.NonAdaptive.gain_fields().keys()
        part = schema.Part(**{key: value for key, value in part if key not in adaptation})
    controller = _part("controller", part, ("weights",))
    weights = (part.model_extra or {}).get("weights")
    if weights is None:
        return controller
    from neurocoord_jax.files.weights import load_network  # flax is slow to import

    return controller.replace(network=load_network(folder / str(weights)))


def build_scenario(source: Mapping[str, Any], folder: Path = Path()) -> Scenario:
    """The scenario with these tables. Files that they name are sought from `folder`."""
    file = schema.validate(schema.ScenarioFile, source)
    leader, agents = _part("leader", file.leader), _part("agents", file.agents, _START_KEYS)
    start = file.agents.model_extra or {}
    if "position" not in start:
        raise InputError("the key 'agents.position' is missing")
    position = _numbers("agents.position", start["position"])
    velocity = _numbers("agents.velocity", start.get("velocity", 0.0))
    places = [
        _numbers("formation.places", table.places) for table in file.formation if table.places is not None
    ]
    graph = _graph(file.graph, {shape[0] for shape in _shapes(position, velocity, *places)})
    formations = [_formation(table, graph.followers) for table in file.formation]
    shapes = _shapes(getattr(leader, "points", None), position, velocity, *(f.places for f in formations))
    scenario = Scenario(
        graph=graph,
        leader=leader,
        formations=formations,
        agents=agents,
        position=position,
        velocity=velocity,
        relative_start=_flag("agents.relative_start", start.get("relative_start", False)),
        dimension=file.dimension if file.dimension is not None else shapes[0][1] if shapes else 3,
        duration=file.duration,
        save_every=file.save_every,
        solver=SolverSettings(**file.solver.model_dump(exclude_none=True)),
        controller=None if file.controller is None else _controller(file.controller, folder),
        source={"format": schema.FORMAT, **source},
    )
    if scenario.controller is not None:
        scenario.controller.check_fits(scenario.followers, scenario.dimension, agents.order)
    return scenario


def load_scenario(scenario: str | Path, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read a TOML file or a preset. `overrides` sets dotted keys, as in `{"controller.k2": 5}`."""
    path = tables.locate(scenario)
    return build_scenario(tables.overridden(tables.read(path), overrides or {}), path.parent)
