"""Answer one prompt."""

import argparse
import sys

from ..errors import InputError
from . import replying

MAX_PROMPT_BYTES = 16 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", metavar="TEXT", default="-", help="default: standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    replying.add_arguments(parser)


def _standard_input() -> str:
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"the prompt is over the limit of {MAX_PROMPT_BYTES >> 20} MiB")
    return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").removesuffix("\n")


def run(arguments: argparse.Namespace) -> int:
    text = replying.checked_text(_standard_input() if arguments.prompt == "-" else arguments.prompt)
    if not text:
        raise InputError("the prompt is empty; give it with -p or on standard input")
    replier = replying.load_replier(arguments)
    if not arguments.raw and replier.tokenizer.has_chat_template:
        prompt = replier.encode_chat([*replying.opening(arguments), replying.message("user", text)])
    elif arguments.system:
        raise InputError("--system needs the file's chat template")
    else:
        prompt = replier.encode_text(text)
    replying.stream_reply(replier, prompt)
    return 0
