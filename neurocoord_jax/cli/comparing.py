"""`neurocoord compare`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from neurocoord_jax.cli import options, output, overwriting
from neurocoord_jax.cli.training import train_with_progress
from neurocoord_jax.cli.tuning import in_words, open_ended
from neurocoord_jax.exceptions import InputError

if TYPE_CHECKING:
    from neurocoord_jax.problem.scenario import Scenario


def _networks(scenario: "Scenario", wanted: bool, seeds: range, kind: str, epochs: int | None) -> list[tuple[Any, Any]]:
    """A network for each training seed, with the record of its training."""
    given = getattr(scenario.controller, "network", None)
    if wanted and given is None:
        return [train_with_progress(scenario, seed, kind, epochs) for seed in seeds]
    if len(seeds) > 1:
        raise InputError("--training-seeds needs a network to train, but weights are given or no policy uses one")
    return [(given, None)]


def _doubts(tuning: dict[str, Any]) -> list[str]:
    converged = all(tuning.get("converged_by_seed", [tuning["converged"]]))
    doubts = {"not converged": not converged, "goal missed": not tuning["goal_met"]}
    return [words for words, applies in doubts.items() if applies]


def _label(name: str, tuning: dict[str, Any] | None) -> str:
    return name if tuning is None else f"{name} ({', '.join(['tuned', *_doubts(tuning)])})"


def _outcome(tuning: dict[str, Any]) -> list[str]:
    """The cells for a tuning's gains, and for how it ended."""
    gains = [f"{name} = {in_words(value)}" for name, value in tuning["gains"].items() if value.any()]
    remarks = [*(_doubts(tuning) or ["converged"]), *(f"{name} at a bound" for name in tuning["at_bounds"])]
    return [", ".join(gains), ", ".join(remarks)]


def _print_tuning(summary: dict[str, Any]) -> None:
    if tunings := summary.get("tuning"):
        limits = next(iter(tunings.values()))["limits"].values()
        goal = ", ".join(f"{100 * each['wanted']:.6g}% {each['limit']}" for each in limits)
        rows = [[name, str(each["steps"]), *_outcome(each)] for name, each in tunings.items()]
        output.table(
            f"Each policy was tuned for the least error integral, with {goal}", ["", "steps", "gains", ""], rows
        )
    if fronts := summary.get("fronts"):
        effort, rows = summary["effort"], []
        for name, points in fronts.items():
            for point in points:
                numbers = (point["level"], point["median"][effort], point["median"]["error_integral"])
                rows.append([name, *map(output.number, numbers), output.share(point), *_outcome(point)])
        header = ["", "limit", f"median {effort}", "median error_integral", "bounded", "gains", ""]
        output.table("Fronts: each policy, tuned for the least error within each limit", header, rows, keys=2)


