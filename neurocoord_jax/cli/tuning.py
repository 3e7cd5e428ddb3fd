"""`neurocoord tune` and `neurocoord worst-case`."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neurocoord_jax.cli import options, output, overwriting
from neurocoord_jax.cli.training import train_with_progress
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files import tables

if TYPE_CHECKING:
    from neurocoord_jax.learning.goal import Goal
    from neurocoord_jax.learning.objective import Objective
    from neurocoord_jax.learning.tuning import Tuning


def _repeatable(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=f"{help} Repeatable.")


Loss = Annotated[
    list[str] | None,
    _repeatable("--loss", "--minimise", metavar="METRIC[=WEIGHT]", help="A term of the loss, or file.py:function."),
]
_CHECKPOINT = "checkpoint.npz"


def _numbers(option: str, texts: list[str] | None) -> dict[str, Any]:
    """`NAME=NUMBER` texts."""
    found = {name.lower().replace("-", "_"): value for name, value in tables.parse_assignments(texts or []).items()}
    for name, value in found.items():
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise InputError(f"{option} {name} needs a number, got {value!r:.40}")
    return found


def _objective(loss: list[str] | None, **others: Any) -> "Objective":
    from neurocoord_jax.files.objects import load_object
    from neurocoord_jax.learning.objective import Objective

    if loss and len(loss) == 1 and ":" in loss[0]:
        return Objective(load_object(loss[0], Path()), **others)
    terms = [term if "=" in term else f"{term}=1" for term in loss or []]
    return Objective(_numbers("--loss", terms) or None, **others)


def _goal(
    objective: "Objective", at_most: list[str] | None, at_least: list[str] | None, share: list[str], bounded: float
) -> "Goal":
    from neurocoord_jax.learning.goal import Goal
    from neurocoord_jax.problem.success import Limit

    highs, lows = _numbers("--at-most", at_most), _numbers("--at-least", at_least)
    limits = {name: Limit(at_most=highs.get(name), at_least=lows.get(name)) for name in highs | lows}
    shares = _numbers("--share", [text if "=" in text else f"value={text}" for text in share])
    if "value" in shares and len(shares) > 1:
        raise InputError("give --share either one number for all limits, or METRIC=SHARE for each")
    return Goal(objective, limits, shares.get("value", shares), bounded)


def _ranges(texts: list[str] | None) -> dict[str, Any]:
    from neurocoord_jax.files.grids import parse_axes

    return {name.removeprefix("controller."): ends for name, ends in parse_axes(texts or []).items()}


def _scenario_keys(result: "Tuning") -> dict[str, Any]:
    """The keys that put the tuned values in the scenario's file."""
    from neurocoord_jax.learning.parameters import design_values

    keys = {f"controller.{name}": value for name, value in result.summary()["gains"].items()}
    for name, value in result.parameters.items():
        if name.startswith("formation."):
            keys |= {name: value, name.replace("places", "offsets"): None}
        else:
            assert result.scenario is not None
            keys[name] = design_values(result.scenario.template)[name]
    return keys


def open_ended(description: str) -> contextlib.AbstractContextManager[Callable[..., None]]:
    """A bar that counts steps, for a search that stops when it converges."""
    return output.progress(description, None)  # type: ignore[arg-type]


