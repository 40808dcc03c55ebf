"""Options and exit statuses that commands share."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..formats.activations import ACTIVATIONS
from ..support.sizes import parse_size
from ..support.storage import check_destination, save_text
from ..support.threads import MAX_THREADS

MISS = 1  # The command ran, and a check failed.
ERROR = 2
INTERRUPTED = 130
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}
MODEL_HELP = "a GGUF file, a name from `list` or a part of one, or hf:owner/repo:Q4_K_M"


def between(low: float, high: float, kind: type = int) -> Callable[[str], Any]:
    """An argparse type for a number in this range."""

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
    """An argparse type for bytes, which may have a unit in powers of 1,024."""
    count = parse_size(text)
    if count is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 8G")
    return count


def duration(text: str) -> float:
    """An argparse type for seconds, which may be given in minutes or hours."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smh]?)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 5m or 1h")
    return float(match[1]) * _SECONDS_IN[match[2] or "s"]


def add_model(parser: argparse.ArgumentParser) -> None:
    """Declare MODEL."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)


def add_activation(parser: argparse.ArgumentParser) -> None:
    """Declare --activation."""
    parser.add_argument("--activation", choices=list(ACTIVATIONS), help="for an architecture that isn't known")


def add_dtype(parser: argparse.ArgumentParser, default: str) -> None:
    """Declare --dtype. `default` is only for its help."""
    parser.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), help=f"of activations (default: {default})"
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    """Declare --threads."""
    parser.add_argument(
        "--threads", type=between(1, MAX_THREADS), metavar="N", help="on the CPU (default: all but efficiency cores)"
    )


def add_backend(parser: argparse.ArgumentParser) -> None:
    """Declare --backend and --threads."""
    parser.add_argument("--backend", choices=("auto", "metal", "cpu", "mlx"), default="auto")
    add_threads(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    """Declare --json."""
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="PATH", help="write JSON to a new file, or instead of the table"
    )


def check_json(destination: str | None) -> None:
    """Refuse a --json file that couldn't be written, before any work is done."""
    if destination not in (None, "-"):
        check_destination(Path(destination), replace=False, advice="")


def emit_json(destination: str | None, data: Any) -> bool:
    """Write the data wherever --json asked. Returns whether that was standard output."""
    text = json.dumps(data, indent=2, allow_nan=False)
    if destination == "-":
        print(text)
    elif destination is not None:
        save_text(Path(destination), text + "\n")
    return destination == "-"
