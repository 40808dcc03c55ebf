"""List the GGUF models that Hugging Face, llama.cpp, LM Studio and Ollama have put on this machine."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from ..support.text import byte_size, printable
from . import options

if TYPE_CHECKING:
    from ..models.listing import ListedModel

_COLUMNS = ("name", "size", "type", "where", "runs")
_LISTS_OF_ALTERNATIVES = ("; these can: ", "; these are: ", ", and only these are known: ")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER", help="list this folder's models instead")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from ..files import library
    from ..models.listing import listed
    from ..support.capacity import usable_memory
    from ..support.collector import collecting_rarely

    options.check_json(arguments.json)
    if arguments.folder and not os.path.isdir(arguments.folder):  # noqa: PTH112 (`is_dir` may raise.)
        raise InputError(f"{arguments.folder} is not a folder that can be read")
    found = library.models_in(arguments.folder) if arguments.folder else library.local_models()
    memory = usable_memory()
    with collecting_rarely():
        models = [line for model in found if (line := listed(model, memory))]
    if options.emit_json(arguments.json, [dataclasses.asdict(model) for model in models]):
        return 0
    if not models:
        print("No GGUF model was found. To fetch one, run `kopitiam-mlx pull hf:owner/repo`.")
        return 0
    _print_table([_COLUMNS, *map(_row, models)])
    if problems := [problem for model in models if (problem := _problem(model, memory))]:
        print("", *problems, sep="\n")
    return 0


def _row(model: "ListedModel") -> tuple[str, ...]:
    size = "" if model.bytes is None else byte_size(model.bytes)
    verdict = "no"
    if model.runs:
        verdict = "yes" if model.fits else "too large"
    return printable(model.name), size, model.quantization or "", model.origin, verdict


def _print_table(rows: list[tuple[str, ...]]) -> None:
    """A name is never folded or cut, because it is there to be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        cells[1] = row[1].rjust(widths[1])
        print("  ".join(cells).rstrip())


def _problem(model: "ListedModel", memory: int) -> str | None:
    if model.reason:
        reason = model.reason
        for start in _LISTS_OF_ALTERNATIVES:  # Each would fill a screen, and `inspect` gives them.
            reason = reason.partition(start)[0]
        return printable(f"{model.name}: {reason}")
    if model.memory_bytes and not model.fits:
        return printable(f"{model.name}: it needs {byte_size(model.memory_bytes)}, and {byte_size(memory)} is usable")
    return None
