"""How each family writes its reasoning and its tool calls. A new syntax is one entry here."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .arguments import Reader, either, gemma_object, json_calls, named, python_calls, tagged


class Form(NamedTuple):
    """One way in which calls appear in a reply."""

    start: str
    end: str  # empty if they run to the reply's end
    read: Reader  # of what lies between
    is_bare: bool = False  # Then `start` is a part of the call, which counts only as the whole answer.


class Spelling(NamedTuple):
    """The one way in which a grammar has calls written. `NAME`, `ARGUMENTS`, `KEY` and `VALUE` are filled in."""

    call: str
    trigger: str  # Once this has been written, a call must follow.
    opening: str = ""
    between: str | None = ""  # None if a reply has room for only one call
    closing: str = ""
    parameter: str | None = None  # None if the arguments are one JSON object
    separator: str = ""
    quote: str | None = ""  # around a string parameter, which is written as it is; None if it is JSON

    def written(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        def value(item: Any) -> str:
            is_raw = isinstance(item, str) and self.quote is not None
            return f"{self.quote}{item}{self.quote}" if is_raw else json.dumps(item, ensure_ascii=False)

        def listed(arguments: Mapping[str, Any]) -> str:
            if self.parameter is None:
                return value(arguments)
            before, after = self.parameter.split("VALUE")
            return self.separator.join(
                before.replace("KEY", key) + value(item) + after for key, item in arguments.items()
            )

        before, after = self.call.split("ARGUMENTS")
        texts = (before.replace("NAME", name) + listed(arguments) + after for name, arguments in calls)
        return self.opening + ("\n" if self.between is None else self.between).join(texts) + self.closing


class Reasoning(NamedTuple):
    start: str
    end: str
    answer: str = ""  # what comes before the answer's text


class Syntax(NamedTuple):
    signs: tuple[str, ...]  # A template that has all of these uses this syntax.
    forms: tuple[Form, ...]
    spelling: Spelling
    reasoning: Reasoning = Reasoning("<think>", "</think>")
    message_end: str = ""  # if a reply is several messages, each with a header that names its channel
    markers: str = ""  # any other text that control tokens may spell

    @property
    def all_markers(self) -> str:
        texts = (*self.reasoning, *(end for form in self.forms for end in form[:2]), *self.spelling, self.markers)
        return " ".join(filter(None, (*texts, self.message_end)))


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name.replace(' ', chr(0x2581))}\uff5c>"


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_NAME = r"([\w.\-]+)"
_function_tags = tagged(
    r"<function=([^>\n]+)>(.*?)</function>(?=\s*(?:<function=|\Z))",
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
)
_TOOL_CALL = Form("<tool_call>", "</tool_call>", either(json_calls, _function_tags))
_BARE_JSON = Form("{", "", json_calls, is_bare=True)
_BARE_LIST = Form("[", "", either(json_calls, python_calls), is_bare=True)
_CALLS, _END_CALLS, _CALL, _END_CALL, _SEP = map(
    _deepseek, ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DEEPSEEK = Form(
    _CALLS,
    _END_CALLS,
    either(
        named(rf"{_CALL}function{_SEP}{_NAME}\s*```(?:json)?(.*?)```\s*{_END_CALL}"),
        named(rf"{_CALL}{_NAME}{_SEP}(.*?){_END_CALL}"),
    ),
)
_MISTRAL = Form(
    "[TOOL_CALLS]",
    "",
    either(json_calls, named(_NAME + r"(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(.*?)(?:\[TOOL_CALLS\]|\Z)")),
)
_MISTRAL_THINKS = Reasoning("[THINK]", "[/THINK]")
_LFM = Form("<|tool_call_start|>", "<|tool_call_end|>", either(python_calls, json_calls))
_PYTHON = Spelling("NAME(ARGUMENTS)", _LFM.start, f"{_LFM.start}[", ", ", f"]{_LFM.end}", "KEY=VALUE", ", ", None)
_NEXT_MESSAGE = "<|start|>assistant"

HERMES = Syntax(
    (), (_TOOL_CALL, _BARE_JSON), Spelling(f"<tool_call>\n{_JSON_CALL}\n</tool_call>", "<tool_call>", "", "\n")
)
SYNTAXES = {
    "gpt-oss": Syntax(
        ("<|channel|>", "<|message|>"),
        (),
        Spelling(
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS", "to=functions.", "", None
        ),
        Reasoning("<|channel|>analysis<|message|>", f"<|end|>{_NEXT_MESSAGE}", "<|channel|>final<|message|>"),
        "<|end|>",
    ),
    "muse": Syntax(
        ("<atem:function_calls>",),
        (
            Form(
                "<atem:function_calls>",
                "</atem:function_calls>",
                tagged(
                    r'<atem:invoke name="([^"]+)">(.*?)</atem:invoke>',
                    r'<atem:parameter name="([^"]+)">(.*?)</atem:parameter>',
                ),
            ),
        ),
        Spelling(
            ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\nARGUMENTS</atem:invoke>\n'
            "</atem:function_calls>",
            "<atem:function_calls>",
            between=f"<|eom|>{_NEXT_MESSAGE}",
            parameter='<atem:parameter name="KEY">VALUE</atem:parameter>\n',
        ),
        Reasoning(" to=self<|message|>", f"<|eom|>{_NEXT_MESSAGE}", " to=user<|message|>"),
        "<|eom|>",
    ),
    "gemma4": Syntax(
        ("<|tool_call>",),
        (Form("<|tool_call>", "<tool_call|>", named(r"call:([^{\s]+)(.*)", gemma_object)),),
        Spelling(
            "<|tool_call>call:NAME{ARGUMENTS}<tool_call|>",
            "<|tool_call>",
            parameter="KEY:VALUE",
            separator=",",
            quote='<|"|>',
        ),
        Reasoning("<|channel>thought", "<channel|>"),
    ),
    "glm": Syntax(
        ("<arg_key>",),
        (
            _TOOL_CALL._replace(
                read=tagged(_NAME + "(.*)", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
            ),
        ),
        Spelling(
            "<tool_call>NAMEARGUMENTS</tool_call>",
            "<tool_call>",
            parameter="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
        ),
    ),
    "qwen3-coder": Syntax(
        ("<tool_call>", "<parameter="),
        # Qwen3-Coder often leaves out the first tag.
        (
            _TOOL_CALL,
            Form("<function=", "</tool_call>", lambda text, tools: _function_tags(f"<function={text}", tools)),
        ),
        Spelling(
            "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
            "<tool_call>",
            between="\n",
            parameter="<parameter=KEY>\nVALUE\n</parameter>\n",
        ),
    ),
    "deepseek-r1": Syntax(
        (_CALL, "```json"),
        (_DEEPSEEK,),
        Spelling(f"{_CALL}function{_SEP}NAME\n```json\nARGUMENTS\n```{_END_CALL}", _CALLS, _CALLS, "\n", _END_CALLS),
    ),
    "deepseek": Syntax(
        (_CALL,), (_DEEPSEEK,), Spelling(f"{_CALL}NAME{_SEP}ARGUMENTS{_END_CALL}", _CALLS, _CALLS, "", _END_CALLS)
    ),
    "kimi": Syntax(
        ("<|tool_calls_section_begin|>",),
        (
            Form(
                "<|tool_calls_section_begin|>",
                "<|tool_calls_section_end|>",
                named(
                    rf"<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}(?::\d+)?\s*"
                    r"<\|tool_call_argument_begin\|>(.*?)<\|tool_call_end\|>"
                ),
            ),
        ),
        Spelling(
            "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
            trigger="<|tool_calls_section_begin|>",
            opening="<|tool_calls_section_begin|>",
            closing="<|tool_calls_section_end|>",
        ),
    ),
    "mistral": Syntax(
        ("[TOOL_CALLS]", "[ARGS]"),
        (_MISTRAL,),
        Spelling("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]"),
        _MISTRAL_THINKS,
        markers="[CALL_ID]",
    ),
    "mistral-nemo": Syntax(
        ("[TOOL_CALLS]",),
        (_MISTRAL,),
        Spelling(_JSON_CALL, "[TOOL_CALLS]", "[TOOL_CALLS][", ", ", "]"),
        _MISTRAL_THINKS,
    ),
    "nemotron": Syntax(
        ("<TOOLCALL>",),
        (Form("<TOOLCALL>", "</TOOLCALL>", json_calls),),
        Spelling(_JSON_CALL, "<TOOLCALL>", "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    ),
    "lfm": Syntax(("List of tools: ",), (_LFM,), _PYTHON),
    "granite3": Syntax(
        ("<|tool_call|>",),
        (Form("<|tool_call|>", "<|/tool_call|>", json_calls), _BARE_LIST),
        Spelling(_JSON_CALL, "<|tool_call|>", "<|tool_call|>[", ", ", "]"),
    ),
    "llama": Syntax(
        ("header", "ipython"),
        (_BARE_JSON, _BARE_LIST, Form("<function=", "</function>", named(_NAME + ">(.*)"))),
        Spelling('{"name": "NAME", "parameters": ARGUMENTS}', '{"name": "', between=None),
    ),
}


def syntax_of(template: str) -> Syntax:
    """Without a sign of any other, it is the one of Hermes, Qwen, SmolLM3 and Granite 4."""
    return next((syntax for syntax in SYNTAXES.values() if all(sign in template for sign in syntax.signs)), HERMES)
