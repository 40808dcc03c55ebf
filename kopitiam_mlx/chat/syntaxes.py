"""How each family writes its reasoning and its tool calls.

To add a syntax, describe it here with the records of `notation.py`, and list it in `SYNTAXES`.
"""

import hashlib
import re

from .messages import CALL_ID_LENGTH
from .notation import CallForm, Channels, Literals, Parameters, Reasoning, Spelling, Syntax
from .patterns import escaped

# Parts that several families share.

_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_LABEL = r'\s*"(?:id|type)"\s*:\s*"[^"\\\n]{0,64}"\s*'  # a member that says nothing about the call
_ARGUMENTS_KEY = r'\s*"(?:arguments|parameters)"\s*:'
_NAME_KEY = r'\s*"name"\s*:\s*"'
_OBJECT_END = rf"\s*(?:,{_LABEL})?\}}"
_PYTHON = Literals(has_python=True)


def _json_forms(start: str, opening: str, closing: str, end: str = "", is_bare: bool = False) -> tuple[CallForm, ...]:
    """Calls that are JSON objects with a name and arguments, in either order. A bare `start` may be the brace."""
    brace = "" if start == "{" else r"\s*\{"
    name_first = CallForm(
        start,
        opening=opening + brace,
        before_name=rf"(?:{_LABEL},){{0,2}}{_NAME_KEY}",
        after_name=rf'"\s*,(?:{_LABEL},)?{_ARGUMENTS_KEY}',
        after_arguments=_OBJECT_END,
        without_arguments=f'"{_OBJECT_END}',
        between=r"(?:\s*[,;])?\s*\{",
        closing=closing,
        end=end,
        is_bare=is_bare,
    )
    arguments_first = name_first._replace(
        before_early_arguments=_ARGUMENTS_KEY, before_name=rf"\s*,{_NAME_KEY}", after_name='"', without_arguments=None
    )
    return name_first, arguments_first


def _tagged_json_forms(start: str, end: str, needs_end: bool = True) -> tuple[CallForm, ...]:
    """JSON calls after a tag. They may be in a list, and in a code fence."""
    last = rf"\s*{escaped(end)}" if needs_end else rf"(?:\s*{escaped(end)})?"
    return _json_forms(start, r"(?:\s*```json)?(?:\s*\[)?", rf"(?:\s*\])?(?:\s*```)?{last}", end)


def _python_form(start: str, opening: str, closing: str, end: str = "", is_bare: bool = False) -> CallForm:
    """A list of calls such as `name(key=value)`."""
    parameters = Parameters(
        before_key=r"\s*",
        key=r"[^=(), \t\r\n][^=(),\n]{0,255}",
        after_key=r"=\s*",
        separator=r"\s*,",
        end=r"(?:\s*,)?\s*\)",
    )
    return CallForm(
        start,
        opening=opening,
        before_name=r"\s*",
        after_name=r"\(",
        between=r"\s*,",
        closing=r"(?:\s*,)?" + closing,
        end=end,
        parameters=parameters,
        literals=_PYTHON,
        is_bare=is_bare,
    )


_BARE_JSON = _json_forms("{", "", "", is_bare=True)
_BARE_LIST = (*_json_forms("[", "", r"\s*\]", is_bare=True), _python_form("[", "", r"\s*\]", is_bare=True))

# Hermes, Qwen and GLM put each call in `<tool_call>` tags.

_TOOL_CALL_JSON = _tagged_json_forms("<tool_call>", "</tool_call>")
_TOOL_CALL_XML = CallForm(
    "<tool_call>",
    opening=r"\s*<function=",
    after_name=">",
    between=r"\s*<function=",
    closing=r"\s*</tool_call>",
    end="</tool_call>",
    parameters=Parameters(
        before_key=r"\s*<parameter=",
        key=r"[^<>\n]{1,256}",
        after_key=r">\n?",
        after_value=r"\n?</parameter>",
        end=r"\s*</function>",
        sure_end=r"\n</parameter>\n<",
    ),
    literals=_PYTHON,
)

