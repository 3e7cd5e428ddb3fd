"""`neurocoord sweep`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neurocoord_jax.cli import options, output, overwriting
from neurocoord_jax.exceptions import InputError

if TYPE_CHECKING:
    from neurocoord_jax.problem.scenario import Scenario

_INSTANCES = 1000
_AUDITED_FROM = 5_000_000


@contextlib.contextmanager
def _client(scheduler: str | None, workers: int | None) -> Iterator[Any]:
    if scheduler is None and workers is None:
        yield None
        return
    from neurocoord_jax.engine.workers import cores
    from neurocoord_jax.simulation.cluster import require_dask, share_gpus

    distributed = require_dask()
    with contextlib.ExitStack() as stack:
        if workers is not None:
            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
            cluster = distributed.LocalCluster(
                n_workers=workers, threads_per_worker=max(1, cores() // workers), **local
            )
            scheduler = stack.enter_context(cluster)
        try:
            client = distributed.Client(scheduler, timeout=15)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach the scheduler at {scheduler}: {error}") from None
        stack.enter_context(client)
        if workers is not None:
            share_gpus(client)
        yield client


def _grid(
    scenario: "Scenario",
    grid: list[str],
    metric: str,
    n: int,
    seed: int,
    batch_size: int | None,
    out: Path | None,
    overwrite: bool,
    json: bool,
) -> None:
    import itertools
    import math

    from neurocoord_jax.analysis.labels import SHARES
    from neurocoord_jax.analysis.plots.design import plot_heat_map
    from neurocoord_jax.analysis.statistics import summarise
    from neurocoord_jax.exceptions import unknown
    from neurocoord_jax.files.figures import save_figure
    from neurocoord_jax.files.grids import parse_axes, sweep_grid
    from neurocoord_jax.files.results import save_results
    from neurocoord_jax.files.scenarios import vary
    from neurocoord_jax.system.constants import metric_names

    axes = parse_axes(grid)
    if metric not in SHARES:
        # An axis may bring a part, such as the hardware, that has metrics of its own.
        first = vary(scenario, {name: values[0] for name, values in axes.items() if values})
        if metric not in (names := metric_names(first, options.controller_of(first))):
            raise unknown("metric", metric, [*SHARES, *names])
    with output.progress("Sweeping the grid", n * math.prod(map(len, axes.values()))) as advance:
        result = sweep_grid(scenario, None, axes, n, options.key_of(seed), batch_size=batch_size, progress=advance)
    places = list(itertools.product(*axes.values()))
    cells = [
        {"at": dict(zip(axes, at, strict=True)), **summarise(each)}
        for at, each in zip(places, result.sweeps, strict=True)
    ]
    print(output.to_json({"cells": cells})) if json else output.grid(cells)
    out = out or options.new_folder("grid")
    overwriting.clear(out, overwrite)
    save_results(result, out / "results.nc", overwrite=overwrite)
    if len(axes) <= 2:
        save_figure(plot_heat_map(result, metric), out / "heat-map", overwrite=overwrite)
    output.note(f"Wrote the results to {out}")


def _kept(text: str | None) -> int | list[int]:
    """`10` for the ten worst runs, and `[3]` or `3,77` for instances."""
    try:
        numbers = [int(word) for word in (text or "0").strip("[] ").rstrip(",").split(",")]
    except ValueError:
        raise InputError(f"--keep-runs takes a count, as in 10, or instances, as in [3,77]; got '{text}'") from None
    return numbers if set(text or "") & set("[,") else numbers[0]


def _print(summary: dict[str, Any]) -> None:
    output.sweep(summary)
    if "points" in summary:
        output.say("The instances are Sobol points, and the shares' intervals come from 16 separate scrambles.")
    if stopping := summary.get("stopping"):
        verdict = "is" if stopping["reached"] else "is NOT yet"
        output.say(
            f"The success share's interval {verdict} at most {stopping['width']:g} wide. "
            f"The shares' intervals allow for {stopping['looks']} chances to stop."
        )


def sweep(
    scenario: options.ScenarioName,
    n: Annotated[
        int | None,
        typer.Option("-n", "--instances", min=1, help="How many instances: 1,000, or with --until at most 1,048,576."),
    ] = None,
    seed: options.Seed = 0,
    out: Annotated[
        Path | None, typer.Option(help="Store the results here as they come. The same command resumes.")
    ] = None,
    weights: options.Weights = None,
    settings: options.Settings = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Sweep at each value. Repeatable.")
    ] = None,
    metric: options.Metric = "bounded_share",
    until: Annotated[
        float | None, typer.Option(metavar="WIDTH", help="Stop once the success share's interval is this narrow: 0.02.")
    ] = None,
    points: Annotated[str, typer.Option(metavar="random|sobol", help="Sobol points spread more evenly.")] = "random",
    keep_parameters: Annotated[
        bool, typer.Option("--keep-parameters", help="Store each run's drawn numbers, for its table.")
    ] = False,
    keep_runs: Annotated[
        str | None, typer.Option(metavar="N|[K,...]", help="Save the N worst runs whole, or these instances.")
    ] = None,
    worst_by: Annotated[str | None, typer.Option(metavar="METRIC", help="What ranks the worst runs.")] = None,
    audit: Annotated[int, typer.Option(min=0, help="Rerun this many instances in float64 at a tight tolerance.")] = 0,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=256, help="Run on a local Dask cluster of this size.")
    ] = None,
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Run the scenario's controller on many instances."""
    if scheduler and workers:
        raise InputError("give either --scheduler or --workers")
    if grid and (audit or scheduler or workers):
        raise InputError("a grid runs on this machine, without an audit: sweep a cell with --set for those")
    if grid and (until is not None or points != "random" or keep_parameters or keep_runs or worst_by):
        raise InputError("a grid takes no --until, --points or --keep options: sweep a cell with --set for those")
    if scheduler or workers:
        # Each JAX process would otherwise take 75% of every GPU that it sees.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    how: dict[str, Any] = {"keep_parameters": keep_parameters, "keep_runs": _kept(keep_runs), "worst_by": worst_by}
    options.check_folder(out, overwrite or not grid)
    with overwriting.noting_inputs(out) as inputs:
        loaded = options.load(scenario, settings, weights)
    overwriting.spare_in(inputs, out, "sweep.json", "heat-map.png", "heat-map.pdf")
    controller, key = options.controller_of(loaded), options.key_of(seed)
    if grid:
        return _grid(loaded, grid, metric, n or _INSTANCES, seed, batch_size, out, overwrite, json)

    from neurocoord_jax.analysis import audit as auditing
    from neurocoord_jax.analysis.sequential import MOST_BY_DEFAULT, StoppingRule, sweep_until
    from neurocoord_jax.analysis.statistics import summarise
    from neurocoord_jax.files.store import RUNS, sweep_to
    from neurocoord_jax.simulation.sweep import Job, check_size, sweep

    n = n or (_INSTANCES if until is None else MOST_BY_DEFAULT)
    most = n if until is None else StoppingRule(until, n).sizes[-1]
    keeps = keep_parameters or how["keep_runs"]
    check_size(most, in_memory=out is None and not keeps)
    Job(loaded, controller, key, points=points, n=most, **how)  # It refuses a bad job before a cluster starts.
    if keeps and out is None:
        out = options.new_folder("sweep")
    with _client(scheduler, workers) as client, output.progress("Sweeping", most) as advance:
        how |= {"points": points, "batch_size": batch_size, "client": client, "progress": advance}
        if out is not None:
            stored = sweep_to(out, loaded, controller, n, key, until=until, overwrite=overwrite, **how)
        elif until is not None:
            result = sweep_until(loaded, controller, until, key, most=n, **how)
        else:
            result = sweep(loaded, controller, n, key, **how)
        advance(0, total=len(result) if out is None else stored.wanted)
    summary = summarise(result) if out is None else stored.summary()
    if audit:
        with output.progress("Auditing", min(audit, summary["instances"])) as advance:
            summary["audit"] = auditing.audit(
                loaded, controller, result if out is None else stored.load(_AUDITED_FROM), key, audit, advance
            )
    if out is not None and stored.runs:
        summary["kept_runs"] = list(stored.runs)
        output.note(f"Wrote these instances whole to {out / RUNS}: {', '.join(map(str, stored.runs))}")
    if keep_parameters:
        output.note(f"For the table with the parameters: neurocoord summary {out} --out runs.csv")
    print(output.to_json(summary)) if json else _print(summary)


COMMANDS = (sweep,)
