"""What `generate`, `chat` and `serve` share: their options, and starting the engine."""

import argparse
import sys
from typing import TYPE_CHECKING, Any, cast

from ..runner.cache_types import CacheType
from ..support.collector import collecting_rarely, skip_collection_at_exit
from ..support.threads import set_threads
from . import options

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..engine.keywords import ReplyOptions

_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that load a model and start its engine."""
    options.add_backend(parser)
    options.add_dtype(parser, "a safe one for the architecture")
    add = parser.add_argument
    context = options.unless("0", options.between(1, 2**31))
    add("-c", "--context", "--ctx-size", type=context, metavar="N", help="default: the model's own, or what fits")
    add("--memory", type=options.size, metavar="SIZE", help="for weights and caches together, such as 12G")
    add("--cache-dir", metavar="DIR", help="keep the prefix cache, and so the prompts, on disk too (default: no)")
    add("--cache-disk", type=options.size, metavar="SIZE", help="the most for that (default: 16G)")
    cache_type_help = "of keys and values: f16 is the model's dtype (default), and q8_0 takes about half the memory"
    add("--cache-type", choices=[kind.value for kind in CacheType], help=cache_type_help)
    add("--no-wire", dest="wire", action="store_false", help="on a Mac, let macOS page the weights out")
    drafter = parser.add_mutually_exclusive_group().add_argument
    draft_help = "to guess tokens with: a trained drafter, or a smaller model (default: a drafter beside the model)"
    drafter("-md", "--draft", metavar="MODEL", help=draft_help)
    drafter("--no-draft", dest="draft", action="store_false", default=None, help="guess only from the text so far")
    projector = parser.add_mutually_exclusive_group().add_argument
    projector(
        "-mm", "--mmproj", default=True, metavar="FILE", help="to see images with (default: one beside the model)"
    )
    projector("--no-mmproj", dest="mmproj", action="store_false", help="take only text, and fetch no mmproj file")
    add("--image-tokens", type=options.between(1, 2**20), metavar="N", help="the most that one image may take")
    add("--no-speculate", dest="speculate", action="store_false", help="never guess tokens ahead")
    add("--no-think", dest="think", action="store_false", default=None, help="ask the model not to reason first")


def add_arguments(parser: argparse.ArgumentParser, default_temperature: str) -> None:
    """Declare a model, how to load it, and the options of a reply."""
    options.add_model(parser)
    add_loading_arguments(parser)
    parser.add_argument("-sys", "--system", "--system-prompt", metavar="TEXT", help="a system prompt")
    add_sampling_arguments(parser, default_temperature)


def add_sampling_arguments(parser: argparse.ArgumentParser, default_temperature: str) -> None:
    """Declare the options that `reply_options` reads."""
    add = parser.add_argument
    fraction = options.between(0, 1, float)
    count = options.unless("-1", options.between(1, 2**31 - 1))
    temperature = options.between(0, 100, float)
    add("-n", "--max-tokens", "--n-predict", type=count, metavar="N", help="in a reply (default: as many as fit)")
    add("--temperature", "--temp", type=temperature, metavar="T", help=f"default: {default_temperature}")
    add("--top-p", type=fraction, metavar="P")
    add("--top-k", type=options.between(0, 2**31 - 1), metavar="K")
    add("--min-p", type=fraction, metavar="P")
    add("--repetition-penalty", "--repeat-penalty", type=options.between(0.01, 100, float), metavar="R")
    add("-s", "--seed", type=options.unless("-1", options.between(0, 2**64 - 1)), metavar="N")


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
    """The options of a reply that were given."""
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    return cast("ReplyOptions", given)
