"""The radius (5) of the kernel paper, and the gain that certifies a wanted one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import linalg

from neurocoord_jax.control.compensation import KernelCompensation
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.laws import Consensus
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.graphs import DenseGraph, Graph, SparseGraph, sparse_matrix
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.problem.values import check


def least_singular_value(graph: Graph) -> Any:
    """σmin(L + B), which is λmin for an undirected graph."""
    if isinstance(graph, DenseGraph):
        return jnp.linalg.svd(graph.matrix, compute_uv=False)[-1]
    matrix = sparse_matrix(graph.to_links())
    if graph.followers < 3:
        return np.linalg.svd(matrix.toarray(), compute_uv=False)[-1]
    factors = linalg.splu(matrix)
    inverse = linalg.LinearOperator(matrix.shape, lambda x: factors.solve(factors.solve(x, "T")), dtype=float)
    return linalg.eigsh(inverse, 1, v0=np.ones(graph.followers), return_eigenvectors=False)[0] ** -0.5


def is_undirected(graph: Any) -> Any:
    return graph.symmetric > 0 if isinstance(graph, SparseGraph) else jnp.all(graph.adjacency == graph.adjacency.T)


class Certificate(NamedTuple):
    """With probability 1 - δ, `limsup ‖e‖ ≤ radius`, provided that the states stay in the domain and that the
    stated Lipschitz constant, noise and leader's bound are true. The radius is infinite where there is none."""

    radius: Float[Array, ""]
    least_gain: Float[Array, ""]
    lambda_min: Float[Array, ""]
    beta: Float[Array, " N"]
    """Each agent's largest bound on the grid."""
    empty: Array
    """For each agent, which grid points have no sample within the bandwidth."""

    def gain_for(self, epsilon: float) -> Array:
        """The smallest gain, shared by all agents, whose radius is `epsilon`. Infinite without a certificate."""
        check("epsilon", epsilon, positive=True)
        return self.radius * self.least_gain / epsilon


def fitted_compensation(instance: Instance, controller: Controller) -> Any:
    if type(controller) is not Consensus or not isinstance(controller.network, KernelCompensation):
        raise InputError("a certificate is for the Consensus law with kernel compensation")
    controller.check_fits(*instance.team)
    return controller.network.for_run(instance) or controller.network


def certify(instance: Instance, controller: Controller) -> Certificate:
    """The certificate of one instance and its data. On a dense graph it works under `jax.jit` and `jax.vmap`."""
    compensation, graph = fitted_compensation(instance, controller), instance.graph
    if compensation.leader_speed is None:
        raise InputError("the radius needs kernel.leader_speed")
    beta = jax.vmap(lambda estimate: jnp.max(compensation.beta(estimate, graph.followers)))(compensation.estimates)
    gain, least = jnp.min(jnp.asarray(controller.gains["k"])), least_singular_value(graph)
    radius = 2 * jnp.sqrt(jnp.sum((beta + compensation.leader_speed) ** 2) / 3) / (gain * least)
    g = jax.vmap(type(instance.agents).g, (0, 0, None, None))(instance.agents, instance.position, None, jnp.zeros(()))
    plain = not (instance.switches or instance.faults or instance.hardware) and jnp.ndim(g) == 1
    applies = plain & is_undirected(graph) & jnp.all(g == 1)
    return Certificate(jnp.where(applies, radius, jnp.inf), gain, least, beta, compensation.estimates.kappa == 0)
