"""The records that describe how a family writes its reasoning and tool calls. `syntaxes.py` fills them in."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .patterns import any_of, escaped


class Literals(NamedTuple):
    """What a family may write in a value, besides JSON."""

    has_python: bool = False  # strings in single quotes, and `True`, `False` and `None`
    raw_quote: str = ""  # It surrounds a string in which nothing is escaped. With it, an object's keys need no quotes.


class Parameters(NamedTuple):
    """Patterns for arguments that are written one by one, rather than as an object."""

    before_key: str
    key: str
    after_key: str
    end: str  # of them all
    separator: str = ""
    # With `after_value`, a string has no quotes and no escapes. It runs until that is followed by a key or by the end.
    after_value: str = ""
    sure_end: str = ""  # Text that no such string may hold, so that a grammar takes over again in good time.
    repeated_opener: str = ""  # It is dropped from the start of a value.

    @property
    def before_next_key(self) -> str:
        """All that stands between a value and the next key."""
        return self.after_value + self.separator + self.before_key

    @property
    def string_end(self) -> str:
        """What ends a string that has no quotes."""
        return any_of([self.before_next_key, self.after_value + self.end])


class CallForm(NamedTuple):
    """One way in which a family writes calls. The parser reads it, and a grammar holds a model to it.

        start opening (before_name NAME after_name ARGUMENTS after_arguments) between (...) closing

    `start` and `end` are plain text, and the other texts are patterns, as `patterns.py` describes them.
    """

    start: str
    opening: str = ""
    before_name: str = ""
    after_name: str = ""
    after_arguments: str = ""
    between: str | None = None  # None if each call has its own `start`
    closing: str = ""
    end: str = ""  # the closing tag, which is dropped if the model repeats it
    parameters: Parameters | None = None  # None if the arguments are one object
    literals: Literals = Literals()
    without_arguments: str | None = None  # It may take the place of all that follows the name.
    # If the arguments come first, this stands before them. Until the name has come, nothing can hold or stream them.
    before_early_arguments: str | None = None
    header: str = ""  # what a demanded call has before `start`, in which `NAME` is the tool's
    # A bare form has no tag. It counts only where the answer begins, and only once all of `after_name` has come.
    is_bare: bool = False

    @property
    def before_first_name(self) -> str:
        """All from the start of the calls to the first name. A model may have doubled the tag."""
        start = escaped(self.start)
        repeats = "" if self.is_bare else rf"(?:\s*{start}){{0,2}}"
        return start + repeats + self.opening + self.before_name


class Spelling(NamedTuple):
    """The one way in which we write calls ourselves, in the history of a chat whose template doesn't.

    Calls are written as `opening`, then each `call` with `between` after the one before, and then `closing`.
    """

    call: str  # `NAME` and `ARGUMENTS` are filled in.
    trigger: str  # the text by which the start of the calls is known
    opening: str = ""
    between: str | None = ""  # None if a reply can have only one call
    closing: str = ""
    parameter: str | None = None  # `KEY` and `VALUE` are filled in. It is None if the arguments are one JSON object.
    separator: str = ""  # between parameters
    quote: str | None = ""  # It surrounds a string parameter, which isn't escaped. It is None if strings are JSON.

    def around_parameter(self, key: str) -> tuple[str, str]:
        """The text before a parameter's value, and the text after it."""
        assert self.parameter is not None, "arguments that are one JSON object have no parameters of their own"
        before, after = self.parameter.split("VALUE")
        return before.replace("KEY", key), after

    def written(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """The text of these calls, each of which is a name and its arguments."""
        before, after = self.call.split("ARGUMENTS")
        texts = [before.replace("NAME", name) + self._arguments(arguments) + after for name, arguments in calls]
        between = "\n" if self.between is None else self.between
        return self.opening + between.join(texts) + self.closing

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.parameter is None:
            return self._value(arguments)
        parameters = []
        for key, value in arguments.items():
            before, after = self.around_parameter(key)
            parameters.append(before + self._value(value) + after)
        return self.separator.join(parameters)

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and self.quote is not None:
            return self.quote + value + self.quote
        return json.dumps(value, ensure_ascii=False)


class Reasoning(NamedTuple):
    """The markers around a model's reasoning."""

    start: str
    end: str
    answer: str = ""  # what comes before the text of the answer
    # With this, the markers are markup wherever they stand. Otherwise the answer may mention them once it has begun.
    recurs: bool = False
    other_end: str = ""  # what the model sometimes writes in place of `end`

    @property
    def ends(self) -> tuple[str, ...]:
        """Each marker that ends the reasoning."""
        return (self.end, self.other_end) if self.other_end else (self.end,)


class Channels(NamedTuple):
    """How to read a reply that is several messages, each with a header that says whom it is for."""

    header_starts: tuple[str, ...]
    header_end: str
    message_end: str
    header_words: str  # the pattern of a header, for one that the model never ends
    is_reasoning: Callable[[str], bool]  # whether a header starts a message of reasoning
    forms: tuple[CallForm, ...] = ()  # of calls that start in a header


class Syntax(NamedTuple):
    """All that the parser, the grammars and the templates need to know about one family."""

    signs: tuple[str, ...]  # A template whose source has all of these uses this syntax.
    forms: tuple[CallForm, ...]  # The family's own comes first.
    spelling: Spelling
    reasoning: Reasoning = Reasoning("<think>", "</think>")
    other_reasonings: tuple[Reasoning, ...] = ()  # those that its templates open for other efforts
    channels: Channels | None = None
    strays: tuple[str, ...] = ()  # markup that is dropped from the reasoning and the answer
    call_strays: tuple[str, ...] = ()  # the same for the markup of calls, unless the reply is quoting a call
    other_markers: str = ""  # any other text that the parser needs and that control tokens may spell
    call_id: Callable[[str], str] = lambda given: given  # It turns a client's call id into one the template accepts.
    is_known: bool = True  # If it is false, the template writes calls in some way that we can't read.

    def after(self, prompt: str) -> "Syntax":
        """The syntax of the reply to this prompt, which may end by opening one of the `other_reasonings`."""
        for reasoning in self.other_reasonings:
            if prompt.rstrip().endswith(reasoning.start):
                return self._replace(reasoning=reasoning)
        return self

    def can_reason(self, template: str) -> bool:
        """Whether a template in this syntax has a place for reasoning."""
        return self.channels is not None or self.reasoning.start in template

    @property
    def all_forms(self) -> tuple[CallForm, ...]:
        """Its forms, with those that start in a header."""
        return (self.channels.forms if self.channels else ()) + self.forms

    @property
    def all_markers(self) -> str:
        """One text with all its markers. The parser has to see any control token whose spelling is in it."""
        texts: list[object] = [text for reasoning in (self.reasoning, *self.other_reasonings) for text in reasoning]
        for form in self.forms:
            texts += [form.start, form.end]
        texts += [*self.spelling, *self.strays, *self.call_strays, self.other_markers]
        if self.channels:
            texts += [*self.channels.header_starts, self.channels.message_end]
        return " ".join(text for text in texts if isinstance(text, str) and text)
