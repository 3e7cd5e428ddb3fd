"""Reading and writing the TOML of a scenario, and overriding its keys."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from neurocoord_jax.exceptions import InputError, unknown

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
MAX_BYTES = 200_000_000
MAX_DEPTH = 32
_TOO_DEEP = f"brackets or tables are nested more than {MAX_DEPTH} deep"
_TOO_LONG = "a number has too many digits; numbers must be below 1e30 in size"


def _key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _normalised(value: Any) -> Any:
    if isinstance(value, list):
        return [_normalised(item) for item in value] if value and isinstance(value[0], dict) else value
    if not isinstance(value, Mapping):
        return value
    table: dict[str, Any] = {}
    for name, item in value.items():
        if _key(name) in table:
            raise InputError(f"the key '{name}' is given twice, in different spellings")
        table[_key(name)] = _normalised(item)
    return table


def _check_size(value: Any, where: object, depth: int = 0) -> None:
    """Refuse what would overflow a float or Python's stack, before anything walks through it."""
    if depth > MAX_DEPTH:
        raise InputError(f"{where}: {_TOO_DEEP}")
    if isinstance(value, int) and value.bit_length() > 1000:
        raise InputError(f"{where}: {_TOO_LONG}")
    if isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            if type(item) is not float:
                _check_size(item, where, depth + 1)


def _parse(text: str, where: object) -> dict[str, Any]:
    try:
        parsed = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise InputError(f"{where}: {_TOO_DEEP}") from None
    except ValueError:  # Python refuses to convert very long integers.
        raise InputError(f"{where}: {_TOO_LONG}") from None
    _check_size(parsed, where)
    return parsed


def locate(scenario: str | Path) -> Path:
    """The file of a path or of a preset's name."""
    path = Path(scenario)
    if path.is_file():
        return path
    if (preset := _key(str(scenario)).replace("_", "-")) in PRESETS:
        return PRESETS[preset]
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"there is no scenario file '{scenario}'")
    raise unknown("scenario file or preset", str(scenario), PRESETS)


def read(path: Path) -> dict[str, Any]:
    """The file's tables, with keys in lower case."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    try:
        return _normalised(_parse(path.read_text(encoding="utf-8-sig"), path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts. A value is TOML, or else plain text."""
    parsed = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"expected KEY=VALUE, such as controller.k2=5, got '{assignment}'")
        try:
            table = _parse(f"value = {text}", key.strip())
        except tomllib.TOMLDecodeError:
            table = {}
        parsed[key.strip()] = table["value"] if len(table) == 1 else text.strip()
    return parsed


def overridden(tables: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with dotted keys set. A number picks from a list, counting from 1; `None` removes a key."""
    result = copy.deepcopy(dict(tables))
    for key, value in overrides.items():
        *parents, last = map(_key, key.split("."))
        _check_size(value, f"{key:.80}", len(parents))
        place: Any = result
        for part, following in zip(parents, [*parents[1:], last], strict=False):
            slot = _slot(place, part, key)
            place = place.setdefault(slot, {}) if isinstance(place, dict) else place[slot]
            if isinstance(place, list) and len(place) == 1 and not following.isdecimal():
                place = place[0]
        if value is None and isinstance(place, dict):
            place.pop(last, None)
        else:
            place[_slot(place, last, key)] = _normalised(value.tolist() if hasattr(value, "tolist") else value)
    return result


def _slot(place: Any, part: str, key: str) -> Any:
    if isinstance(place, dict):
        return part
    if not isinstance(place, list):
        raise InputError(f"cannot set '{key}': what comes before '{part}' is not a table")
    if not part.isdecimal() or len(part) > 12 or not 1 <= int(part) <= len(place):
        raise InputError(f"cannot set '{key}': in place of '{part}', pick an entry of the list, 1 to {len(place)}")
    return int(part) - 1
