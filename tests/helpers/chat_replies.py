"""The same two calls, as each family writes them."""

import json
from typing import NamedTuple

import llguidance

from kopitiam_mlx.chat.grammars import ReplyGrammar
from kopitiam_mlx.chat.messages import Signature
from kopitiam_mlx.chat.opening import ReasoningState
from kopitiam_mlx.chat.parsing import AnswerRule, Parser
from kopitiam_mlx.chat.syntaxes import HERMES, SYNTAXES

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "zip": {"type": "string", "enum": ["018", "42"]},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "more": {"$ref": "#/$defs/flags"},
    },
    "required": ["city"],
    "$defs": {"flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
SCHEMAS = {"get-weather": SCHEMA, "now": {}}
FIRST = {"city": 'Zürich "1"', "zip": "42", "days": 3, "more": [True]}
BOTH = [("get-weather", FIRST), ("now", {})]
ALL_SYNTAXES = {"hermes": HERMES, **SYNTAXES}

_ARGUMENTS = json.dumps(FIRST)
_ONE, _TWO = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in BOTH)
_PLAIN = {"city": 'Zürich "1"', "zip": "42", "days": "3", "more": "[true]"}
_PYTHON = """[get-weather(city='Zürich "1"', zip="42", days=3, more=[True]), now()]"""


def _each(form):
    """The first call's parameters, each written in this form."""
    return "".join(form.format(key, value) for key, value in _PLAIN.items())


def _deepseek(text):
    """The text with each `<word>` spelled as DeepSeek's marker."""
    for word in ("calls begin", "calls end", "call begin", "call end", "sep"):
        text = text.replace(f"<{word}>", f"<\uff5ctool {word}\uff5c>".replace(" ", "\u2581"))
    return text


def _k2(arguments):
    """Both calls in K2 Horizon's tags, with this text for the first one's arguments."""
    calls = (f"\n<ifm|tool_call>{call}</ifm|tool_call>" for call in (f"get-weather\n{arguments}", "now\n"))
    return f"<ifm|tool_calls>{''.join(calls)}\n</ifm|tool_calls>"


_K2_KEY = "<ifm|arg_key>{}</ifm|arg_key>\n"
_K2_VALUE = "<ifm|arg_value>{}</ifm|arg_value>\n"
_XML = "<function=get-weather>\n" + _each("<parameter={}>\n{}\n</parameter>\n") + "</function>\n</tool_call>\n"
_XML += "<tool_call>\n<function=now>\n</function>\n</tool_call>"
WRITTEN = [
    ("hermes", f"<tool_call>\n{_ONE}\n</tool_call>\n<tool_call>\n{_TWO}\n</tool_call>"),
    ("hermes", f"<tool_call>[{_ONE}, {_TWO}]"),
    ("hermes", f"<tool_call>{json.dumps({'name': 'get-weather', 'arguments': _ARGUMENTS})}\n{_TWO}</tool_call>"),
    ("qwen3-coder", f"<tool_call>\n{_XML}"),
    ("qwen3-coder", _XML),
    (
        "glm",
        "<tool_call>get-weather\n"
        + _each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call><tool_call>now</tool_call>",
    ),
    ("k2-horizon", _k2(_each(f"{_K2_KEY}{_K2_VALUE}"))),
    ("k2-horizon", _k2(_each(f"{_K2_KEY}<ifm|arg_type>any</ifm|arg_type>\n{_K2_VALUE}"))),
    (
        "k2-horizon",
        f"<ifm|tool_calls>\n<ifm|tool_call>{_ONE}</ifm|tool_call>\n<ifm|tool_call>{_TWO}</ifm|tool_call>\n"
        "</ifm|tool_calls>",
    ),
    (
        "gemma4",
        '<|tool_call>call:get-weather{city:<|"|>Zürich "1"<|"|>,zip:<|"|>42<|"|>,days:3,more:[true]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    ("mistral", f"[TOOL_CALLS]get-weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{{}}"),
    ("mistral-nemo", f"[TOOL_CALLS] [{_ONE}, {_TWO}]"),
    ("nemotron", f"<TOOLCALL>[{_ONE}, {_TWO}]</TOOLCALL>\n"),
    ("lfm", f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>"),
    ("granite3", f"<|tool_call|>[{_ONE}, {_TWO}]"),
    ("llama", f"{_ONE.replace('arguments', 'parameters')}; {_TWO}"),
    ("llama", _PYTHON),
    ("llama", f"<function=get-weather>{_ARGUMENTS}</function><function=now>{{}}</function>"),
    (
        "deepseek",
        _deepseek(f"<calls begin><call begin>get-weather<sep>{_ARGUMENTS}<call end><call begin>now<sep>{{}}<call end>"),
    ),
    (
        "deepseek-r1",
        _deepseek(
            f"<calls begin><call begin>function<sep>get-weather\n```json\n{_ARGUMENTS}\n```<call end>\n"
            "<call begin>function<sep>now\n```json\n{}\n```<call end><calls end>"
        ),
    ),
    (
        "kimi",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get-weather:0<|tool_call_argument_begin|>{_ARGUMENTS}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    (
        "gpt-oss",
        f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{_ARGUMENTS}<|end|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    ),
    (
        "muse",
        ' to=get-weather<|message|><atem:function_calls>\n<atem:invoke name="get-weather">\n'
        + _each('<atem:parameter name="{}">{}</atem:parameter>\n')
        + "</atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant to=now<|message|><atem:function_calls>\n"
        '<atem:invoke name="now">\n</atem:invoke>\n</atem:function_calls>',
    ),
]


class ParsedReply(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of names and decoded arguments


def parsed(syntax, text, size=1, schemas=SCHEMAS, is_whole=True, **options):
    """Parse a reply that arrives `size` characters at a time. `syntax` is a syntax, or the name of one."""
    if isinstance(syntax, str):
        syntax = ALL_SYNTAXES[syntax]
    parser = Parser(syntax, schemas, **options)
    results = [parser.feed(text[start : start + size]) for start in range(0, len(text), size)]
    results.append(parser.finish("", is_whole))
    reasonings, texts, call_lists = zip(*results, strict=True)
    calls = [(call.name, json.loads(call.arguments)) for call_list in call_lists for call in call_list]
    return ParsedReply("".join(reasonings), "".join(texts), calls)


class _Bytes:
    """A vocabulary with a token for each byte, and an ending."""

    bos_token_id = None
    eos_token_id = 256
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


_BYTE_TOKENIZER = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))


def _matcher(grammar):
    matcher = llguidance.LLMatcher(_BYTE_TOKENIZER, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def is_allowed(syntax, text, schemas=SCHEMAS, answer=AnswerRule.FREE):
    """Whether the grammars let a model write this reply and end it. A call in it must open."""
    if isinstance(syntax, str):
        syntax = ALL_SYNTAXES[syntax]
    grammar = ReplyGrammar(syntax, [Signature(name, None, own) for name, own in schemas.items()], True, answer)
    parser = Parser(syntax, schemas, answer=answer)
    matcher = None
    if answer is AnswerRule.FORBIDDEN:
        matcher = _matcher(grammar.of_reply(syntax.reasoning, ReasoningState.UNDECIDED))
    call = None
    for character in text:
        if matcher and not matcher.consume_tokens(list(character.encode())):
            return False
        parser.feed(character)
        if parser.open_call != call:
            call = parser.open_call
            if call and call.names:
                matcher = _matcher(grammar.of_call(call))
                matcher.consume_tokens(list(parser.text_from_name.encode()))
    assert matcher, "no call opened"
    return matcher.is_accepting()
