"""Chat with a model."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ContextError, InputError
from ..support.text import counted, printable
from . import options, replying
from .images import ImageFile, TypedMessage, typed_path, with_dropped_files
from .split import is_launched

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..engine.job import Job

HELP = """\
Enter sends. For a new line, press Alt-Enter or end the line with a backslash. Pasted lines stay together.
Up and Down go through earlier messages. Ctrl-C clears the line, or drops a reply.
/image FILE  send an image with the next message, as dropping a file here does
/reset       start again
/help        show this
/quit        leave, as Ctrl-D does"""
KEPT_FOR_REPLY = 0.25  # Old turns are dropped until this fraction of the context is free.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    replying.add_arguments(parser, "the file's, or 0.8")


def _is_typed() -> bool:
    """Under `mlx.launch`, any terminal is ssh's, and the launcher has already read each line."""
    return sys.stdin.isatty() and not is_launched()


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


class _Conversation:
    """The messages so far, after any system prompt. A turn is two of them: the user's and the model's."""

    def __init__(self, engine: "Engine", arguments: argparse.Namespace) -> None:
        self._engine = engine
        self._arguments = arguments
        self.reset()

    def reset(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._attached: list[ImageFile] = []
        self._replies = 0

    def attach(self, paths: Sequence[Path]) -> None:
        """Keep these images for the next message."""
        images = list(map(ImageFile.read, paths))
        for image in images:
            image.check(self._engine)
        self._attached += images
        for image in images:
            print(f"[attached {printable(image.path.name)}]", file=sys.stderr)

    def answer(self, text: str) -> None:
        """Stream a reply to the text. The conversation changes only if the reply ends."""
        images = self._attached
        self._attached = []  # One that is refused mustn't spoil the next message too.
        messages = [*self._messages, replying.message("user", text, images)]
        dropped, job = self._fitted(messages)
        if dropped:
            print(f"[the context is full: dropped the oldest {counted(dropped // 2, 'turn')}]", file=sys.stderr)
        (reply,) = self._engine.start([job])
        replying.stream(reply)
        answer = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning}
        self._messages = [*messages[dropped:], answer]
        self._replies += 1

    def _fitted(self, messages: list[dict[str, Any]]) -> tuple[int, "Job"]:
        """How many of the oldest messages have to be dropped to leave space for a reply, and the job without them."""
        context = self._engine.context
        longest_prompt = context - min(self._arguments.max_tokens or context, int(context * KEPT_FOR_REPLY))
        for dropped in range(0, len(messages) - 1, 2):
            try:
                job = self._job(messages[dropped:])
                if job.prompt_length <= longest_prompt:
                    return dropped, job
            except ContextError:
                self._job(messages[-1:])  # If the last message alone is too long, this raises at once.
        return len(messages) - 1, self._job(messages[-1:])

    def _job(self, messages: list[dict[str, Any]]) -> "Job":
        arguments = self._arguments
        given = replying.reply_options(arguments)
        if arguments.seed is not None:  # Each reply has its own seed, so that they don't all draw alike.
            given["seed"] = (arguments.seed + self._replies) % 2**64
        request = self._engine.chat_request([*replying.opening(arguments), *messages], think=arguments.think, **given)
        return self._engine.preparer.jobs(request)[0]


def _message_in(line: str, takes_dropped_files: bool) -> TypedMessage:
    """A path in piped text is only text, since that may be anyone's."""
    command, _, name = line.partition(" ")
    if command != "/image":
        return with_dropped_files(line) if takes_dropped_files else TypedMessage(line, [])
    if not name:
        raise InputError("write /image FILE")
    return TypedMessage("", [typed_path(name)])


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    with replying.start_engine(arguments) as engine:
        replying.note_missing_template(engine)
        conversation = _Conversation(engine, arguments)
        is_typed = _is_typed()
        lines = _typed() if is_typed else _piped()
        status = 0
        for text in map(str.strip, lines):
            if text == "/quit":
                break
            try:
                if text == "/reset":
                    conversation.reset()
                elif text == "/help":
                    print(HELP, file=sys.stderr)
                else:
                    message = _message_in(text, takes_dropped_files=is_typed and engine.has_vision)
                    conversation.attach(message.paths)
                    if message.text:
                        conversation.answer(message.text)
            except InputError as error:
                print(f"kopitiam-mlx: {printable(error)}; the chat is as it was", file=sys.stderr)
                status = 0 if is_typed else options.ERROR
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                print("\n[dropped]", file=sys.stderr)
    return status