HERMES = Syntax(
    signs=(),
    forms=(*_TOOL_CALL_JSON, _TOOL_CALL_XML, *_BARE_JSON),
    spelling=Spelling(f"<tool_call>\n{_JSON_CALL}\n</tool_call>", trigger="<tool_call>", between="\n"),
)

# Qwen3-Coder often leaves out `<tool_call>`.
_UNWRAPPED_XML = _TOOL_CALL_XML._replace(start="<function=", opening="", closing=r"(?:\s*</tool_call>)?")
_QWEN3_CODER = Syntax(
    signs=("<tool_call>", "<parameter="),
    forms=(_TOOL_CALL_XML, *_TOOL_CALL_JSON, _UNWRAPPED_XML),
    spelling=Spelling(
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        trigger="<tool_call>",
        between="\n",
        parameter="<parameter=KEY>\nVALUE\n</parameter>\n",
    ),
)

# GLM sometimes doubles a tag, or leaves one out.
_GLM_FORM = CallForm(
    "<tool_call>",
    before_name=r"\n?",
    end="</tool_call>",
    parameters=Parameters(
        before_key=r"(?:\s*</arg_value>)?(?:\s*<arg_key>){1,2}",
        key=r"[^<>\n]{1,256}",
        after_key=r"(?:</arg_key>\s*){0,2}<arg_value>",
        after_value="</arg_value>",
        end=r"(?:\s*</arg_value>)?\s*</tool_call>",
        sure_end=r"</arg_value>\s*<",
        repeated_opener="<arg_value>",
    ),
    literals=_PYTHON,
)
_GLM = Syntax(
    signs=("<arg_key>",),
    forms=(_GLM_FORM,),
    spelling=Spelling(
        "<tool_call>NAMEARGUMENTS</tool_call>",
        trigger="<tool_call>",
        parameter="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    ),
    reasoning=Reasoning("<think>", "</think>", recurs=True),
    call_strays=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"),
)

# gpt-oss and Muse write a reply as several messages. A header names a channel, or a recipient as `to=NAME`.

_NEXT_MESSAGE = "<|start|>assistant"
_HEADER_TAG = r"<\|(?:channel|constrain)\|>"
_HEADER_WORD = r"(?:assistant|analysis|commentary|final|json|code)"
_HEADER_WORDS = rf"(?:\s*(?:<\|\w+\|>{_HEADER_WORD}?|to=[\w.\-]+))*"


def _is_reasoning_header(header: str) -> bool:
    """If a header names several channels, the last one counts."""
    _, marker, channel = header.rpartition("<|channel|>")
    return bool(marker and channel.startswith("analysis")) or bool(re.search(r"to=self(?![\w.\-])", header))


# A message with a recipient is a call to that tool, and its body is the arguments.
_GPT_OSS_FORM = CallForm(
    "to=functions.",
    after_name=rf"(?: {_HEADER_WORD}| ?{_HEADER_TAG}{_HEADER_WORD}?){{0,4}} ?<\|message\|>",
    header=r"(?:<\|channel\|>(?:commentary|analysis))? ",
)
_GPT_OSS = Syntax(
    signs=("<|channel|>", "<|message|>"),
    forms=(),
    spelling=Spelling(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        trigger="to=functions.",
        between=None,
    ),
    reasoning=Reasoning(
        start="<|channel|>analysis<|message|>",
        end=f"<|end|>{_NEXT_MESSAGE}",
        answer="<|channel|>final<|message|>",
    ),
    channels=Channels(
        header_starts=("<|start|>", "<|channel|>"),
        header_end="<|message|>",
        message_end="<|end|>",
        header_words=_HEADER_WORDS,
        is_reasoning=_is_reasoning_header,
        forms=(_GPT_OSS_FORM, _GPT_OSS_FORM._replace(start="to=", is_bare=True)),
    ),
    strays=("<|message|>", "<|constrain|>"),
)

_MUSE_FORM = CallForm(
    "<atem:function_calls>",
    before_name=r'\s*<atem:invoke name="',
    after_name='">',
    between="",
    closing=r"\s*</atem:function_calls>",
    end="</atem:function_calls>",
    parameters=Parameters(
        before_key=r'\s*<atem:parameter name="',
        key=r'[^"\n]{1,256}',
        after_key='">',
        after_value="</atem:parameter>",
        end=r"\s*</atem:invoke>",
        sure_end=r"</atem:parameter>\s*<",
    ),
    literals=_PYTHON,
    header=r" to=NAME<\|message\|>",
)
_MUSE = Syntax(
    signs=("<atem:function_calls>",),
    forms=(_MUSE_FORM,),
    spelling=Spelling(
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\nARGUMENTS</atem:invoke>\n'
        "</atem:function_calls>",
        trigger="<atem:function_calls>",
        between=f"<|eom|>{_NEXT_MESSAGE}",
        parameter='<atem:parameter name="KEY">VALUE</atem:parameter>\n',
    ),
    reasoning=Reasoning(start=" to=self<|message|>", end=f"<|eom|>{_NEXT_MESSAGE}", answer=" to=user<|message|>"),
    channels=Channels(
        header_starts=("<|start|>",),
        header_end="<|message|>",
        message_end="<|eom|>",
        header_words=_HEADER_WORDS,
        is_reasoning=_is_reasoning_header,
    ),
    strays=("<|message|>",),
)

# Gemma 4's arguments are like JSON, but keys are bare, and strings stand between `<|"|>` with nothing escaped.

_GEMMA4_FORM = CallForm(
    "<|tool_call>",
    before_name=r"\s*call:",
    closing=r"\s*<tool_call\|>",
    end="<tool_call|>",
    literals=Literals(has_python=True, raw_quote='<|"|>'),
)
_GEMMA4 = Syntax(
    signs=("<|tool_call>",),
    forms=(_GEMMA4_FORM,),
    spelling=Spelling(
        "<|tool_call>call:NAME{ARGUMENTS}<tool_call|>",
        trigger="<|tool_call>",
        parameter="KEY:VALUE",
        separator=",",
        quote='<|"|>',
    ),
    reasoning=Reasoning("<|channel>thought", "<channel|>", recurs=True),
    strays=("<|channel>",),
    call_strays=("<tool_call|>", '<|"|>'),
)

# DeepSeek spells its markers with full-width bars, and with U+2581 for a space.

_CALLS_BEGIN = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_CALLS_END = "<\uff5ctool\u2581calls\u2581end\uff5c>"
_CALL_BEGIN = "<\uff5ctool\u2581call\u2581begin\uff5c>"
_CALL_END = "<\uff5ctool\u2581call\u2581end\uff5c>"
_SEP = "<\uff5ctool\u2581sep\uff5c>"
_DEEPSEEK_FORM = CallForm(
    _CALLS_BEGIN,
    before_name=rf"\s*{_CALL_BEGIN}",
    after_name=_SEP,
    after_arguments=rf"\s*{_CALL_END}",
    between="",
    closing=rf"\s*{_CALLS_END}",
    end=_CALLS_END,
)
_DEEPSEEK_R1_FORM = _DEEPSEEK_FORM._replace(
    before_name=rf"\s*{_CALL_BEGIN}function{_SEP}",
    after_name=r"\s*```(?:json)?",
    after_arguments=rf"\s*```\s*{_CALL_END}",
)
# R1's is tried first, since the other would take its word `function` for the start of a name.
_DEEPSEEK_FORMS = (_DEEPSEEK_R1_FORM, _DEEPSEEK_FORM)

_DEEPSEEK_R1 = Syntax(
    signs=(_CALL_BEGIN, "```json"),
    forms=_DEEPSEEK_FORMS,
    spelling=Spelling(
        f"{_CALL_BEGIN}function{_SEP}NAME\n```json\nARGUMENTS\n```{_CALL_END}",
        trigger=_CALLS_BEGIN,
        opening=_CALLS_BEGIN,
        between="\n",
        closing=_CALLS_END,
    ),
)

_DEEPSEEK = Syntax(
    signs=(_CALL_BEGIN,),
    forms=_DEEPSEEK_FORMS,
    spelling=Spelling(
        f"{_CALL_BEGIN}NAME{_SEP}ARGUMENTS{_CALL_END}",
        trigger=_CALLS_BEGIN,
        opening=_CALLS_BEGIN,
        closing=_CALLS_END,
    ),
)

# Mistral's calls have no end marker. Older models write a JSON list, and newer ones `NAME[ARGS]{...}` for each call.


def _mistral_call_id(given: str) -> str:
    """Mistral's templates refuse an id that isn't nine letters or digits, so any other is hashed to that."""
    if len(given) == CALL_ID_LENGTH and given.isalnum():
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]


