"""The implicit part of a stage: the feedback forces of all agents, solved together.

A stage seeks accelerations `x` and feedback forces `q` with

    m_i x_i = push_i - q_i,     e = error + coupling x,     q_i ∈ linear_i e_i + switching_i ∂‖e_i‖.

Write `e_i = r_i q_i` with a scalar compliance `r_i ≥ 0`, which is 0 while agent i slides. For a given `r`
the problem is linear, `(coupling + diag(r m)) x = r push - error`, with one N × N matrix for all axes.
Newton's method then seeks `r_i ≥ 0`, complementary to `φ_i = switching_i/‖q_i‖ - 1 + linear_i r_i ≥ 0`.
Solving for `x`, not `q`, keeps float32 accurate for masses near 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.problem.errors import local_error

_TINY = 1e-12
_UNROLLED = 12
"""Up to this size, elimination by array operations beats a library call for each instance."""


class Problem(NamedTuple):
    coupling: Float[Array, "N N"]
    error: Float[Array, "N n"]
    push: Float[Array, "N n"]
    mass: Float[Array, " N"]
    linear: Float[Array, " N"]
    switching: Float[Array, " N"]
    layer: Float[Array, " N"]


def _length(x: Array, least: float = _TINY) -> Array:
    return jnp.sqrt(jnp.sum(x * x, axis=1) + least**2)


def diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=1)


def _plus_diagonal(matrix: Array, extra: Array) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + extra[:, None], matrix)


def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan in place. These matrices are row-scaled M-matrices or positive definite: no pivoting."""
    size = len(matrix)
    if size > _UNROLLED:
        return jnp.linalg.inv(matrix)
    for k in range(size):
        is_k = jnp.arange(size) == k
        row = jnp.where(is_k, 1, matrix[k]) / matrix[k, k]
        rest = jnp.where(is_k[None], 0, matrix) - matrix[:, k, None] * row[None]
        matrix = jnp.where(is_k[:, None], row[None], rest)
    return matrix


def _least_compliance(p: Problem) -> Array:
    """The compliance inside the boundary layer, or 0 without one."""
    return p.layer / (p.linear * p.layer + p.switching + _TINY**2)


def _alone(p: Problem, x: Array) -> Array:
    """Each agent's compliance if its neighbours kept the accelerations `x`: a soft threshold."""
    reach = diagonal(p.coupling) / p.mass
    free = p.error + local_error(p.coupling, x) + reach[:, None] * (p.push - p.mass[:, None] * x)
    size = jnp.maximum(_length(free, 0) - reach * p.switching, 0) / (1 + reach * p.linear)
    r = jnp.where(p.switching > 0, size / (p.switching + p.linear * size + _TINY**2), 1 / p.linear)
    return jnp.maximum(r, _least_compliance(p))


def _linear_solve(p: Problem, r: Array) -> tuple[Array, Array, Array]:
    inverse = _inverse(_plus_diagonal(p.coupling, r * p.mass))
    x = local_error(inverse, r[:, None] * p.push - p.error)
    return inverse, x, p.push - p.mass[:, None] * x


def _excess(p: Problem, r: Array, q: Array) -> Array:
    return p.switching / _length(q) - 1 + p.linear * r


def _linearised(p: Problem, r: Array, inverse: Array, q: Array) -> tuple[Array, Array]:
    """Which agents slide (or lie in the layer), and ∂φ/∂r with their rows made the identity's."""
    length = _length(q)
    cosines = jnp.sum((q / length[:, None])[:, None] * q[None], axis=2) / length[:, None]
    jacobian = _plus_diagonal((p.switching / length * p.mass)[:, None] * inverse * cosines, p.linear)
    held = (r - _least_compliance(p)) * diagonal(jacobian) <= _excess(p, r, q)
    return held, jnp.where(held[:, None], jnp.eye(len(r)), jacobian)


def _mismatch(p: Problem, r: Array, q: Array, held: Array) -> Array:
    return jnp.where(held, r - _least_compliance(p), _excess(p, r, q))


def _newton(p: Problem, r: Array) -> Array:
    inverse, _, q = _linear_solve(p, r)
    held, jacobian = _linearised(p, r, inverse, q)
    r = r - jnp.sum(_inverse(jacobian) * _mismatch(p, r, q, held)[None], axis=1)
    least = _least_compliance(p)
    return jnp.where(held, least, jnp.clip(r, least, 1 / p.linear))


@jax.custom_jvp
def _solution(p: Problem, r: Array) -> tuple[Array, Array]:
    """The accelerations for the converged compliances `r`, and `r`, differentiated as an exact solution."""
    return _linear_solve(p, r)[1], r


@_solution.defjvp
def _solution_jvp(primals: tuple[Problem, Array], tangents: tuple[Problem, Array]) -> tuple:
    (p, r), (dp, _) = primals, tangents
    inverse, x, q = _linear_solve(p, r)
    held, jacobian = _linearised(p, r, inverse, q)

    def at_fixed_compliance(p: Problem) -> tuple[Array, Array]:
        imbalance = r[:, None] * (p.push - p.mass[:, None] * x) - p.error - local_error(p.coupling, x)
        moved = x + local_error(inverse, imbalance - jax.lax.stop_gradient(imbalance))
        return moved, _mismatch(p, r, p.push - p.mass[:, None] * moved, held)

    dx, mismatch = jax.jvp(at_fixed_compliance, (p,), (dp,))[1]
    dr = -jnp.sum(_inverse(jacobian) * mismatch[None], axis=1)
    return (x, r), (dx + local_error(inverse, dr[:, None] * q), dr)


def solve(p: Problem, guess: Float[Array, "N n"], iterations: int) -> tuple[Array, Array, Array, Array]:
    """The accelerations `x`, the forces `q`, the errors `e`, and by how much `e` is still unconverged."""
    p = p._replace(linear=jnp.maximum(p.linear, _TINY), switching=jnp.where(p.switching < 0, 0, p.switching))
    fixed = jax.lax.stop_gradient(p)
    r = _alone(fixed, jax.lax.stop_gradient(guess))
    for _ in range(iterations):
        r = _newton(fixed, r)
    x, r = _solution(p, r)
    q = p.push - p.mass[:, None] * x
    reach, better = diagonal(p.coupling) / p.mass, _alone(p, x)
    residual = (better - r) * reach / (reach + better) * _length(q)
    return x, q, r[:, None] * q, jax.lax.stop_gradient(residual)
