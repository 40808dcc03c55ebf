"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import argparse
import contextlib
import io
import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..errors import KopitiamError
from ..support.text import printable
from . import bench, chat, compare, doctor, generate, inspect, launch, list, pull, report, serve, show, split, verify
from .options import ERROR, INTERRUPTED, settle_model

COMMANDS = (list, pull, generate, chat, serve, launch, bench, report, inspect, verify, doctor, show, compare)


class _CommandLine(argparse.ArgumentParser):
    def print_help(self, file: Any = None) -> None:
        print(self.format_help(), end="")  # argparse's own would hide a failure to write.

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse the options that only llama.cpp has. argparse would read its `-fa on` as `-f a` and a prompt."""
        is_command = self.get_default("run") is not None
        for word in itertools.takewhile(lambda word: word != "--", args if is_command else ()):
            if re.fullmatch(r"-[a-z]{2,6}", word) and word not in self._option_string_actions:
                self.error(f"{word} isn't one of its options; leave it out, or see --help")
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(ERROR, f"{self.prog}: {printable(message)}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _CommandLine(prog="kopitiam-mlx", description="Run, verify and benchmark GGUF models with MLX.")
    parser.add_argument("--version", action="version", version=f"kopitiam-mlx {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(command=name, run=module.run)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    words = sys.argv[1:] if words is None else words
    sys.stdout = sys.stdout or io.StringIO()  # It is None if it was closed before we started.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        try:
            arguments = _parser().parse_args(words or ["--help"], argparse.Namespace(words=words))
            settle_model(arguments)
            if arguments.command in split.COMMANDS and split.is_launched():
                return split.run(arguments)
            return arguments.run(arguments)
        finally:
            sys.stdout.flush()
    except KopitiamError as error:
        print(f"kopitiam-mlx: {printable(error)}", file=sys.stderr)
        return ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:  # Files that we name have errors of their own, so this is standard output or scratch.
        if not isinstance(error, BrokenPipeError):
            print(f"kopitiam-mlx: {printable(error.strerror or error)}; the output is incomplete", file=sys.stderr)
        with contextlib.suppress(OSError):  # Otherwise Python would try to flush it again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ERROR
