"""The paragraph of method for a report, written from the record that results carry."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from neurocoord_jax.analysis import wording
from neurocoord_jax.analysis.labels import printable
from neurocoord_jax.analysis.wording import Summary
from neurocoord_jax.simulation.sampling import REPLICATES

Record = Mapping[str, Any]


def type_name(part: Record) -> str:
    """The class of a recorded plant, law or solver, without its module.

    >>> type_name({"type": "robots.Rover"})
    'Rover'
    """
    return printable(str(part.get("type", "unknown")).rpartition(".")[2])


def _instances(content: str, summaries: Sequence[Summary], record: Record) -> str:
    if record.get("seed") is not None:
        source = f"seed {record['seed']}"
    elif "key" in record:
        source = f"the JAX key with data {record['key']}"
    else:
        source = "a seed that was not recorded"
    if record.get("points") == "sobol":
        source += f" as Sobol points in {REPLICATES} independent scrambles"
    if content == "run":
        instance = f"Instance {record['index']}" if "index" in record else "One instance"
        return f"{instance} of {source} was run."
    count = summaries[0]["instances"]
    instances = f"{count:,} instance{'' if count == 1 else 's'}, drawn from {source}"
    if len(summaries) == 1:
        return f"The controller was run on {instances}."
    each = "cells of the grid" if content == "grid" else "policies"
    return f"Each of the {len(summaries):,} {each} was run on the same {instances}."


def _problem(problem: Record) -> Iterator[str]:
    if "duration" in problem:
        plant = type_name(problem.get("agents", {}))
        plant = "given by the scenario's own functions" if plant == "FunctionPlant" else plant
        yield f"A run lasts {problem['duration']:g} s, and its plant is {plant}."
    if stopping := [printable(name) for name, metric in problem.get("metrics", {}).items() if metric["stop"]]:
        yield f"It ends early at the time of {' or '.join(stopping)}."
    if problem.get("metrics_after"):
        yield f"The largest position error is taken from {problem['metrics_after']:g} s on."
    if problem.get("hardware"):
        yield "The controller is sampled."


def _solver(solver: Record, summaries: Sequence[Summary]) -> Iterator[str]:
    method = solver.get("method")
    name = "default" if method is None else printable(method) if isinstance(method, str) else type_name(method)
    fixed = [f"{key} = {solver[key]:g}" for key in ("rtol", "atol", "dt") if solver.get(key) is not None]
    if fixed:
        yield f"Each run was solved once by neurocoord-jax's {name} method, with {wording.listed(fixed)}."
    elif "accuracy" in solver:
        yield (
            f"Each run was solved by neurocoord-jax's {name} method, at tighter and tighter tolerances until two "
            f"solves agreed to {100 * solver['accuracy']:g}%; where none did, it is counted as unresolved."
        )
    else:
        yield "The solver's settings were not recorded."
    yield wording.accuracy(summaries)


def _statistics(content: str, summaries: Sequence[Summary], record: Record) -> Iterator[str]:
    if "problem" in record and "solver_version" not in record:
        yield "A run is bounded if it reaches the end without diverging: these runs predate the test for growth."
    else:
        yield "A run is bounded if it reaches the end without diverging, and its error is not still growing there."
    yield from dict.fromkeys(map(wording.success_rule, summaries))
    if content == "run":
        return
    if record.get("points") == "sobol":
        intervals = "Clopper-Pearson's, at the effective sample size that the scatter between the scrambles gives"
    else:
        intervals = "exact (Clopper-Pearson)"
    yield (
        f"Shares are of all instances. Their 95% intervals are {intervals}, and are widened to hold whichever way the "
        "runs without a verdict would have ended."
    )
    if stopping := record.get("stopping"):
        yield (
            f"The sweep was to stop once the success share's interval was at most {stopping['width']:g} wide, and the "
            f"intervals allow for its {stopping['looks']} chances to do so."
        )
    yield "Medians and quantiles are over the bounded runs only."
    if content == "comparison" and len(summaries) > 1:
        yield (
            "Paired differences are medians over the instances that are bounded under both policies, with "
            "distribution-free 95% intervals."
        )


def _software(record: Record) -> Iterator[str]:
    if versions := [f"{name} {version}" for name, version in record.get("versions", {}).items()]:
        yield f"The software was {printable(wording.listed(versions))}."
    if "device" in record and "precision" in record:
        yield f"JAX's device was {printable(record['device'].get('kind'))}, in {printable(record['precision'])}."


def method(content: str, summaries: Sequence[Summary], record: Record) -> str:
    """How results were made: the instances, seed, solver, measured accuracy, statistics and versions.

    Args:
        content: `"run"`, `"sweep"`, `"comparison"` or `"grid"`.
        summaries: That of the run or the sweep, or those of the policies or the cells.
        record: What made the results. Whatever it lacks is left out, or said to be unknown.

    Returns:
        A paragraph of plain text.

    >>> run = {"bounded": True, "measured_accuracy": None, "success_limits": {}}
    >>> method("run", [run], {"seed": 3, "index": 7})[:29]
    'Instance 7 of seed 3 was run.'
    """
    problem = record.get("problem", {})
    sentences = [
        _instances(content, summaries, record),
        *(["The grid's keys override the settings given here."] if content == "grid" else []),
        *_problem(problem),
        *_solver(problem.get("solver", {}), summaries),
        *_statistics(content, summaries, record),
        *_software(record),
    ]
    return " ".join(sentences)
