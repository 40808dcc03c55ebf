"""Showing a reply on a terminal as it streams."""

import contextlib
import os
import signal
import sys
import termios
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from .markdown import MarkdownStream

if TYPE_CHECKING:
    from ...engine.reply import Piece, Reply

FRAME_SECONDS = 0.05  # Tokens are gathered for this long, because drawing takes a core from the model for a moment.
_LOCAL_MODES = 3  # among a terminal's attributes


class ReplyDisplay:
    """Prints final rows, and redraws the open ones below them. Reasoning is dimmed, and a blank line follows it."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._console = live.console
        self._stream: MarkdownStream | None = None
        self._is_reasoning = False
        self._final_rows: list[Text] = []

    def add(self, pieces: Sequence["Piece"]) -> None:
        """Draw these pieces after the earlier ones."""
        for piece in pieces:
            self._feed(piece.reasoning, is_reasoning=True)
            self._feed(piece.text, is_reasoning=False)
        if pieces and self._stream:
            self._draw(self._dimmed(self._stream.preview(max(self._console.height - 2, 1))))

    def finish(self) -> None:
        """Print the open rows for good."""
        if self._stream:
            self._final_rows += self._dimmed(self._stream.finish())
        self._draw([])

    def _feed(self, text: str, is_reasoning: bool) -> None:
        if not text:
            return
        if self._stream and is_reasoning != self._is_reasoning:
            self._final_rows += [*self._dimmed(self._stream.finish()), Text()]
            self._stream = None
        self._stream = self._stream or MarkdownStream(self._console)
        self._is_reasoning = is_reasoning
        self._final_rows += self._dimmed(self._stream.feed(text))

    def _dimmed(self, rows: list[Text]) -> list[Text]:
        if self._is_reasoning:
            for row in rows:
                row.stylize("dim")
        return rows

    def _draw(self, open_rows: list[Text]) -> None:
        with self._console:  # The frame is written at once, so it doesn't flicker.
            self._live.update(Text("\n").join(open_rows), refresh=True)
            if self._final_rows:  # The terminal itself wraps long code, which can then be copied unbroken.
                self._console.print(Text("\n").join(self._final_rows), overflow="ignore", crop=False)
        self._final_rows = []


def show(reply: "Reply") -> None:
    """Show the reply until it ends. Ctrl-C cancels it, and is raised once all that it said has been drawn."""
    live = Live(console=Console(), auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty())
    display = ReplyDisplay(live)
    drawn = 0
    with _interrupt_deferred(reply), _without_echo(), live:
        live.console.show_cursor()  # Ctrl-Z or a kill would leave the shell without one.
        is_done = False
        while not is_done:
            is_done = reply.is_done
            pieces = reply.pieces[drawn:]
            drawn += len(pieces)
            display.add(pieces)
            if not reply.is_done:
                with contextlib.suppress(Exception):  # The caller asks for the reply's error, once the text is drawn.
                    reply.wait(FRAME_SECONDS)
        display.finish()


@contextlib.contextmanager
def _interrupt_deferred(reply: "Reply") -> Iterator[None]:
    """An exception in the middle of a frame would lose rows. A second Ctrl-C doesn't wait."""
    interrupted = threading.Event()

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, earlier_handler)
        interrupted.set()
        reply.cancel()

    earlier_handler = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt


@contextlib.contextmanager
def _without_echo() -> Iterator[None]:
    """An echoed key would move the cursor away from the rows to redraw. Keys that are typed ahead are kept."""
    terminal = sys.stdout.fileno()
    earlier = termios.tcgetattr(terminal)
    silent = earlier.copy()
    silent[_LOCAL_MODES] &= ~termios.ECHO

    def set_modes(modes: list) -> None:
        with contextlib.suppress(OSError, termios.error):
            if os.tcgetpgrp(terminal) == os.getpgrp():  # A job in the background would be stopped for this.
                termios.tcsetattr(terminal, termios.TCSANOW, modes)

    set_modes(silent)
    try:
        yield
    finally:
        set_modes(earlier)
