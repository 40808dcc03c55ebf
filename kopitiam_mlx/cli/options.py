"""Options and exit statuses that commands share."""

import argparse
import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError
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


def unless(default_text: str, parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type in which one text stands for the default, as 0 or -1 does in llama.cpp."""
    return lambda text: None if text == default_text else parse(text)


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
    """Declare MODEL, which may be given by an option instead. `settle_model` finishes the parsing."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP).required = False
    add_model_options(parser, "named_models")


def add_model_options(parser: argparse.ArgumentParser, destination: str) -> None:
    """Declare llama.cpp's options for a model, which add to a list."""
    add = functools.partial(parser.add_argument, dest=destination, action="append")
    add("-m", "--model", type=_model_name, metavar="MODEL", help="the same as MODEL")
    add("-hf", "--hf-repo", type=_hub_name, metavar="REPO", help="the same as hf:REPO")


def _model_name(text: str) -> str:
    if re.fullmatch(r"\d{1,10}", text) and not os.path.lexists(text):
        raise argparse.ArgumentTypeError(f"it names the model; to limit a reply to {text} tokens, write -n {text}")
    return text


def _hub_name(text: str) -> str:
    return f"hf:{text.removeprefix('hf:')}"


def settle_model(arguments: argparse.Namespace) -> None:
    """Leave the one model in `arguments.model`. If an option named it, a word in MODEL's place is the prompt."""
    if "named_models" not in arguments:
        return
    if arguments.named_models and "text" in arguments and arguments.text is None:
        arguments.text = arguments.model
        arguments.model = None
    names = [name for name in (arguments.model, *(arguments.named_models or ())) if name is not None]
    if len(names) != 1:
        raise InputError(f"{arguments.command} takes one MODEL, and got {len(names) or 'none'}; give {MODEL_HELP}")
    arguments.model = names[0]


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
        "-t",
        "--threads",
        type=between(1, MAX_THREADS),
        metavar="N",
        help="on the CPU (default: all but efficiency cores)",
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
