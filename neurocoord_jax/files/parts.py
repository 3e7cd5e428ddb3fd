"""Building a leader, a plant or a controller from its table."""

import dataclasses
from pathlib import Path
from typing import Any

from neurocoord_jax.control import baselines, distributed, laws
from neurocoord_jax.control.compensation import KernelCompensation
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.kernel import Grid
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.files import schema
from neurocoord_jax.files.numbers import read_numbers
from neurocoord_jax.files.objects import load_object
from neurocoord_jax.files.schema import kind_name
from neurocoord_jax.problem import forces, models, obstacles
from neurocoord_jax.problem.leaders import DynamicLeader, Leader, Polynomials, Waypoints
from neurocoord_jax.problem.plants import Dynamics
from neurocoord_jax.problem.tasks import Leaders
from neurocoord_jax.problem.tracing import explained
from neurocoord_jax.problem.vehicles.linear import Linear
from neurocoord_jax.problem.vehicles.mixed import Mixed
from neurocoord_jax.problem.vehicles.quadrotor import Quadrotor
from neurocoord_jax.problem.vehicles.unicycle import Unicycle

KINDS: dict[type, dict[str, Any]] = {
    Leader: {"waypoints": Waypoints, "kernel-paper": DynamicLeader(models.kernel_paper_leader, 0.0)},
    forces.Force: {"downwash": forces.Downwash, "process-noise": forces.ProcessNoise, "turbulence": forces.Turbulence},
    obstacles.Obstacle: {"ball": obstacles.Ball, "box": obstacles.Box, "wall": obstacles.Wall},
    Dynamics: {
        "aerial": models.Aerial,
        "two-link-arm": models.TwoLinkArm,
        "planar-vehicle": models.PlanarVehicle,
        "kernel-paper": models.KernelPaperPlant,
        "linear": Linear,
        "unicycle": Unicycle,
        "quadrotor": Quadrotor,
    },
    Controller: {
        "adaptive": laws.Adaptive,
        "non-adaptive": laws.NonAdaptive,
        "growth-aware": laws.GrowthAware,
        "expert": laws.Expert,
        "pd": baselines.PD,
        "sliding-mode": baselines.SlidingMode,
        "funnel": baselines.Funnel,
        "kernel": laws.Consensus,
        "no-compensation": laws.Consensus,
        "exact-compensation": laws.ExactCompensation,
        "consensus": laws.Consensus,
        "leader-observer": distributed.LeaderObserver,
        "adaptive-weights": distributed.AdaptiveWeights,
        "radial-basis": distributed.RadialBasis,
        "super-twisting": distributed.SuperTwisting,
        "event-triggered": distributed.EventTriggered,
    },
}
_OTHER_KINDS = {"leader": ["none"], "agents": ["mixed"]}
"""Those that stand for no single class, by table."""
_PUBLIC_NAMES: dict[type, str] = {
    Dynamics: "Plant or neurocoord_jax.Vehicle",
    forces.Force: "PairForce",
    obstacles.Obstacle: "Ball, Box or Wall",
}
_PATH_KEYS = ("file", "columns", "units", "smooth")
"""The keys of a leader that are the arguments of `read_path`."""


def read_flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{key} must be true or false, got {value!r:.80}")
    return value


def _model(base: type, table: str, part: schema.Part, folder: Path) -> Any:
    """The class, or the ready object, that a table starts from."""
    if kind_name(part.kind) != "python":
        if kind_name(part.kind) not in KINDS[base]:
            raise unknown(f"{table}.kind", part.kind, [*KINDS[base], *_OTHER_KINDS.get(table, []), "python"])
        return KINDS[base][kind_name(part.kind)]
    if "object" not in part.keys:
        raise InputError(f"the key '{table}.object' is missing")
    model = load_object(str(part.keys["object"]), folder)
    if not issubclass(model if isinstance(model, type) else type(model), base):
        wanted = _PUBLIC_NAMES.get(base, base.__name__)
        raise InputError(f"{table}.object must be a subclass or an instance of neurocoord_jax.{wanted}")
    return model


def build_part(base: type, table: str, part: schema.Part, folder: Path, others: tuple[str, ...] = ()) -> Any:
    """The object that a table describes. Its `others` keys are read elsewhere."""
    model = _model(base, table, part, folder)
    fields = {field.name: field for field in dataclasses.fields(model) if field.name != "network"}
    names = {name.lower(): name for name in (model.parameters if isinstance(model, Dynamics) else fields)}
    parameters = {}
    for key, value in part.keys.items():
        if key in others or (key == "object" and kind_name(part.kind) == "python"):
            continue
        if key not in names:
            raise unknown("key", f"{table}.{key}", [*names, *others])
        field = fields.get(names[key])
        if field is None or not field.metadata.get("static"):
            value = read_numbers(f"{table}.{key}", value)
        elif field.type is bool:
            value = read_flag(f"{table}.{key}", value)
        elif field.type is int and type(value) is not int:
            raise InputError(f"{table}.{key} must be a whole number, got {value!r:.80}")
        elif "Callable" in str(field.type):
            value = load_object(str(value), folder)
        parameters[names[key]] = value
    if not isinstance(model, type):
        return (
            model.with_parameters(parameters)
            if isinstance(model, Dynamics)
            else dataclasses.replace(model, **parameters)
        )
    for name, field in fields.items():
        if name not in parameters and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"the key '{table}.{name}' is missing")
    with explained(f"making the {table} {model.__name__}"):
        return model(**parameters)


