"""Communication graphs. Node 0 is the leader, and followers are 1 to N."""

import abc
import hashlib
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Float
from scipy.sparse import csgraph, linalg

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.arrays import product
from neurocoord_jax.problem.values import check, is_traced, numbers

MAX_FOLLOWERS = 100_000
MAX_DENSE = 500
DENSE_UP_TO = 24
"""Larger teams get a sparse graph unless a dense one is asked for."""


def check_team(followers: int, most: int = MAX_FOLLOWERS) -> None:
    if not 1 <= followers <= most:
        raise InputError(f"this kind of graph has 1 to {most:,} followers, got {followers}")


class Graph(eqx.Module):
    """Who hears whom, and with what weight. Make one with a `from_` method, or with `make_graph`.

    Node 0 is the leader, and followers are 1 to N. A follower that hears the leader is pinned. Each follower's error is
    the weighted sum of its disagreements with those that it hears:

        e1 = (L + B) δ,    with the followers' Laplacian L, and the pins on the diagonal of B

    The constructors take `sparse=True` for a list of links in place of a matrix, the default above 24 followers.

    >>> chain = Graph.from_edges([[0, 1], [1, 2]])
    >>> chain.matrix.tolist()
    [[2.0, -1.0], [-1.0, 1.0]]
    """

    @staticmethod
    def from_edges(
        edges: Sequence[Sequence[float]],
        followers: int | None = None,
        *,
        directed: bool = False,
        sparse: bool | None = None,
    ) -> "Graph":
        """Each edge is `[i, j]` or `[i, j, weight]`, and `[0, 3]` pins follower 3. If `directed`, j hears i.

        In a team without a leader, a weight may be negative: the two followers then seek opposite positions.
        """
        if followers is None:
            followers = int(max((max(edge[:2], default=0) for edge in edges), default=0))
        check_team(followers)
        weights: dict[tuple[int, int], float] = {}
        for edge in edges:
            if (
                len(edge) not in (2, 3)
                or edge[0] == edge[1]
                or not all(0 <= n <= followers and n % 1 == 0 for n in edge[:2])
            ):
                raise InputError(f"graph edge {list(edge)} must join two different nodes in 0 to {followers}")
            i, j, weight = int(edge[0]), int(edge[1]), edge[2] if len(edge) == 3 else 1.0
            if directed and j == 0:
                raise InputError(f"the directed edge {list(edge)} points at the leader, which hears nobody")
            if not 0 < abs(weight) < np.inf:
                raise InputError(f"the weight of graph edge {list(edge)} must be finite, and not 0")
            for link in [(j, i)] if directed else [(j, i), (i, j)]:
                if weights.setdefault(link, weight) != weight:
                    raise InputError(f"graph edge [{i}, {j}] is given twice, with different weights")
        nodes = np.array(list(weights), int).reshape(-1, 2).T
        links = scipy.sparse.csr_array((list(weights.values()), tuple(nodes)), (followers + 1,) * 2, float)
        return Graph.from_links(links[1:], sparse)

    @staticmethod
    def from_adjacency(adjacency: Any, pinning: Any, *, sparse: bool | None = None) -> "Graph":
        """`adjacency[i, j]` is the weight with which follower i + 1 hears follower j + 1, and `pinning[i]` the
        weight with which it hears the leader. The matrix may be one of SciPy's sparse ones."""
        pinning, adjacency = (
            numbers(pinning),
            adjacency if scipy.sparse.issparse(adjacency) else numbers(adjacency),
        )
        if pinning.ndim != 1 or adjacency.shape != (len(pinning),) * 2:
            raise InputError(f"a graph needs an N x N adjacency and N pins, got {adjacency.shape} and {pinning.shape}")
        if np.any(adjacency.diagonal()):
            raise InputError("the diagonal of graph.adjacency must be zero")
        columns = [scipy.sparse.csr_array(np.asarray(pinning)[:, None]), scipy.sparse.csr_array(adjacency)]
        return Graph.from_links(scipy.sparse.hstack(columns, "csr"), sparse)

    @staticmethod
    def from_networkx(graph: Any, leader: Any = 0, *, sparse: bool | None = None) -> "Graph":
        """The followers are the other nodes, in sorted order. Edges may have a `weight`."""
        if leader not in graph:
            raise InputError(f"the leader {leader!r} is not a node of the graph")
        number = {node: k for k, node in enumerate([leader, *sorted(node for node in graph if node != leader)])}
        edges = [(number[i], number[j], weight) for i, j, weight in graph.edges(data="weight", default=1.0)]
        return Graph.from_edges(edges, len(number) - 1, directed=graph.is_directed(), sparse=sparse)

    @staticmethod
    def from_links(links: Any, sparse: bool | None = None) -> "Graph":
        """From a sparse N x (N + 1) array whose row i holds the weights with which follower i + 1 hears each node."""
        check("the graph's weights", links.data)
        if sparse or (sparse is None and links.shape[0] > DENSE_UP_TO):
            return SparseGraph.over(Links(links), links)
        check_team(links.shape[0], MAX_DENSE)
        return DenseGraph(links.toarray()[:, 1:], links.toarray()[:, 0])

    @property
    @abc.abstractmethod
    def followers(self) -> int: ...

    @property
    @abc.abstractmethod
    def weights(self) -> Float[Array, "*links"]:
        """One weight per link, which may be 0. `senders`, `receivers` and `total` use the same layout."""

    @abc.abstractmethod
    def senders(self, nodes: Float[Array, "nodes k"]) -> Float[Array, "*links k"]:
        """For each link, the row of the node that it comes from."""

    @abc.abstractmethod
    def receivers(self, followers: Float[Array, "N k"]) -> Float[Array, "*links k"]:
        """For each link, the row of the follower that it goes to."""

    @abc.abstractmethod
    def total(self, links: Float[Array, "*links k"]) -> Float[Array, "N k"]:
        """For each follower, the sum over the links that go to it."""

    @abc.abstractmethod
    def by_follower(self, links: Float[Array, "*links k"]) -> Float[Array, "N slots k"]:
        """The rows of each follower's links, in `slots` rows. Those that it does not need are zero."""

    @property
    @abc.abstractmethod
    def slots(self) -> int: ...

    @abc.abstractmethod
    def to_links(self) -> scipy.sparse.csr_array:
        """The inverse of `from_links`."""

    @abc.abstractmethod
    def cut_off(self) -> Bool[Array, " N"]:
        """Which followers have no path to the leader."""

    @property
    def degree(self) -> Float[Array, " N"]:
        """The diagonal of H = L + B."""
        return self.total(_size(self.weights)[..., None])[:, 0]

    def local_error(self, delta: Float[Array, "N n"]) -> Float[Array, "N n"]:
        """e1 = H δ of (3) and (4). Given δ̇, it returns ė1."""
        return self.weighted_gaps(self.weights, delta, self.senders(jnp.pad(delta, ((1, 0), (0, 0)))))

    def weighted_gaps(self, weights: Array, own: Float[Array, "N k"], heard: Float[Array, "*links k"]) -> Array:
        """`Σ |w| (own - sign(w) heard)` over each follower's links."""
        weights = weights[..., None]
        return self.total(_size(weights) * (self.receivers(own) - jnp.where(weights < 0, -heard, heard)))

    def validate(self) -> None:
        """Refuse a graph in which a follower has no path to the leader."""
        if is_traced(self):
            return
        links = self.to_links()
        if links.min() < 0:
            raise InputError("the graph's weights must not be negative in a team with a leader")
        if lost := (np.flatnonzero(unreached(links)) + 1).tolist():
            who = f"follower {lost[0]} has" if len(lost) == 1 else f"followers {str(lost)[1:-1]:.200} have"
            raise InputError(f"{who} no path to the leader (node 0) in the graph")


