"""Printing: results to standard output, progress and notes to standard error."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any


def _strict(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    """Strict JSON: a value that does not exist is null."""
    return json.dumps(_strict(value), allow_nan=False)


def write_json(value: Any, path: Path, overwrite: bool) -> None:
    from neurocoord_jax.files.archive import writing

    with writing(path, overwrite) as scratch:
        scratch.write_text(to_json(value) + "\n")


def note(message: str) -> None:
    print(message, file=sys.stderr)


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar, and the function that advances it."""
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
    )
    with bars.Progress(
        *columns, bars.TimeElapsedColumn(), console=Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.advance(task, count)


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def with_range(value: float, low: float, high: float, show: Callable[[float], str] = number) -> str:
    return show(value) if math.isnan(low) else f"{show(value)} ({show(low)} to {show(high)})"


def share(summary: Mapping[str, Any]) -> str:
    return with_range(summary["bounded_share"], *summary["bounded_interval"], show=lambda x: f"{x:.1%}")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for k, name in enumerate(header):
        grid.add_column(name, justify="right" if k else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    console.print(title, style="bold")
    console.print(grid)


def words(name: str) -> str:
    return name.replace("_", " ")


def summaries(policies: Mapping[str, Mapping[str, Any]]) -> None:
    """Sweep summaries side by side."""
    rows = [["bounded (95% interval)", *map(share, policies.values())]]
    rows += [[words(s), *(f"{p[s]:,}" for p in policies.values())] for s in ("ok", "diverged", "step_limit")]
    first = next(iter(policies.values()))
    table(f"Outcomes of {first['instances']:,} instances", ["", *policies], rows)
    rows = []
    for name in first["quantiles"]:
        spreads = [policy["quantiles"][name] for policy in policies.values()]
        rows.append([words(name), *(with_range(q["0.5"], q["0.05"], q["0.95"]) for q in spreads)])
    table("Median (5% to 95%) over each policy's own bounded runs", ["", *policies], rows)


def comparison(summary: Mapping[str, Any]) -> None:
    summaries(summary["policies"])
    pairs = summary["paired"]
    if not pairs:
        return
    rows = [["instances that both hold", *(f"{pair['instances']:,}" for pair in pairs.values())]]
    for name in next(iter(pairs.values()))["differences"]:
        changes = [pair["differences"][name] for pair in pairs.values()]
        rows.append([words(name), *(with_range(change["median"], *change["interval"]) for change in changes)])
    table(f"Median paired difference from {summary['baseline']} (95% interval)", ["", *pairs], rows)
