"""Numbers in a scenario: fixed or drawn, checked, and broadcast to their full shape."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.drawn import Distribution, Random, Uniform, check_numbers, is_random, numbers
from neurocoord_jax.problem.drawn import Numbers as Numbers
from neurocoord_jax.problem.drawn import like as like
from neurocoord_jax.problem.tracing import shapes_of


def is_traced(tree: Any) -> bool:
    """Whether any number is being traced, so that its value cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def stream_name(path: tuple, part: Any) -> str:
    """What a random part's draws depend on: its group, or else its place in the instance."""
    group = part.group if isinstance(part, Distribution) else None
    return jax.tree_util.keystr(path) if group is None else f"group {group}"


def _check_groups(parts: Sequence[tuple[tuple, Any]], counts: Sequence[int]) -> None:
    first: dict[str, tuple[str, int]] = {}
    for (path, part), count in zip(parts, counts, strict=True):
        name = jax.tree_util.keystr(path[-1:], simple=True)
        other, other_count = first.setdefault(stream_name(path, part), (name, count))
        if count != other_count:
            raise InputError(
                f"{other} and {name} share their draws, but one takes {other_count} and the other {count}: "
                "give both per = 'team', or give each its own group"
            )


def draw[Tree](tree: Tree, key: PRNGKeyArray) -> Tree:
    """Draw every random part, and give all numbers JAX's default precision.

    A part's key depends only on its name, so changing one part leaves the draws of the others alone.
    """
    parts, structure = jax.tree.flatten_with_path(tree, is_leaf=is_random)
    if not any(is_random(part) for _, part in parts):
        return jax.tree.map(lambda part: jnp.asarray(part, float), tree)
    names = np.array([zlib.crc32(stream_name(path, part).encode()) for path, part in parts], np.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, names)
    # All entries come from one call, since each call of the generator is slow to compile.
    counts = [part.coordinates if isinstance(part, Distribution) else 0 for _, part in parts]
    _check_groups(parts, counts)
    entry_keys = jnp.concatenate([jnp.broadcast_to(keys[k], (count,)) for k, count in enumerate(counts)])
    entries = jnp.concatenate([jnp.arange(count, dtype=jnp.uint32) for count in counts])
    bits = jax.random.key_data(jax.vmap(jax.random.fold_in)(entry_keys, entries))[:, 0]
    drawn = []
    for k, ((_, part), own) in enumerate(zip(parts, jnp.split(bits, np.cumsum(counts)[:-1]), strict=True)):
        if isinstance(part, Distribution):
            drawn.append(part.from_bits(own))
        else:
            drawn.append(part.draw(keys[k]) if isinstance(part, Random) else jnp.asarray(part, float))
    return jax.tree.unflatten(structure, drawn)


def _check_draws(name: str, value: Distribution, positive: bool, nonnegative: bool) -> None:
    """Refuse a distribution that can draw what `check` refuses."""
    value.check(name)
    least, most = value.extremes()
    if isinstance(value, Uniform) and np.array_equal(least, value.low):
        check(f"the lower bound of {name}", least, nonnegative=positive or nonnegative)
        return
    if (positive or nonnegative) and np.any(least < 0):
        raise InputError(
            f"{name} must not be negative, but its distribution can draw {np.min(least):.3g}. Use one that cannot, "
            "such as { truncated_normal = [mean, deviation], low = 0 }, or TruncatedNormal(mean, deviation, low=0)"
        )
    check(f"every draw of {name}", least, positive=positive)
    check(f"every draw of {name}", most)


def check(name: str, value: Any, *, positive: bool = False, nonnegative: bool = False) -> None:
    """Refuse NaN, infinity, numbers that float32 cannot hold, and the wrong sign."""
    if is_traced(value):
        return
    if isinstance(value, Distribution):
        _check_draws(name, value, positive, nonnegative)
    else:
        check_numbers(name, value, positive=positive, nonnegative=nonnegative)


def fit(name: str, value: Any, shape: tuple[int, ...], *, positive: bool = False, nonnegative: bool = False) -> Any:
    """Check `value` and give it `shape`. One number stands for every entry."""
    value = numbers(value)
    if isinstance(value, Distribution):
        if value.per not in ("entry", "agent", "team"):
            raise InputError(f"{name}: per must be 'entry', 'agent' or 'team', got {value.per!r}")
        value = value.with_shape(name, shape)
        if (positive or nonnegative) and not is_traced(value):
            value = value.without_negatives(name)
    elif value.shape not in ((), shape):
        raise InputError(f"{name} has shape {value.shape}; expected one number or shape {shape}")
    check(name, value, positive=positive, nonnegative=nonnegative)
    if isinstance(value, Distribution):
        return value
    return (jnp if isinstance(value, jax.Array) else np).broadcast_to(value, shape)


def shifted(value: Any, by: np.ndarray) -> Any:
    """Add the vector `by` to each row of a fitted value, at full precision."""
    if isinstance(value, Distribution):
        return value.shifted(by)
    return value + by.reshape((1,) * (value.ndim - 1) + (-1,))


def middle(value: Any) -> Any:
    """A fitted value itself, or its median."""
    return value.exact_quantile(0.5) if isinstance(value, Distribution) else value


def largest(value: Any) -> Any:
    """A fitted value itself, or the most that it can be drawn as."""
    return value.extremes()[1] if isinstance(value, Distribution) else value


def check_returns(what: str, shapes: Sequence[tuple[int, ...]], function: Callable, *arguments: Any) -> None:
    """Refuse a user's function whose result has none of these shapes, without running it."""
    result = shapes_of(what, function, *arguments)
    if getattr(result, "shape", None) not in shapes:
        found = f"shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        raise InputError(f"{what} returns {found}; expected an array of shape {' or '.join(map(str, shapes))}")