def in_words(values: Any) -> str:
    """A number, or nested lists of them."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return f"[{', '.join(map(in_words, values))}]" if isinstance(values, list) else output.number(values)


def _print_trust(report: dict[str, Any]) -> None:
    """What the goal was, and whether it was reached."""
    for name, value in report["parameters"].items():
        output.say(f"{name} = {in_words(value)}")
    terms = [name if weight == 1 else f"{name}^{weight:g}" for name, weight in report["minimised"].items()]
    held = "".join(f", with {name} no higher than at the start" for name in report["held_to_start"])
    print(f"\nMinimised: {' · '.join(terms) or 'your loss'}{held}.")
    rows = [
        [each["limit"], f"{100 * each['wanted']:.6g}%", _share_in_words(each), each["outcome"]]
        for each in report["limits"].values()
    ]
    output.table("Limits, on unseen instances", ["", "wanted", "kept by (95% interval)", ""], rows)
    spent = f"{report['steps']} steps, {report['runs']:,} runs and {report['seconds']:.1f} s"
    print(f"Converged after {spent}." if report["converged"] else f"NOT CONVERGED after {spent}. Allow more time.")
    if any(each["outcome"] == "unresolved" for each in report["limits"].values()):
        print("Unresolved runs leave a limit in doubt. A sweep with a looser solver.accuracy may settle them.")
    if report["at_bounds"]:
        print(f"At an end of its range: {', '.join(report['at_bounds'])}. --range sets another.")
    if not report["goal_met"]:
        print("GOAL NOT MET." + (" It seems impossible: loosen a limit, or tune more." if report["converged"] else ""))


def _share_in_words(verdict: dict[str, Any]) -> str:
    share, low, high = (f"{100 * each:.5g}%" for each in (verdict["share"], *verdict["interval"]))
    return f"{share} ({low} to {high})"


def tune(
    scenario: options.ScenarioName,
    out: options.Folder = None,
    names: Annotated[
        list[str] | None,
        _repeatable("--tune", metavar="NAME", help="A gain, gains (all), network, or a key such as agents.mass."),
    ] = None,
    with_network: Annotated[bool, typer.Option("--with-network", help="Tune the network's weights as well.")] = False,
    per_agent: Annotated[bool, typer.Option("--per-agent", help="Give each follower its own gains.")] = False,
    ranges: Annotated[
        list[str] | None, _repeatable("--range", metavar="NAME=LOW,HIGH", help="Keep a tuned value in this range.")
    ] = None,
    loss: Loss = None,
    at_most: Annotated[list[str] | None, _repeatable(metavar="METRIC=VALUE", help="An upper limit.")] = None,
    at_least: Annotated[list[str] | None, _repeatable(metavar="METRIC=VALUE", help="A lower limit.")] = None,
    share: Annotated[
        list[str] | None, _repeatable(metavar="[METRIC=]SHARE", help="The runs that must keep a limit: 0.99.")
    ] = None,
    bounded: Annotated[float, typer.Option(help="The share of the runs that must be bounded.")] = 0.999,
    tail: Annotated[float, typer.Option(help="Count only this worst share of the instances (CVaR).")] = 1.0,
    max_input: Annotated[float | None, typer.Option(help="Short for --at-most peak_input=VALUE.")] = None,
    seconds: Annotated[
        float | None, typer.Option(help="The most time for the search, without compiling, training and the report.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The most steps: 250, unless --seconds is given.")] = None,
    batch: Annotated[int, typer.Option(help="The most instances for each controller in a step.")] = 256,
    learning_rate: Annotated[float, typer.Option(help="Adam's first step, in e-folds of a gain.")] = 0.15,
    method: Annotated[str, typer.Option(metavar="auto|population|gradient", help="How to search.")] = "auto",
    n: Annotated[int, typer.Option("-n", "--instances", min=1, help="Unseen instances for the report.")] = 2000,
    seed: options.Seed = 0,
    weights: options.Weights = None,
    network: Annotated[
        str,
        typer.Option(
            metavar="compact|paper|none",
            help="What to train for a law of the neuro-adaptive paper that has no weights.",
        ),
    ] = "compact",
    epochs: options.Epochs = None,
    settings: options.Settings = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Tune the controller towards a goal. The folder's scenario.toml then runs as it is."""
    options.check_folder(out, overwrite or (out is not None and (out / _CHECKPOINT).exists()))
    with overwriting.noting_inputs(out) as inputs:
        loaded, key = options.load(scenario, settings, weights), options.key_of(seed)
        controller, objective = options.controller_of(loaded), _objective(loss, tail=tail, max_input=max_input)
    overwriting.spare_in(inputs, out, "scenario.toml", "weights.npz", "summary.json", "history.*", _CHECKPOINT)

    from neurocoord_jax.analysis.comparison import Comparison
    from neurocoord_jax.analysis.plots.design import plot_tuning
    from neurocoord_jax.control.laws import Adaptive, NonAdaptive
    from neurocoord_jax.control.networks import Network
    from neurocoord_jax.files.checkpoints import CheckpointFile
    from neurocoord_jax.files.figures import save_figure
    from neurocoord_jax.files.results import save_results
    from neurocoord_jax.files.scenarios import save_scenario
    from neurocoord_jax.files.weights import save_network
    from neurocoord_jax.learning import tuning
    from neurocoord_jax.learning.course import Budget
    from neurocoord_jax.learning.parameters import Space

    names = [*(names or ["gains"]), *(["network"] if with_network else [])]
    goal, limited = _goal(objective, at_most, at_least, share or [], bounded), _ranges(ranges)
    budget = Budget(steps, seconds, batch, learning_rate, method)
    trains = controller.network is None and network.lower() != "none" and isinstance(controller, Adaptive | NonAdaptive)
    # Bad input is refused before any training.
    Space(loaded, controller, [x for x in names if x != "network" or not trains] or None, per_agent, limited)
    tuning.check_goal(loaded, controller, goal)
    training = None
    if trains:
        trained, training = train_with_progress(loaded, seed, network, epochs)
        controller = controller.replace(network=trained)
    out = out or options.new_folder("tune")
    if overwrite:
        (out / _CHECKPOINT).unlink(missing_ok=True)
    checkpoint = CheckpointFile(out / _CHECKPOINT)
    how = {"goal": goal, "tune": names, "per_agent": per_agent, "ranges": limited, **dataclasses.asdict(budget)}
    with open_ended("Tuning") as advance:
        result = tuning.tune(loaded, controller, key, n=n, progress=advance, checkpoint=checkpoint, **how)

    both = Comparison({"before": result.before, "after": result.after})
    report = {**result.summary(), **both.summary()}
    if max_input is not None:
        report["over_max_input"] = {
            name: (each.bounded & (each.metrics.peak_input > max_input)).mean() for name, each in both.sweeps.items()
        }
    if json:
        print(output.to_json(report))
    else:
        output.tuning(report)
        _print_trust(report)

    overwriting.clear(out, overwrite=True)
    keys = _scenario_keys(result)
    if isinstance(result.controller.network, Network):
        save_network(result.controller.network, out / "weights.npz", record=training, overwrite=True)
        keys["controller.weights"] = "weights.npz"
    save_scenario(loaded, out / "scenario.toml", keys, overwrite=True)
    save_results(both, out / "results.nc", overwrite=True)
    output.write_json({**report, "history": result.history}, out / "summary.json", True)
    save_figure(plot_tuning(result.history), out / "history", overwrite=True)
    checkpoint.remove()
    output.note(f"Wrote {out / 'scenario.toml'}, with the history and the results.")


