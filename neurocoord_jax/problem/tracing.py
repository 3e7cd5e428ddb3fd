"""Tracing users' functions without running them, and explaining why JAX cannot trace one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from neurocoord_jax.exceptions import InputError, users_line, users_line_in

_ADVICE = {
    jax.errors.TracerBoolConversionError: (
        "Python's if, while, and, or, min and max cannot test a value that JAX traces. Write "
        "jnp.where(t > 1, a, b) for `a if t > 1 else b`, & and | for and and or, and jnp.minimum or jnp.maximum."
    ),
    jax.errors.TracerArrayConversionError: (
        "NumPy and SciPy cannot take a value that JAX traces. With `import jax.numpy as jnp`, write jnp.sin for "
        "np.sin, jnp.array for np.array, and jnp.asarray(table)[k] for table[k]."
    ),
    jax.errors.TracerIntegerConversionError: (
        "A value that JAX traces cannot index a list or count a loop. Write jnp.asarray(table)[k], or use "
        "jax.lax.fori_loop."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "An array's size cannot depend on a value that JAX traces. Write jnp.where(mask, x, 0) for x[mask]."
    ),
    jax.errors.ConcretizationTypeError: (
        "A value that JAX traces cannot become a Python number. Write jnp.sin for math.sin, and leave out "
        "float(), int() and .item()."
    ),
}


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn an error in a user's function into an `InputError` that shows the user's line, and how JAX writes it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        advice = next((text for kind, text in _ADVICE.items() if isinstance(error, kind)), None)
        if advice is None:
            raise InputError(f"{what} raises {type(error).__name__}: {error!s:.500}{users_line_in(error)}") from error
        raise InputError(f"{what} cannot be traced by JAX{users_line_in(error)}\n{advice}") from error


def shapes_of(what: str, function: Callable, *arguments: Any) -> Any:
    """The shapes of the arrays that a user's function returns, which must be real."""
    with explained(what):
        result = jax.eval_shape(function, *arguments)
    if any(map(_is_complex, jax.tree.leaves(result))):
        steps = jax.make_jaxpr(function)(*arguments).eqns
        culprits = [step for step in steps if any(_is_complex(value.aval) for value in step.outvars)]
        stacks: list[Any] = [step.source_info.traceback for step in culprits]
        # JAX lists the innermost frame first. Those outside this file belong to whoever called us.
        frames = [(frame.file_name, frame.line_num) for stack in stacks[:1] if stack for frame in stack.frames]
        inside = itertools.takewhile(lambda frame: frame[0] != __file__, frames)
        raise InputError(
            f"{what} returns complex values{users_line(inside)}\nStates and inputs are real: take jnp.real(z), "
            "or give z.real and z.imag an axis each."
        )
    return result


def check_same_shapes(what: str, found: Any, wanted: Any, whose: str) -> None:
    """Refuse a result that is not a pytree of the `wanted` shapes. `whose` introduces those, as in "its state has"."""
    import chex  # It is slow to import, and the built-in plants and laws need no check.

    try:
        chex.assert_trees_all_equal_shapes(found, wanted)
    except AssertionError, ValueError:
        found, wanted = jax.tree.map(jnp.shape, (found, wanted))
        raise InputError(f"{what} returns the shapes {found}, and {whose} {wanted}") from None


def _is_complex(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jnp.complexfloating)
