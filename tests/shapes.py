"""Holds each call of the package's functions to the shapes and dtypes in their jaxtyping annotations."""

import annotationlib
import functools
import inspect
import typing

import jaxtyping

_jaxtyped = jaxtyping.jaxtyped


def _on_any_array(hint):
    """The same shape and dtype. NumPy's arrays, JAX's and their abstract shapes stand in for each other."""
    for each in typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]:
        if isinstance(each, type) and issubclass(each, jaxtyping.AbstractArray):
            return each.dtype[typing.Any, each.dim_str]
    return None


def _shapes_of(function):
    annotations = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
    return {name: shape for name, hint in annotations.items() if (shape := _on_any_array(hint))}


def _checked(function):
    """A type checker for jaxtyping. It leaves all other annotations to mypy."""
    shapes, signature = _shapes_of(function), inspect.signature(function)

    def check(name, value):
        if name in shapes and hasattr(value, "dtype") and not isinstance(value, shapes[name]):
            raise TypeError(f"{name} is {value.dtype}{value.shape}, and is annotated as {shapes[name].__name__}")

    @functools.wraps(function)
    def checking(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            check(name, value)
        result = function(*arguments, **keywords)
        check("return", result)
        return result

    return checking


def _if_it_has_shapes(defined):
    has_shapes = isinstance(defined, type) or _shapes_of(defined)
    return _jaxtyped(defined, typechecker=_checked) if has_shapes else defined


def check_from_now_on(package):
    """Call this before the package is imported."""
    # The hook would wrap every function, which makes tracing a fifth slower.
    jaxtyping.jaxtyped = lambda typechecker: _if_it_has_shapes
    jaxtyping.install_import_hook(package, None)
