"""Small array operations that stay fast in a batch, exact on a GPU, and differentiable at 0.

The linear solvers stand in for those of lineax and `jax.numpy`, which call LAPACK. The kernel back end cannot translate
such a call, and batched ones can deadlock on a CPU when two programs run at once.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

_UNROLLED = 24
LAPACK_ABOVE = 32


def epsilon() -> float:
    """The relative spacing of JAX's default numbers."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def norm(x: Array, axis: int | None = None) -> Array:
    """The Euclidean norm, with gradient 0 at 0, where a sliding loop lives."""
    return root(jnp.sum(x * x, axis=axis))


def root(square: Array) -> Array:
    """The square root, with gradient 0 at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def closest_approach(gap: Float[Array, "... n"], change: Float[Array, "... n"]) -> tuple[Array, Array]:
    """The least squared length of each `gap` while it changes in a straight line, and the share of the way there."""
    approach, speed = -jnp.sum(gap * change, axis=-1), jnp.sum(change * change, axis=-1)
    within = (approach > 0) & (approach < speed) & (speed > 1e-18)
    share = jnp.where(within, approach / jnp.where(within, speed, 1), approach > 0)
    return jnp.sum((gap + share[..., None] * change) ** 2, axis=-1), share


def sine(x: Array, half_turns: float) -> Array:
    """`sin(x + half_turns π)` in float32, from sums and products alone."""
    k = jnp.round(x * (1 / math.pi) + half_turns)
    # The parts of π are short, so that their products are exact.
    for part in (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7):
        x = x - (k - half_turns) * part
    x = jnp.clip(x, -1.6, 1.6)
    square, series = x * x, jnp.zeros_like(x)
    for n in range(6, -1, -1):
        series = series * square + (-1) ** n / math.factorial(2 * n + 1)
    return jnp.where(jnp.round(0.5 * k) == 0.5 * k, x, -x) * series


def pick(table: Array, index: Array) -> Array:
    """`table[index]`. For a short table, selects: they vectorise across instances, and gathers do not."""
    if len(table) > 8:
        return table[index]
    row = table[0]
    for k in range(1, len(table)):
        row = jnp.where(index >= k, table[k], row)
    return row


def count_reached(times: Array, t: Array) -> Array:
    """How many of the sorted `times` are at or before `t`."""
    return jnp.searchsorted(times, t, side="right") if len(times) > 64 else jnp.sum(times <= t, dtype=jnp.int32)


def select_rows(condition: Array, chosen: Any, other: Any) -> Any:
    """`optax.tree.where`, with a condition for each row."""
    return jax.vmap(optax.tree.where)(condition, chosen, other)


def as_level(x: Any) -> Array:
    """A number as it is, and a condition as 1 where it holds, or else -1."""
    x = jnp.asarray(x)
    return (jnp.where(x, 1, -1) if x.dtype == bool else x).astype(float)


def product(matrix: Float[Array, "N M"], x: Float[Array, "M n"]) -> Float[Array, "N n"]:
    """`matrix @ x`, but not as a matrix product, which a GPU would round to TF32."""
    return jnp.sum(matrix[:, :, None] * x[None], axis=1)


def times(matrix: Float[Array, "N M"], x: Float[Array, " M"]) -> Float[Array, " N"]:
    """`product`, for a vector."""
    return jnp.sum(matrix * x[None], axis=1)


def each_times(factor: Array, x: Float[Array, "N n"]) -> Float[Array, "N n"]:
    """Each row of `x` times its own number, or its own matrix."""
    return factor[:, None] * x if factor.ndim == 1 else jnp.sum(factor * x[:, None], axis=2)


def diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=1)


def plus_identity(factor: Array, amount: Float[Array, " N"]) -> Array:
    """Each agent's number, or its matrix, plus `amount` times the identity."""
    return factor + (amount if factor.ndim == 1 else amount[:, None, None] * jnp.eye(factor.shape[1])[None])


def typical(factor: Array) -> Float[Array, " N"]:
    """Each agent's number, or the mean eigenvalue of its matrix."""
    return factor if factor.ndim == 1 else jnp.mean(jax.vmap(diagonal)(factor), axis=1)


def inverse(matrix: Array) -> Array:
    """Gauss-Jordan in place, without pivoting: for row-scaled M-matrices and positive definite ones."""

    def eliminate(k: Any, matrix: Array) -> Array:
        is_k = jnp.arange(len(matrix)) == k
        row = jnp.where(is_k, 1, matrix[k]) / matrix[k, k]
        rest = jnp.where(is_k[None], 0, matrix) - matrix[:, k, None] * row[None]
        return jnp.where(is_k[:, None], row[None], rest)

    if len(matrix) > _UNROLLED:
        return jax.lax.fori_loop(0, len(matrix), eliminate, matrix)
    for k in range(len(matrix)):
        matrix = eliminate(k, matrix)
    return matrix


def pivoted_inverse(matrix: Array) -> Array:
    """Gauss-Jordan with partial pivoting, for any matrix. Above `LAPACK_ABOVE` rows it does call LAPACK."""
    size = len(matrix)
    if size > LAPACK_ABOVE:
        return jnp.linalg.inv(matrix)
    rows = jnp.arange(size)[:, None]

    def eliminate(k: Array, both: Array) -> Array:
        def column(both: Array) -> Array:
            return jnp.sum(jnp.where(jnp.arange(2 * size)[None] == k, both, 0), axis=1, keepdims=True)

        best = jnp.argmax(jnp.where(rows >= k, abs(column(both)), -1))
        pivot, displaced = (jnp.sum(jnp.where(rows == row, both, 0), axis=0, keepdims=True) for row in (best, k))
        both, pivot = jnp.where(rows == best, displaced, both), pivot / column(pivot)
        return jnp.where(rows == k, pivot, both - column(both) * pivot)

    return jax.lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, jnp.eye(size)]))[:, size:]


def solve_tridiagonal(below: Array, on: Array, above: Array, right: Float[Array, "K n"]) -> Float[Array, "K n"]:
    """The Thomas algorithm, for a diagonally dominant matrix."""

    def down(last: tuple, row: tuple) -> tuple:
        pivot = row[1] - row[0] * last[0]
        reduced = (row[2] / pivot, (row[3] - row[0] * last[1]) / pivot)
        return reduced, reduced

    def up(following: Array, row: tuple) -> tuple:
        return (row[1] - row[0] * following,) * 2

    zero = jnp.zeros_like(right[0])
    reduced: Any = jax.lax.scan(down, (zero[0], zero), (below, on, above, right))[1]
    return jax.lax.scan(up, zero, reduced, reverse=True)[1]
