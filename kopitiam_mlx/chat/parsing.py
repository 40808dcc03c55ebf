"""Splitting a reply into reasoning, text and tool calls as it arrives. What can't be read as a call stays text.

The parser is a state machine. Most replies take this path, with or without the reasoning and the calls:

    ANSWER_START <-> REASONING <-> CALL
    ANSWER_START  -> TEXT      <-> CALL

A reply in channels is several messages. It starts at HEADER, and returns there at the end of each message:

    HEADER <-> REASONING, TEXT or CALL
"""

import enum
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from .calls import Call, CallLog, CallPart, CallReader, OpenCall, Schemas
from .markers import Markers
from .notation import CallForm, Syntax
from .patterns import Reading

__all__ = ["AnswerRule", "Call", "CallPart", "Parser"]

_LONGEST_HEADER = 400  # in characters. A model that writes more has skipped the header, and is writing text.

# Reasoning, text and calls. One is made for each token, and unpacked at once, so it is a plain tuple.
Parsed = tuple[str, str, list[Call]]

_markers = functools.cache(Markers)


class AnswerRule(enum.Enum):
    """What a request says about the text of its answer."""

    FREE = enum.auto()
    FORMATTED = enum.auto()  # A grammar holds it, so nothing in it is markup. Calls may come in its place.
    FORBIDDEN = enum.auto()  # The reply must call a tool.


class ParserState(enum.Enum):
    """The part of a reply that the parser is in."""

    ANSWER_START = enum.auto()  # Reasoning, or a call without a tag, may open here.
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()  # from an opening tag, which may turn out to be only a mention
    HEADER = enum.auto()  # of one message, in a reply of several


class _Attempt(NamedTuple):
    """An attempt to read calls, from a place where some may start."""

    reader: CallReader
    reading: Reading[None]
    origin: ParserState
    start: str
    before: str  # the whitespace or the header that precedes it, which goes back if there is no call


