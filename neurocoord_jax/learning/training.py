"""Training the networks to imitate the expert."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from neurocoord_jax.compiling import REPEATABLE, jit_with
from neurocoord_jax.control.networks import KINDS, Architecture, Network
from neurocoord_jax.engine.backends.placement import on_all_devices
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.learning.checkpoints import NO_CHECKPOINT, Checkpoint
from neurocoord_jax.learning.data import Data, expert_data, stream
from neurocoord_jax.learning.logs import Log, logged_data
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.bars import bar_in_a_terminal
from neurocoord_jax.simulation.record import identify, plain


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How `train` makes a network. `RECIPES` holds the two built-in ones, and `dataclasses.replace` varies them.

    Args:
        kind: `"compact"`: one network that all agents share. `"paper"`: one for each agent, on the team's raw states.
        hidden: The width of each hidden layer.
        runs: Expert runs to train on, for five followers. A compact network needs fewer of a larger team.
        validation_runs: Further runs, which are held out.
        samples: Samples of each run.
        early: Whether samples crowd after each change of formation, where the speeds are high, or are evenly spaced.
        epochs: Passes over the samples.
        batch: Samples in each step of Adam.
        learning_rate: Adam's.
        decay: Whether the learning rate falls to 0 along a cosine.
        keep_best: Whether the epoch with the least held-out loss is kept, or the last.

    >>> wider = dataclasses.replace(RECIPES["compact"], hidden=(128, 128))
    >>> wider.kind, wider.hidden
    ('compact', (128, 128))
    """

    kind: str
    hidden: tuple[int, ...]
    runs: int
    validation_runs: int
    samples: int
    early: bool
    epochs: int
    batch: int
    learning_rate: float
    decay: bool
    keep_best: bool

    def __post_init__(self) -> None:
        for name in ("runs", "validation_runs", "samples", "epochs", "batch"):
            if not 1 <= getattr(self, name) <= 1_000_000:
                raise InputError(f"{name} must be 1 to 1,000,000, got {getattr(self, name)}")


RECIPES = {
    "compact": Recipe(
        kind="compact",
        hidden=(32, 32),
        runs=8000,
        validation_runs=800,
        samples=16,
        early=True,
        epochs=12,
        batch=512,
        learning_rate=1e-2,
        decay=True,
        keep_best=True,
    ),
    "paper": Recipe(
        kind="paper",
        hidden=(512,) * 4,
        runs=100,
        validation_runs=20,
        samples=500,
        early=False,
        epochs=10,
        batch=256,
        learning_rate=1e-3,
        decay=False,
        keep_best=False,
    ),
}
"""The built-in recipes, by the names that `train` takes: a small, quick `"compact"` one, and the `"paper"`'s."""


class Epoch(NamedTuple):
    """The mean squared errors after an epoch, on the training runs and on held-out runs."""

    number: int
    of: int
    training_loss: float
    validation_loss: float


OnEpoch = Callable[[Epoch], None]


def choose_recipe(network: str | Recipe, epochs: int | None = None) -> Recipe:
    if isinstance(network, str) and network.lower() not in RECIPES:
        raise unknown("network", network, KINDS)
    recipe = RECIPES[network.lower()] if isinstance(network, str) else network
    return recipe if epochs is None else dataclasses.replace(recipe, epochs=epochs)


def _sample_times(scenario: Scenario, recipe: Recipe) -> np.ndarray:
    if not recipe.early:
        return np.linspace(0, scenario.duration, recipe.samples)
    starts = [float(f.start) for f in scenario.formations if f.start < scenario.duration]
    spans = np.diff([*starts, scenario.duration])
    shares = np.linspace(0, 1, recipe.samples, endpoint=False) ** 4
    return np.concatenate([start + span * shares for start, span in zip(starts, spans, strict=True)])


def _by_network(architecture: Architecture, data: Data) -> Data:
    """The data with axes (networks, samples, entries)."""
    arrays = (x.reshape(-1, architecture.copies, x.shape[-1]).swapaxes(0, 1) for x in data)
    return Data(*(jnp.asarray(x, jnp.float32) for x in arrays))  # type: ignore[arg-type]


def _optimiser(recipe: Recipe, batches: int) -> optax.GradientTransformation:
    rate = recipe.learning_rate
    return optax.adam(optax.cosine_decay_schedule(rate, recipe.epochs * batches) if recipe.decay else rate)


_jit = functools.partial(jit_with, {"gpu": REPEATABLE})


@functools.partial(_jit, static_argnames=("architecture", "recipe"))
def _epoch(architecture: Architecture, recipe: Recipe, rows: Array, networks: tuple[Any, Any, Data]) -> tuple:
    """One step of Adam for each row of sample numbers.

    Args:
        networks: Their variables, their optimiser's states and their data, along a leading axis.

    Returns:
        The new variables and states, and each network's mean loss.
    """

    def loss(params: Any, statistics: Any, x: Array, target: Array) -> tuple[Array, Any]:
        inputs = {"params": params, "batch_stats": statistics}
        output, changed = architecture.mlp.apply(inputs, x, training=True, mutable="batch_stats")
        return jnp.mean((output - target) ** 2), changed["batch_stats"]

    def run(own: tuple[Any, Any, Data]) -> tuple:
        def step(carry: tuple, chosen: Array) -> tuple[tuple, Array]:
            variables, state = carry
            (value, statistics), gradient = jax.value_and_grad(loss, has_aux=True)(
                variables["params"], variables["batch_stats"], *(x[chosen] for x in own[2])
            )
            change, state = _optimiser(recipe, len(rows)).update(gradient, state)
            params = optax.apply_updates(variables["params"], change)
            return ({"params": params, "batch_stats": statistics}, state), value

        return jax.lax.scan(step, own[:2], rows)

    # On a CPU, one network at a time stays in the cache.
    together = None if jax.default_backend() == "cpu" else len(networks[2].features)
    (variables, state), losses = jax.lax.map(run, networks, batch_size=together)
    return variables, state, jnp.mean(losses, axis=1)


