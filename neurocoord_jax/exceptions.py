"""The error for bad input. It lives apart so that the command line can catch it without loading JAX."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the `known` ones, suggesting the nearest."""
    known = list(known)
    nearest = difflib.get_close_matches(name.rpartition(".")[2].lower(), known, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return InputError(f"unknown {what} '{name}'. {hint}Choose from: {', '.join(known)}.")