def _size(weights: Array) -> Array:
    """`abs`, with the derivative 1 at a weight of 0."""
    return jnp.where(weights < 0, -weights, weights)


def unreached(links: Any) -> np.ndarray:
    heard_by = scipy.sparse.vstack([scipy.sparse.csr_array((1, links.shape[1])), links != 0]).T.tocsr()
    return ~np.isin(np.arange(1, links.shape[1]), csgraph.breadth_first_order(heard_by, 0, return_predecessors=False))


def sparse_matrix(links: Any) -> scipy.sparse.csc_array:
    """H = L + B of an array of links."""
    return (scipy.sparse.diags_array(abs(links).sum(axis=1)) - links[:, 1:]).tocsc()


def spread(hears: Bool[Array, "N N"], reached: Bool[Array, " N"]) -> Bool[Array, " N"]:
    """Everyone whom word from the `reached` followers gets to."""

    def further(state: tuple[Array, Array]) -> tuple[Array, Array]:
        more = state[0] | jnp.any(hears & state[0][None], axis=1)
        return more, jnp.any(more != state[0])

    return jax.lax.while_loop(lambda state: state[1], further, (reached, jnp.array(True)))[0]


class DenseGraph(Graph):
    """A graph held as matrices, as in `Graph.from_adjacency`. Its links have the layout (N, N + 1)."""

    adjacency: Float[Array, "N N"] = eqx.field(converter=numbers)
    pinning: Float[Array, " N"] = eqx.field(converter=numbers)

    @property
    def followers(self) -> int:
        return self.pinning.shape[-1]

    @property
    def laplacian(self) -> Float[Array, "N N"]:
        return jnp.eye(self.followers) * (self.degree - self.pinning)[:, None] - self.adjacency

    @property
    def matrix(self) -> Float[Array, "N N"]:
        """H = L + B."""
        return jnp.where(jnp.eye(self.followers, dtype=bool), self.degree[:, None], -self.adjacency)

    @property
    def degree(self) -> Array:
        return jnp.sum(_size(self.adjacency), axis=1) + self.pinning

    @property
    def weights(self) -> Array:
        return jnp.concatenate([self.pinning[:, None], self.adjacency], axis=1)

    def senders(self, nodes: Array) -> Array:
        return jnp.broadcast_to(nodes[None], (self.followers, *nodes.shape))

    def receivers(self, followers: Array) -> Array:
        return followers[:, None]

    def total(self, links: Array) -> Array:
        return jnp.sum(links, axis=1)

    def by_follower(self, links: Array) -> Array:
        return links

    @property
    def slots(self) -> int:
        return self.followers + 1

    def local_error(self, delta: Array) -> Array:
        return product(self.matrix, delta)

    def to_links(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array(np.column_stack([self.pinning, self.adjacency]))

    def cut_off(self) -> Array:
        return ~spread(self.adjacency != 0, self.pinning > 0)


class Links:
    """Which links a sparse graph has. It is static, so that all instances of a batch share it."""

    def __init__(self, links: Any) -> None:
        rows, columns = links.sorted_indices().nonzero()
        self.followers, self.to, self.source = links.shape[0], rows.astype(np.int32), columns.astype(np.int32)
        self.digest = hashlib.sha256(np.concatenate([[self.followers], self.to, self.source]).tobytes()).hexdigest()
        # Unless a few hubs have most links, a padded table of each follower's links sums faster than a scatter.
        counts = np.bincount(rows, minlength=self.followers)
        self.width = int(counts.max()) if counts.max() * self.followers <= 2 * len(rows) and counts.max() <= 12 else 0
        if self.width:
            slots = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
            self.to = np.tile(np.arange(self.followers, dtype=np.int32), self.width)
            self.source = self.to + 1
            self.source[slots * self.followers + rows] = columns

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Links) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"Links({self.digest[:16]})"


