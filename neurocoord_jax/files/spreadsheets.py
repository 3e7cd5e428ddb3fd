"""Reading numeric columns from CSV files, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurocoord_jax.exceptions import InputError

MAX_BYTES = 4_000_000_000
_HEADER_WITHIN = 100
_UNIT = re.compile(r"\s*[(\[]\s*(s|m|m/s|n|rad|rad/s|n ?m|-)\s*[)\]]$")
_ALIASES = {"time": "t", "follower": "agent"} | {
    alias: f"{letter}{k + 1}"
    for letter in "xvu"
    for k, axis in enumerate("xyz")
    for alias in [axis if letter == "x" else letter + axis]
}


def _column_name(cell: str) -> str:
    name = re.sub(r"[\s_]", "", _UNIT.sub("", cell.strip().lower()))
    return _ALIASES.get(name, name)


def _header(path: Path, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line that names the required columns, its separator, and its cells."""
    with path.open(encoding="utf-8-sig", newline=None) as file:
        lines = list(itertools.islice(file, _HEADER_WITHIN))
    rows = [
        (k, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True), []))
        for k, line in enumerate(lines)
        for mark in ",;\t|"
    ]
    found = [{*map(_column_name, cells)} for _, _, cells in rows]
    best = max(range(len(rows)), key=lambda k: len(found[k].intersection(required)), default=None)
    if missing := [name for name in required if best is None or name not in found[best]]:
        seen = f"; line {rows[best][0] + 1} has {', '.join(rows[best][2])!r:.200}" if best is not None else ""
        raise InputError(f"{path} has no column '{missing[0]}'. It needs a header row with {', '.join(required)}{seen}")
    return rows[best]  # type: ignore[index]


def _decimal_commas(cells: pd.Series) -> bool:
    """Whether the commas in these cells can only be decimal marks."""
    grouped = cells[cells.str.contains(",", regex=False)].str.fullmatch(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*").all()
    return not grouped and not cells.str.contains(".", regex=False).any()


class Sheet:
    """A CSV file whose header names the `required` columns. Rows keep their line numbers as their index."""

    def __init__(self, path: str | Path, required: Sequence[str]) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError(f"there is no CSV file '{path}'")
        if self.path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
        try:
            line, self.separator, header = _header(self.path, required)
            names = [_column_name(cell) or f"column {k + 1}" for k, cell in enumerate(header)]
            options: dict[str, Any] = {
                "sep": self.separator,
                "header": None,
                "skip_blank_lines": False,
                "skipinitialspace": True,
            }
            # With another separator, commas may be decimal marks, which only the cells' text can tell.
            options["dtype"] = None if self.separator == "," else str
            # The spare column catches a row with too many cells.
            cells = pd.read_csv(
                path, skiprows=line + 1, names=range(len(names) + 1), index_col=False, encoding="utf-8-sig",
                keep_default_na=False, na_values=[""], low_memory=False, **options,
            )  # fmt: skip
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
        except (pd.errors.ParserError, csv.Error) as error:
            raise InputError(f"{path} is not a regular table: {str(error).strip()}") from None
        cells.index += line + 2
        for row in cells.index[cells.pop(len(names)).notna()][:1]:
            raise InputError(f"{path}, row {row}: there are more cells than the header has columns")
        self.titles = dict(zip(names, header, strict=True))
        self.cells = cells.set_axis(names, axis=1).dropna(how="all")
        if self.cells.empty:
            raise InputError(f"{path} has no rows below its header")
        numeric = self.cells.loc[:, [bool(re.fullmatch(r"t|[xvuf]\d+", name)) for name in names]]
        self.commas = self.separator != "," and _decimal_commas(
            pd.Series(numeric.to_numpy().ravel()).dropna().astype(str)
        )

    def __contains__(self, name: str) -> bool:
        return name in self.titles

    def fault(self, row: int, name: str, problem: str) -> InputError:
        return InputError(f"{self.path}, row {row}, column '{self.titles[name].strip()}': {problem}")

    def _columns(self, names: Sequence[str]) -> pd.DataFrame:
        for name in names:
            if (count := list(self.cells.columns).count(name)) != 1:
                raise InputError(f"{self.path} has {'more than one' if count else 'no'} column '{name}'")
        return self.cells[list(names)]

    def labels(self, name: str) -> np.ndarray:
        """A column of names or numbers, as codes in order of first appearance."""
        column = self._columns([name])[name]
        for row in column.index[column.isna()][:1]:
            raise self.fault(row, name, "the cell is empty")
        return pd.factorize(column if column.dtype.kind in "if" else column.str.strip().str.lower())[0]

    def numbers(self, names: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        """These columns, in the rows that the mask picks, as finite numbers."""
        given = self._columns(names) if rows is None else self._columns(names)[rows]
        columns = {name: given[name] for name in names}
        if texts := [name for name in names if given[name].dtype.kind not in "if"]:
            for name in texts:
                text = given[name].astype(str).str.strip().str.replace("−", "-")
                columns[name] = pd.to_numeric(text.str.replace(",", ".") if self.commas else text, errors="coerce")
        values = np.column_stack([column.to_numpy(np.float64, na_value=np.nan) for column in columns.values()])
        for k, j in np.argwhere(~np.isfinite(values))[:1]:
            cell = given.iloc[k, j]
            problem = "the cell is empty" if pd.isna(cell) else f"'{cell!s:.40}' is not a finite number"
            hint = ". Write numbers with a decimal point and no thousands separator" if "," in str(cell) else ""
            raise self.fault(given.index[k], names[j], problem + hint)
        return values

    def vectors(self, letter: str, dimension: int, rows: np.ndarray | None = None) -> np.ndarray:
        if f"{letter}{dimension + 1}" in self:
            raise InputError(f"{self.path} has a column {letter}{dimension + 1}, but the dimension is {dimension}")
        return self.numbers([f"{letter}{k + 1}" for k in range(dimension)], rows)

    def dimension(self, letter: str) -> int:
        return next(k for k in itertools.count() if f"{letter}{k + 1}" not in self)
