"""Colouring a fenced block of code one line at a time."""

import functools
from typing import Any

from rich.syntax import Syntax
from rich.text import Text

_THEME = Syntax.get_theme("ansi_dark")  # It uses the terminal's own colours, so it suits a light background too.
_MOST_CONTEXT = 3000  # characters that are lexed again for each line
_SPANNING_KINDS = ("Token.Literal.String", "Token.Comment")


@functools.lru_cache(32)
def _lexer_for(language: str) -> Any:
    return Syntax("", language).lexer if language else None


class Highlighter:
    """Colours the lines of one block. A lexer can't be resumed, so it starts again from the latest blank line."""

    def __init__(self, language: str) -> None:
        self._lexer = _lexer_for(language)
        self._context = ""

    def coloured(self, line: str, is_whole: bool) -> Text:
        """The line with its colours. The characters are always the line's own, whatever a lexer makes of them."""
        text = Text(line)
        if self._lexer is None:
            return text
        code = f"{self._context}{line}\n"
        kind = None
        for position, kind, value in self._lexer.get_tokens_unprocessed(code):
            start = position - len(self._context)
            if start + len(value) > 0 and value.strip() and "Error" not in kind:
                text.stylize(_THEME.get_style_for_token(kind), max(start, 0), start + len(value))
        if is_whole:
            is_fresh_start = not line.strip() and not str(kind).startswith(_SPANNING_KINDS)
            self._context = "" if is_fresh_start or len(code) > _MOST_CONTEXT else code
        return text