_MISTRAL_FORMS = (
    CallForm("[TOOL_CALLS]", after_name=r"(?:\[CALL_ID\][a-zA-Z0-9]{0,64})?(?:\[ARGS\])?"),
    *_json_forms("[TOOL_CALLS]", r"(?:\s*\[)?", r"(?:\s*\])?"),
)
_MISTRAL_REASONING = Reasoning("[THINK]", "[/THINK]")

_MISTRAL = Syntax(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    forms=_MISTRAL_FORMS,
    spelling=Spelling("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", trigger="[TOOL_CALLS]"),
    reasoning=_MISTRAL_REASONING,
    other_markers="[CALL_ID]",
    call_id=_mistral_call_id,
)

_MISTRAL_NEMO = Syntax(
    signs=("[TOOL_CALLS]",),
    forms=_MISTRAL_FORMS,
    spelling=Spelling(_JSON_CALL, trigger="[TOOL_CALLS]", opening="[TOOL_CALLS][", between=", ", closing="]"),
    reasoning=_MISTRAL_REASONING,
    call_id=_mistral_call_id,
)

# K2 Horizon's template can ask for calls as tags, as tags with types, or as JSON. Each effort has its own markers.

_K2_FORM = CallForm(
    "<ifm|tool_calls>",
    before_name=r"\s*<ifm\|tool_call>",
    between="",
    closing=r"\s*</ifm\|tool_calls>",
    end="</ifm|tool_calls>",
    parameters=Parameters(
        before_key=r"\s*<ifm\|arg_key>",
        key=r"[^<>\n]{1,256}",
        after_key=r"</ifm\|arg_key>\s*(?:<ifm\|arg_type>[^<\n]{0,64}</ifm\|arg_type>\s*)?<ifm\|arg_value>",
        after_value=r"</ifm\|arg_value>",
        end=r"\s*</ifm\|tool_call>",
        sure_end=r"</ifm\|arg_value>\s*<",
    ),
    literals=_PYTHON,
)
_K2_JSON_FORM = _K2_FORM._replace(
    before_name=rf"{_K2_FORM.before_name}\s*\{{{_NAME_KEY}",
    after_name=rf'"\s*,{_ARGUMENTS_KEY}',
    after_arguments=r"\s*\}\s*</ifm\|tool_call>",
    parameters=None,
    literals=Literals(),
)
_K2_HORIZON = Syntax(
    signs=("<ifm|tool_calls>",),
    forms=(_K2_FORM, _K2_JSON_FORM),
    spelling=Spelling(
        "\n<ifm|tool_call>NAME\nARGUMENTS</ifm|tool_call>",
        trigger="<ifm|tool_calls>",
        opening="<ifm|tool_calls>",
        closing="\n</ifm|tool_calls>",
        parameter="<ifm|arg_key>KEY</ifm|arg_key>\n<ifm|arg_value>VALUE</ifm|arg_value>\n",
    ),
    reasoning=Reasoning("<ifm|think>", "</ifm|think>"),
    other_reasonings=(
        Reasoning("<ifm|think_fast>", "</ifm|think_fast>", other_end="</ifm|think>"),
        Reasoning("<ifm|think_faster>", "</ifm|think_faster>", other_end="</ifm|think>"),
    ),
    other_markers="<ifm|arg_type> </ifm|arg_type>",
)

