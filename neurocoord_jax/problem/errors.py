"""The formation errors (3), (6) and (9) of the neuro-adaptive paper."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def disagreement(
    position: Float[Array, "N n"], leader: Float[Array, " n"], places: Float[Array, "N n"]
) -> Float[Array, "N n"]:
    """δ of (6): how far each follower is from its place. No agent can measure it."""
    return (position - leader[None]) - places


def local_error(matrix: Float[Array, "N N"], delta: Float[Array, "N n"]) -> Float[Array, "N n"]:
    """e1 = H δ of (3) and (4), for `matrix` = `graph.matrix`. Given δ̇, it returns ė1."""
    # Not a matrix product, which a GPU would round to TF32.
    return jnp.sum(matrix[:, :, None] * delta[None], axis=1)


def augmented_error(e1: Array, e1_rate: Array, k1: Array) -> Array:
    """e2 = ė1 + k1 e1 of (9)."""
    return e1_rate + k1 * e1
