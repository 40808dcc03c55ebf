"""The line that shows how far a long prefill has come."""

import itertools
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...engine.reply import PrefillProgress, Reply

QUIET_SECONDS = 1.0  # A shorter prefill shows nothing.
_FRAME_SECONDS = 0.25
_BAR_WIDTH = 20


def show_prefill(reply: "Reply") -> None:
    """Wait for the reply's first piece. If that takes long, show progress on standard error, and then erase it."""
    start = time.monotonic()
    updates = reply.watch_prefill(every=_FRAME_SECONDS)
    for progress in updates:
        if time.monotonic() - start >= QUIET_SECONDS:
            _draw(itertools.chain([progress], updates), start)


def _draw(updates: Iterable["PrefillProgress | None"], start: float) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (BarColumn(_BAR_WIDTH), TextColumn("{task.description}"))
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as bar:
        bar.console.show_cursor()  # Ctrl-Z or a kill would leave the shell without one.
        task = bar.add_task("")
        since = None
        was_encoding = False
        for progress in updates:
            if progress:
                bar.update(task, completed=progress.done - progress.cached, total=progress.total - progress.cached)
                since = progress if was_encoding else since
                was_encoding = progress.is_encoding_image
            bar.update(task, description=described(progress, time.monotonic() - start, since), refresh=True)


def described(progress: "PrefillProgress | None", seconds: float, since: "PrefillProgress | None" = None) -> str:
    """Such as "prefill: 1,024 of 4,096 tokens, 5 s, about 15 s left". Cached tokens aren't counted.

    The time left follows the rate `since` the latest image was encoded, or else since the start.
    """
    if progress is None:
        return f"waiting for the engine, {seconds:.0f} s"
    if progress.is_encoding_image:
        return f"encoding an image, {seconds:.0f} s"
    cached = progress.cached
    line = f"prefill: {progress.done - cached:,} of {progress.total - cached:,} tokens, {seconds:.0f} s"
    since = since or progress._replace(done=cached, seconds=0)
    if progress.done <= since.done:
        return line
    token_seconds = (progress.seconds - since.seconds) / (progress.done - since.done)
    seconds_left = progress.seconds + token_seconds * (progress.total - progress.done) - seconds
    return f"{line}, about {seconds_left:.0f} s left" if seconds_left >= 1 else line
