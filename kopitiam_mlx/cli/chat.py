"""Chat with a model."""

import argparse
import sys

from ..errors import InputError
from ..support.text import printable
from . import options, replying


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replying.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    replier, messages, status = replying.load_replier(arguments), replying.opening(arguments), 0
    replier.encode_chat([*messages, replying.message("user", "")])  # A file that can't chat says so now.
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401 (gives `input` editing and history)

        print("/reset starts again, Ctrl-C drops a reply, and /quit or Ctrl-D leaves.", file=sys.stderr)
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    while True:
        try:
            text = input(">>> " if interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return status
        if text == "/quit":
            return status
        if text == "/reset":
            messages = replying.opening(arguments)
        elif text:
            try:
                asked = [*messages, replying.message("user", text)]
                messages = [
                    *asked,
                    replying.message("assistant", replying.stream_reply(replier, replier.encode_chat(asked))),
                ]
            except InputError as error:
                print(f"kopitiam-mlx: {printable(error)}; the chat is as it was, and /reset clears it", file=sys.stderr)
                status = 0 if interactive else options.ERROR
            except KeyboardInterrupt:
                if not interactive:
                    raise
                print("\n[dropped]", file=sys.stderr)
