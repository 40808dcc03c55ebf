"""Answer one prompt."""

import argparse
import sys
from pathlib import Path

from ..errors import InputError
from . import replying
from .images import ImageFile

MAX_PROMPT_BYTES = 16 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    replying.add_arguments(parser, "0, greedy")
    # With nargs="?", argparse would refuse a prompt that follows an option.
    parser.add_argument("text", metavar="[PROMPT]", help="it follows anything piped in").required = False
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="the same as PROMPT")
    parser.add_argument("--image", action="append", default=[], type=Path, metavar="FILE", help="it may be repeated")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")


def _standard_input(is_needed: bool) -> str:
    if sys.stdin is None or (sys.stdin.isatty() and not is_needed):
        return ""
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"the prompt is over the limit of {MAX_PROMPT_BYTES >> 20} MiB")
    return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").removesuffix("\n")


def _prompt(arguments: argparse.Namespace) -> str:
    """Any piped text, a blank line, and any prompt from the command line."""
    given = [text for text in (arguments.text, arguments.prompt) if text not in (None, "-")]
    if len(given) > 1:
        raise InputError("give the prompt once: as an argument, or with -p")
    parts = [_standard_input(is_needed=not given), *given]
    text = replying.checked_text("\n\n".join(filter(None, parts)))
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
    with replying.start_engine(arguments, defaults=replying.reply_options(arguments), cache_memory=0) as engine:
        for image in images:
            image.check(engine)
        if arguments.raw or not (engine.preparer.prompter.has_template or arguments.system or images):
            replying.stream(engine.complete(text))
        else:
            replying.note_missing_template(engine)
            messages = [*replying.opening(arguments), replying.message("user", text, images)]
            replying.stream(engine.chat(messages, think=arguments.think))
    return 0