def compare(
    scenario: options.ScenarioName = "random-formations",
    n: options.Count = 1000,
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A policy or a kind of controller. Repeatable.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="First tune every policy, to convergence.")] = False,
    tune_steps: Annotated[int, typer.Option(min=0, help="As --tune, with at most this many steps for each.")] = 0,
    tune_seconds: Annotated[float | None, typer.Option(help="As --tune, with at most this long for each.")] = None,
    training_seeds: Annotated[int, typer.Option(min=1, max=100, help="Repeat with this many trained networks.")] = 1,
    front: Annotated[bool, typer.Option("--front", help="Draw each policy's front of error against effort.")] = False,
    effort: Annotated[str, typer.Option(metavar="METRIC", help="The effort of --front.")] = "control_energy",
    seed: options.Seed = 0,
    out: options.Folder = None,
    weights: options.Weights = None,
    network: options.NetworkKind = "compact",
    epochs: options.Epochs = None,
    settings: options.Settings = None,
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Train unless weights are given, then run the policies on the same unseen instances."""
    options.check_folder(out, overwrite)
    with overwriting.noting_inputs(out) as inputs:
        loaded, key = options.load(scenario, settings, weights), options.key_of(seed)
    overwriting.spare_in(inputs, out, "summary.json", "results-seed-*.nc", "*.png", "*.pdf")

    from neurocoord_jax.analysis import comparison, fairness
    from neurocoord_jax.analysis.plots.design import plot_fronts
    from neurocoord_jax.analysis.plots.sweeps import plot_comparison
    from neurocoord_jax.files.figures import save_figure
    from neurocoord_jax.files.policies import choose_policies
    from neurocoord_jax.files.results import save_results
    from neurocoord_jax.files.weights import save_network
    from neurocoord_jax.learning.course import Budget
    from neurocoord_jax.learning.goal import Goal
    from neurocoord_jax.learning.tuning import check_goal
    from neurocoord_jax.simulation.sweep import check_size

    check_size(n, len(loaded.template.times))
    laws, learned = choose_policies(loaded, policy)
    budget: dict[str, Any] = {"steps": tune_steps or None, "seconds": tune_seconds}
    # Bad input is refused before any training.
    Budget(**budget)
    for law in laws.values() if front else ():
        check_goal(loaded, law, Goal(effort))
    if learned and getattr(loaded.controller, "network", None) is None:
        overwriting.spare_in(inputs, out, "weights.npz", "weights-seed-*.npz")
    networks = _networks(loaded, bool(learned), range(seed, seed + training_seeds), network, epochs)
    policy_sets = [
        {name: law.replace(network=net) if name in learned else law for name, law in laws.items()}
        for net, _ in networks
    ]
    used, tunings = policy_sets, []
    if tune or tune_steps or tune_seconds is not None:
        with open_ended("Tuning the policies") as advance:
            tunings = [fairness.tune_policies(loaded, each, key, **budget, progress=advance) for each in policy_sets]
        used = [{name: result.controller for name, result in each.items()} for each in tunings]
    with output.progress("Running the policies", n * len(laws) * len(networks)) as advance:
        results = [comparison.compare(loaded, each, n, key, batch_size=batch_size, progress=advance) for each in used]
    summary = {**results[0].summary(), "gains": {name: law.gains for name, law in used[0].items()}}
    if tunings:
        summary["tuning"] = {name: result.summary() for name, result in tunings[0].items()}
    if len(results) > 1:
        summary["training_seeds"] = fairness.across_seeds(results)
        for name in summary.get("tuning", ()):
            summary["tuning"][name]["converged_by_seed"] = [each[name].converged for each in tunings]
    if front:
        with open_ended("Tuning along the fronts") as advance:
            points = fairness.fronts(loaded, policy_sets[0], n, key, effort=effort, **budget, progress=advance)
        summary |= {"fronts": points, "effort": effort}
    if json:
        print(output.to_json(summary))
    else:
        output.comparison(summary)
        _print_tuning(summary)

    out = out or options.new_folder("compare")
    overwriting.clear(out, overwrite)
    for k, (result, (net, training)) in enumerate(zip(results, networks, strict=True)):
        suffix = f"-seed-{seed + k}" if k else ""
        save_results(result, out / f"results{suffix}.nc", overwrite=overwrite)
        if training is not None:
            save_network(net, out / f"weights{suffix}.npz", record=training, overwrite=overwrite)
    output.write_json(summary, out / "summary.json", overwrite)
    labels = {name: _label(name, summary.get("tuning", {}).get(name)) for name in laws}
    labelled = comparison.Comparison({labels[name]: each for name, each in results[0].sweeps.items()})
    save_figure(plot_comparison(labelled), out / "comparison", overwrite=overwrite)
    if front:
        save_figure(plot_fronts(summary["fronts"], effort), out / "fronts", overwrite=overwrite)
    output.note(f"Wrote {out / 'comparison.png'}, with its PDF and the results.")


COMMANDS = (compare,)