class Parser:
    """Parses one reply. Give each token's text to `feed`, and then call `finish`. Take the `log`'s parts after each.

    `schemas` has the offered tools. With none, calls are left as text. `is_done` is set once `most_calls` have come.
    `opening` is the start of the reply that the prompt already holds.
    """

    def __init__(
        self,
        syntax: Syntax,
        schemas: Schemas,
        most_calls: int | None = None,
        opening: str = "",
        answer: AnswerRule = AnswerRule.FREE,
    ) -> None:
        self.is_reasoning = False
        self.is_done = False
        self.log = CallLog(most_calls)
        self._syntax = syntax
        self._schemas = schemas
        self._answer = answer
        self._forms = syntax.forms if schemas else ()
        self._tags = {form.start for form in self._forms if not form.is_bare}
        self._call_strays = set(syntax.call_strays if schemas else ())

        self._held = ""  # text that has arrived, and that no state has taken yet
        self._attempt: _Attempt | None = None
        self._header_searched = 0  # how much of a header is known to start no call
        self._skips_whitespace = False  # Whitespace after a marker is layout, and no part of the reply.
        self._has_text = False
        self._is_plain = False  # No marker can count any more, so all further text passes straight through.
        self._is_final = False  # No more text will come.
        self._is_whole = False

        self._enter(ParserState.HEADER if syntax.channels else ParserState.ANSWER_START)
        self.feed(opening)
        self.log.forget_whole_calls()
        self.is_done = False
        if self._state in (ParserState.TEXT, ParserState.REASONING):
            self._held = ""  # The end of the opening belongs to the prompt, and mustn't come out with the reply.

    @property
    def open_call(self) -> OpenCall | None:
        """The call that is being written. It stays until the next one opens, or the closing tag has come."""
        return self._attempt.reader.open_call if self._attempt else None

    @property
    def text_from_name(self) -> str:
        """The open call as it was written, from the start of its name."""
        return self._attempt.reader.text_from_name if self._attempt else ""

    def feed(self, text: str) -> Parsed:
        """Take more of the reply, and return the reasoning, text and calls that have become certain."""
        if self._is_plain:
            return "", text, []
        self._held += text
        self._new_reasoning = ""
        self._new_text = ""
        while not self.is_done:
            next_state = self._step()
            if next_state is None:
                break
            self._enter(next_state)
        calls = self.log.new_calls
        self.log.new_calls = []
        return self._new_reasoning, self._new_text, calls

    def finish(self, text: str, is_whole: bool) -> Parsed:
        """Take the last of the reply, and release all that is held. `is_whole` says that the model ended it itself."""
        self._is_final = True
        self._is_whole = is_whole
        return self.feed(text)

    def _enter(self, state: ParserState) -> None:
        """Choose the state's method and markers here, so that a token that changes no state pays for neither."""
        steps = {
            ParserState.ANSWER_START: self._at_answer_start,
            ParserState.REASONING: self._in_reasoning,
            ParserState.TEXT: self._in_text,
            ParserState.CALL: self._in_call,
            ParserState.HEADER: self._in_header,
        }
        self._state = state
        self._step = steps[state]
        self._markers = _markers(frozenset(self._markers_of(state)))
        if state is not ParserState.CALL:  # A mention of a tag doesn't interrupt the reasoning.
            self.is_reasoning = state is ParserState.REASONING

    def _markers_of(self, state: ParserState) -> set[str]:
        syntax = self._syntax
        channels = syntax.channels
        if state is ParserState.HEADER:
            assert channels
            return {channels.header_end, *(form.start for form in channels.forms if self._schemas)}
        if state is ParserState.TEXT and self._has_text and self._answer is AnswerRule.FORMATTED:
            return set()
        markers = {*self._tags, *syntax.strays, *self._call_strays}
        if channels:
            return markers | {channels.message_end, *channels.header_starts}
        if state is not ParserState.TEXT or syntax.reasoning.recurs:
            return markers | {syntax.reasoning.start, *syntax.reasoning.ends}
        return markers

    # The states. Each takes what it can of the held text, and returns the next state, or None to wait for more text.

    def _at_answer_start(self) -> ParserState | None:
        reasoning = self._syntax.reasoning
        text = self._held.lstrip()
        length, marker = self._markers.split(text, self._is_final)
        if length == 0 and marker in (reasoning.start, *reasoning.ends):
            self._held = text.removeprefix(marker)
            self._skips_whitespace = True
            return ParserState.REASONING if marker == reasoning.start else ParserState.ANSWER_START
        if length == 0 and marker is None and not self._is_final:
            return None  # It may yet become a marker.
        bare_forms = [form for form in self._forms if form.is_bare and text.startswith(form.start)]
        if bare_forms:
            return self._start_attempt(bare_forms, before=self._take(len(self._held) - len(text)))
        return ParserState.TEXT

    def _in_reasoning(self) -> ParserState | None:
        is_at_start = self._skips_whitespace
        text, marker = self._take_until_marker()
        if marker is None:
            self._new_reasoning += text
            return None
        markers = self._syntax.reasoning
        if marker == markers.start and not markers.recurs and (text or not is_at_start):
            self._new_reasoning += text + self._take(len(marker))  # It is a mention, and not a doubled marker.
            self._skips_whitespace = False
            return ParserState.REASONING
        return self._after_marker(text, marker)

    def _in_text(self) -> ParserState | None:
        text, marker = self._take_until_marker()
        if marker is not None:
            return self._after_marker(text, marker)
        self._new_text += text
        if text and not self._has_text:
            self._has_text = True
            return ParserState.TEXT
        self._is_plain = not (self._markers.initials or self._skips_whitespace)
        return None

    def _after_marker(self, text: str, marker: str) -> ParserState:
        """Give out the reasoning or the text before a marker, and act on the marker."""
        reasoning = self._syntax.reasoning
        channels = self._syntax.channels
        stripped = text.rstrip()
        if marker in self._tags:
            self._give(stripped)
            forms = [form for form in self._forms if form.start == marker]
            return self._start_attempt(forms, before=text[len(stripped) :])

        self._take(len(marker))
        if channels and marker in (channels.message_end, *channels.header_starts):
            self._give(stripped)
            self._held = self._held if marker == channels.message_end else marker + self._held
            self._header_searched = 0
            return ParserState.HEADER
        if self.is_reasoning and marker in reasoning.ends:
            self._give(stripped)
            self._skips_whitespace = True
            return ParserState.TEXT if self._has_text else ParserState.ANSWER_START

        self._give(text)
        if marker == reasoning.start:
            self._skips_whitespace = True
            return ParserState.REASONING
        self._skips_whitespace |= not (self._has_text or self.is_reasoning)
        return self._state

    def _in_call(self) -> ParserState | None:
        attempt = self._attempt
        assert attempt
        reader = attempt.reader
        scanner = reader.scanner
        scanner.held += self._take(len(self._held))
        scanner.is_final = self._is_final
        scanner.is_whole = self._is_whole
        for _ in attempt.reading:
            self.is_reasoning = attempt.origin is ParserState.REASONING and reader.open_call is None
            return None

        self._attempt = None
        self._held = "" if reader.was_cut_off else scanner.held
        self.is_done = self.log.is_full
        if reader.form is None and not reader.was_cut_off:
            return self._after_mention(attempt)
        if reader.form and reader.form.end:
            self._call_strays.add(reader.form.end)
        self._skips_whitespace = True
        return ParserState.REASONING if attempt.origin is ParserState.REASONING else ParserState.TEXT

    def _after_mention(self, attempt: _Attempt) -> ParserState:
        """What started like a call is none. Its tag is text, and what follows that is parsed again."""
        if attempt.origin is ParserState.HEADER:
            self._held = attempt.before + self._held
            self._header_searched = len(attempt.before) + len(attempt.start)
            return ParserState.HEADER
        if attempt.origin is ParserState.ANSWER_START:
            self._held = attempt.before + self._held
            return ParserState.TEXT

        self.is_reasoning = attempt.origin is ParserState.REASONING
        tag = self._take(len(attempt.start))
        is_left_over = self.log.ended and not self._held.strip()
        if is_left_over:
            self._held = ""
        else:
            self._give(attempt.before + tag)
            self._skips_whitespace = False
            self._call_strays.clear()  # The reply is quoting a call, so the rest of that call's markup is text too.
        return attempt.origin

    def _in_header(self) -> ParserState | None:
        channels = self._syntax.channels
        assert channels
        length, marker = self._markers.split(self._held[self._header_searched :], self._is_final)
        length += self._header_searched
        if marker == channels.header_end:
            header = self._take(length + len(marker))
        elif marker:
            forms = [form for form in channels.forms if form.start == marker]
            return self._start_attempt(forms, before=self._take(length))
        elif len(self._held) > _LONGEST_HEADER or self._is_whole:
            words = re.match(channels.header_words, self._held)
            header = self._take(words.end() if words else 0)
        else:
            return None

        is_reasoning = channels.is_reasoning(header)
        self._skips_whitespace = is_reasoning or (marker is None and bool(header))
        return ParserState.REASONING if is_reasoning else ParserState.TEXT

    def _start_attempt(self, forms: Sequence[CallForm], before: str) -> ParserState:
        reader = CallReader(self._schemas, self.log, must_call=self._answer is AnswerRule.FORBIDDEN)
        self._attempt = _Attempt(reader, reader.read(forms), self._state, forms[0].start, before)
        return ParserState.CALL

    # Taking from the held text.

    def _give(self, text: str) -> None:
        if self.is_reasoning:
            self._new_reasoning += text
        else:
            self._new_text += text
            self._has_text |= bool(text)

    def _take(self, length: int) -> str:
        """Remove and return the first `length` characters."""
        taken = self._held[:length]
        self._held = self._held[length:]
        return taken

    def _take_until_marker(self) -> tuple[str, str | None]:
        """Take the text before the state's first marker, and say which that is. With none, take all that is safe."""
        if self._skips_whitespace:
            self._held = self._held.lstrip()
        markers = self._markers
        if markers.initials.isdisjoint(self._held):
            length = len(self._held)
            marker = None
        else:
            length, marker = markers.split(self._held, self._is_final)
        if marker is None and not self._is_final and markers.initials:
            # Trailing whitespace is held back too, because it is dropped if a marker follows.
            length = len(self._held[:length].rstrip())
        if length:
            self._skips_whitespace = False
        return self._take(length), marker
