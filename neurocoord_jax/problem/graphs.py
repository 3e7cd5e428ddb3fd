"""Communication graphs. Node 0 is the leader, and followers are 1 to N."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from scipy.sparse import csgraph

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.values import Random, check, is_traced, numbers

MAX_FOLLOWERS = 1000


def _check_team(followers: int) -> None:
    if not 1 <= followers <= MAX_FOLLOWERS:
        raise InputError(f"a team has 1 to {MAX_FOLLOWERS} followers, got {followers}")


class Graph(eqx.Module):
    """`adjacency[i, j]` is the weight with which follower i + 1 hears follower j + 1, and `pinning[i]`
    the weight with which it hears the leader."""

    adjacency: Float[Array, "N N"] = eqx.field(converter=numbers)
    pinning: Float[Array, " N"] = eqx.field(converter=numbers)

    @classmethod
    def from_edges(cls, edges: Sequence[Sequence[int]], followers: int | None = None) -> "Graph":
        """An undirected graph. The edge `[0, 3]` pins follower 3."""
        if followers is None:
            followers = max((max(edge, default=0) for edge in edges), default=0)
        _check_team(followers)
        links = np.zeros((followers + 1, followers + 1))
        for edge in edges:
            if len(edge) != 2 or edge[0] == edge[1] or min(edge) < 0 or max(edge) > followers:
                raise InputError(f"graph edge {list(edge)} must join two different nodes in 0 to {followers}")
            links[edge[0], edge[1]] = links[edge[1], edge[0]] = 1
        return cls(links[1:, 1:], links[1:, 0])

    @property
    def followers(self) -> int:
        return self.pinning.shape[0]

    @property
    def laplacian(self) -> Float[Array, "N N"]:
        return jnp.eye(self.followers) * jnp.sum(self.adjacency, axis=1, keepdims=True) - self.adjacency

    @property
    def matrix(self) -> Float[Array, "N N"]:
        """H = L + B."""
        return self.laplacian + jnp.eye(self.followers) * self.pinning[:, None]

    def validate(self) -> None:
        """Refuse a malformed graph, or one in which a follower has no path to the leader."""
        size = self.pinning.size
        _check_team(size)
        if self.pinning.shape != (size,) or self.adjacency.shape != (size, size):
            raise InputError(
                f"a graph needs an N x N adjacency and N pins, got {self.adjacency.shape} and {self.pinning.shape}"
            )
        if is_traced(self):
            return
        check("graph.adjacency", self.adjacency, nonnegative=True)
        check("graph.pinning", self.pinning, nonnegative=True)
        heard_by = np.zeros((size + 1, size + 1))
        heard_by[0, 1:], heard_by[1:, 1:] = self.pinning, self.adjacency.T
        reached = csgraph.breadth_first_order(heard_by, 0, return_predecessors=False)
        lost = sorted(set(range(size + 1)) - set(reached.tolist()))
        if lost:
            who = f"follower {lost[0]} has" if len(lost) == 1 else f"followers {str(lost)[1:-1]:.200} have"
            raise InputError(f"{who} no path to the leader (node 0) in the graph")


def _connected(adjacency: Bool[Array, "N N"]) -> Bool[Array, ""]:
    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        reached = state[0] | jnp.any(adjacency & state[0][None], axis=1)
        return reached, jnp.any(reached != state[0])

    start = (jnp.arange(len(adjacency)) == 0, jnp.array(True))
    return jnp.all(jax.lax.while_loop(lambda state: state[1], spread, start)[0])


class RandomGraph(Random):
    """Each link and each pin is present with its probability, given Assumption 2: the followers are
    connected, and at least one is pinned."""

    followers: int = eqx.field(static=True)
    link_probability: float = eqx.field(static=True, default=0.5)
    pin_probability: float = eqx.field(static=True, default=0.5)

    def draw(self, key: PRNGKeyArray) -> Graph:
        size = self.followers

        def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
            coins = jax.random.uniform(jax.random.fold_in(key, state[0]), (size, size), jnp.float32)
            links = jnp.triu(coins < self.link_probability, 1)
            links, pins = links | links.T, jnp.diag(coins) < self.pin_probability
            return state[0] + 1, links, pins, _connected(links) & jnp.any(pins)

        start = (jnp.uint32(0), jnp.zeros((size, size), bool), jnp.zeros(size, bool), jnp.array(False))
        _, links, pins, _ = jax.lax.while_loop(lambda state: ~state[3], attempt, start)
        return Graph(links.astype(float), pins.astype(float))

    def validate(self) -> None:
        """Refuse probabilities with which drawing until Assumption 2 holds would hardly ever end."""
        size = self.followers
        _check_team(size)
        for name in ("link_probability", "pin_probability"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"graph.{name} must lie in (0, 1], got {getattr(self, name)}")
        if 1 - (1 - self.pin_probability) ** size < 0.01:
            raise InputError("fewer than 1% of these random graphs have a pin: raise graph.pin_probability")
        # The expected number of isolated followers decides connectivity, up to a small factor.
        isolated = (size - 1) * (1 - self.link_probability) ** (size - 1)
        if isolated > 4 or (size > 1 and self.link_probability * size < 0.5):
            raise InputError(
                f"random graphs of {size} followers with link probability {self.link_probability} are "
                "rarely connected: raise graph.link_probability"
            )