def build_agents(part: schema.Part, folder: Path, others: tuple[str, ...]) -> Dynamics:
    if kind_name(part.kind) != "mixed":
        return build_part(Dynamics, "agents", part, folder, others)
    for key in part.keys.keys() - {"group", *others}:
        raise unknown("key", f"agents.{key}", ["group", *others])
    if not isinstance(part.keys.get("group"), list):
        raise InputError("a mixed team needs an [[agents.group]] table for each kind")
    groups = [schema.validate(schema.GroupTable, table, "agents.group") for table in part.keys["group"]]
    return Mixed([(build_part(Dynamics, "agents.group", group, folder), group.followers) for group in groups])


def build_obstacle(part: schema.Part, folder: Path) -> obstacles.Obstacle:
    keys = dict(part.keys)
    if "center" in keys and "centre" not in keys:
        keys["centre"] = keys.pop("center")
    centre = keys.get("centre")
    if isinstance(centre, list) and centre and isinstance(centre[0], list):
        keys.setdefault("count", len(centre))
    kind = part.kind or ("box" if "size" in keys else "wall" if "normal" in keys else "ball")
    return build_part(obstacles.Obstacle, "obstacle", schema.Part(kind=kind, **keys), folder)


def build_leaders(tables: list[schema.Part], folder: Path) -> Leader | Leaders | None:
    if len(tables) == 1 and kind_name(tables[0].kind) == "none":
        for key in tables[0].keys:
            raise InputError(f"leader.{key} does not apply to a leader of kind 'none'")
        return None
    if len(tables) == 1 and "heard_by" not in tables[0].keys:
        return _leader(tables[0], folder)
    leaders, heard_by = [], []
    for table in tables:
        if kind_name(table.kind) == "none":
            raise InputError("a leader of kind 'none' must be the only one")
        keys = dict(table.keys)
        hearers = keys.pop("heard_by", None)
        if not isinstance(hearers, list) or not all(type(follower) is int for follower in hearers):
            raise InputError("each of several leaders needs leader.heard_by, a list of the followers that hear it")
        leaders.append(_leader(schema.Part(kind=table.kind, **keys), folder))
        heard_by.append(hearers)
    return Leaders(leaders, heard_by)


def _leader(part: schema.Part, folder: Path) -> Leader:
    if kind_name(part.kind) != "waypoints":
        return build_part(Leader, "leader", part, folder)
    if "file" not in part.keys:
        if given := part.keys.keys() & _PATH_KEYS:
            raise InputError(f"leader.{min(given)} applies only to a path from leader.file")
        return build_part(Leader, "leader", part, folder, _PATH_KEYS)
    from neurocoord_jax.files.paths import read_path  # pandas is slow to import

    if given := {"times", "points"} & part.keys.keys():
        raise InputError(f"give either leader.file or leader.{min(given)}")
    # A leader that stops at every row needs every row.
    smooth = part.keys.get("smooth", 0 if part.keys.get("stop") else None)
    path = read_path(folder / str(part.keys["file"]), part.keys.get("columns"), part.keys.get("units"), smooth)
    if isinstance(path, Polynomials):
        if given := part.keys.keys() - _PATH_KEYS:
            raise InputError(f"leader.{min(given)} does not apply to a file of polynomials")
        return path
    names = ("times", "points") if part.keys.get("stop") else ("times", "points", "start_velocity", "end_velocity")
    keys = {name: getattr(path, name).tolist() for name in names} | part.keys
    return build_part(Leader, "leader", schema.Part(kind=part.kind, **keys), folder, _PATH_KEYS)


def _compensation(table: schema.KernelTable | None, folder: Path) -> KernelCompensation:
    if table is None:
        raise InputError("a controller of kind 'kernel' needs a [kernel] table")
    options = table.model_dump(exclude={"low", "high", "spacing", "data", "columns", "units"}, exclude_none=True)
    options = {key: kind_name(value) if isinstance(value, str) else value for key, value in options.items()}
    compensation = KernelCompensation(Grid(table.low, table.high, table.spacing), **options)
    if table.data is None:
        if table.columns or table.units:
            raise InputError("kernel.columns and kernel.units apply only to the files of kernel.data")
        return compensation
    from neurocoord_jax.files.logs import read_samples

    files = folder / table.data if isinstance(table.data, str) else [folder / name for name in table.data]
    return compensation.fit(read_samples(files, table.columns, table.units))


def build_controller(table: str, part: schema.Part, kernel: schema.KernelTable | None, folder: Path) -> Controller:
    others: tuple[str, ...] = ("weights", "name", "network") if table == "policy" else ("weights",)
    if kind_name(part.kind) == "non-adaptive":
        # So that switching the kind of an adaptive scenario's controller is enough.
        others += tuple(laws.Adaptive.gain_fields().keys() - laws.NonAdaptive.gain_fields().keys() & part.keys.keys())
    controller = build_part(Controller, table, part, folder, others)
    if "weights" in part.keys:
        from neurocoord_jax.files.weights import load_network  # flax is slow to import

        return controller.replace(network=load_network(folder / str(part.keys["weights"])))
    return controller.replace(network=_compensation(kernel, folder)) if kind_name(part.kind) == "kernel" else controller
