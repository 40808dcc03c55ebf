"""Ending a stream of text where a stop text first appears."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..chat.markers import first_of, safe_length


class StopFilter:
    """It passes text on, but holds back any ending that may turn out to be the start of a stop text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.held = ""
        self.found: str | None = None
        self._stops = list(stops)

    def passed(self, text: str) -> str:
        """Take more text, and return whatever is now certain to come before any stop text."""
        if not self._stops:
            return text
        text = self.held + text
        if match := first_of(self._stops, text):
            end, self.found = match
        else:
            end = safe_length(self._stops, text)
        self.held = text[end:]
        return text[:end]


class LineLimits(NamedTuple):
    """Where an editor wants a completion to end. Zero is no limit."""

    indent: int = 0  # It ends at the first new line that starts with fewer spaces and tabs than this.
    seconds: float = 0  # It ends at the first line break that comes this long after the first token.


class LineStopFilter(StopFilter):
    """It also ends the text at those limits, and `found` is then empty."""

    def __init__(self, stops: Sequence[str], limits: LineLimits) -> None:
        super().__init__(stops)
        self._limits = limits
        self._deadline: float | None = None
        self._indent: int | None = None  # of the current line, while that has nothing else

    def passed(self, text: str) -> str:
        text = super().passed(text)
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + (self._limits.seconds or math.inf)
        end = self._outdent_in(text)
        if end is not None or ("\n" in text and now > self._deadline):
            self.found = self.held = ""
        return text[:end]

    def _outdent_in(self, text: str) -> int | None:
        """The position of the first character that is indented too little."""
        for position, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._limits.indent:
                    return position
            self._indent = 0 if character == "\n" else None
        return None
