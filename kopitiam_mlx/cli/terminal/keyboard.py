"""Reading what a user types, with line editing and a history."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from ...support import host
from ...support.text import announce


def history_path() -> Path:
    """The file in which typed lines are kept."""
    usual = "Library/Application Support" if host.current.is_mac else ".local/state"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / usual) / "kopitiam-mlx" / "history"


class PrivateHistory(FileHistory):
    """A history in a file that only its owner can read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._make_private()

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # A full disk mustn't end the chat.
            self._make_private()  # The user may have deleted it since.
            super().store_string(string)

    def _make_private(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        if not self._path.is_file():
            raise OSError(0, "it isn't a file")
        self._path.chmod(0o600)


def _history(is_kept: bool) -> History:
    try:
        return PrivateHistory(history_path()) if is_kept else InMemoryHistory()
    except OSError as error:
        announce(f"what you type won't be kept in {history_path()}: {error.strerror}")
        return InMemoryHistory()


def typed_lines(keeps_history: bool) -> Iterator[str]:
    """Each message or command that is typed, until Ctrl-D."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(always_prefer_tty=True)
    session = PromptSession[str](key_bindings=keys, output=output, history=_history(keeps_history))
    print("/help lists the keys and commands. Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            text = session.prompt(">>> ")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{session.prompt('... ')}"
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        yield text