def worst_case(
    scenario: options.ScenarioName,
    out: Annotated[Path, typer.Option(help="The scenario file to write.")],
    loss: Loss = None,
    starts: Annotated[int, typer.Option(help="Random instances to climb from.")] = 64,
    steps: int = 30,
    seed: options.Seed = 0,
    weights: options.Weights = None,
    settings: options.Settings = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Search the scenario's distributions for what breaks its controller, and write that instance as a scenario."""
    options.check_file(out, overwrite)
    with overwriting.noting_inputs(out) as inputs:
        loaded = options.load(scenario, settings, weights)
        controller, objective = options.controller_of(loaded), _objective(loss) if loss else None
    overwriting.spare(inputs, out)

    from neurocoord_jax.files.grids import fixed_keys
    from neurocoord_jax.files.scenarios import save_scenario
    from neurocoord_jax.learning.search import find_worst_case
    from neurocoord_jax.system.metrics import Status

    with output.progress("Climbing", steps) as advance:
        found = find_worst_case(
            loaded,
            controller,
            options.key_of(seed),
            objective=objective,
            starts=starts,
            steps=steps,
            progress=advance,
        )
    keys = fixed_keys(loaded, found.drawn)
    save_scenario(loaded, out, keys, overwrite=overwrite)
    status = Status(int(found.run.status)).name
    growing, metrics = bool(found.run.growing), found.run.metrics.measured()
    report = {"status": status, "growing": growing, "end_time": found.run.end_time, "metrics": metrics}
    shares = [f"{kind}_at_{when}" for kind in ("escaped", "growing") for when in ("start", "end")]
    report |= {name: getattr(found, name) for name in ("loss", "typical_loss", *shares)}
    if json:
        print(output.to_json(report))
    else:
        print(f"The worst instance found ends as {'growing' if growing else status} at {found.run.end_time:.4g} s.")
        print(f"Its loss is {found.loss:.4g}; a typical instance's is {found.typical_loss:.4g}.")
        print(
            f"Of {starts} starts, {found.escaped_at_start:.0%} were escaping "
            f"at first, and {found.escaped_at_end:.0%} after climbing."
        )
        if found.growing_at_start or found.growing_at_end:
            print(f"{found.growing_at_start:.0%} seemed to be growing at first, and {found.growing_at_end:.0%} after.")
    output.note(f"Wrote {out}")


COMMANDS = (tune, worst_case)
