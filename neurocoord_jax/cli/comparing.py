"""`neurocoord compare`."""

from neurocoord_jax.cli import options, output
from neurocoord_jax.cli.training import train_with_progress


def compare(
    scenario: options.ScenarioName = "random-formations",
    n: options.Count = 1000,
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
    loaded = options.load(scenario, settings, weights)

    from neurocoord_jax.analysis import comparison
    from neurocoord_jax.analysis.plots.sweeps import plot_comparison
    from neurocoord_jax.files.figures import save_figure
    from neurocoord_jax.files.results import save_results
    from neurocoord_jax.files.weights import save_network
    from neurocoord_jax.simulation.sweep import check_size

    check_size(n, len(loaded.template.times))
    trained, training = getattr(loaded.controller, "network", None), None
    if trained is None:
        trained, training = train_with_progress(loaded, seed, network, epochs)
    policies = comparison.paper_policies(loaded.controller, trained)
    with output.progress("Running the policies", n * len(policies)) as advance:
        result = comparison.compare(
            loaded, policies, n, options.key_of(seed), batch_size=batch_size, progress=advance
        )
    summary = result.summary()
    print(output.to_json(summary)) if json else output.comparison(summary)

    out = out or options.new_folder("compare")
    save_results(result, out / "results.nc", overwrite=overwrite)
    output.write_json(summary, out / "summary.json", overwrite)
    if training is not None:
        save_network(trained, out / "weights.npz", record=training, overwrite=overwrite)
    save_figure(plot_comparison(result), out / "comparison", overwrite=overwrite)
    output.note(f"Wrote {out / 'comparison.png'}, with its PDF and the results.")
