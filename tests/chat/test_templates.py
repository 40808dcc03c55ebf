import pytest

import kopitiam_mlx as km
from kopitiam_mlx.chat import sandbox
from kopitiam_mlx.chat.messages import Chat, new_call_id
from kopitiam_mlx.chat.opening import ReasoningState
from kopitiam_mlx.chat.templates import CHATML, Template
from kopitiam_mlx.engine.options import checked

from ..helpers import scripted_models as scripted
from ..helpers.chat_replies import parsed
from ..helpers.scripted_models import write_scripted

LINES = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}bot:"
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system' %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + LINES
)
TOOL = {"type": "function", "function": {"name": "look"}}


def turns(*texts):
    """Messages from texts of the form `role:content`."""
    return [dict(zip(("role", "content"), text.split(":"), strict=True)) for text in texts]


def called(arguments, call_id="1"):
    """A chat in which the assistant has called a tool, and got its result."""
    call = {"id": call_id, "function": {"name": "look", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "seen"}
    return [*turns("user:go"), {"role": "assistant", "content": None, "tool_calls": [call]}, result]


def prompt(source, messages, **fields):
    return Template(source, {}).prompt(checked({"messages": messages, **fields}, Chat), finds_boundaries=True)


def test_a_developer_reaches_the_model_as_the_system():
    only_three = (
        "{% for m in messages if m.role in ('system', 'user', 'assistant') %}{{ m.role }}: {{ m.content }}|{% endfor %}"
    )
    assert prompt(only_three, turns("developer:Be brief", "user:Hi")).text == "system: Be brief|user: Hi|"


def test_roles_that_a_template_refuses_or_drops_still_reach_the_model():
    messages = turns("system:A", "developer:B", "user:C", "user:D", "assistant:E", "system:F", "user:G")
    assert prompt(ALTERNATING, messages).text == "user: A\n\nB\n\nC\n\nD|assistant: E|user: F\n\nG|bot:"
    first_only = "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
    first_only += "{{ m.role }}: {{ m.content }}|{% endif %}{% endfor %}"
    assert prompt(first_only, messages).text == "system: A\n\nB|user: C|user: D|assistant: E|user: F|user: G|"


def test_text_parts_are_joined_by_a_newline():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert prompt(LINES, [{"role": "user", "content": parts}]).text == "user: one\ntwo|bot:"


def test_the_assistants_last_message_is_continued():
    messages = turns("user:Count", "assistant:1, 2,")
    assert prompt(LINES, messages).text == "user: Count|bot:1, 2,"
    after_marker = prompt(LINES + "<think>", messages)
    assert after_marker.text == "user: Count|bot:<think></think>1, 2,"
    assert after_marker.reasoning_state is ReasoningState.CLOSED


def test_a_question_that_mentions_a_marker_opens_no_reasoning():
    assert prompt(scripted.TEMPLATE, turns("user:What is <think>")).opening == ""


def test_reasoning_that_a_template_opens_stays_open_only_if_it_is_wanted():
    opened = prompt(LINES + "<think>", turns("user:Hi"))
    assert opened.opening == "<think>"
    assert opened.reasoning_state is ReasoningState.OPEN
    assert prompt(LINES + "<think>", turns("user:Hi"), think=False).text.endswith("<think></think>")


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({}, "True "),
        ({"think": False}, "False low"),
        ({"reasoning_effort": "high"}, "True high"),
        ({"reasoning_effort": "none"}, "False low"),
        ({"reasoning_effort": "high", "think": False}, "False low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "False "),
    ],
)
def test_thinking_and_effort_reach_the_template(fields, wanted):
    source = "{# <think> #}{{ enable_thinking }} {{ reasoning_effort }}"
    assert prompt(source, turns("user:Hi"), **fields).text == wanted


