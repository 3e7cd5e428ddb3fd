"""The formation errors (6) and (9) of the neuro-adaptive paper. The error (3) is `Graph.local_error`."""

from jaxtyping import Array, Float


def disagreement(
    position: Float[Array, "N n"], leader: Float[Array, " n"], places: Float[Array, "N n"]
) -> Float[Array, "N n"]:
    """δ of (6): how far each follower is from its place. No agent can measure it."""
    return (position - leader[None]) - places


def augmented_error(e1: Array, e1_rate: Array, k1: Array) -> Array:
    """e2 = ė1 + k1 e1 of (9)."""
    return e1_rate + k1 * e1
