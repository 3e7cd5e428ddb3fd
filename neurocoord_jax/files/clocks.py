"""The time column of a table, which may count from the start of a run or from 1970."""

import numpy as np

from neurocoord_jax.files.spreadsheets import Sheet

_UNIX_FROM, _UNIX_UNTIL = 1e8, 1e11
"""Seconds. Unix time passed the first in 1973, and only milliseconds or less can have passed the second."""


def read_times(sheet: Sheet) -> np.ndarray:
    t = sheet.numbers("t")
    for k in np.flatnonzero(t >= _UNIX_UNTIL)[:1]:
        likely = "ms" if t[k] < 1e14 else "us" if t[k] < 1e17 else "ns"
        problem = f'{t[k]:.4g} is too large for seconds. Give its unit, as in units = {{ t = "{likely}" }}'
        raise sheet.fault(sheet.cells.index[k], "t", problem)
    if t.min() < _UNIX_FROM <= t.max():
        problem = f"{t.min():g} s is not a Unix time, and that of row {sheet.cells.index[t.argmax()]} is"
        raise sheet.fault(sheet.cells.index[t.argmin()], "t", f"{problem}. If neither is, give the unit in units")
    return t


def since_start(t: np.ndarray, start: float) -> np.ndarray:
    """Unix times as seconds since `start`, to the microsecond that float64 resolves. Other times stay as they are."""
    return np.round(t - start, 6) if start >= _UNIX_FROM else t


def in_time_order(sheet: Sheet, t: np.ndarray, rows: np.ndarray, advice: str) -> np.ndarray:
    """These rows, sorted by their times, which must differ."""
    rows = rows[np.argsort(t[rows], kind="stable")]
    for k in np.flatnonzero(np.diff(t[rows]) == 0)[:1]:
        earlier, later = sheet.cells.index[rows[k : k + 2]]
        raise sheet.fault(later, "t", f"row {earlier} has the same time; {advice}")
    return rows
