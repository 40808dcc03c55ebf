"""Progress on standard error, shown only on a terminal."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from .text import printable

# Takes what is being done, and the fraction of the whole that is complete.
Reporter = Callable[[str, float], None]

_redraw_outer_bar: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("redraw_outer_bar")


def leave_terminal_to_parent() -> None:
    """Show no bar from now on, because this process's parent is showing one."""
    _redraw_outer_bar.set(lambda: None)


@contextlib.contextmanager
def progress_bar() -> Iterator[Reporter]:
    """Show a bar within the `with` block, and give the function that moves it.

    Within another bar it only redraws that one. Drawing its own would leave the line blank when it ended.
    """
    if redraw := _redraw_outer_bar.get(None):
        yield lambda doing, done: redraw()
        return
    console = Console(stderr=True)
    columns = BarColumn(24), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It redraws only when told to: a thread that redrew on a timer would disturb the timings.
    options = {"transient": True, "auto_refresh": False, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as progress:  # type: ignore[arg-type]
        task = progress.add_task("", total=1)
        token = _redraw_outer_bar.set(progress.refresh)
        try:
            yield lambda doing, done: progress.update(task, description=printable(doing), completed=done, refresh=True)
        finally:
            _redraw_outer_bar.reset(token)
