"""Building a scenario from the tables of its file, and writing one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files import archive, parts, schema, tables
from neurocoord_jax.files.numbers import read_numbers, reading_from
from neurocoord_jax.files.objects import load_object
from neurocoord_jax.files.relocation import relative_files
from neurocoord_jax.files.schema import kind_name
from neurocoord_jax.problem.actuators import Actuator
from neurocoord_jax.problem.events import Fault, GraphSwitch
from neurocoord_jax.problem.forces import Force
from neurocoord_jax.problem.formations import Formation
from neurocoord_jax.problem.generators import RandomGraph, make_graph
from neurocoord_jax.problem.graphs import Graph, check_team
from neurocoord_jax.problem.hardware import Hardware
from neurocoord_jax.problem.leaders import Polynomials
from neurocoord_jax.problem.metrics import Metric
from neurocoord_jax.problem.plants import Dynamics
from neurocoord_jax.problem.safety import Safety
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.problem.success import Limit
from neurocoord_jax.problem.tasks import Leaders, Presence
from neurocoord_jax.system.constants import check_success

_START_KEYS = ("position", "velocity", "relative_start")


def _graph(table: schema.GraphTable, followers: int) -> Any:
    match table:
        case schema.EdgesTable():
            count = table.followers or followers
            return Graph.from_edges(table.edges, count, directed=table.directed, sparse=table.sparse)
        case schema.AdjacencyTable():
            pinning = [0.0] * len(table.adjacency) if table.pinning is None else table.pinning
            return Graph.from_adjacency(table.adjacency, pinning, sparse=table.sparse)
        case schema.RandomGraphTable():
            return RandomGraph(table.followers, table.link_probability, table.pin_probability)
        case schema.ProximityTable():
            check_team(table.followers)
            pinned = range(1, table.followers + 1) if table.pinned is None else table.pinned
            return make_graph("complete", table.followers, pinned, sparse=False)
    assert isinstance(table, schema.ShapeTable)
    columns = table.columns if isinstance(table, schema.GridTable) else None
    return make_graph(kind_name(table.kind), table.followers, _pinned(table), columns=columns, sparse=table.sparse)


def _pinned(table: schema.ShapeTable) -> Sequence[int]:
    if table.pin_every is None:
        return [1] if table.pinned is None else table.pinned
    if table.pinned is not None:
        raise InputError("give either graph.pinned or graph.pin_every")
    check_team(table.followers)
    return range(1, table.followers + 1, table.pin_every)


def _graphs(schedule: list[schema.GraphTable], listed: set[int]) -> tuple[Any, list[GraphSwitch]]:
    """`listed` holds the lengths of the per-follower lists, which reveal a last follower with no edge."""
    if schedule[0].start != 0:
        raise InputError(f"graph.start must begin at 0, got {schedule[0].start:g}")
    edges = [edge for table in schedule if isinstance(table, schema.EdgesTable) for edge in table.edges]
    nodes = [node for edge in edges for node in edge[:2] if node % 1 == 0]
    stated = [getattr(table, "followers", None) or 0 for table in schedule]
    followers = int(max([*nodes, *(listed if len(listed) == 1 else ()), *stated]))
    first, *later = (_graph(table, followers) for table in schedule)
    return first, [GraphSwitch(graph, table.start) for graph, table in zip(later, schedule[1:], strict=True)]


def _fault(table: schema.FaultTable, agents: Dynamics) -> Fault:
    names = {name.lower(): name for name in agents.parameters}
    changes = {
        names.get(key, key): read_numbers(f"fault.{key}", value) for key, value in (table.model_extra or {}).items()
    }
    return Fault(table.follower, changes, read_numbers("fault.start", table.start))


def _policies(file: schema.ScenarioFile, folder: Path) -> dict[str, Controller]:
    policies = {}
    for part in file.policy:
        name = str(part.keys.get("name", kind_name(part.kind)))
        if name in policies:
            raise InputError(f"two policies are named '{name}': give each its own name")
        policies[name] = parts.build_controller("policy", part, file.kernel, folder)
    return policies


def _link_range(schedule: list[schema.GraphTable]) -> Any:
    if any(table.range != schedule[0].range for table in schedule):
        raise InputError("all graphs of a schedule must have the same graph.range")
    return None if schedule[0].range is None else read_numbers("graph.range", schedule[0].range)


def _numbers_of(name: str, table: schema.Table, *others: str) -> dict[str, Any]:
    """The numbers that a table gives. Its `others` keys are read elsewhere."""
    return {key: read_numbers(f"{name}.{key}", x) for key, x in table if x is not None and key not in others}


def _hardware(table: schema.HardwareTable) -> Hardware:
    return Hardware(**_numbers_of("hardware", table, "late_packets"), late_packets=kind_name(table.late_packets))


def _safety(file: schema.ScenarioFile, folder: Path) -> Safety | None:
    if file.safety is None:
        if file.obstacle:
            raise InputError("obstacles need followers with bodies: set safety.radius")
        return None
    options = file.safety.model_dump(include={"avoid", "assign", "neighbours"}, exclude_none=True)
    numbers = _numbers_of("safety", file.safety, *options)
    if isinstance(options["avoid"], str):
        options["avoid"] = kind_name(options["avoid"])
    return Safety(obstacles=[parts.build_obstacle(part, folder) for part in file.obstacle], **numbers, **options)


def _metrics(listed: list[schema.MetricTable], folder: Path) -> dict[str, Metric]:
    metrics = {}
    for table in listed:
        name = kind_name(table.name).replace("-", "_")
        if name in metrics:
            raise InputError(f"two metrics are named '{name}': give each its own name")
        options = table.model_dump(include={"after", "before", "unit", "stop"})
        metrics[name] = Metric(
            load_object(table.function, folder), kind_name(table.reduce).replace(" ", "-"), **options
        )
    return metrics


def _formation(table: schema.FormationTable, followers: int, folder: Path) -> Formation:
    path = None if table.path is None else load_object(table.path, folder)
    return Formation(_places(table, followers), table.start, path=path, frame=kind_name(table.frame))


def _places(table: schema.FormationTable, followers: int) -> Any:
    if table.path is not None and table.places is None and table.offsets is None:
        return 0.0
    if (table.places is None) == (table.offsets is None):
        raise InputError("each formation needs either 'places' or 'offsets'")
    if table.offsets is None:
        return read_numbers("formation.places", table.places)
    offsets = {(row.edge[0], row.edge[1]): row.offset for row in table.offsets}
    if len(offsets) < len(table.offsets):
        raise InputError("formation.offsets lists an edge twice")
    return Formation.from_offsets(offsets, followers).places


def _limit(name: str, table: schema.LimitTable) -> Limit:
    try:
        return Limit(**table.model_dump())
    except InputError as error:
        raise InputError(f"success.{name}: {error}") from None


def _shapes(*values: Any) -> list[tuple[int, ...]]:
    return [value.shape for value in values if getattr(value, "ndim", 0) == 2]


def build_scenario(source: Mapping[str, Any], folder: Path = Path()) -> Scenario:
    """The scenario with these tables. Files that they name are sought from `folder`."""
    with reading_from(folder):
        return _built(source, folder)


def _built(source: Mapping[str, Any], folder: Path) -> Scenario:
    file = schema.validate(schema.ScenarioFile, source)
    leader, agents = parts.build_leaders(file.leader, folder), parts.build_agents(file.agents, folder, _START_KEYS)
    start = file.agents.keys
    if "position" not in start:
        raise InputError("the key 'agents.position' is missing")
    if "velocity" in start and agents.order == 1:
        raise InputError("agents.velocity does not apply to first-order agents")
    position = read_numbers("agents.position", start["position"])
    velocity = read_numbers("agents.velocity", start.get("velocity", 0.0))
    places = [read_numbers("formation.places", table.places) for table in file.formation if table.places is not None]
    graph, switches = _graphs(file.graph, {shape[0] for shape in _shapes(position, velocity, *places)})
    formations = [_formation(table, graph.followers, folder) for table in file.formation]
    first = leader.leaders[0] if isinstance(leader, Leaders) else leader
    route = first.coefficients[:, 0] if isinstance(first, Polynomials) else getattr(first, "points", None)
    shapes = _shapes(route, position, velocity, *(f.places for f in formations))
    scenario = Scenario(
        graph=graph,
        switches=switches,
        leader=leader,
        formations=formations,
        agents=agents,
        faults=[_fault(table, agents) for table in file.fault],
        hardware=None if file.hardware is None else _hardware(file.hardware),
        actuator=Actuator(**_numbers_of("actuator", file.actuator)),
        forces=[parts.build_part(Force, "force", part, folder) for part in file.force],
        presence=[Presence(**table.model_dump()) for table in file.presence],
        link_range=_link_range(file.graph),
        safety=_safety(file, folder),
        metrics=_metrics(file.metric, folder),
        metrics_after=file.metrics.after,
        position=position,
        velocity=velocity,
        relative_start=parts.read_flag("agents.relative_start", start.get("relative_start", False)),
        dimension=file.dimension if file.dimension is not None else shapes[0][1] if shapes else None,
        duration=file.duration,
        save_every=file.save_every,
        solver=SolverSettings(**file.solver.model_dump(exclude_none=True)),
        controller=file.controller and parts.build_controller("controller", file.controller, file.kernel, folder),
        success={name: _limit(name, table) for name, table in file.success.items()},
        policies=_policies(file, folder),
        source={"format": schema.FORMAT, **source},
        folder=folder,
    )
    for controller in filter(None, [scenario.controller, *scenario.policies.values()]):
        controller.check_fits(*scenario.template.team)
        check_success(scenario, controller)
    return scenario


def load_scenario(scenario: str | Path, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read a scenario from a TOML file or a preset. A file that names a Python object runs that code.

    Args:
        scenario: The file's path, or a preset's name.
        overrides: Values that replace the file's, by dotted keys. A number in a key picks from a list, from 1.

    Returns:
        The scenario, with the `controller` that the file names.

    >>> scenario = load_scenario("kernel-consensus", {"duration": 1, "controller.k": 5})
    >>> scenario.followers, float(scenario.controller.k)
    (4, 5.0)
    """
    path = tables.locate(scenario)
    return build_scenario(tables.overridden(tables.read(path), overrides or {}), path.parent)


