"""What the titles of a table's columns mean: which quantity each holds, and in which unit."""

import re
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import pi
from typing import NamedTuple

from neurocoord_jax.exceptions import InputError

Columns = Mapping[str, str | int]
"""For `t`, `x1` and so on, the title of its column, or the column's number from 1."""
Units = Mapping[str, str]
"""For `t`, `x1` and so on, the unit that its title lacks."""

_TIME: dict[str, Fraction] = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), Fraction(1)),
    **dict.fromkeys(("ms", "msec", "milliseconds"), Fraction(1, 10**3)),
    **dict.fromkeys(("us", "μs", "usec", "microseconds"), Fraction(1, 10**6)),
    **dict.fromkeys(("ns", "nsec", "nanoseconds"), Fraction(1, 10**9)),
    "min": Fraction(60),
    "h": Fraction(3600),
}
_POSITION: dict[str, Fraction] = {
    **dict.fromkeys(("m", "metres", "meters", "rad"), Fraction(1)),
    "km": Fraction(1000),
    "cm": Fraction(1, 100),
    "mm": Fraction(1, 1000),
    "ft": Fraction("0.3048"),
    "in": Fraction("0.0254"),
    **dict.fromkeys(("deg", "°"), Fraction(pi / 180)),
}
_VELOCITY = {f"{unit}/s": size for unit, size in _POSITION.items()} | {"km/h": Fraction(1000, 3600)}
_INPUT = dict.fromkeys(("n", "nm", "m", "rad", "m/s^2", "m/s2"), Fraction(1)) | {"kn": Fraction(1000)} | _VELOCITY
_UNITS = {"t": _TIME, "x": _POSITION, "v": _VELOCITY, "u": _INPUT, "f": _INPUT}
"""The size in SI of each unit, by the first letter of the quantity."""

_QUANTITY = re.compile(r"t|agent|run|[xvuf][1-9]\d{0,2}")
_BRACKETS = re.compile(r"[(\[]([^()\[\]]*)[)\]]$")
_AXES = {"x": 1, "y": 2, "z": 3}
_ALIASES = {"time": "t", "follower": "agent"} | {
    f"{prefix}{axis}": f"{prefix or 'x'}{number}" for prefix in ("", "v", "u") for axis, number in _AXES.items()
}
_SECOND_CHOICES = {"timestamp": "t"} | {
    f"{prefix}{axis}": f"x{number}" for prefix in ("t", "p", "pos", "position") for axis, number in _AXES.items()
}
"""Titles that count only in a table with no usual title for the time, or for the first axis."""
_LIKE_AN_AXIS = re.compile(
    rf"(t|p|.*pos|.*position|.*estimate|.*translation)?(?P<axis>[xyz])\d*(pos|position|coord|{'|'.join(_POSITION)})?"
)
_HEIGHTS = ("alt", "altitude", "height", "up", "down")


class Title(NamedTuple):
    name: str
    """In lower case, without its unit, a comment's mark, spaces and underscores."""
    unit: str

    @classmethod
    def parse(cls, cell: str) -> "Title":
        text = cell.strip().lstrip("#%")
        brackets = _BRACKETS.search(text)
        name, unit = (text[: brackets.start()], brackets[1]) if brackets else (text, "")
        return cls(re.sub(r"[\s_]", "", name.casefold()), _unit_name(unit))


def _unit_name(text: str) -> str:
    return re.sub(r"\s", "", text.casefold()).strip("-")


