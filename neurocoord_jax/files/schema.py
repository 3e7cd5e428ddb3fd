"""The tables and keys of a scenario file, and readable errors for those that do not fit."""

import typing
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Discriminator, Field, Tag

from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.problem.generators import SHAPES

FORMAT = 1


def kind_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


class Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)


class Part(pydantic.BaseModel):
    """A leader, plant or controller: its kind, and that kind's parameters."""

    model_config = pydantic.ConfigDict(extra="allow", strict=True)
    kind: str

    @property
    def keys(self) -> dict[str, Any]:
        return self.model_extra or {}


class GraphTable(Table):
    """The keys that every kind of graph takes."""

    kind: str = "edges"
    start: float = 0.0
    range: Any = None


class EdgesTable(GraphTable):
    edges: list[list[int | float]]
    followers: int | None = None
    directed: bool = False
    sparse: bool | None = None


class AdjacencyTable(GraphTable):
    adjacency: list[list[float]]
    pinning: list[float] | None = None
    sparse: bool | None = None


class RandomGraphTable(GraphTable):
    followers: int
    link_probability: float = 0.5
    pin_probability: float = 0.5


class ProximityTable(GraphTable):
    followers: int
    range: Any
    pinned: list[int] | None = None


class ShapeTable(GraphTable):
    followers: int
    pinned: list[int] | None = None
    pin_every: Annotated[int, Field(ge=1)] | None = None
    sparse: bool | None = None


class GridTable(ShapeTable):
    columns: int | None = None


_GRAPHS: dict[str, type[GraphTable]] = {
    "edges": EdgesTable,
    "adjacency": AdjacencyTable,
    "random": RandomGraphTable,
    "proximity": ProximityTable,
    **dict.fromkeys(SHAPES, ShapeTable),
    "grid": GridTable,
}
GRAPH_KEYS = tuple(dict.fromkeys(key for table in _GRAPHS.values() for key in table.model_fields))


def _graph_kind(table: Any) -> str:
    """What is no table is left for the default kind to refuse."""
    if not isinstance(table, dict):
        return "edges"
    return kind_name(str(table.get("kind", "adjacency" if "adjacency" in table else "edges")))


if typing.TYPE_CHECKING:
    AnyGraphTable = GraphTable
else:
    _TAGGED = tuple(Annotated[table, Tag(kind)] for kind, table in _GRAPHS.items())
    AnyGraphTable = Annotated[typing.Union[_TAGGED], Discriminator(_graph_kind)]  # noqa: UP007


