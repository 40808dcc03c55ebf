"""Reading the text of a tool call. Each reader returns names and arguments, or raises ValueError."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Calls = list[tuple[str, Any]]
Schemas = Mapping[str, dict[str, Any]]  # each tool's parameters, by its name
Reader = Callable[[str, Schemas], Calls]

_GAP = re.compile(r"[\s;,]*")
_GEMMA_WORD = re.compile(r'<\|"\|>(.*?)<\|"\|>|"(?:\\.|[^"\\])*"|([^\s{}\[\],:"]+)(\s*:)?', re.DOTALL)
_JSON_TYPES: dict[str, Any] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "array": list,
    "object": dict,
}
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def json_calls(text: str, schemas: Schemas) -> Calls:
    """Objects with a name and arguments, one after another or in a list."""
    calls: Calls = []
    text = text.strip().removeprefix("```json").removesuffix("```")
    while text := text[_GAP.match(text).end() :]:  # type: ignore[union-attr]
        value, end = json.JSONDecoder().raw_decode(text)
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                raise ValueError("not a call")
            arguments = call.get("arguments", call.get("parameters", {}))
            calls.append((call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
        text = text[end:]
    return calls


def python_calls(text: str, schemas: Schemas) -> Calls:
    """`[name(key=value), ...]`"""
    try:
        body = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError("not Python") from error
    calls: Calls = []
    for whole in body.elts if isinstance(body, ast.List) else [body]:
        call = whole.right if isinstance(whole, ast.BinOp) else whole  # Python reads a hyphen in a name as a minus.
        if not isinstance(call, ast.Call) or call.args or not all(word.arg for word in call.keywords):
            raise ValueError("not a call by keywords")
        name = ast.unparse(whole).partition("(")[0].replace(" - ", "-")
        calls.append((name, {word.arg: _literal(word.value) for word in call.keywords}))
    return calls


def _literal(node: ast.expr) -> Any:
    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.AST:
            return ast.Constant(_JSON_CONSTANTS[name.id]) if name.id in _JSON_CONSTANTS else name

    return ast.literal_eval(Constants().visit(node))


def gemma_object(text: str) -> Any:
    """JSON, but with bare keys, and strings between `<|"|>` with nothing escaped."""

    def as_json(word: re.Match[str]) -> str:
        if word[1] is not None:
            return json.dumps(word[1])
        return f"{json.dumps(word[2])}:" if word[3] else "null" if word[2] == "None" else word[0]

    return json.loads(_GEMMA_WORD.sub(as_json, text))


def named(pattern: str, read: Callable[[str], Any] = json.loads) -> Reader:
    """Calls that each match a pattern, whose groups are the name and an object of arguments."""
    return lambda text, schemas: [(name, read(arguments)) for name, arguments in _all(pattern, text)]


def tagged(call_pattern: str, parameter_pattern: str) -> Reader:
    """The same, but each argument has its own tags. Only its schema tells a string from other values."""

    def read(text: str, schemas: Schemas) -> Calls:
        return [
            (name, {key: _typed(value, schemas.get(name, {}), key) for key, value in _all(parameter_pattern, body)})
            for name, body in _all(call_pattern, text)
        ]

    return read


def either(first: Reader, second: Reader) -> Reader:
    def read(text: str, schemas: Schemas) -> Calls:
        try:
            return first(text, schemas)
        except ValueError:
            return second(text, schemas)

    return read


def _all(pattern: str, text: str) -> Iterator[tuple[Any, ...]]:
    """Matches that fill the text, but for space between them."""
    compiled, at, end = re.compile(rf"\s*(?:{pattern})", re.DOTALL), 0, len(text.rstrip())
    while at < end:
        if not (match := compiled.match(text, at)):
            raise ValueError("not this syntax")
        yield match.groups()
        at = match.end()


def types_of(schema: Any) -> list[str]:
    """The JSON types that a schema names, if any."""
    if not isinstance(schema, dict):
        return []
    own, branches = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    names = [name for name in (own if isinstance(own, list) else [own]) if isinstance(name, str)]
    if not names and isinstance(listed := schema.get("enum"), list) and all(isinstance(v, str) for v in listed):
        return ["string"]
    return names + [name for branch in (branches if isinstance(branches, list) else []) for name in types_of(branch)]


def _typed(text: str, parameters: dict[str, Any], key: str) -> Any:
    properties = parameters.get("properties")
    types = types_of(properties.get(key) if isinstance(properties, dict) else None)
    if types == ["string"]:
        return text
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
    fits = isinstance(value, str) or any(isinstance(value, _JSON_TYPES.get(name, ())) for name in types)
    return value if fits or "string" not in types else text
