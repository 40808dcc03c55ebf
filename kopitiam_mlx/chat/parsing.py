"""Parting a reply into reasoning, text and tool calls as it arrives. What can't be read as a call stays text."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from .arguments import Reader, Schemas
from .holding import first_of, safe_length
from .messages import new_call_id
from .syntaxes import Form, Syntax

MOST_FALSE_ENDS = 8  # A call's end marker may stand inside its strings this often.
_HEADER_END = "<|message|>"
_LONGEST_HEADER = 400


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object


class Parser:
    """Each state is a method that takes what it can of the held text, and returns whether to go on."""

    def __init__(self, syntax: Syntax, schemas: Schemas, most_calls: int | None = None, opening: str = "") -> None:
        """`opening` is the start of the reply that the prompt already holds."""
        self._syntax, self._schemas, self._calls_left = syntax, schemas, most_calls
        self._forms = {form.start: form for form in syntax.forms if schemas and not form.is_bare}
        self._state: Callable[[], bool] = self._header if syntax.message_end else self._start
        self._held, self._is_final, self._is_whole, self._trims = "", False, False, False
        self._is_plain = self.is_reasoning = self.is_done = False
        self.feed(opening)
        if self._state in (self._text, self._reasoning):
            self._held = ""

    def feed(self, text: str) -> tuple[str, str, list[Call]]:
        """The reasoning, text and calls that are now certain."""
        if self._is_plain:
            return "", text, []
        self._held += text
        self._thought, self._said, self._called = "", "", list[Call]()
        while not self.is_done and self._state():
            pass
        self.is_reasoning = self._state == self._reasoning
        # From here on no marker can count.
        self._is_plain = self._state == self._text and not (self._forms or self._syntax.message_end or self._trims)
        return self._thought, self._said, self._called

    def finish(self, text: str, is_whole: bool) -> tuple[str, str, list[Call]]:
        """`is_whole` says that the model ended the reply itself."""
        self._is_final, self._is_whole = True, is_whole
        return self.feed(text)

    def _take(self, length: int, skipped: int = 0) -> str:
        taken, self._held = self._held[:length], self._held[length + skipped :]
        return taken

    def _enter(self, state: Callable[[], bool], trims: bool | None = None) -> bool:
        self._state, self._trims = state, self._trims if trims is None else trims
        return True

    def _until(self, markers: list[str]) -> tuple[str, str | None]:
        """Text, and the marker that ended it if one did. Space before a marker is left out."""
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held
        if found := first_of(markers, self._held):
            self._gap = (taken := self._take(found[0], len(found[1])))[len(taken.rstrip()) :]
            return taken.rstrip(), found[1]
        if self._is_final or not markers:
            return self._take(len(self._held)), None
        return self._take(len(self._held[: safe_length(markers, self._held)].rstrip())), None

    def _start(self) -> bool:
        """Reasoning counts only at the very start."""
        marker, text = self._syntax.reasoning.start, self._held.lstrip()
        if text.startswith(marker):
            self._held = text.removeprefix(marker)
            return self._enter(self._reasoning, trims=True)
        return (self._is_final or not marker.startswith(text)) and self._enter(self._answer)

    def _reasoning(self) -> bool:
        thought, marker = self._until([self._syntax.message_end or self._syntax.reasoning.end])
        self._thought += thought
        return bool(marker) and self._enter(self._header if self._syntax.message_end else self._answer, trims=True)

    def _answer(self) -> bool:
        text = self._held.lstrip()
        for form in self._syntax.forms if self._schemas else ():
            if form.is_bare and text.startswith(form.start):
                return self._open(form, "")
        return (self._is_final or bool(text)) and self._enter(self._text)

    def _text(self) -> bool:
        said, marker = self._until([*self._forms, *filter(None, [self._syntax.message_end])])
        self._said += said
        if marker in self._forms:
            return self._open(self._forms[marker], self._gap + marker)
        return bool(marker) and self._enter(self._header)

    def _open(self, form: Form, opener: str) -> bool:
        self._form, self._opener, self._searched, self._false_ends = form, opener, 0, 0
        return self._enter(self._call)

    def _call(self) -> bool:
        end, held = self._form.end, self._held
        while end and self._false_ends < MOST_FALSE_ENDS and (at := held.find(end, self._searched)) >= 0:
            if self._read(held[:at], self._form.read):
                self._take(at, len(end))
                return self._after_call()
            self._searched, self._false_ends = at + len(end), self._false_ends + 1
        self._searched = max(self._searched, len(held) - len(end))
        if not self._is_final and self._false_ends < MOST_FALSE_ENDS:
            return False
        if self._is_final and (self._is_whole or not end) and self._read(held, self._form.read):
            self._held = ""
            return False
        at = held.find(end) if end else -1
        self._said += self._opener + self._take(at + len(end) if at >= 0 else 0)
        return self._enter(self._text, trims=self._trims and not self._opener)

    def _after_call(self) -> bool:
        return self._enter(self._header if self._form.end == self._syntax.message_end else self._text, trims=True)

    def _read(self, text: str, read: Reader) -> bool:
        try:
            found = read(text, self._schemas)[: self._calls_left]
            calls = [Call(new_call_id(), name, json.dumps(v, ensure_ascii=False, allow_nan=False)) for name, v in found]
            "".join(call.name + call.arguments for call in calls).encode()
        except (ValueError, TypeError, RecursionError, MemoryError):
            return False
        if not found or not all(isinstance(arguments, dict) for _, arguments in found):
            return False
        if self._form.is_bare and not all(call.name in self._schemas for call in calls):
            return False
        self._called += calls
        self._calls_left = self._calls_left and self._calls_left - len(calls)
        self.is_done = self._calls_left == 0
        return True

    def _header(self) -> bool:
        """Of one message in a reply of several: it names a channel, or a recipient."""
        if (at := self._held.find(_HEADER_END)) < 0:
            is_text = len(self._held) > _LONGEST_HEADER or (self._is_whole and "<|" not in self._held)
            return is_text and self._enter(self._text)
        header = self._take(at, len(_HEADER_END))
        recipient = re.search(r"to=(?:functions\.)?([\w.\-]+)", header)
        if recipient and self._schemas and not self._syntax.forms:
            form = Form("", self._syntax.message_end, lambda text, _: [(recipient[1], json.loads(text))])
            return self._open(form, "")
        is_thought = "<|channel|>analysis" in header or (recipient and recipient[1] == "self")
        return self._enter(self._reasoning if is_thought else self._text, trims=bool(is_thought))
