"""The grammars of a constrained reply.

A reply's own grammar gets it as far as its answer, or the name in its first call. Each call then has a grammar of its
own, which is made once the call is open. So only the schemas of the tools that are called are ever compiled.
"""

from collections.abc import Sequence

from ..errors import InputError
from .argument_grammars import ArgumentGrammar
from .calls import OpenCall
from .lark import ANY_TEXT, NOTHING, Rules, regex
from .messages import Signature
from .notation import CallForm, Reasoning, Syntax
from .opening import ReasoningState
from .parsing import AnswerRule
from .patterns import any_of, escaped
from .schemas import Schema, SchemaError

ANSWER = "answer"  # the name under which the engine supplies the answer's own grammar or JSON schema
_WHITESPACE = r"[ \n]{0,4}"
# While a call's name is unfinished, this many of the shortest that it may become have their schemas enforced. The token
# that ends a name may begin the arguments too.
_MOST_SCHEMAS = 4
_ANY_ARGUMENTS: Schema = {"type": "object"}
# Otherwise llguidance allows only one way to split any text that the grammar fixes, which may not be the model's way.
_ANY_TOKENS = '%llguidance {"no_forcing": true}\n'


class ReplyGrammar:
    """Builds the grammars of one reply that may call `tools`. `parallel` allows more than one call."""

    def __init__(self, syntax: Syntax, tools: Sequence[Signature], parallel: bool, answer: AnswerRule) -> None:
        self.answer = answer
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools}
        self._parallel = parallel

    def check_strict_tools(self) -> None:
        """Refuse a strict tool whose schema can't be enforced, so that it isn't found out in the middle of a reply."""
        for tool in self._tools.values():
            if tool.strict:
                try:
                    ArgumentGrammar(Rules(), self._syntax.all_forms[0], tool.parameters or {}, is_strict=True).rule()
                except (SchemaError, RecursionError) as error:
                    reason = error if isinstance(error, SchemaError) else "it is nested too deeply"
                    raise InputError(
                        f"the schema of the strict tool {tool.name!r} can't be used: {reason}. "
                        "Change the schema, or leave out `strict`"
                    ) from None

    def is_strict(self, call: OpenCall) -> bool:
        """Whether the call is sure to be to a strict tool."""
        return all(self._tools[name].strict for name in call.names)

    def of_reply(self, reasoning: Reasoning, state: ReasoningState) -> str:
        """The grammar of any reasoning that `state` allows, and then of either an answer or the start of a call."""
        rules = Rules()
        endings = []
        if self.answer is AnswerRule.FORMATTED:
            endings.append(f"{rules.pattern(escaped(reasoning.answer))} @{ANSWER}")
        elif self.answer is AnswerRule.FREE:
            endings.append(rules.pattern(escaped(reasoning.answer) + ANY_TEXT))
        if self._tools:
            endings.append(rules.pattern(self._first_call()))
        return rules.grammar(f"{self._reasoning(rules, reasoning, state)} ({' | '.join(endings)})")

    def of_call(self, call: OpenCall, keeps_schemas: bool = True) -> str:
        """The grammar of the rest of the reply, from the start of an open call's name."""
        form = call.form
        rules = Rules()
        rest = self._after_call(form)
        names = sorted(call.names, key=len)
        bodies = []
        for name in names[:_MOST_SCHEMAS]:
            tool = self._tools[name]
            schema = (tool.parameters or {}) if keeps_schemas else _ANY_ARGUMENTS
            arguments = ArgumentGrammar(rules, form, schema, is_strict=keeps_schemas and bool(tool.strict))
            head = rules.pattern(escaped(name) + form.after_name)
            bodies.append(f"{head} {arguments.rule()} {rules.pattern(form.after_arguments + rest)}")
            if form.without_arguments and arguments.may_be_empty:
                bodies.append(rules.pattern(escaped(name) + form.without_arguments + rest))
        if names[_MOST_SCHEMAS:]:
            bodies.append(rules.pattern(_from_name(form, names[_MOST_SCHEMAS:])))
        return _ANY_TOKENS + rules.grammar(" | ".join(bodies))

    def _reasoning(self, rules: Rules, markers: Reasoning, state: ReasoningState) -> str:
        if state is ReasoningState.CLOSED:
            return NOTHING
        through_end = rules.add(regex(ANY_TEXT + any_of(map(escaped, markers.ends))), is_lazy=True)
        rest = through_end if markers.answer else f"{through_end} {rules.pattern(_WHITESPACE)}"
        if state is ReasoningState.OPEN:
            return rest
        indent = _WHITESPACE if self.answer is AnswerRule.FORBIDDEN and not markers.answer else ""
        return f"({rules.pattern(indent + escaped(markers.start))} {rest})?"

    def _first_call(self) -> str:
        """The pattern of a call that is demanded, with anything after its name."""
        forms = self._syntax.all_forms
        names = any_of(map(escaped, self._tools))
        patterns = []
        for form in forms:
            is_usual = forms[0].is_bare or not form.is_bare
            if is_usual and form.before_early_arguments is None:
                header = form.header.replace("NAME", names) or _WHITESPACE
                start = escaped(form.start) + form.opening + form.before_name
                patterns.append(header + start + _from_name(form, list(self._tools)))
        return any_of(patterns)

    def _after_call(self, form: CallForm) -> str:
        """The pattern of all that may follow a call. A model may end its reply in place of the closing tag."""
        list_end = r"(?:\s*\])?" if r"\[" in form.opening else ""
        sequels = [list_end + r"\s*", form.closing + self._after_closing()]
        if self._parallel and form.between is not None:
            sequels.append(form.between + form.before_name + _from_name(form, list(self._tools)))
        return any_of(sequels)

    def _after_closing(self) -> str:
        if self.answer is AnswerRule.FREE:
            return ANY_TEXT
        channels = self._syntax.channels
        reasoning_end = escaped(self._syntax.reasoning.end)
        # A call may have come inside the reasoning. In a reply of several messages, this also leads to the next.
        pause = reasoning_end if channels else f"(?:{_WHITESPACE}{reasoning_end})?"
        spelling = self._syntax.spelling
        has_a_tag_each = spelling.between is not None and not spelling.opening
        if self._parallel and has_a_tag_each:
            return f"(?:{pause}(?:{self._first_call()}|{_WHITESPACE}))?"
        return "" if channels else pause + _WHITESPACE


def _from_name(form: CallForm, names: Sequence[str]) -> str:
    """The pattern of a call from its name on. Its own grammar takes over before its arguments."""
    sequels = [form.after_name] if form.without_arguments is None else [form.after_name, form.without_arguments]
    return any_of(map(escaped, names)) + any_of(sequels) + ANY_TEXT
