"""A small template for each syntax of tool calls, with the demands and habits of that family's real ones."""

from typing import NamedTuple

from .chat_replies import ALL_SYNTAXES

# What a template may demand of a chat.
ALTERNATION = """
{%- for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}
{%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"""
NO_EMPTY_REPLY = """
{%- for m in messages if m.role == 'assistant' and not m.content and not m.tool_calls %}
{{- raise_exception('A reply is empty') }}{% endfor %}"""
ONE_CALL = """
{%- for m in messages if m.tool_calls and m.tool_calls | length > 1 %}
{{- raise_exception('One call at a time') }}{% endfor %}"""
A_QUESTION = """
{%- if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('No question') }}{% endif %}"""
A_CALL_FOR_EACH_RESULT = """
{%- for m in messages %}
{%- if m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool')) %}
{{- raise_exception('A result has no call') }}{% endif %}{% endfor %}"""
TEXT_OR_THINKING = """
{%- for m in messages if m.tool_calls and m.content and m.thinking %}
{{- raise_exception('Both text and thinking') }}{% endfor %}"""
A_FIELD_FOR_REASONING = """
{%- for m in messages if m.role == 'assistant' and m.reasoning_content is not string %}
{{- raise_exception('A reply has no reasoning') }}{% endfor %}"""

_IN_THIS_LOOP = "loop.index0 > ns.last_user"
_SKELETON = """{#- SIGNS #}DEMANDS
{%- set ns = namespace(last_user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last_user = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
{%- if tools and loop.index0 == TOOLS_AT %}(tools){{ tools | tojson }}(end){% endif -%}
({{ m.role }})
{%- if m.FIELD and (SHOWS_REASONING) %}(thought){{ m.FIELD }}(/thought){% endif %}
{%- if m.content is string %}{{ m.content }}{% else %}
{%- for part in m.content %}
{%- if part.type == 'thinking' %}(thought){{ part.thinking }}(/thought){% else %}{{ part.text }}{% endif %}
{%- endfor %}{% endif %}
{%- for call in (m.tool_calls or [])[:MOST_CALLS] %}(call){{ call.function | tojson }}{% endfor -%}
(end){% endfor %}
{%- if add_generation_prompt and (OPENS_TURN) %}(assistant){% endif %}"""


class Habits(NamedTuple):
    """How a template differs from one that takes and shows everything. Most fields are expressions in Jinja."""

    demands: str = ""
    field: str = "reasoning_content"
    shows_reasoning: str = "true"
    tools_at: str = "0"
    most_calls: str = "none"
    opens_turn: str = "true"
    extends_after_user: bool = True  # Within a tool loop, each prompt must extend the last under every template.


HABITS = {
    "hermes": Habits(shows_reasoning=_IN_THIS_LOOP, extends_after_user=False),
    "qwen3-coder": Habits(A_QUESTION, shows_reasoning=f"truncate_history_thinking is false or {_IN_THIS_LOOP}"),
    "glm": Habits(shows_reasoning=f"clear_thinking is false or {_IN_THIS_LOOP}"),
    "k2-horizon": Habits(A_FIELD_FOR_REASONING),
    "lfm": Habits(field="thinking", shows_reasoning=f"preserve_thinking or {_IN_THIS_LOOP}"),
    "deepseek": Habits(shows_reasoning=f"drop_thinking is false or {_IN_THIS_LOOP}"),
    "deepseek-r1": Habits(shows_reasoning="false"),
    "gpt-oss": Habits(
        A_CALL_FOR_EACH_RESULT + TEXT_OR_THINKING,
        field="thinking",
        shows_reasoning=_IN_THIS_LOOP,
        most_calls="1",
        extends_after_user=False,
    ),
    "gemma4": Habits(
        field="reasoning",
        shows_reasoning=_IN_THIS_LOOP,
        opens_turn="messages[-1].role != 'tool'",
        extends_after_user=False,
    ),
    "mistral": Habits(ALTERNATION + NO_EMPTY_REPLY, shows_reasoning="false"),
    "mistral-nemo": Habits(ALTERNATION, shows_reasoning="false", tools_at="ns.last_user", extends_after_user=False),
    "llama": Habits(ONE_CALL, shows_reasoning="false"),
}


def habits_of(name):
    return HABITS.get(name, Habits())


def family_source(name):
    """The source of the template for the syntax with this name."""
    habits = habits_of(name)
    signs = ALL_SYNTAXES[name].signs or ["<tool_call>"]  # Hermes's syntax is the default wherever its tag is.
    source = _SKELETON.replace("SIGNS", " ".join(signs))
    for field, value in habits._asdict().items():
        source = source.replace(field.upper(), str(value))
    return source
