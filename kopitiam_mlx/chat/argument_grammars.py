"""The grammar of a tool's arguments, in a family's own notation.

llguidance can enforce a schema itself, but only as strict JSON with the keys in the schema's order. So objects, arrays
and strings have their rules made here, and it is left with numbers and with what else needs its knowledge.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .arguments import AFTER_LAST_QUOTE, BARE_KEY, CONSTANTS, NUMBER, PREFIXED_KEY
from .lark import ANY_TEXT, NOTHING, Rules, raw_regex, regex
from .notation import CallForm, Parameters
from .patterns import any_of, escaped
from .schemas import (
    CONFLICT,
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    UNENFORCEABLE,
    Resolver,
    Schema,
    SchemaError,
    choices_of,
    compiles,
    enforceable_keywords,
    json_rule,
    types_of,
)
from .string_grammars import StringRule, spellings_of, string_rule, without

_MOST_TRACKED_KEYS = 63  # A rule's parameter has a bit for each key that has been written. Further ones may repeat.
_MOST_COUNTED_ITEMS = 1000
# Counting characters while watching for a string's end takes llguidance past its limits, at a few times these.
_MOST_COUNTED_UNESCAPED = 2000
_MOST_COUNTED_IN_LOOSE_QUOTES = 32
_CHOICES_IN_A_PART = 4  # An enum's choices are cheaper than other parts of a schema.
_COUNTED_KEYS = ("patternProperties", "minProperties", "maxProperties")
_INDENT = r"[ \n]{0,4}"


class _MemberRules(NamedTuple):
    """The rules of one key, and of its value together with what follows that."""

    key: str
    value_before_another: str
    last_value: str


class ArgumentGrammar:
    """Adds the rules for one tool's arguments to a grammar.

    It enforces what it can of the schema. If that `is_strict`, anything else raises `SchemaError`.
    """

    def __init__(self, rules: Rules, form: CallForm, schema: Schema, is_strict: bool) -> None:
        self._rules = rules
        self._form = form
        self._literals = form.literals
        self._quotes = ['"', "'"] if form.literals.has_python else ['"']
        self._is_strict = is_strict
        self._resolver = Resolver(schema)
        self._values: dict[str, str] = {}  # the rule for each schema, by its JSON
        objects = [flat for flat in self._alternatives(schema or {"properties": {}}) if "object" in types_of(flat)]
        # A tool takes only the arguments that it lists, unless it says otherwise.
        self._objects = [{"additionalProperties": "properties" not in flat} | flat for flat in objects or [{}]]

    @property
    def may_be_empty(self) -> bool:
        """Whether the tool can be called with no arguments."""
        return any(not flat.get("required") and not flat.get("minProperties") for flat in self._objects)

    def rule(self) -> str:
        """The rule for all the arguments."""
        parameters = self._form.parameters
        if parameters:
            return self._one_of([self._parameters(flat, parameters) for flat in self._objects])
        whitespace = self._rules.pattern(r"\s*")
        return f"{whitespace} {self._one_of([self._object(flat) for flat in self._objects])}"

    def _cannot_enforce(self, keyword: str) -> None:
        if self._is_strict:
            raise SchemaError(f"a grammar can't enforce its {keyword!r}")

    def _alternatives(self, schema: Any) -> list[Schema]:
        flats = self._resolver.alternatives(schema)
        for flat in flats:
            for keyword in sorted(flat.keys() & {*UNENFORCEABLE, CONFLICT}):
                self._cannot_enforce(keyword)
        if not flats:
            self._cannot_enforce("contradictory keywords")
        return flats or [{}]

    def _one_of(self, bodies: Sequence[str]) -> str:
        return self._rules.add(" | ".join(bodies))

    # Values.

    def _value(self, schema: Any) -> str:
        """The rule's name is given out before its body is made, since a schema may refer to itself."""
        key = json.dumps(schema)
        if key not in self._values:
            self._values[key] = name = self._rules.new_name()
            bodies = [self._typed(flat, kind) for flat in self._alternatives(schema) for kind in types_of(flat)]
            self._rules.define(name, " | ".join(bodies))
        return self._values[key]

    def _typed(self, flat: Schema, kind: str) -> str:
        if "enum" in flat:
            return self._choice(flat, kind)
        match kind:
            case "string":
                return self._string(flat)
            case "array":
                return self._array(flat)
            case "object":
                return self._object(flat)
            case "boolean":
                return self._constants([True, False])
            case "null":
                return self._constants([None])
        if flat.keys() & NUMBER_KEYWORDS:
            return self._left_to_llguidance(flat, kind, NUMBER_KEYWORDS)
        return self._rules.pattern(NUMBER if kind == "number" else "-?(?:0|[1-9][0-9]*)")

    def _left_to_llguidance(self, flat: Schema, kind: str, keywords: tuple[str, ...]) -> str:
        kept = enforceable_keywords(kind, flat, keywords)
        for keyword in sorted((flat.keys() & keywords) - kept.keys()):
            self._cannot_enforce(keyword)
        return self._rules.add(json_rule({"type": kind, **kept}))

    def _choice(self, flat: Schema, kind: str) -> str:
        choices = [choice for choice in choices_of(flat) if types_of({"enum": [choice]}) == [kind]]
        self._resolver.spend(len(choices) // _CHOICES_IN_A_PART)
        if kind in ("array", "object"):
            return self._one_of([self._value(_schema_of(choice)) for choice in choices])
        return self._constants(choices)

    def _constants(self, values: Sequence[Any]) -> str:
        spellings = []
        for value in values:
            if isinstance(value, str):
                spellings += spellings_of(value, *self._literals)
            elif self._literals.has_python and json.dumps(value) in CONSTANTS:
                spellings += [json.dumps(value), repr(value)]
            else:
                spellings.append(json.dumps(value))
        return self._rules.terminal(raw_regex(any_of(map(escaped, spellings))))

    def _string_rule(self, flat: Schema) -> StringRule:
        rule = string_rule(flat)
        if "enum" in flat:
            self._resolver.spend(len(flat["enum"]) // _CHOICES_IN_A_PART)
        elif "pattern" in flat and rule.expression is None:
            self._cannot_enforce("pattern")
        return rule

    def _countable(self, rule: StringRule, most: int = _MOST_COUNTED_UNESCAPED) -> StringRule:
        """The rule without any bound on its length that is over `most`."""
        if rule.shortest > most:
            self._cannot_enforce("minLength")
            rule = rule._replace(shortest=most)
        if rule.longest is not None and rule.longest > most:
            self._cannot_enforce("maxLength")
            rule = rule._replace(longest=None)
        return rule

    def _keyword_string(self, rule: StringRule, quote: str) -> list[str]:
        """A strict tool's string keeps its bounds, and so has to escape its quotes."""
        if rule == StringRule():
            return [rule.loosely_quoted(quote), rule.triple_quoted(quote)]
        if self._is_strict:
            return [rule.quoted(quote, has_python=True)]
        return [self._countable(rule, _MOST_COUNTED_IN_LOOSE_QUOTES).loosely_quoted(quote)]

    def _string(self, flat: Schema, is_keyword_argument: bool = False) -> str:
        has_python, raw_quote = self._literals
        rule = self._string_rule(flat)
        has_format = "format" in flat and enforceable_keywords("string", flat, ("format",))
        if "format" in flat and not has_format:
            self._cannot_enforce("format")
        terminals = [self._countable(rule).between(raw_quote)] if raw_quote else []
        bodies = []
        if rule.expression or has_format:
            bodies.append(self._left_to_llguidance(flat, "string", STRING_KEYWORDS))
            if has_python and (rule.expression or not self._is_strict):
                terminals.append(self._countable(rule).single_quoted())
        else:
            for quote in self._quotes:
                terminals += (
                    self._keyword_string(rule, quote) if is_keyword_argument else [rule.quoted(quote, has_python)]
                )
        return self._one_of([*bodies, *map(self._rules.terminal, terminals)])

    def _array(self, flat: Schema) -> str:
        pattern = self._rules.pattern
        leading = flat.get("prefixItems", [])
        items = flat.get("items", True)
        fewest = flat.get("minItems", 0)
        most = len(leading) if items is False else None
        if "maxItems" in flat:
            most = flat["maxItems"] if most is None else min(most, flat["maxItems"])
        if fewest > _MOST_COUNTED_ITEMS or (most is not None and most < fewest):
            self._cannot_enforce("minItems")
            fewest = 0
        empty = pattern(r"\[\s*") + " " + pattern(r"\s*\]")
        if most == 0:
            return self._rules.add(empty)

        comma = pattern(r"\s*,\s*")
        leading = leading[:most] or [items]
        rest = NOTHING
        if most is None or most > len(leading):
            most_further = "" if most is None else most - len(leading)
            rest = f"({comma} {self._value(items)}){{{max(fewest - len(leading), 0)},{most_further}}}"
        for position in range(len(leading) - 1, 0, -1):
            optional = "?" if position >= fewest else ""
            rest = self._rules.add(f"({comma} {self._value(leading[position])} {rest}){optional}")
        filled = " ".join([pattern(r"\[\s*"), self._value(leading[0]), rest, pattern(r"\s*\]")])
        return self._one_of([filled] if fewest else [filled, empty])

    # Keys and their values, in any order.

    def _object(self, flat: Schema) -> str:
        if any(keyword in flat for keyword in _COUNTED_KEYS) or len(flat.get("required", ())) > _MOST_TRACKED_KEYS:
            as_json = json_rule(self._resolver.pruned(flat | {"type": "object"}))
            if self._is_strict and compiles(as_json):
                return self._rules.add(as_json)
        pattern = self._rules.pattern
        colon = regex(r"\s*:\s*")

        def key(name: str) -> str:
            spellings = spellings_of(name, *self._literals)
            if self._literals.raw_quote and re.fullmatch(PREFIXED_KEY, name):
                spellings.append(name)
            return f"{raw_regex(any_of(map(escaped, spellings)))} {colon}"

        def member(key_expression: str, schema: Any) -> _MemberRules:
            value = self._value(schema)
            before_another = pattern(r"\s*,\s*")
            last = pattern(r"\s*\}")
            return _MemberRules(self._rules.terminal(key_expression), f"{value} {before_another}", f"{value} {last}")

        any_keys = [StringRule().quoted(quote, has_python=False) for quote in self._quotes]
        if self._literals.raw_quote:
            any_keys += [regex(BARE_KEY), StringRule().between(self._literals.raw_quote)]
        any_key = f"({' | '.join(any_keys)}) {colon}"
        return self._members(
            flat, key, any_key, member, opening=r"\{\s*", empty=pattern(r"\{\s*") + " " + pattern(r"\s*\}")
        )

    def _parameters(self, flat: Schema, parameters: Parameters) -> str:
        after_key = regex(parameters.after_key)

        def key(name: str) -> str:
            return f"{raw_regex(escaped(name))} {after_key}" if re.fullmatch(parameters.key, name) else ""

        def member(key_expression: str, schema: Any) -> _MemberRules:
            flats = self._alternatives(schema)
            return _MemberRules(
                self._rules.terminal(key_expression),
                self._parameter_value(flats, parameters, parameters.separator + parameters.before_key),
                self._parameter_value(flats, parameters, parameters.end),
            )

        any_key = f"{regex(parameters.key)} {after_key}"
        empty = self._rules.pattern(parameters.end)
        return self._members(flat, key, any_key, member, opening=parameters.before_key, empty=empty)

    def _parameter_value(self, flats: list[Schema], parameters: Parameters, sequel: str) -> str:
        """A value and what follows it. They are one terminal where only what follows can show that a string ended."""
        strings = [flat for flat in flats if "string" in types_of(flat)]
        others = [other for other in map(_without_strings, flats) if other["type"]]
        values = [self._value({"anyOf": others})] if others else []
        if not parameters.after_value:
            bodies = [f"{value} {self._rules.pattern(sequel)}" for value in values]
            after_quote = self._rules.terminal(f"{regex(sequel)} & {regex(f'[{AFTER_LAST_QUOTE}]{ANY_TEXT}')}")
            for flat in strings:
                string = (
                    self._choice(flat, "string") if "enum" in flat else self._string(flat, is_keyword_argument=True)
                )
                bodies.append(f"{string} {after_quote}")
            return self._one_of(bodies)

        rules = [self._countable(self._string_rule(flat)) for flat in strings]
        bodies = [self._unquoted_string(rule, parameters, sequel) for rule in rules]
        if values and StringRule() not in rules:  # A string that may be anything covers the other types too.
            closing = self._rules.pattern(r"\s*" + parameters.after_value + sequel)
            bodies.append(f"{self._rules.pattern(_INDENT)} {values[0]} {closing}")
        return self._one_of(bodies)

    def _unquoted_string(self, rule: StringRule, parameters: Parameters, sequel: str) -> str:
        closer = regex(parameters.after_value)
        text = f"({rule.unescaped()} {closer}) & {without(any_of([parameters.string_end, parameters.sure_end]))}"
        if rule.shortest:  # A line break before the closing tag is no part of the string.
            text += f" & ~({StringRule(0, rule.shortest - 1).unescaped()} {closer})"
        return self._rules.terminal(f"({text}) {regex(sequel)}")

    def _members(
        self,
        flat: Schema,
        key: Callable[[str], str],
        any_key: str,
        member: Callable[[str, Any], _MemberRules],
        *,
        opening: str,
        empty: str,
    ) -> str:
        """The rule for an object's keys and values. `key` gives a name's expression, or none if it can't be written."""
        for keyword in _COUNTED_KEYS:
            if keyword in flat:
                self._cannot_enforce(keyword)
        additional = True if "patternProperties" in flat else flat.get("additionalProperties", True)
        properties = flat.get("properties", {})
        required = dict.fromkeys(flat.get("required", ()))
        self._resolver.spend(len(properties) + len(required))
        keys = {name: key(name) for name in required | properties if key(name)}
        schemas = {name: properties.get(name, additional or True) for name in keys}
        members = [member(keys[name], schema) for name, schema in schemas.items() if schema is not False]
        required_count = min(sum(schemas.get(name, False) is not False for name in required), _MOST_TRACKED_KEYS)
        if required_count < len(required):
            self._cannot_enforce("required")

        tracked = members[:_MOST_TRACKED_KEYS]
        repeatable = members[_MOST_TRACKED_KEYS:]
        if additional is not False:
            other_key = f"({any_key}) & ~({' | '.join(keys.values())})" if keys else any_key
            repeatable.append(member(other_key, additional))
        bodies = [] if required_count else [empty]
        if tracked or repeatable:
            bodies.append(f"{self._rules.pattern(opening)} {self._any_order(tracked, repeatable, required_count)}")
        return self._one_of(bodies)

    def _any_order(self, tracked: list[_MemberRules], repeatable: list[_MemberRules], required_count: int) -> str:
        """Each tracked member comes at most once, and the first `required_count` of them must come."""
        if not tracked:
            (member,) = repeatable
            return f"({member.key} {member.value_before_another})* {member.key} {member.last_value}"
        name = self._rules.new_name()
        if_any_is_left = "" if repeatable else f" %if not(is_ones([0:{len(tracked)}]))"
        if_none_is_missing = f" %if is_ones([0:{required_count}])" if required_count else ""
        bodies = []
        for bit, member in enumerate([*tracked, *repeatable]):
            rest = self._rules.new_name()
            self._rules.define(
                f"{rest}::_",
                f"{member.value_before_another} {name}::_{if_any_is_left} | {member.last_value}{if_none_is_missing}",
            )
            written = f"set_bit({bit}) %if bit_clear({bit})" if bit < len(tracked) else "_"
            bodies.append(f"{member.key} {rest}::{written}")
        self._rules.define(f"{name}::_", " | ".join(bodies))
        return f"{name}::0x0"


def _without_strings(flat: Schema) -> Schema:
    return flat | {"type": [kind for kind in types_of(flat) if kind != "string"]}


def _schema_of(value: list[Any] | dict[str, Any]) -> Schema:
    """The schema of exactly this array or object."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": own} for key, own in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
