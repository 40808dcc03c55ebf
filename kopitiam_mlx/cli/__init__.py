"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import KopitiamError
from ..support.text import printable
from . import bench, chat, compare, doctor, generate, inspect, serve, show, verify
from .options import BROKEN_PIPE, ERROR, INTERRUPTED

COMMANDS = (bench, inspect, verify, doctor, show, compare, generate, chat, serve)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(ERROR, f"{self.prog}: {printable(message)}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kopitiam-mlx", description="Run, verify and benchmark GGUF models with MLX.")
    parser.add_argument("--version", action="version", version=f"kopitiam-mlx {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    arguments = _parser().parse_args(words or ["--help"], argparse.Namespace(words=words))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except KopitiamError as error:
        print(f"kopitiam-mlx: {printable(error)}", file=sys.stderr)
        return ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains as it exits.
        return BROKEN_PIPE
