"""What each metric is called, what it means and its unit: the one table behind the terminal, plots and reports."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

SHARES = ("bounded_share", "success_share")
"""What a heat map may show beside the metrics."""


class Label(NamedTuple):
    """How a metric is shown.

    Attributes:
        name: Its name in words.
        unit: Its unit, or nothing. In `LABELS`, a field such as `{input}` stands for a unit of the plant.
        meaning: What it measures.
        infinite: The word for an infinite value.
    """

    name: str
    unit: str
    meaning: str
    infinite: str = "infinite"

    def text(self, separator: str = " ") -> str:
        """The name, then the unit in brackets.

        >>> LABELS["settling_time"].text()
        'settling time (s)'
        """
        return f"{self.name}{separator}({self.unit})" if self.unit else self.name


LABELS = {
    "final_position_error": Label(
        "final position error", "{position}", "The farthest that any follower is from its place at the end."
    ),
    "largest_position_error": Label(
        "largest position error",
        "{position}",
        "The farthest that any follower is from its place, from the time metrics.after (0 by default) on.",
    ),
    "final_error": Label("final error", "{error}", "The team's error at the end."),
    "error_integral": Label("error integral", "{error_integral}", "The team's error, integrated over the run."),
    "settling_time": Label(
        "settling time",
        "s",
        "When the team's error fell for good into the settling band: by default, 5% of its value at the start.",
        infinite="never",
    ),
    "control_energy": Label(
        "control energy", "{energy}", "The squared size of the input, summed over followers and integrated over time."
    ),
    "peak_input": Label("peak input", "{input}", "The largest size of any follower's input."),
    "least_distance": Label(
        "least distance", "{position}", "The least distance between any two followers.", infinite="no pair"
    ),
    "least_clearance": Label(
        "least clearance",
        "{position}",
        "The least gap between any two bodies. It is negative in a collision.",
        infinite="no pair",
    ),
    "collision_time": Label("collision time", "s", "When two bodies first touched.", infinite="never"),
    "infeasible_time": Label("infeasible time", "s", "How long no input could meet all of the safety constraints."),
    "chattering": Label(
        "chattering",
        "{input_rate}",
        "The size of the input's jumps between samples, summed over followers, per second.",
    ),
    "messages": Label("messages", "", "How many messages were sent."),
    "time_outside": Label(
        "time outside the domain", "s", "How long some follower was outside the kernel estimator's domain."
    ),
}
"""The built-in metrics, in the order of a table's rows."""

_OWN = Label("", "", "A metric that the scenario defines.")
_POSITION_AND_INPUT = {
    "Aerial": ("m", "N"),
    "PlanarVehicle": ("m", "N"),
    "TwoLinkArm": ("rad", "N m"),
    "KernelPaperPlant": ("m", "m/s"),
}
_WITH_INNER_LOOP = ("Quadrotor", "Unicycle")
"""The vehicles whose input is a wanted velocity or acceleration, unless they are driven directly."""


def is_first_order(record: Mapping[str, Any]) -> bool:
    """Whether the agents of a result's record have no velocity in their state."""
    return record.get("problem", {}).get("velocity", 0) is None


def plant_units(record: Mapping[str, Any]) -> dict[str, str]:
    """The units that follow from the plant of a result's record.

    Args:
        record: What made a result, as in `Sweep.record`. An unknown plant has positions in metres.

    Returns:
        The units of `position`, `input`, `input_rate`, `energy`, `error` and `error_integral`.

    >>> plant_units({"problem": {"agents": {"type": "TwoLinkArm"}}})["energy"]
    '(N m)² s'
    """
    plant, first_order = record.get("problem", {}).get("agents", {}), is_first_order(record)
    position, effort = _POSITION_AND_INPUT.get(plant.get("type"), ("m", "input unit"))
    if plant.get("type") in _WITH_INNER_LOOP and not plant.get("direct"):
        effort = "m/s" if first_order else "m/s²"
    grouped = f"({effort})" if "/" in effort or effort == "N m" else effort
    return {
        "position": position,
        "input": effort,
        "input_rate": f"{grouped}/s",
        "energy": f"{grouped}² s",
        "error": position if first_order else f"{position} + {position}/s",
        "error_integral": f"{position} s" if first_order else f"{position} s + {position}",
    }


def units_of(metrics: Iterable[str], record: Mapping[str, Any]) -> dict[str, str]:
    """Each metric's unit: the one that the record states, or else the built-in one.

    >>> units_of(["least_distance", "tilt"], {"units": {"tilt": "rad"}})
    {'least_distance': 'm', 'tilt': 'rad'}
    """
    stated, plant = record.get("units") or {}, plant_units(record)
    return {name: stated.get(name, LABELS.get(name, _OWN).unit.format(**plant)) for name in metrics}


def label_of(metric: str, units: Mapping[str, str]) -> Label:
    """The label of any metric. A user's own keeps its name as it is.

    Args:
        metric: The metric's name.
        units: Each metric's unit, from `units_of` or a summary's `units`.

    >>> label_of("peak_input", {"peak_input": "N"}).text()
    'peak input (N)'
    """
    label = LABELS.get(metric, _OWN._replace(name=printable(metric)))
    return label._replace(unit=printable(units.get(metric) or ""))


def in_order(metrics: Iterable[str]) -> list[str]:
    """These metrics, each once: the built-in ones in the order of `LABELS`, and then the user's.

    >>> in_order(["tilt", "peak_input", "final_error", "tilt"])
    ['final_error', 'peak_input', 'tilt']
    """
    given = dict.fromkeys(metrics)
    return [name for name in {**LABELS, **given} if name in given]


def printable(words: object) -> str:
    r"""A user's words on one line, with control characters spelled out, so that they cannot steer a terminal.

    >>> print(printable("a\nb"))
    a\nb
    """
    return "".join(symbol if symbol.isprintable() else ascii(symbol)[1:-1] for symbol in str(words))
