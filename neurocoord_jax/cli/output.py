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
def progress(description: str, total: int) -> Iterator[Callable[..., None]]:
    """A bar, and the function that advances it."""
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
    )
    with bars.Progress(*columns, bars.TimeElapsedColumn(), console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count, total=None: bar.update(task, advance=count, total=total)


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def with_range(value: float, low: float, high: float, show: Callable[[float], str] = number) -> str:
    return show(value) if math.isnan(low) else f"{show(value)} ({show(low)} to {show(high)})"


def _percent(value: float) -> str:
    """Never rounded up to 100%, which would hide an escape."""
    return f"{min(value, 0.9999):.2%}" if 0.999 < value < 1 else f"{value:.1%}"


def share(summary: Mapping[str, Any]) -> str:
    low, high = summary["bounded_interval"]
    return with_range(summary["bounded_share"], low, high, _percent)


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
    rows = [["bounded share (95% interval)", *map(share, policies.values())]]
    for outcome in ("bounded", "growing", "diverged", "unresolved", "step_limit"):
        rows.append([words(outcome), *(f"{policy[outcome]:,}" for policy in policies.values())])
    first = next(iter(policies.values()))
    table(f"Outcomes of {first['instances']:,} instances", ["", *policies], rows)
    rows = []
    for name in dict.fromkeys(name for policy in policies.values() for name in policy["quantiles"]):
        spreads = [policy["quantiles"].get(name) for policy in policies.values()]
        rows.append([words(name), *(with_range(q["0.5"], q["0.05"], q["0.95"]) if q else "-" for q in spreads)])
    table("Median (5% to 95%) over each policy's own bounded runs", ["", *policies], rows)
    accuracy(policies.values())
    backends(policies.values())


def accuracy(summaries: Iterable[Mapping[str, Any]]) -> None:
    """One line with the largest relative error that was measured in any of these sweeps or runs."""
    with_metrics = [each for each in summaries if each["bounded"] or each["growing"]]
    measured = [each["measured_accuracy"] for each in with_metrics if each["measured_accuracy"] is not None]
    if not measured:
        print("Accuracy: not checked.")
        return
    unchecked = len(with_metrics) - len(measured)
    remark = f"; {unchecked} of the {len(with_metrics)} sweeps were not checked" if unchecked else ""
    print(f"Accuracy: the largest relative error measured by solving twice is {100 * max(measured):.2g}%{remark}.")


def backends(summaries: Iterable[Mapping[str, Any]]) -> None:
    """Which back ends ran these sweeps, and what kept them from being faster."""
    for name, remark in dict.fromkeys((each["backend"], each["backend_note"]) for each in summaries):
        if name is not None:
            print(f"Back end: {name}" if remark is None else f"Back end: {name} ({remark})")


def comparison(summary: Mapping[str, Any]) -> None:
    summaries(summary["policies"])
    if pairs := summary["paired"]:
        rows = [["instances that both hold", *(f"{pair['instances']:,}" for pair in pairs.values())]]
        for name in dict.fromkeys(name for pair in pairs.values() for name in pair["differences"]):
            changes = [pair["differences"].get(name) for pair in pairs.values()]
            rows.append([words(name), *(with_range(c["median"], *c["interval"]) if c else "-" for c in changes)])
        table(f"Median paired difference from {summary['baseline']} (95% interval)", ["", *pairs], rows)
    if seeds := summary.get("training_seeds"):
        shown = ("bounded_share", "error_integral", "control_energy", "peak_input")
        rows = [[words(name), *(", ".join(map(number, each[name])) for each in seeds.values())] for name in shown]
        table("For each training seed (the tables above show the first)", ["", *seeds], rows)


def sweep(summary: Mapping[str, Any]) -> None:
    if summary.get("partial"):
        print(f"PARTIAL: {summary['instances']:,} of {summary['wanted']:,} instances are finished.")
    summaries({"controller": summary})
    if audit := summary.get("audit"):
        columns = ("median", "0.95", "largest")
        rows = [
            [words(name), *(f"{errors[c]:.2%}" if audit["ok_in_both"] else "-" for c in columns)]
            for name, errors in audit["relative_error"].items()
        ]
        table(
            f"Audit in float64: relative error over {audit['ok_in_both']:,} bounded runs",
            ["", "median", "95%", "largest"],
            rows,
        )
        print(
            f"Verdicts changed for {len(audit['changed'])} of {audit['audited']:,} "
            f"instances; {audit['undecided']} were undecided."
        )
        for change in audit["changed"][:20]:
            print(f"  instance {change['instance']}: {change['was']}, but {change['is']} when solved accurately")


def tuning(report: Mapping[str, Any]) -> None:
    if not report["improved"]:
        print("Tuning found nothing better on unseen instances, so the starting controller is kept.")
    comparison(report)
    for name, value in _strict(report["gains"]).items():
        print(f"{name} = {', '.join(map(number, value)) if isinstance(value, list) else number(value)}")
    if over := report.get("over_max_input"):
        print(
            f"Bounded runs over the cap on the input: {over['before']:.1%} "
            f"of instances before, {over['after']:.1%} after."
        )
