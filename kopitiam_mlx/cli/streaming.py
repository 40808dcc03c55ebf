"""Printing a reply as it comes, and then the line that sums it up."""

import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

from ..support.text import counted, printable
from .split import is_launched
from .terminal.progress import show_prefill

if TYPE_CHECKING:
    from ..engine.reply import Reply

_UNBROKEN_SPACE = "\0"


def note(text: str) -> None:
    """Tell the user, in brackets on standard error, what a chat has done."""
    line = f"[{printable(text)}]"
    if sys.stderr.isatty():
        line = _wrapped(line, shutil.get_terminal_size().columns)
    print(line, file=sys.stderr)


def _wrapped(line: str, width: int) -> str:
    return textwrap.fill(line, width, subsequent_indent=" ", break_long_words=False, break_on_hyphens=False)


def stream(reply: "Reply", context: int, is_markdown: bool = True) -> None:
    """Print the reply to standard output, and the rest to standard error. A pipe gets just what the model wrote."""
    try:
        if sys.stderr.isatty():
            show_prefill(reply)
        if sys.stdout.isatty() and is_markdown and not is_launched():  # A launcher's terminal may have another width.
            _show_markdown(reply)
        else:
            _print_plainly(reply)
    finally:
        if not reply.is_done:  # Printing has failed, or was interrupted.
            reply.cancel()
    _print_summary(summary(reply.wait(), context))


def _show_markdown(reply: "Reply") -> None:
    from .terminal.display import show

    for _ in reply.watch_prefill():  # Until there is something to draw, Ctrl-C needn't wait for a step to end.
        pass
    show(reply)


def _print_plainly(reply: "Reply") -> None:
    is_terminal = sys.stdout.isatty()
    for piece in reply:
        print(printable(piece.raw, keep="\n\t") if is_terminal else piece.raw, end="", flush=True)
    print(flush=True)


def summary(reply: "Reply", context: int) -> list[str]:
    """The clauses of the line after a reply."""
    usage = reply.usage
    prefilled = usage.prompt_tokens - usage.cached_tokens
    clauses = [f"prompt: {counted(prefilled, 'token')}", f"reply: {counted(usage.tokens, 'token')}"]
    if usage.prompt_seconds:
        clauses[0] += f", {prefilled / usage.prompt_seconds:.1f} tokens/s"
    if usage.seconds:  # The first token comes with the prompt, so it has no rate of its own.
        clauses[1] += f", {(usage.tokens - 1) / usage.seconds:.1f} tokens/s"
    clauses.append(f"context: {usage.prompt_tokens + usage.tokens:,} of {context:,}")
    if usage.drafted:
        clauses.append(f"drafts accepted: {usage.accepted:,} of {usage.drafted:,}")
    if reply.finish == "length":
        clauses.append("cut at the limit")
    return clauses


def _print_summary(clauses: list[str]) -> None:
    if not sys.stderr.isatty():
        print(f"[{'; '.join(clauses)}]", file=sys.stderr)
        return
    from rich.console import Console

    console = Console(stderr=True)
    line = "; ".join(clause.replace(" ", _UNBROKEN_SPACE) for clause in clauses)
    wrapped = _wrapped(f"[{line}]", console.width)
    console.out(wrapped.replace(_UNBROKEN_SPACE, " "), style="dim", highlight=False)