def vary(scenario: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """A loaded scenario with some of its file's values changed.

    Args:
        scenario: From `load_scenario`. For one that was built in Python, use `Scenario.replace`.
        overrides: The new values, by dotted keys.

    Returns:
        A new scenario.

    >>> scenario = load_scenario("kernel-consensus", {"duration": 1})
    >>> vary(scenario, {"graph.followers": 6}).followers
    6
    """
    return build_scenario(tables.overridden(source_of(scenario), overrides), scenario.folder)


def source_of(scenario: Scenario) -> dict[str, Any]:
    if scenario.source is None:
        raise InputError("this needs a scenario that was loaded from a file, and not changed since")
    return scenario.source


def save_scenario(
    scenario: Scenario,
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write a loaded scenario as a TOML file, which runs as it is from its new place.

    Args:
        scenario: From `load_scenario` or `vary`.
        path: The file to write.
        overrides: Values to change first, by dotted keys.
        overwrite: Whether an existing file may be replaced.

    >>> save_scenario(load_scenario("kernel-consensus", {"duration": 1}), "softer.toml", {"controller.k": 5})
    >>> float(load_scenario("softer.toml").controller.k)
    5.0
    """
    source = tables.overridden(
        source_of(scenario), {**relative_files(scenario, Path(path).parent), **(overrides or {})}
    )
    with archive.writing(path, overwrite) as scratch:
        scratch.write_text(tomli_w.dumps(source), encoding="utf-8")
