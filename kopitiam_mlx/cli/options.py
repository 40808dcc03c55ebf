"""Options and exit statuses that commands share."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..formats.activations import ACTIVATIONS
from ..support.storage import check_destination, save_text
from ..support.threads import MAX_THREADS

MISS, ERROR, INTERRUPTED = 1, 2, 130
MODEL_HELP = "a GGUF file, any shard of one, hf:owner/repo/file.gguf or hf:owner/repo:Q4_K_M"


def between(low: float, high: float, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {low:,} to {high:,}")

    return parse


def size(text: str) -> int:
    """In bytes, or with a unit in powers of 1,024."""
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 8G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)


def add_activation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--activation", choices=list(ACTIVATIONS), help="for an architecture that isn't known")


def add_dtype(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), help=f"of activations (default: {default})"
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=between(1, MAX_THREADS), metavar="N", help="on the CPU (default: all but efficiency cores)"
    )


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=("auto", "metal", "cpu", "mlx"), default="auto")
    add_threads(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="PATH", help="write JSON to a new file, or instead of the table"
    )


def check_json(destination: str | None) -> None:
    if destination not in (None, "-"):
        check_destination(Path(destination), replace=False, advice="")


def emit_json(destination: str | None, data: Any) -> bool:
    """Whether standard output was taken."""
    text = json.dumps(data, indent=2, allow_nan=False)
    if destination == "-":
        print(text)
    elif destination is not None:
        save_text(Path(destination), text + "\n")
    return destination == "-"
