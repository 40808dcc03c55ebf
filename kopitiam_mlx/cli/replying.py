"""What `generate`, `chat` and `serve` share: loading a model, and streaming a reply."""

import argparse
import sys
from typing import Any

from ..errors import InputError
from ..support.text import printable
from ..support.threads import set_threads
from . import options


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_backend(parser)
    options.add_dtype(parser, "a safe one for the architecture")
    parser.add_argument("--context", type=options.between(1, 2**31), metavar="N", help="default: the model's own")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add, fraction = parser.add_argument, options.between(0, 1, float)
    add("--system", metavar="TEXT", help="a system prompt")
    add(
        "-m", "--max-tokens", type=options.between(1, 2**31), default=512, metavar="N", help="in a reply (default: 512)"
    )
    add(
        "--temp",
        "--temperature",
        type=options.between(0, 100, float),
        default=0,
        metavar="T",
        help="default: 0, greedy",
    )
    add("--top-p", type=fraction, default=1, metavar="P")
    add("--top-k", type=options.between(0, 2**31), default=0, metavar="K")
    add("--min-p", type=fraction, default=0, metavar="P")
    add("--repetition-penalty", type=options.between(0.01, 100, float), default=1, metavar="R")
    add("--seed", type=options.between(0, 2**64 - 1), metavar="N")


def load_model(arguments: argparse.Namespace) -> tuple[Any, Any]:
    from ..models import load

    set_threads(arguments.threads)
    return load(arguments.model, dtype=arguments.dtype, backend=arguments.backend, context=arguments.context)


def load_replier(arguments: argparse.Namespace) -> Any:
    model, tokenizer = load_model(arguments)
    import mlx.core as mx

    from ..engine.replies import Replier

    if arguments.seed is not None:
        mx.random.seed(arguments.seed)
    names = ("max_tokens", "repetition_penalty", "top_k", "temp", "top_p", "min_p")
    return Replier(model, tokenizer, **{name: getattr(arguments, name) for name in names})


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": checked_text(content)}


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise InputError("the text isn't valid UTF-8") from None
    return text


def opening(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [message("system", arguments.system)] if arguments.system else []


def stream_reply(replier: Any, prompt: list[int]) -> str:
    """The reply goes to standard output, and its speed to standard error."""
    parts = []
    for piece in replier.reply(prompt):
        parts.append(piece.text)
        print(printable(piece.text, keep="\n\t") if sys.stdout.isatty() else piece.text, end="", flush=True)
    print(flush=True)
    # The first token comes with the prompt.
    rate = f"{(piece.tokens - 1) / piece.seconds:.1f}" if piece.tokens > 1 else "0.0"
    print(
        f"[prompt: {piece.prompt_tokens} tokens, {piece.prompt_tokens / piece.prompt_seconds:.1f} tokens/s; "
        f"reply: {piece.tokens} tokens, {rate} tokens/s{'; cut at the limit' * piece.is_cut}]",
        file=sys.stderr,
    )
    return "".join(parts)
