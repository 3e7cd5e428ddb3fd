"""A progress bar for long calls from Python."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console
from rich.file_proxy import FileProxy


@contextlib.contextmanager
def bar_in_a_terminal(
    description: str, total: int | None, listener: Callable[[int], None] | None = None
) -> Iterator[Callable[[int], None]]:
    """The function to tell how many more units of work are done: the caller's own `listener`, or else a bar's.

    The bar is on standard error, and vanishes at the end. There is none if that is no terminal, or shows a bar already.
    Without a `total`, it only counts.
    """
    under_a_bar = isinstance(sys.stderr, FileProxy)
    if listener is not None or under_a_bar or sys.stderr is None or not sys.stderr.isatty():
        yield listener or (lambda count: None)
        return
    columns = (bars.TextColumn(description), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.advance(task, count)
