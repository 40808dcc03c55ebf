"""Chat with a model."""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import ContextError, InputError
from ..support.text import counted, printable
from . import options, replying

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..engine.job import Job

HELP = """\
Enter sends. For a new line, press Alt-Enter or end the line with a backslash. Pasted lines stay together.
Up and Down go through earlier messages. Ctrl-C clears the line, or drops a reply.
/reset  start again
/help   show this
/quit   leave, as Ctrl-D does"""
REPLY_SHARE = 4  # Old turns are dropped until one part in this many of the context is free for the reply.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replying.add_arguments(parser, "the file's, or 0.8")


def _is_typed() -> bool:
    return sys.stdin.isatty()


def _piped() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    yield from sys.stdin


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](key_bindings=keys, output=create_output(always_prefer_tty=True))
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


class _Chat:
    def __init__(self, engine: "Engine", arguments: argparse.Namespace) -> None:
        self._engine, self._arguments = engine, arguments
        self.reset()

    def reset(self) -> None:
        self._turns: list[dict[str, Any]] = []
        self._replies = 0

    def answer(self, text: str) -> None:
        """Nothing changes unless the reply ends."""
        turns = [*self._turns, replying.message("user", text)]
        dropped, job = self._fitted(turns)
        if dropped:
            print(f"[the context is full: dropped the oldest {counted(dropped // 2, 'turn')}]", file=sys.stderr)
        (reply,) = self._engine.start([job])
        replying.stream(reply)
        self._turns = [
            *turns[dropped:],
            {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning},
        ]
        self._replies += 1

    def _fitted(self, turns: list[dict[str, Any]]) -> tuple[int, "Job"]:
        """The number of messages that have to go, and the job without them."""
        context = self._engine.context
        most = context - min(self._arguments.max_tokens or context, context // REPLY_SHARE)
        for dropped in range(0, len(turns) - 1, 2):
            try:
                if (job := self._job(turns[dropped:])).prompt_length <= most:
                    return dropped, job
            except ContextError:
                self._job(turns[-1:])  # It raises if dropping can't help.
        return len(turns) - 1, self._job(turns[-1:])

    def _job(self, turns: list[dict[str, Any]]) -> "Job":
        arguments, given = self._arguments, replying.reply_options(self._arguments)
        if arguments.seed is not None:
            given["seed"] = (arguments.seed + self._replies) % 2**64
        request = self._engine.chat_request([*replying.opening(arguments), *turns], think=arguments.think, **given)
        return self._engine.preparer.jobs(request)[0]


def run(arguments: argparse.Namespace) -> int:
    with replying.start_engine(arguments) as engine:
        replying.note_missing_template(engine)
        chat, status, is_typed = _Chat(engine, arguments), 0, _is_typed()
        for text in map(str.strip, _typed() if is_typed else _piped()):
            if text == "/quit":
                break
            try:
                if text == "/reset":
                    chat.reset()
                elif text == "/help":
                    print(HELP, file=sys.stderr)
                elif text:
                    chat.answer(text)
            except InputError as error:
                print(f"kopitiam-mlx: {printable(error)}; the chat is as it was", file=sys.stderr)
                status = 0 if is_typed else options.ERROR
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                print("\n[dropped]", file=sys.stderr)
    return status