def by_quantity[Value](option: str, given: Mapping[str, Value] | None, kinds: tuple[type, ...]) -> dict[str, Value]:
    """The `columns` or the `units` option, checked, with each key in its usual spelling."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option} must be a table whose keys are t, x1, x2 and so on, got {given!r:.80}")
    table = {}
    for key, value in (given or {}).items():
        name = Title.parse(str(key)).name
        quantity = _ALIASES.get(name, name)
        if not _QUANTITY.fullmatch(quantity):
            raise InputError(f"{option} has the key '{key}'. Choose from: t, agent, run, x1..., v1..., u1..., f1...")
        if quantity in table:
            raise InputError(f"{option} gives '{quantity}' twice")
        if not isinstance(value, kinds) or isinstance(value, bool):
            wanted = "a column's name, or its number from 1" if int in kinds else "a unit, such as 'ms' or 'mm'"
            raise InputError(f"{option}.{key} must be {wanted}; got {value!r:.80}")
        table[quantity] = value
    return table


def _usual_meanings(names: Sequence[str]) -> list[str]:
    """The quantity that each title stands for. Any other title stands for itself."""
    from_zero = {letter for letter in "xvuf" if "x0" in names and f"{letter}0" in names}
    meanings = []
    for name in names:
        numbered = re.fullmatch(r"([xvuf])(\d{1,3})", name)
        if numbered and numbered[1] in from_zero:
            name = f"{numbered[1]}{int(numbered[2]) + 1}"
        meanings.append(_ALIASES.get(name, name))
    lacking = {quantity[0] for quantity in ("t", "x1") if quantity not in meanings}
    second = {name: quantity for name, quantity in _SECOND_CHOICES.items() if quantity[0] in lacking}
    return [second.get(meaning, meaning) for meaning in meanings]


class Header:
    """The titles of a table, and the user's choices among them."""

    def __init__(self, cells: Sequence[str], columns: Columns) -> None:
        self.cells, self.chosen = [cell.strip() for cell in cells], columns
        self.titles = [Title.parse(cell) for cell in cells]
        names = [title.name for title in self.titles]
        self.places: dict[str, list[int]] = {quantity: [] for quantity in columns}
        """For each quantity, the columns that claim it, from 0."""
        for quantity, column in columns.items():
            wanted = column if isinstance(column, int) else Title.parse(column).name
            self.places[quantity] = [k for k, name in enumerate(names) if wanted in (k + 1, name)]
        taken = self._used()
        for k, meaning in enumerate(_usual_meanings(names)):
            # Whoever chooses a vector's first axis chooses all its axes.
            replaced = meaning in columns or (meaning[1:].isdecimal() and f"{meaning[0]}1" in columns)
            if k not in taken and not replaced:
                self.places.setdefault(meaning, []).append(k)

    def _used(self) -> set[int]:
        return {k for places in self.places.values() for k in places}

    def named(self, quantities: Sequence[str]) -> int:
        """How many of these quantities are found by their titles."""
        return sum(bool(self.places.get(name)) and not isinstance(self.chosen.get(name), int) for name in quantities)

    def place(self, quantity: str, file: object) -> int:
        """The one column that holds a quantity."""
        places = self.places.get(quantity, [])
        if len(places) == 1:
            for other, chosen in self.chosen.items():
                if other != quantity and self.places[other] == places:
                    raise InputError(f"{file}: columns gives {chosen!r} for both '{other}' and '{quantity}'")
            return places[0]
        listing = ", ".join(f"{k + 1} '{cell}'" for k, cell in enumerate(self.cells) if cell)
        found = f"Its columns are {listing:.1000}" if listing else f"It has {len(self.cells)} columns without titles"
        raise InputError(
            f"{file} has {'more than one' if places else 'no'} column {self.chosen.get(quantity, quantity)!r}. "
            f"{found}. Say which is which, by title or by number, as in columns = {{ t = 1, x1 = 2, x2 = 3 }}"
        )

    def scale(self, quantity: str, units: Units, file: object) -> Fraction:
        """What turns a quantity's numbers into SI."""
        place, known = self.place(quantity, file), _UNITS.get(quantity[0], {})
        stated, given = self.titles[place].unit, _unit_name(units.get(quantity, ""))
        where = f"{file}, column '{self.cells[place] or place + 1}'"
        if stated in known and given in known and known[stated] != known[given]:
            raise InputError(f"{where}: its title gives the unit '{stated}', and units gives '{given}'")
        unit = given or stated
        if not unit or not known:
            return Fraction(1)
        if unit not in known:
            raise InputError(
                f"{where}: '{unit}' is not a unit of {quantity}. "
                f'Give one as units = {{ {quantity} = "{next(iter(known))}" }}, from: {", ".join(known)}'
            )
        return known[unit]

    def dimension(self, file: object) -> int:
        """The number of axes of the position. No column that looks like a further axis is passed over in silence."""
        numbers = [int(name[1:]) for name in self.places if name[:1] == "x" and _QUANTITY.fullmatch(name)]
        count = max(numbers, default=1)
        read = {k for name, places in self.places.items() if _QUANTITY.fullmatch(name) for k in places}
        unread = [k for k in range(len(self.cells)) if k not in read]
        for k in (k for k in unread if _looks_like_axis(self.titles[k].name, beyond=count)):
            problem = f"{file}: the column '{self.cells[k]}' looks like an axis, and is not among the {count} read"
            if "x1" not in self.chosen:
                raise InputError(f"{problem}. List the axes that you want, as in columns = {{ x1 = 2, x2 = 3 }}")
            warnings.warn(problem, stacklevel=2)
        return count


def _looks_like_axis(name: str, beyond: int) -> bool:
    plain = re.sub(r"\W", "", name)
    if numbered := re.fullmatch(r"x(\d{1,3})", plain):
        return int(numbered[1]) > beyond
    if lettered := _LIKE_AN_AXIS.fullmatch(plain):
        return _AXES[lettered["axis"]] > beyond
    return beyond == 2 and plain in _HEIGHTS
