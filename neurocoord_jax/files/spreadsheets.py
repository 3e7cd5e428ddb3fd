"""Reading numeric columns from tables in text files, as people, spreadsheets and robots save them."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files.headers import Columns, Header, Units, by_quantity

MAX_BYTES = 4_000_000_000
_HEADER_WITHIN = 100
_LONGEST_LINE = 100_000
_SPACES = r"\s+"
_SEPARATORS = (",", ";", "\t", "|", _SPACES)
_COMMENT = re.compile(r"^[ \t]*[#%]+(?:[ \t].*)?$", re.MULTILINE)
_WORD_AND_UNIT = re.compile(r'"[^"]*"|[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])?')
_NUMBER = re.compile(r"\s*[-+−]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*")


class _Layout(NamedTuple):
    first_row: int
    """The line at which the rows start, from 0."""
    separator: str
    header: Header


def _split(line: str, separator: str) -> list[str]:
    if separator == _SPACES:
        return [word.strip('"') for word in _WORD_AND_UNIT.findall(line)]
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])


def _titles(line: str, separator: str) -> list[str]:
    """The cells of a header, which may be written as a comment."""
    return _split(re.sub(r"^\s*[#%]+ *(?![,;\t|])", "", line), separator)


def _is_row(line: str) -> bool:
    return bool(line.strip(" \t\n,;|")) and not _COMMENT.match(line)


def _count_numbers(line: str, separator: str) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in _split(line, separator))


def _layout(lines: Sequence[str], required: Sequence[str], columns: Columns) -> _Layout | None:
    """The header is the line that names most of the required columns, or else the one above the first numbers."""
    candidates = [
        _Layout(k + 1, separator, Header(_titles(line, separator), columns))
        for k, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    # Of two lines that name as many, the later is the header, and the earlier a title or a comment about it.
    best = max(candidates, key=lambda each: (each.header.named(required), each.first_row), default=None)
    by_title = [name for name in required if not isinstance(columns.get(name), int)]
    if best is None or not by_title or best.header.named(required) < len(by_title):
        return _layout_from_numbers(lines, columns) or best
    row = next(filter(_is_row, lines[best.first_row :]), "")
    if len(_split(row, best.separator)) == 1:
        # A header in a comment need not be separated as the rows are.
        return best._replace(separator=max(_SEPARATORS, key=lambda separator: _count_numbers(row, separator)))
    return best


def _layout_from_numbers(lines: Sequence[str], columns: Columns) -> _Layout | None:
    rows = [k for k, line in enumerate(lines) if _is_row(line)]
    if not rows:
        return None
    # The comma comes last, because it may be a decimal mark.
    separator = max(_SEPARATORS[1:] + _SEPARATORS[:1], key=lambda each: _count_numbers(lines[rows[-1]], each))
    numbers = _count_numbers(lines[rows[-1]], separator)
    if numbers < 2:
        return None
    # A row with a bad cell is still a row, so that it is refused and not taken for the header.
    first = next(k for k in rows if 2 * _count_numbers(lines[k], separator) >= numbers)
    width = len(_split(lines[first], separator))
    above = [_titles(line, separator) for line in reversed(lines[:first])]
    fitting = (cells for cells in above if any(cells) and width in (len(cells), len(cells) + 1))
    titles = next(fitting, [])
    return _Layout(first, separator, Header(titles + [""] * (width - len(titles)), columns))


def _decimal_commas(cells: pd.Series) -> bool:
    """Whether the commas in these cells can only be decimal marks."""
    grouped = cells[cells.str.contains(",", regex=False)].str.fullmatch(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*").all()
    return not grouped and not cells.str.contains(".", regex=False).any()


class Sheet:
    """A table in a text file. Its rows keep their line numbers as their index.

    Args:
        layouts: The sets of columns that the file may have. They serve to find the header.
        columns, units: What the titles leave open.
    """

    def __init__(
        self, path: str | Path, *layouts: Sequence[str], columns: Columns | None = None, units: Units | None = None
    ) -> None:
        self.path, self.units = Path(path), by_quantity("units", units, (str,))
        chosen = by_quantity("columns", columns, (str, int))
        if not self.path.is_file():
            raise InputError(f"there is no CSV file '{path}'")
        if self.path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                lines = list(itertools.islice(file, _HEADER_WITHIN))
                layout = self._find_layout(lines, layouts, chosen)
                body = "".join(lines[layout.first_row :]) + file.read()
            self.header, self.cells = layout.header, self._read_cells(body, layout)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
        except (pd.errors.ParserError, csv.Error) as error:
            raise InputError(f"{path} is not a regular table: {str(error).strip()}") from None
        self.commas = layout.separator != "," and "," in body and _decimal_commas(self._measured_cells())

    def _find_layout(self, lines: Sequence[str], layouts: Sequence[Sequence[str]], columns: Columns) -> _Layout:
        if max(map(len, lines), default=0) > _LONGEST_LINE:
            raise InputError(f"{self.path} has a line of over {_LONGEST_LINE:,} characters: it is not a table")
        for required in layouts:
            found = _layout(lines, required, columns)
            if found is not None and all(found.header.places.get(name) for name in required):
                return found
        found = _layout(lines, layouts[0], columns)
        if found is None:
            raise InputError(f"{self.path} has no columns: it is empty")
        for name in layouts[0]:
            found.header.place(name, self.path)
        return found

    def _read_cells(self, body: str, layout: _Layout) -> pd.DataFrame:
        width = len(layout.header.cells)
        if "\0" in body:
            raise InputError(f"{self.path} holds null characters: it is damaged, or is not UTF-8 text")
        # The first row tells pandas the width. Its spare column catches a row with too many cells.
        spare_row = (" " if layout.separator == _SPACES else layout.separator).join("0" * (width + 1))
        text = f"{spare_row}\n{_COMMENT.sub('', body)}"
        try:
            cells = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=layout.separator,
                header=None,
                # Beside another separator, commas may be decimal marks, which only the cells' text can tell.
                dtype=str if layout.separator != "," and "," in body else None,
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            if line := re.search(r"fields in line (\d+)", str(error)):
                raise self._too_wide(layout.first_row + int(line[1]) - 1) from None
            raise
        cells = cells.set_axis(cells.index + layout.first_row).iloc[1:]
        for row in cells.index[cells.pop(width).notna()][:1]:
            raise self._too_wide(row)
        cells = cells.dropna(how="all")
        if cells.empty:
            raise InputError(f"{self.path} has no rows below its header")
        if layout.separator == _SPACES:
            self._check_full(cells, layout.header)
        return cells

    def _too_wide(self, row: int) -> InputError:
        return InputError(f"{self.path}, row {row}: there are more cells than the header has columns")

    def _check_full(self, cells: pd.DataFrame, header: Header) -> None:
        """Spaces cannot mark an empty cell, so in a short row any number may have slipped into another's column."""
        inputs = [k for name, places in header.places.items() if re.fullmatch(r"u\d+", name) for k in places]
        # Only a leader's inputs may be left out, at the end of its row.
        for row in cells.index[cells.drop(columns=inputs).isna().any(axis=1)][:1]:
            raise InputError(
                f"{self.path}, row {row}: there are fewer cells than the {len(header.cells)} titles "
                f"{', '.join(header.cells):.500}. Between spaces, no cell may be empty, and no title may be two words"
            )

    def _measured_cells(self) -> pd.Series:
        places = self.header.places
        measured = [
            k for name in places if re.fullmatch(r"t|duration|[xvuf]\d+|[xyz]\^\d+", name) for k in places[name]
        ]
        return pd.Series(self.cells[measured].to_numpy().ravel()).dropna().astype(str)

    def __contains__(self, name: str) -> bool:
        return name in self.header.places

    def fault(self, row: int, name: str, problem: str) -> InputError:
        place = self.header.place(name, self.path)
        return InputError(f"{self.path}, row {row}, column '{self.header.cells[place] or place + 1}': {problem}")

    def _column(self, name: str) -> pd.Series:
        return self.cells[self.header.place(name, self.path)]

    def labels(self, name: str) -> np.ndarray:
        """A column of names or numbers, as texts that are equal where the cells mean the same."""
        column = self._column(name)
        for row in column.index[column.isna()][:1]:
            raise self.fault(row, name, "the cell is empty")
        codes, distinct = pd.factorize(column)
        return np.array([str(label).strip().lower().removesuffix(".0") for label in distinct], object)[codes]

    def numbers(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A column, in the rows that the mask picks, as finite numbers in SI."""
        given = self._column(name) if rows is None else self._column(name)[rows]
        column = given
        if given.dtype.kind not in "iuf":
            text = given.astype(str).str.strip().str.replace("−", "-")
            column = pd.to_numeric(text.str.replace(",", ".") if self.commas else text, errors="coerce")
        values = column.to_numpy(np.float64, na_value=np.nan)
        for k in np.flatnonzero(~(np.abs(values) < 1e30))[:1]:
            cell = given.iloc[k]
            problem = "the cell is empty" if pd.isna(cell) else f"'{cell!s:.40}' is not a finite number below 1e30"
            hint = ". Write numbers with a decimal point and no thousands separator" if "," in str(cell) else ""
            raise self.fault(given.index[k], name, problem + hint)
        scale = self.header.scale(name, self.units, self.path)
        return values * float(scale.numerator) / float(scale.denominator)

    def vectors(self, letter: str, rows: np.ndarray | None = None) -> np.ndarray:
        """The columns `x1...`, `v1...`, `u1...` or `f1...`. All have as many axes as the position."""
        if f"{letter}{self.dimension + 1}" in self:
            extra = f"{letter}{self.dimension + 1}"
            raise InputError(f"{self.path} has a column {extra}, but the dimension is {self.dimension}")
        return np.column_stack([self.numbers(f"{letter}{k + 1}", rows) for k in range(self.dimension)])

    def has_vectors(self, letter: str) -> bool:
        return any(f"{letter}{k + 1}" in self for k in range(self.dimension))

    @functools.cached_property
    def dimension(self) -> int:
        return self.header.dimension(self.path)