class FaultTable(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow", strict=True)
    start: Any
    follower: int


class HardwareTable(Table):
    rate: Any
    saturation: Any = None
    noise: Any = None
    delay: Any = None
    packet_loss: Any = None
    range: Any = None
    late_packets: str = "as-is"


class ActuatorTable(Table):
    lag: Any = None
    limit: Any = None


class SafetyTable(Table):
    radius: Any
    leader_radius: Any = None
    avoid: Annotated[bool | str, BeforeValidator(lambda x: x if isinstance(x, bool) else str(x))] = False
    range: Any = None
    rate: Any = None
    margin: Any = None
    detour: Any = None
    separation: Any = None
    assign: bool = False
    neighbours: int | None = None


class ObstacleTable(Part):
    kind: str = ""
    """By default, the one that its keys show."""


class PresenceTable(Table):
    follower: int
    joins: float = 0.0
    leaves: float = float("inf")


class MetricsTable(Table):
    after: float | None = None


class MetricTable(Table):
    name: str
    function: str
    reduce: str
    after: float | None = None
    before: float | None = None
    unit: str = ""
    stop: bool = False


class GroupTable(Part):
    followers: list[int]


class KernelTable(Table):
    low: list[float]
    high: list[float]
    spacing: float
    bandwidth: float | str
    kernel: str | None = None
    smooth: bool | None = None
    samples: int | None = None
    data: str | list[str] | None = None
    columns: dict[str, Any] | None = None
    units: dict[str, Any] | None = None
    noise_variance: float | None = None
    lipschitz: float | None = None
    leader_speed: float | None = None
    delta: float | None = None


class Offset(Table):
    edge: Annotated[list[int], Field(min_length=2, max_length=2)]
    offset: list[float]


class FormationTable(Table):
    start: float = 0.0
    places: Any = None
    offsets: list[Offset] | None = None
    path: str | None = None
    frame: str = "world"


class SolverTable(Table):
    accuracy: float | None = None
    method: str | None = None
    rtol: float | None = None
    atol: float | None = None
    dt: float | None = None
    max_dt: float | None = None
    max_steps: Annotated[
        int | None, BeforeValidator(lambda n: int(n) if isinstance(n, float) and n % 1 == 0 else n)
    ] = None
    escape: float | None = None
    settling_band: float | None = None


class LimitTable(Table):
    at_least: float | None = None
    at_most: float | None = None


def _listed(tables: Any) -> Any:
    return [tables] if isinstance(tables, dict) else tables


class ScenarioFile(Table):
    format: Literal[1] = 1
    duration: float
    save_every: float = 1.0
    dimension: int | None = None
    graph: Annotated[list[AnyGraphTable], BeforeValidator(_listed), Field(min_length=1)]
    leader: Annotated[list[Part], BeforeValidator(_listed), Field(min_length=1)]
    formation: Annotated[list[FormationTable], BeforeValidator(_listed)] = [FormationTable(places=0.0)]
    agents: Part
    controller: Part | None = None
    policy: Annotated[list[Part], BeforeValidator(_listed)] = []
    kernel: KernelTable | None = None
    fault: Annotated[list[FaultTable], BeforeValidator(_listed)] = []
    hardware: HardwareTable | None = None
    actuator: ActuatorTable = ActuatorTable()
    force: Annotated[list[Part], BeforeValidator(_listed)] = []
    presence: Annotated[list[PresenceTable], BeforeValidator(_listed)] = []
    safety: SafetyTable | None = None
    obstacle: Annotated[list[ObstacleTable], BeforeValidator(_listed)] = []
    metrics: MetricsTable = MetricsTable()
    metric: Annotated[list[MetricTable], BeforeValidator(_listed)] = []
    solver: SolverTable = SolverTable()
    success: dict[str, LimitTable] = {}


def _table_in(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        return annotation
    return next(filter(None, map(_table_in, typing.get_args(annotation))), None)


def validate[Model: pydantic.BaseModel](model: type[Model], data: Any, where: str = "") -> Model:
    """`data` as a `model`, or an error that names the first faulty key. Unknown keys come first."""
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    if fault["type"] == "union_tag_invalid":
        raise unknown("graph.kind", str(fault["input"]["kind"]), _GRAPHS)
    path = [str(part + 1) if isinstance(part, int) else part for part in fault["loc"]]
    graph_kind = path.pop(2) if path[:1] == ["graph"] and len(path) > 2 else None
    if len(path) > 1 and path[1] == "1" and isinstance(data.get(path[0]), dict):
        del path[1]
    key = ".".join(filter(None, [where, *path]))
    if fault["type"] == "extra_forbidden" and graph_kind:
        if path[-1] in GRAPH_KEYS:
            raise InputError(f"{key} does not apply to a graph of kind '{graph_kind}'")
        raise unknown("key", key, GRAPH_KEYS)
    if fault["type"] == "extra_forbidden":
        for part in fault["loc"][:-1]:
            if part in model.model_fields:
                model = _table_in(model.model_fields[part].annotation)
        raise unknown("key", key, model.model_fields)
    if key == "format":
        raise InputError(f"the file has format {fault['input']!r}, and this release reads format {FORMAT}")
    if key == "metrics" and isinstance(fault["input"], list):
        raise InputError("write [[metric]] for each metric of your own: [metrics] is one table, with the key 'after'")
    if fault["type"] == "missing":
        given = [name for name in fault["input"] if name not in ScenarioFile.model_fields]
        raise InputError(f"the key '{key}' is missing" + (f"; its table has {', '.join(given)}" if given else ""))
    message = "Input should be a table" if fault["type"] == "model_type" else fault["msg"]
    raise InputError(f"{key}: {message.replace('Input should', 'should')}, got {fault['input']!r:.80}")
