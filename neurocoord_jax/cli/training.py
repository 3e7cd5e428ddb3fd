"""`neurocoord train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neurocoord_jax.cli import options, output

if TYPE_CHECKING:
    from neurocoord_jax.control.networks import Network
    from neurocoord_jax.problem.scenario import Scenario


def train_with_progress(
    scenario: "Scenario", seed: int, network: str, epochs: int | None
) -> tuple["Network", dict[str, Any]]:
    """A trained network, and the record of its training."""
    from neurocoord_jax.learning import training

    recipe, history = training.choose_recipe(network, epochs), []
    with output.progress(f"Training the {recipe.kind} network", recipe.epochs) as advance:

        def on_epoch(epoch: training.Epoch) -> None:
            history.append(epoch)
            advance(1)

        trained = training.train(scenario, options.key_of(seed), network=recipe, on_epoch=on_epoch)
    best = min(
        history, key=lambda epoch: (epoch.validation_loss != epoch.validation_loss, epoch.validation_loss)
    )
    output.note(
        f"Kept epoch {best.number} of {best.of}: mean squared error {best.training_loss:.3g} in training, "
        f"{best.validation_loss:.3g} on held-out runs."
    )
    losses = {"training_loss": best.training_loss, "validation_loss": best.validation_loss}
    report = {"network": recipe.kind, "epochs": best.of, "kept_epoch": best.number, **losses}
    return trained, {**report, "seed": seed, "scenario": scenario.source}


def train(
    scenario: options.ScenarioName,
    out: Annotated[Path, typer.Option(help="The weights file to write.")],
    network: options.NetworkKind = "compact",
    epochs: options.Epochs = None,
    seed: options.Seed = 0,
    settings: options.Settings = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Collect expert data, train the networks, and save their weights."""
    loaded = options.load(scenario, settings)

    from neurocoord_jax.files.archive import check_free
    from neurocoord_jax.files.weights import save_network

    check_free(out, overwrite)
    options.check_folder(out.parent, overwrite=True)
    trained, record = train_with_progress(loaded, seed, network, epochs)
    save_network(trained, out, record=record, overwrite=overwrite)
    print(output.to_json({**record, "weights": str(out)}) if json else f"Wrote {out}")
