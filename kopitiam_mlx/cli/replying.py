"""What `generate`, `chat` and `serve` share: starting the engine, and streaming a reply."""

import argparse
import contextlib
import sys
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, cast

from ..errors import InputError
from ..runner.cache_types import CacheType
from ..support.collector import collecting_rarely, skip_collection_at_exit
from ..support.text import counted, printable
from ..support.threads import set_threads
from . import options
from .images import ImageFile

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..engine.keywords import ReplyOptions
    from ..engine.reply import Reply

_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")
_DIM = "\x1b[2m"
_PLAIN = "\x1b[0m"


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that load a model and start its engine."""
    options.add_backend(parser)
    options.add_dtype(parser, "a safe one for the architecture")
    add = parser.add_argument
    add("--context", type=options.between(1, 2**31), metavar="N", help="default: the model's own, or what fits")
    add("--memory", type=options.size, metavar="SIZE", help="for weights and caches together, such as 12G")
    add("--cache-dir", metavar="DIR", help="keep the prefix cache, and so the prompts, on disk too (default: no)")
    add("--cache-disk", type=options.size, metavar="SIZE", help="the most for that (default: 16G)")
    cache_type_help = "of keys and values: f16 is the model's dtype (default), and q8_0 takes about half the memory"
    add("--cache-type", choices=[kind.value for kind in CacheType], help=cache_type_help)
    add("--no-wire", dest="wire", action="store_false", help="on a Mac, let macOS page the weights out")
    drafter = parser.add_mutually_exclusive_group().add_argument
    draft_help = "to guess tokens with: a trained drafter, or a smaller model (default: a drafter beside the model)"
    drafter("--draft", metavar="MODEL", help=draft_help)
    drafter("--no-draft", dest="draft", action="store_false", default=None, help="guess only from the text so far")
    projector = parser.add_mutually_exclusive_group().add_argument
    projector("--mmproj", default=True, metavar="FILE", help="to see images with (default: one beside the model)")
    projector("--no-mmproj", dest="mmproj", action="store_false", help="take only text, and fetch no mmproj file")
    add("--image-tokens", type=options.between(1, 2**20), metavar="N", help="the most that one image may take")
    add("--no-speculate", dest="speculate", action="store_false", help="never guess tokens ahead")
    add("--no-think", dest="think", action="store_false", default=None, help="ask the model not to reason first")


def add_arguments(parser: argparse.ArgumentParser, default_temperature: str) -> None:
    """Declare a model, how to load it, and the options of a reply."""
    options.add_model(parser)
    add_loading_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    add_sampling_arguments(parser, default_temperature)


def add_sampling_arguments(parser: argparse.ArgumentParser, default_temperature: str) -> None:
    """Declare the options that `reply_options` reads."""
    add = parser.add_argument
    fraction = options.between(0, 1, float)
    count = options.between(1, 2**31 - 1)
    temperature = options.between(0, 100, float)
    add("-m", "--max-tokens", type=count, metavar="N", help="in a reply (default: as many as fit the context)")
    add("--temperature", "--temp", type=temperature, metavar="T", help=f"default: {default_temperature}")
    add("--top-p", type=fraction, metavar="P")
    add("--top-k", type=options.between(0, 2**31 - 1), metavar="K")
    add("--min-p", type=fraction, metavar="P")
    add("--repetition-penalty", type=options.between(0.01, 100, float), metavar="R")
    add("--seed", type=options.between(0, 2**64 - 1), metavar="N")


@collecting_rarely()
def start_engine(arguments: argparse.Namespace, **settings: Any) -> "Engine":
    """Load the model and any draft model, and start an engine. `settings` are more arguments for it."""
    from ..chat.sandbox import start_worker_early
    from ..models import load_for_engine

    skip_collection_at_exit()
    start_worker_early()
    if split_model := getattr(arguments, "split_model", None):
        return split_model.start_engine(arguments, **settings)
    set_threads(arguments.threads)
    model, tokenizer = load_for_engine(
        arguments.model,
        context=arguments.context,
        memory=arguments.memory,
        mmproj=arguments.mmproj,
        image_tokens=arguments.image_tokens,
        dtype=arguments.dtype,
        backend=arguments.backend,
        wire=arguments.wire,
    )
    from ..engine.engine import Engine

    return Engine(
        model,
        tokenizer,
        memory=arguments.memory,
        cache_dir=arguments.cache_dir,
        cache_disk=arguments.cache_disk,
        cache_type=arguments.cache_type,
        speculate=arguments.speculate,
        draft=arguments.draft,
        **settings,
    )


def note_missing_template(engine: "Engine") -> None:
    """Tell the user if a chat will have to use the fallback template."""
    if not engine.preparer.prompter.has_template:
        print("kopitiam-mlx: this file has no chat template, so ChatML is used", file=sys.stderr)


def reply_options(arguments: argparse.Namespace) -> "ReplyOptions":
    """The reply's options, with None for any that weren't given."""
    return cast("ReplyOptions", {name: getattr(arguments, name) for name in _OPTIONS})


def message(role: str, text: str, images: Sequence[ImageFile] = ()) -> dict[str, Any]:
    """A chat message with a user's text, after any images."""
    text = checked_text(text)
    parts = [{"type": "image", "image": image.data} for image in images]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}] if images else text}


def checked_text(text: str) -> str:
    """The text, unless it holds bytes that weren't UTF-8."""
    try:
        text.encode()
    except UnicodeError:
        raise InputError("the text isn't valid UTF-8") from None
    return text


def opening(arguments: argparse.Namespace) -> list[dict[str, str]]:
    """The messages that a chat starts with: the system prompt, if there is one."""
    return [message("system", arguments.system)] if arguments.system else []


def stream(reply: "Reply") -> None:
    """Print the reply to standard output as it comes, and then its speed to standard error."""
    texts = _for_terminal(reply) if sys.stdout.isatty() else (piece.raw for piece in reply)
    with contextlib.closing(texts):  # If printing fails or is interrupted, this cancels the reply.
        for text in texts:
            print(text, end="", flush=True)
    print(flush=True)
    print(_speed_of(reply), file=sys.stderr)


def _for_terminal(reply: "Reply") -> Generator[str, None, None]:
    """Reasoning is dimmed, and a blank line parts it from the answer."""
    follows_reasoning = False
    for piece in reply:
        shown = ""
        if piece.reasoning:
            shown += _DIM + printable(piece.reasoning, keep="\n\t") + _PLAIN
            follows_reasoning = True
        if piece.text:
            if follows_reasoning:
                shown += "\n\n"
            shown += printable(piece.text, keep="\n\t")
            follows_reasoning = False
        yield shown


def _speed_of(reply: "Reply") -> str:
    usage = reply.usage
    prefilled = usage.prompt_tokens - usage.cached_tokens
    line = f"prompt: {counted(prefilled, 'token')}, {prefilled / usage.prompt_seconds:.1f} tokens/s"
    line += f"; reply: {counted(usage.tokens, 'token')}"
    if usage.seconds:  # The first token comes with the prompt, so it has no rate of its own.
        line += f", {(usage.tokens - 1) / usage.seconds:.1f} tokens/s"
    if reply.finish == "length":
        line += "; cut at the limit"
    return f"[{line}]"
