"""Chat with a model."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..errors import InputError, ReportError
from ..support.text import announce
from . import options, replying
from .images import TypedMessage, with_dropped_files
from .split import is_launched
from .streaming import note

if TYPE_CHECKING:
    from .conversation import Conversation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    replying.add_arguments(parser, "the file's, or 0.8")
    parser.add_argument("--no-history", dest="history", action="store_false", help="keep nothing that is typed on disk")


def _is_typed() -> bool:
    """Under `mlx.launch`, any terminal is ssh's, and the launcher has already read each line."""
    return sys.stdin.isatty() and not is_launched()


def _piped() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    yield from sys.stdin


def _typed(keeps_history: bool) -> Iterable[str]:
    from .terminal.keyboard import typed_lines

    return typed_lines(keeps_history)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    with replying.start_engine(arguments) as engine:
        from .conversation import Conversation

        replying.note_missing_template(engine)
        settings: dict[str, Any] = dict(replying.reply_options(arguments))
        if arguments.think is not None:
            settings["think"] = arguments.think
        is_typed = _is_typed()
        lines = _typed(arguments.history) if is_typed else _piped()
        return _converse(Conversation(engine, arguments.system, settings), lines, is_typed)


def _converse(conversation: "Conversation", lines: Iterable[str], is_typed: bool) -> int:
    from .chat_commands import Leave, obey

    takes_dropped_files = is_typed and conversation.engine.has_vision  # Piped text may be anyone's.
    status = 0
    for line in lines:
        earlier_turns = conversation.turns
        try:
            if obey(line, conversation):
                continue
            message = with_dropped_files(line) if takes_dropped_files else TypedMessage(line.strip(), [])
            conversation.attach_images(message.paths)
            if message.text:
                conversation.answer(message.text)
        except Leave:
            break
        except (InputError, ReportError) as error:
            announce(str(error))
            status = 0 if is_typed else options.ERROR
        except KeyboardInterrupt:
            if not is_typed:
                raise
            is_kept = conversation.turns is not earlier_turns
            note("stopped; /undo drops this turn" if is_kept else "stopped; the chat is as it was")
    return status