@pytest.mark.parametrize("call_id", [new_call_id(), "call_0123456789abcdef", "toolu_01"], ids=["ours", "long", "short"])
def test_any_call_id_passes_a_template_like_mistrals(call_id):
    source = (
        "{% for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') | list + "
        "([m.tool_call_id] if m.role == 'tool' else []) %}{% if id | length != 9 %}{{ raise_exception('bad id') }}"
        "{% endif %}{{ id }} {% endfor %}{% endfor %}[TOOL_CALLS]" + scripted.TEMPLATE
    )
    asked, answered = prompt(source, called("{}", call_id)).text.split()[:2]
    assert asked == answered
    assert len(asked) == 9


@pytest.mark.parametrize("arguments", ['{"path": "/tm', "[1]", "", None])
def test_cut_off_arguments_in_the_history_are_accepted(arguments):
    text = prompt(scripted.TEMPLATE, called(arguments)).text
    assert "seen" in text
    assert text.count("/tm") == str(arguments).count("/tm")


def test_a_template_that_knows_no_tools_gets_them_as_text():
    text = prompt(ALTERNATING, called('{"a": 1}'), tools=[TOOL]).text
    assert text.count('"name": "look"') == 2
    assert text.endswith('{"a": 1}}\n</tool_call>|user: <tool_response>\nseen\n</tool_response>|bot:')


def test_boundaries_are_where_later_prompts_differ_from_this_one():
    found = prompt(LINES + "<think>", turns("system:S", "user:A", "assistant:B", "user:C"))
    assert [found.text[at:] for at in found.boundaries] == [
        "A|assistant: B|user: C|bot:<think>",
        "C|bot:<think>",
        "bot:<think>",
    ]


def test_the_named_template_that_fits_is_used_and_with_none_chatml(tmp_path):
    named = {"tokenizer.chat_template.tool_use": "tools: {{ tools[0].function.name }}"}
    for template, metadata, tools, wanted in (
        ("plain", named, [], "plain"),
        ("plain", named, [TOOL], "tools: look"),
        (None, {}, [], "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
    ):
        model, tokenizer = km.load(write_scripted(tmp_path, ["ok"], template, metadata=metadata, name=wanted[2:5]))
        with km.Engine(model, tokenizer) as engine:
            assert tokenizer.decode(engine.chat(turns("user:Hi"), tools=tools).wait().prompt) == wanted


@pytest.fixture
def low_limits(monkeypatch):
    """A worker keeps the limits that it was started with, so none is carried into the test or out of it."""
    monkeypatch.setattr(sandbox, "BASE_SECONDS", 1)
    monkeypatch.setattr(sandbox, "MOST_BYTES", 64 << 20)
    monkeypatch.setattr(sandbox, "MOST_CHARACTERS", 1000)
    sandbox.stop_idle_workers()
    yield
    sandbox.stop_idle_workers()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 1 s"),
        ("{{ (9 ** (9 ** 9)) > 0 }}", "limit of 1 s"),
        (
            "{% set n = namespace(s='ab') %}{% for a in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "limit of 64 MiB",
        ),
        ("{{ 'ab' * 2000 }}", "limit of 1,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_runs_away_is_stopped_at_a_stated_limit(low_limits, source, message):
    with pytest.raises(km.InputError, match=message):
        prompt(source, turns("user:Hi"))
    assert "Hi" in prompt(CHATML, turns("user:Hi")).text


K2_EFFORTS = (
    "{# <ifm|tool_calls> <ifm|think> #}{{ messages[0].content }}"
    "<ifm|think{{ {'medium': '_fast', 'low': '_faster'}.get(reasoning_effort, '') }}>"
)


@pytest.mark.parametrize(
    ("effort", "end"),
    [("high", "think"), ("medium", "think_fast"), ("medium", "think"), ("low", "think_faster"), ("low", "think")],
)
def test_reasoning_ends_at_the_marker_of_the_effort_that_the_prompt_opened(effort, end):
    opened = prompt(K2_EFFORTS, turns("user:Hi"), reasoning_effort=effort)
    reply = parsed(opened.syntax, f"{opened.opening}Hmm.</ifm|{end}>Hello")
    assert reply == ("Hmm.", "Hello", [])


def test_reasoning_is_turned_off_with_the_marker_that_matches_its_start():
    assert prompt(K2_EFFORTS, turns("user:Hi"), think=False).text.endswith("<ifm|think_faster></ifm|think_faster>")
