"""Answer one prompt."""

import argparse
import sys
from pathlib import Path

from ..errors import InputError
from . import replying, streaming, texts
from .images import ImageFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    replying.add_arguments(parser, "0, greedy")
    # With nargs="?", argparse would refuse a prompt that follows an option.
    parser.add_argument("text", metavar="[PROMPT]", help="it follows anything piped in").required = False
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="the same as PROMPT")
    parser.add_argument("-f", "--file", type=Path, metavar="FILE", help="its text comes before PROMPT")
    parser.add_argument("--image", action="append", default=[], type=Path, metavar="FILE", help="it may be repeated")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")


def _standard_input(is_needed: bool) -> str:
    if sys.stdin is None or (sys.stdin.isatty() and not is_needed):
        return ""
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    return texts.read_text(sys.stdin.buffer, "the prompt")


def _prompt(arguments: argparse.Namespace) -> str:
    """Any piped text, any file's, and any prompt from the command line, with blank lines between them."""
    given = [text for text in (arguments.text, arguments.prompt) if text not in (None, "-")]
    if len(given) > 1:
        raise InputError("give the prompt once: as an argument, or with -p")
    if arguments.file:
        given.insert(0, texts.read_text(arguments.file, arguments.file))
    parts = [_standard_input(is_needed=not given), *given]
    text = texts.checked_text("\n\n".join(filter(None, parts)))
    if not text:
        raise InputError("the prompt is empty; give it as an argument or on standard input")
    return text


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    text = _prompt(arguments)
    if arguments.raw and arguments.system:
        raise InputError("--system needs the chat template, which --raw leaves out")
    if arguments.raw and arguments.image:
        raise InputError("--image needs the chat template, which --raw leaves out")
    images = list(map(ImageFile.read, arguments.image))
    given = replying.reply_options(arguments)
    defaults = (
        None if "temperature" in given else given
    )  # The file's defaults are for sampling, not for greedy replies.
    with replying.start_engine(arguments, defaults=defaults, cache_memory=0) as engine:
        for image in images:
            image.check(engine)
        if arguments.raw or not (engine.preparer.prompter.has_template or arguments.system or images):
            streaming.stream(engine.complete(text, **given), engine.context, is_markdown=False)
        else:
            replying.note_missing_template(engine)
            messages = [*texts.opening(arguments.system), texts.message("user", text, images)]
            streaming.stream(engine.chat(messages, think=arguments.think, **given), engine.context)
    return 0
