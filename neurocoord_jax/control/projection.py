"""The nearest point that meets some linear constraints: a quadratic program in at most a few variables.

At the answer, at most as many constraints hold with equality as there are variables. The search keeps such a basis. It
adds the constraint that is broken most, and tries each part of the basis together with it. That is exact, needs no
matrix library, and does nothing where no constraint is broken.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from neurocoord_jax.problem.arrays import epsilon, norm, times

MOST_VARIABLES = 4
_EMPTY = -1
_SLACK = 100
"""In spacings of floating-point numbers."""
_MOST_PASSES = 20


class _Search(NamedTuple):
    move: Float[Array, " n"]
    basis: Int[Array, " n"]
    feasible: Bool[Array, ""]
    passes: Int[Array, ""]


def _row(rows: Array, bounds: Array, index: Array) -> tuple[Array, Array]:
    """One constraint, or zeros for an empty slot."""
    chosen = jnp.arange(len(bounds)) == index
    return jnp.sum(jnp.where(chosen[:, None], rows, 0), axis=0), jnp.sum(jnp.where(chosen, bounds, 0))


def _shortest_on(planes: Sequence[tuple[Array, Array]]) -> Float[Array, " n"]:
    """The shortest vector on all these planes, by Gram and Schmidt. A plane that adds no direction is passed over."""
    move, axes = jnp.zeros_like(planes[0][0]), list[tuple[Array, Array]]()
    for row, bound in planes:
        new = row
        for axis, inverse in axes:
            new -= jnp.sum(new * axis) * inverse * axis
        square = jnp.sum(new * new)
        inverse = jnp.where(square > 10 * epsilon(), 1 / jnp.where(square > 10 * epsilon(), square, 1), 0)
        move += (bound - jnp.sum(row * move)) * inverse * new
        axes.append((new, inverse))
    return move


def nearest(point: Float[Array, " n"], rows: Float[Array, "K n"], bounds: Float[Array, " K"]) -> tuple[Array, Array]:
    """The nearest `x` with `rows @ x ≥ bounds`, and whether there is one. Each row has the length 1 or 0.

    Its derivative is that of the exact solution. Where there is none, `x` meets only some of the constraints.
    """
    size, lacking = len(point), bounds - times(rows, point)
    fixed_rows, needed, scale = jax.lax.stop_gradient((rows, lacking, norm(point)))

    def slack(move: Array) -> Array:
        return _SLACK * epsilon() * (scale + norm(move))

    def unfinished(search: _Search) -> Array:
        broken = jnp.max(needed - times(fixed_rows, search.move)) > slack(search.move)
        return broken & search.feasible & (search.passes < _MOST_PASSES)

    def improved(search: _Search) -> _Search:
        worst = jnp.argmax(needed - times(fixed_rows, search.move)).astype(jnp.int32)
        added, planes = _row(fixed_rows, needed, worst), [_row(fixed_rows, needed, index) for index in search.basis]
        best, shortest = search._replace(feasible=jnp.array(False)), jnp.asarray(jnp.inf, float)
        for kept in (each for count in range(size) for each in itertools.combinations(range(size), count)):
            move = _shortest_on([added, *(planes[k] for k in kept)])
            excess = jnp.stack([bound - jnp.sum(row * move) for row, bound in (added, *planes)])
            better = (jnp.max(excess) <= slack(move)) & (norm(move) < shortest)
            basis = jnp.array([worst, *(search.basis[k] for k in kept), *[_EMPTY] * (size - 1 - len(kept))], jnp.int32)
            best = optax.tree.where(better, _Search(move, basis, jnp.array(True), search.passes), best)
            shortest = jnp.where(better, norm(move), shortest)
        return best._replace(passes=search.passes + 1)

    start = _Search(jnp.zeros(size), jnp.full(size, _EMPTY, jnp.int32), jnp.array(True), jnp.int32(0))
    found = jax.lax.while_loop(unfinished, improved, start)
    move = _shortest_on([_row(rows, lacking, index) for index in found.basis])
    return point + move, found.feasible & (found.passes < _MOST_PASSES)
