"""`neurocoord simulate`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from neurocoord_jax.cli import options, output, overwriting
from neurocoord_jax.cli.starting import new

if TYPE_CHECKING:
    from neurocoord_jax.simulation.simulate import Run


def _report(run: "Run", times: Any, record: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    from neurocoord_jax.analysis.statistics import summarise_run

    summary = summarise_run(run, record)
    # A metric may end a run early.
    finished = summary["status"] == "ok" and not np.isnan(np.asarray(run.error[-1])).any()
    state = run.controller_state if isinstance(run.controller_state, dict) else {}
    position = run.origin.astype(np.float64) + run.leader_path[-1] + run.relative_position[-1]
    gains = {name: state[name][-1] if name in state else np.zeros(len(position)) for name in ("d1", "d2")}
    final = {"position": position, **gains}
    return {
        **summary,
        "end_time": times[-1] if finished else run.end_time,
        "t": times,
        "error": run.error,
        "final": final if finished else dict.fromkeys(final),
    }


def simulate(
    scenario: options.ScenarioName,
    index: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Which instance of a sweep with this seed.")] = 0,
    seed: options.Seed = 0,
    out: options.Folder = None,
    weights: options.Weights = None,
    settings: options.Settings = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Run one instance, and say whether it succeeds."""
    options.check_folder(out, overwrite)
    with overwriting.noting_inputs(out) as inputs:
        loaded = options.load(scenario, settings, weights)
    overwriting.spare_in(inputs, out, "run.png", "run.pdf")
    controller, key = options.controller_of(loaded), options.key_of(seed)

    import jax

    from neurocoord_jax.simulation.record import describe
    from neurocoord_jax.simulation.simulate import simulate

    instance = loaded.sample(key, index)
    run = jax.device_get(simulate(instance, controller))
    record = {**describe(loaded, controller, key), "index": index}
    report = _report(run, loaded.template.times, record)
    if json:
        print(output.to_json(report))
    else:
        output.run(report)
    if out is not None:
        from neurocoord_jax.analysis.plots.runs import plot_run, run_dataset
        from neurocoord_jax.files.figures import save_figure
        from neurocoord_jax.files.results import load_results, save_results

        overwriting.clear(out, overwrite)
        save_results(run_dataset(run, instance), out / "results.nc", record=record, overwrite=overwrite)
        save_figure(plot_run(load_results(out / "results.nc")), out / "run", overwrite=overwrite)
        output.note(f"Wrote {out / 'run.png'}, with its PDF and the results.")


COMMANDS = (new, simulate)
