"""The grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from .arguments import types_of
from .messages import Signature
from .syntaxes import Reasoning, Spelling

ANSWER = "answer"  # the name of the grammar that an answer follows
_ANY = r"/(?s:.)*/"
_SPACE = r"/[ \n]{1,4}/?"


def guided(schema: dict[str, Any], lenient: bool = False) -> dict[str, Any]:
    """Space between tokens is bounded, or a model could write nothing else."""
    options = {"whitespace_pattern": r"[ ]|\n[ \t]{0,24}", "coerce_one_of": True, "lenient": lenient}
    return schema | {"x-guidance": options}


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


class ReplyGrammar:
    def __init__(self, spelling: Spelling, tools: Sequence[Signature], parallel: bool) -> None:
        self._spelling, self._tools, self._parallel = spelling, tools, parallel
        self._rules: list[str] = []

    def exact(self, reasoning: Reasoning, thinks: bool | None, has_answer: bool) -> str:
        """Reasoning, and then the answer or calls. `thinks` is True if the reasoning is open, and None if it may be."""
        ends = [f"{_text(reasoning.answer)} @{ANSWER}"] * has_answer
        ends += [self._calls(self._spelling.opening + self._spelling.call)] if self._tools else []
        thought = ""
        if thinks is not False:
            thought = f"{self._rule(f'{_ANY} {_text(reasoning.end)}', '[lazy]')} {'' if reasoning.answer else _SPACE}"
            thought = thought if thinks else f"({_text(reasoning.start)} {thought})?"
        return self._whole(f"{thought} ({' | '.join(ends)})")

    def free(self) -> str:
        """Any text, but a call that starts is a right one."""
        spelling = self._spelling
        opened = self._rule(f"{_ANY} {_text(spelling.trigger)}", "[lazy]")
        calls = self._calls((spelling.opening + spelling.call).partition(spelling.trigger)[2])
        return self._whole(f"{self._rule(_ANY)} | {opened} {calls}")

    def _whole(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {body}")
        return name

    def _calls(self, first: str) -> str:
        spelling, arguments = self._spelling, [self._rule(self._arguments(tool)) for tool in self._tools]

        def any_tool(form: str) -> str:
            before, after = form.split("ARGUMENTS")
            heads = (_text(before.replace("NAME", tool.name)) for tool in self._tools)
            return f"({' | '.join(map(' '.join, zip(heads, arguments, strict=True)))}) {_text(after)}"

        more = (
            f"({any_tool(spelling.between + spelling.call)})*"
            if self._parallel and spelling.between is not None
            else ""
        )
        return self._rule(f"{any_tool(first)} {more} {_text(spelling.closing)}")

    def _arguments(self, tool: Signature) -> str:
        schema = {"type": "object"} | (tool.parameters or {"properties": {}})
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        if self._spelling.parameter is None:
            return _json(schema)
        properties, required = schema.get("properties"), schema.get("required")
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        rules = {
            key: self._rule(self._parameter(key, shared | (own if isinstance(own, dict) else {})))
            for key, own in (properties.items() if isinstance(properties, dict) else ())
        }
        # From the last parameter back: `first` is for when none has been written yet, and `later` otherwise.
        first = later = '""'
        for key, rule in reversed(rules.items()):
            is_needed = isinstance(required, list) and key in required
            first = self._rule(f"{rule} {later}" + ("" if is_needed else f" | {first}"))
            later = self._rule(f"({_text(self._spelling.separator)} {rule}){'' if is_needed else '?'} {later}")
        return first

    def _parameter(self, key: str, schema: dict[str, Any]) -> str:
        before, after = (self._spelling.parameter or "").split("VALUE")
        before, quote = before.replace("KEY", key), self._spelling.quote
        if quote is None or types_of(schema) != ["string"]:
            return f"{_text(before)} {self._rule(_json(schema))} {_text(after)}"
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list):
            return " | ".join(_text(f"{before}{quote}{choice}{quote}{after}") for choice in choices)
        return f"{_text(before + quote)} {self._rule(f'{_string(schema)} {_text(quote + after)}', '[lazy]')}"


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(guided(schema, lenient=True))}"


def _string(schema: dict[str, Any]) -> str:
    least, most = (re.sub(r"\D", "", str(schema.get(key, ""))) for key in ("minLength", "maxLength"))
    return f"/(?s:.){{{least or 0},{most}}}/"