# The other families need nothing but their entries.

_KIMI_FORM = CallForm(
    "<|tool_calls_section_begin|>",
    before_name=r"\s*<\|tool_call_begin\|>\s*(?:functions\.)?",
    after_name=r"(?::[0-9]{1,9})?\s*<\|tool_call_argument_begin\|>",
    after_arguments=r"\s*<\|tool_call_end\|>",
    between="",
    closing=r"\s*<\|tool_calls_section_end\|>",
    end="<|tool_calls_section_end|>",
)
_KIMI = Syntax(
    signs=("<|tool_calls_section_begin|>",),
    forms=(_KIMI_FORM,),
    spelling=Spelling(
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        trigger="<|tool_calls_section_begin|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
)

_NEMOTRON = Syntax(
    signs=("<TOOLCALL>",),
    forms=_tagged_json_forms("<TOOLCALL>", "</TOOLCALL>"),
    spelling=Spelling(_JSON_CALL, trigger="<TOOLCALL>", opening="<TOOLCALL>[", between=", ", closing="]</TOOLCALL>"),
)

_LFM = Syntax(
    signs=("List of tools: ",),
    forms=(
        _python_form("<|tool_call_start|>", r"(?:\s*\[)?", r"(?:\s*\])?\s*<\|tool_call_end\|>", "<|tool_call_end|>"),
        *_tagged_json_forms("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    spelling=Spelling(
        "NAME(ARGUMENTS)",
        trigger="<|tool_call_start|>",
        opening="<|tool_call_start|>[",
        between=", ",
        closing="]<|tool_call_end|>",
        parameter="KEY=VALUE",
        separator=", ",
        quote=None,
    ),
)

_GRANITE3 = Syntax(
    signs=("<|tool_call|>",),
    forms=(*_tagged_json_forms("<|tool_call|>", "<|/tool_call|>", needs_end=False), *_BARE_LIST),
    spelling=Spelling(_JSON_CALL, trigger="<|tool_call|>", opening="<|tool_call|>[", between=", ", closing="]"),
)

_LLAMA = Syntax(
    signs=("header", "ipython"),
    forms=(
        *_BARE_JSON,
        *_BARE_LIST,
        CallForm("<function=", after_name=">", closing=r"\s*</function>", end="</function>"),
    ),
    spelling=Spelling('{"name": "NAME", "parameters": ARGUMENTS}', trigger='{"name": "', between=None),
)

# The first syntax whose signs match is used, so each comes before any whose signs its templates also have.
SYNTAXES = {
    "gpt-oss": _GPT_OSS,
    "muse": _MUSE,
    "gemma4": _GEMMA4,
    "k2-horizon": _K2_HORIZON,
    "glm": _GLM,
    "qwen3-coder": _QWEN3_CODER,
    "deepseek-r1": _DEEPSEEK_R1,
    "deepseek": _DEEPSEEK,
    "kimi": _KIMI,
    "mistral": _MISTRAL,
    "mistral-nemo": _MISTRAL_NEMO,
    "nemotron": _NEMOTRON,
    "lfm": _LFM,
    "granite3": _GRANITE3,
    "llama": _LLAMA,
}
_UNKNOWN = HERMES._replace(is_known=False)


def syntax_of(template: str) -> Syntax:
    """The syntax that a template's source shows. The default is Hermes's, which Qwen, SmolLM3 and Granite 4 use too."""
    for syntax in SYNTAXES.values():
        if all(sign in template for sign in syntax.signs):
            return syntax
    writes_calls = "tool_calls" in template and re.search(r"\btools\b", template)
    writes_them_as_hermes = "<tool_call>" in template and "<invoke" not in template
    return _UNKNOWN if writes_calls and not writes_them_as_hermes else HERMES
