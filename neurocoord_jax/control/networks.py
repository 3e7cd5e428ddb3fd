"""The neural networks: flax MLPs with batch norm, and their inputs."""

import dataclasses
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Compensator, Observation
from neurocoord_jax.exceptions import InputError, unknown

_EPSILON = 1e-5
_DEAR = 100_000
"""Weights for each agent."""
_LITERAL = 10_000
"""The most weights that a kernel holds."""
KINDS = ("compact", "paper")


class MLP(nn.Module):
    """Hidden layers, each followed by batch norm and a ReLU, then a linear layer."""

    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: Array, training: bool = False) -> Array:
        for k, width in enumerate(self.hidden):
            x = nn.Dense(width, precision="highest", name=f"dense{k}")(x)
            # flax's default momentum, 0.99, leaves stale statistics after a short training.
            x = nn.BatchNorm(not training, momentum=0.9, epsilon=_EPSILON, name=f"norm{k}")(x)
            x = nn.relu(x)
        return nn.Dense(self.outputs, precision="highest", name="output")(x)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What a network reads, and its size.

    `compact` is one network that all agents share, on an agent's own velocity, `e1` and `ė1`. It fits a team
    of any size. `paper` is one network per agent, on the raw states of the leader and all followers, with
    zeros for those that are not its neighbours.
    """

    kind: str
    hidden: tuple[int, ...]
    followers: int
    dimension: int

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("network", self.kind, KINDS)

    @property
    def copies(self) -> int:
        return self.followers if self.kind == "paper" else 1

    @property
    def inputs(self) -> int:
        return (2 * (self.followers + 1) if self.kind == "paper" else 3) * self.dimension

    @property
    def mlp(self) -> MLP:
        return MLP(self.hidden, self.dimension)

    def features(self, team: Observation) -> Float[Array, "N inputs"]:
        if self.kind == "paper":
            if team.states is None:
                raise InputError(
                    "the paper network reads the whole team, so it needs a dense graph (graph.sparse=false)"
                )
            return team.states.reshape(len(team.states), -1)
        return jnp.concatenate([team.velocity, team.e1, team.e1_rate], axis=1)

    def initial_variables(self, key: Array) -> dict[str, Any]:
        keys = jax.random.split(key, self.copies)
        return dict(jax.vmap(self.mlp.init, in_axes=(0, None))(keys, jnp.zeros((1, self.inputs))))


class Network(Compensator):
    """The learnt term `u_nn` of a law, as `train` and `load_network` return it. Pass it as a law's `network`.

    Args:
        variables: The flax variables, with a leading axis of `architecture.copies`.
        architecture: What the network reads, and its size.

    >>> architecture = Architecture("compact", hidden=(4,), followers=5, dimension=3)
    >>> untrained = Network(jax.jit(architecture.initial_variables)(jax.random.key(0)), architecture)
    >>> untrained.variables["params"]["dense0"]["kernel"].shape
    (1, 9, 4)
    """

    variables: dict[str, Any]
    architecture: Architecture = eqx.field(static=True)

    def __call__(self, team: Observation) -> Array:
        return self.prepared()(team)

    @property
    def may_jump(self) -> bool:
        return False

    def check_fits(self, followers: int, dimension: int, order: int) -> None:
        made = self.architecture
        if order != 2:
            raise InputError("the weights do not fit: networks are for second-order agents")
        if dimension != made.dimension:
            raise InputError(
                f"the weights do not fit: they are for dimension {made.dimension}, and the scenario has {dimension}"
            )
        if made.kind == "paper" and followers != made.followers:
            raise InputError(
                f"the weights do not fit: this paper network is for {made.followers} followers, and the scenario "
                f"has {followers}. A compact network fits any team."
            )

    @jax.jit
    def prepared(self) -> "_Folded":
        params, statistics = self.variables["params"], jax.lax.stop_gradient(self.variables["batch_stats"])
        layers = []
        for k in range(len(self.architecture.hidden)):
            dense, norm, seen = params[f"dense{k}"], params[f"norm{k}"], statistics[f"norm{k}"]
            scale = norm["scale"] / jnp.sqrt(seen["var"] + _EPSILON)
            layers.append((dense["kernel"] * scale[:, None], (dense["bias"] - seen["mean"]) * scale + norm["bias"]))
        layers.append((params["output"]["kernel"], params["output"]["bias"]))
        return _Folded([(kernel.mT.astype(float), bias.astype(float)) for kernel, bias in layers], self.architecture)


class _Folded(Compensator):
    """The same networks with batch norm folded into the dense layers."""

    layers: list[tuple[Float[Array, "copies out in"], Float[Array, "copies out"]]]
    architecture: Architecture = eqx.field(static=True)

    @property
    def expensive(self) -> bool:
        return sum(weights.size // len(weights) for weights, _ in self.layers) > _DEAR

    def for_kernel(self) -> "_Literal | None":
        if self.architecture.kind != "compact" or sum(weights.size for weights, _ in self.layers) > _LITERAL:
            return None
        return _Literal(tuple(_hashable(array) for layer in self.layers for array in layer), self.architecture)

    def for_agent(self, index: int) -> "_Folded":
        if self.architecture.kind == "compact":
            return self
        return jax.tree.map(lambda x: x[index : index + 1], self)

    def __call__(self, team: Observation) -> Array:
        return self.outputs(self.architecture.features(team))

    def outputs(self, x: Float[Array, "N inputs"]) -> Float[Array, "N n"]:
        # Activations are columns, so that in a batch the instances stay on the last axis.
        shared = self.architecture.kind == "compact"
        x = x.T if shared else x
        for k, (weights, bias) in enumerate(self.layers):
            x = jnp.maximum(x, 0) if k else x
            if shared:
                x = jnp.matmul(weights[0], x, precision="highest") + bias.T
            else:
                x = jax.lax.dot_general(weights, x, (((2,), (1,)), ((0,), (0,))), precision="highest") + bias
        return x.T if shared else x


def _hashable(array: Array) -> tuple[bytes, str, tuple[int, ...]]:
    return np.asarray(array).tobytes(), array.dtype.name, array.shape


class _Literal(Compensator):
    """A compact network whose weights are part of the program, so that a kernel need not load them.

    It loops over the agents, so the kernel holds the weights once.
    """

    arrays: tuple[tuple[bytes, str, tuple[int, ...]], ...] = eqx.field(static=True)
    architecture: Architecture = eqx.field(static=True)

    def __call__(self, team: Observation) -> Array:
        arrays: list[Any] = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in self.arrays]
        folded = _Folded(list(zip(arrays[::2], arrays[1::2], strict=True)), self.architecture)
        # A reverse pass computes the activations again: there are too many to keep in registers.
        return jax.lax.map(jax.checkpoint(lambda x: folded.outputs(x[None])[0]), self.architecture.features(team))