@functools.partial(_jit, static_argnames="architecture")
def _loss(architecture: Architecture, variables: Any, data: Data) -> Array:
    def one(variables: Any, features: Any, targets: Any) -> Array:
        outputs = jax.lax.map(
            lambda x: architecture.mlp.apply(variables, x), features, batch_size=min(len(features), 1024)
        )
        return jnp.mean((outputs - targets) ** 2)

    return jnp.mean(jax.vmap(one)(variables, *data))


def fit_network(
    architecture: Architecture,
    recipe: Recipe,
    training: Data,
    validation: Data,
    key: PRNGKeyArray,
    on_epoch: OnEpoch | None = None,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Network:
    """Minimise the mean squared error with Adam."""
    training, validation = _by_network(architecture, training), _by_network(architecture, validation)
    size = training.features.shape[1]
    batch = min(recipe.batch, size)
    batches = size // batch
    variables = jax.jit(architecture.initial_variables)(key)
    state = jax.jit(jax.vmap(_optimiser(recipe, batches).init))(variables["params"])
    losses, best = np.full((recipe.epochs, 2), np.inf), jax.tree.map(np.array, variables)
    done, (variables, state, best, losses) = checkpoint.restore((variables, state, best, losses))
    epoch = functools.partial(_epoch, architecture, recipe)
    for number in range(1, recipe.epochs + 1):
        if number > done:
            order = np.random.default_rng([*jax.random.key_data(key).tolist(), number]).permutation(size)
            rows = order[: batches * batch].reshape(batches, batch).astype(np.int32)
            variables, state, each_loss = on_all_devices(epoch, rows, (variables, state, training))
            held_out = float(_loss(architecture, variables, validation))
            if held_out < (losses[:, 1].min() if recipe.keep_best else np.inf):
                best = jax.tree.map(np.array, variables)
            losses[number - 1] = np.nan_to_num([np.mean(each_loss), held_out], nan=np.inf, posinf=np.inf)
            checkpoint.store(number, (variables, state, best, losses))
        if on_epoch is not None:
            on_epoch(Epoch(number, recipe.epochs, *losses[number - 1].tolist()))
    if not np.isfinite(losses[:, 1]).any():
        raise InputError("training gave no finite loss: check the size of the data and the learning rate")
    return Network(jax.device_put(best), architecture)


def train(
    scenario: Scenario,
    key: PRNGKeyArray,
    *,
    network: str | Recipe = "compact",
    epochs: int | None = None,
    log: Log | None = None,
    on_epoch: OnEpoch | None = None,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Network:
    """Train the network term of a law to imitate the `Expert`, or the inputs in a log.

        minimise the mean of (u_nn - u)² over the samples

    Args:
        scenario: The expert runs on its instances. With a log, it gives the graph and the formation.
        key: The random key. The instances differ from those of any sweep with the same key.
        network: `"compact"`, `"paper"` or a `Recipe`.
        epochs: Passes over the samples, in place of the recipe's.
        log: From `read_log`, to learn from in place of the expert.
        on_epoch: Hears both losses after each epoch. Without it, a terminal shows a bar.
        checkpoint: A `CheckpointFile`, from which an interrupted training goes on.

    Returns:
        The network, to pass as a law's `network`.

    >>> import neurocoord_jax as nc
    >>> scenario = nc.load_scenario("stabilization", {"duration": 1})
    >>> tiny = dataclasses.replace(RECIPES["compact"], hidden=(4,), runs=8, validation_runs=2, epochs=1)
    >>> controller = nc.Adaptive(network=train(scenario, jax.random.key(0), network=tiny))
    >>> controller.network.architecture.hidden
    (4,)
    """
    recipe = choose_recipe(network, epochs)
    if scenario.agents.order != 2:
        raise InputError("networks are for second-order agents; first-order ones use kernel compensation")
    settings = {"recipe": recipe, "epochs": epochs, "log": log, "controller": scenario.controller}
    checkpoint.claim(lambda: {**identify(scenario, None, key), **plain(settings)})
    architecture = Architecture(recipe.kind, recipe.hidden, scenario.followers, scenario.dimension)
    if log is not None:
        training, validation = logged_data(scenario, architecture, log)
        if epochs is None:
            # A log is far smaller than the expert's data, so it needs more passes for as many updates.
            samples = training.targets[..., 0].size // architecture.copies
            recipe = dataclasses.replace(
                recipe, epochs=int(np.clip(2000 * recipe.batch // samples, recipe.epochs, 300))
            )
    else:
        scale = 1 if recipe.kind == "paper" else 5 / scenario.followers
        runs, held_out = (int(np.ceil(count * scale)) for count in (recipe.runs, recipe.validation_runs))
        data = expert_data(
            scenario, architecture, runs + held_out, _sample_times(scenario, recipe), stream(key, "training")
        )
        training, validation = Data(*(x[:runs] for x in data)), Data(*(x[runs:] for x in data))
    fit = functools.partial(fit_network, architecture, recipe, training, validation, stream(key, "weights"))
    if on_epoch is not None:
        return fit(on_epoch, checkpoint)
    with bar_in_a_terminal("Training", recipe.epochs) as advance:
        return fit(lambda epoch: advance(1), checkpoint)
