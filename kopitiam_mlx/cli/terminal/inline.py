"""Markdown within a line: emphasis and code spans.

Links, images, HTML and entities stay as they were written, so that nothing is hidden, and `List<T>` keeps its type.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.text import Text

_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "escape", "strikethrough"]).disable("text_join")
_STYLES = {"em": "italic", "strong": "bold", "s": "strike"}
_CODE_STYLE = "cyan"
_ESCAPED = "*_`|#~"  # Before anything else, a backslash is more likely to be LaTeX's or a path's.
_OPERAND_END = re.compile(r"[A-Za-z0-9)/]")


def styled(source: str) -> Text:
    """The text of one line of Markdown, with styles in place of its markers."""
    text = Text()
    starts: list[int | None] = []  # of the open spans. One whose markers are shown has none.
    last_character = ""
    for token in _PARSER.parseInline(source)[0].children or ():
        start = None
        if token.nesting == 1:
            starts.append(len(text) if _is_emphasis(token, last_character) else None)
            start = starts[-1]
        elif token.nesting == -1 and (start := starts.pop()) is not None:
            text.stylize(_STYLES[token.tag], start)
        if start is None and (shown := _shown(token)):
            text.append(shown, _CODE_STYLE if token.type == "code_inline" else None)
            last_character = shown[-1]
    return text


def _is_emphasis(opening: Token, last_character: str) -> bool:
    """CommonMark would take the markers out of `__init__` and `2*3*4`."""
    return "_" not in opening.markup and not _OPERAND_END.match(last_character)


def _shown(token: Token) -> str:
    is_kept_escape = token.type == "text_special" and token.content not in _ESCAPED
    return token.markup if token.nesting or is_kept_escape else token.content