class SparseGraph(Graph):
    """A graph held as a list of links. Work and memory grow with their number."""

    link_weights: Float[Array, " links"]
    lost: Float[Array, " N"]
    sensitivity: Float[Array, ""]
    """`‖H⁻¹ diag(H)‖∞`: how far an error in each agent's own equation can move the whole solution."""
    symmetric: Float[Array, ""]
    links: Links = eqx.field(static=True)

    @staticmethod
    def over(layout: Links, links: Any) -> "SparseGraph":
        matrix, lost = sparse_matrix(links), unreached(links)
        degree = matrix.diagonal()
        anchored = matrix + scipy.sparse.diags_array(lost * (0.01 * degree + (degree == 0)))
        # Elimination can fill in a well-mixed graph, and iteration is slow on a chain: each suits the other's case.
        response, failed = linalg.bicgstab(anchored, degree, rtol=1e-3, maxiter=300)
        response = linalg.spsolve(anchored.tocsc(), degree) if failed else response
        measures = (lost, max(np.max(response), 1), (matrix != matrix.T).nnz == 0)
        weights = np.ravel(links[layout.to, layout.source]) if len(layout.to) else np.zeros(0)
        return SparseGraph(numbers(weights), *map(numbers, measures), links=layout)  # type: ignore[misc]

    @property
    def followers(self) -> int:
        return self.links.followers

    @property
    def weights(self) -> Array:
        return self.link_weights

    def senders(self, nodes: Array) -> Array:
        return jnp.asarray(nodes).at[self.links.source].get(mode="promise_in_bounds")

    def receivers(self, followers: Array) -> Array:
        if self.links.width:
            return jnp.tile(followers, (self.links.width, 1))
        return jnp.asarray(followers).at[self.links.to].get(mode="promise_in_bounds")

    def total(self, links: Array) -> Array:
        if self.links.width:
            return sum(jnp.split(links, self.links.width))  # type: ignore[return-value]
        return jax.ops.segment_sum(links, self.links.to, self.followers, indices_are_sorted=True)

    def by_follower(self, links: Array) -> Array:
        order, counts = np.argsort(self.links.to, kind="stable"), np.bincount(self.links.to, minlength=self.followers)
        table = np.full((self.followers, self.slots), len(order))
        table[np.arange(self.slots) < counts[:, None]] = order
        return jnp.pad(links, ((0, 1), (0, 0)))[table]

    @property
    def slots(self) -> int:
        return int(np.bincount(self.links.to, minlength=1).max())

    def to_links(self) -> scipy.sparse.csr_array:
        entries = (np.asarray(self.link_weights, np.float64), (self.links.to, self.links.source))
        links = scipy.sparse.csr_array(entries, (self.followers, self.followers + 1))
        links.eliminate_zeros()
        return links

    def cut_off(self) -> Array:
        return self.lost > 0
