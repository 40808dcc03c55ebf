"""Anthropic's messages and the Responses API, with what Claude Code and Codex send."""

import json

import anthropic
import openai
import pytest

from kopitiam_mlx.server import streaming

from ..helpers.scripted_models import write_scripted
from ..helpers.servers import CALLS, CITY, COUNTING, HELLO, MARKERS, held_jobs, last_prompt, our_server
from ..helpers.tiny_models import write_tiny

differs = pytest.mark.llama_server_differs
WORKING = ["<think>", "Hmm.", "</think>", "Let me look.", *CALLS]
CLAUDE_TOOLS = [{"name": name, "description": "?", "input_schema": CITY} for name in "ab"]
CODEX_TOOLS = [{"type": "function", "name": name, "parameters": CITY, "strict": False} for name in "ab"]
ASKED = {"model": "any", "max_tokens": 32_000, "messages": HELLO}


def test_messages_have_thinking_text_and_calls_whole_and_streamed(says):
    client = says(*WORKING, control=MARKERS).anthropic
    with client.messages.stream(**ASKED, tools=CLAUDE_TOOLS) as stream:
        from_stream = stream.get_final_message()
    for message in (client.beta.messages.create(**ASKED, tools=CLAUDE_TOOLS), from_stream):
        thinking, text, first, second = message.content
        assert thinking.thinking == "Hmm."
        assert text.text == "Let me look."
        assert message.stop_reason == "tool_use"
        assert [(call.name, call.input) for call in (first, second)] == [
            ("a", {"city": "Oslo"}),
            ("b", {"city": "Rome"}),
        ]
        assert message.usage.output_tokens == len(WORKING) + 1
    counted = client.messages.count_tokens(model="any", messages=HELLO, tools=CLAUDE_TOOLS).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens


@differs("it gives end_turn for a stop sequence")
def test_messages_say_why_they_stopped(says):
    create = says(*COUNTING).anthropic.messages.create
    found = [create(**ASKED | more) for more in ({}, {"max_tokens": 1}, {"stop_sequences": ["two"]})]
    assert [(m.content[0].text, m.stop_reason, m.stop_sequence) for m in found] == [
        ("One, two, three.", "end_turn", None),
        ("One", "max_tokens", None),
        ("One, ", "stop_sequence", "two"),
    ]


@differs("it has other words")
def test_overflow_is_in_the_words_that_agents_look_for(says):
    server = says("ok")
    long = [{"role": "user", "content": "?" * 3000}]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 30\d\d tokens > 2047 maximum"):
        server.anthropic.messages.create(**ASKED | {"messages": long})
    for call in (lambda: server.chat(long), lambda: server.openai.responses.create(model="any", input=long)):
        with pytest.raises(openai.BadRequestError) as refusal:
            call()
        assert refusal.value.code == "context_length_exceeded"


def test_responses_have_reasoning_text_and_calls_whole_and_streamed(says):
    client = says(*WORKING, control=MARKERS).openai
    asked = {"model": "any", "input": "hello", "tools": CODEX_TOOLS}
    events = list(client.responses.create(**asked, stream=True, parallel_tool_calls=True))
    assert events[0].type == "response.created"
    assert events[-1].type == "response.completed"
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Let me look."
    done = [event.item for event in events if event.type == "response.output_item.done"]
    for items in (client.responses.create(**asked, parallel_tool_calls=True).output, events[-1].response.output, done):
        thought, said, *calls = items
        assert thought.content[0].text == "Hmm."
        assert said.content[0].text == "Let me look."
        assert [(call.name, json.loads(call.arguments)["city"]) for call in calls] == [("a", "Oslo"), ("b", "Rome")]


@differs("its events lack fields that the client needs")
def test_the_clients_own_accumulator_follows_a_response(says):
    with says(*COUNTING).openai.responses.stream(model="any", input="hello") as stream:
        assert stream.get_final_response().output_text == "One, two, three."


def test_all_three_apis_give_the_model_the_same_prompt(stack, tmp_path, monkeypatch):
    server = our_server(stack, write_scripted(tmp_path, ["ok"]))
    prompt = last_prompt(server, monkeypatch)
    arguments = {"city": "Oslo"}
    call = {"name": "a", "arguments": json.dumps(arguments)}
    said = {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": "1", "function": call}],
    }
    server.chat(
        [
            {"role": "developer", "content": "Rules"},
            *HELLO,
            said,
            {"role": "tool", "tool_call_id": "1", "content": "Sun"},
        ],
        tools=[{"type": "function", "function": {"name": "a", "parameters": CITY}}],
        reasoning_effort="none",
    )
    wanted = prompt()
    for text in ("system\nRules", "<think>Hm.</think>Wait.", "Oslo", "Sun", "<think></think>"):
        assert text in wanted

    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "1", "name": "a", "input": arguments},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Sun"}]}
    server.anthropic.messages.create(
        **ASKED
        | {"messages": [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]},
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cch=123;"},
            {"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}},
        ],
        tools=[{"name": "a", "input_schema": CITY}, {"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "disabled"},
    )
    assert prompt() == wanted

    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "Sun"},
    ]
    tools = [CODEX_TOOLS[0], {"type": "web_search"}]
    server.openai.responses.create(
        model="any", instructions="Rules", input=[*HELLO, *items], tools=tools, reasoning={"effort": "none"}
    )
    assert prompt() == wanted


def test_namespaced_and_custom_tools_come_back_as_they_were_offered(stack, tmp_path):
    calls = [{"name": "mcp__maps__a", "arguments": {}}, {"name": "patch", "arguments": {"input": "*** Begin"}}]
    client = our_server(
        stack, write_scripted(tmp_path, [f"<tool_call>{json.dumps(c)}</tool_call>" for c in calls])
    ).openai
    tools = [{"type": "namespace", "name": "mcp__maps__", "tools": CODEX_TOOLS}, {"type": "custom", "name": "patch"}]
    first, second = client.responses.create(model="any", input="hello", tools=tools).output
    assert first.type == "function_call"
    assert first.namespace == "mcp__maps__"
    assert first.name == "a"
    assert second.type == "custom_tool_call"
    assert second.name == "patch"
    assert second.input == "*** Begin"


def test_formats_and_forced_tools_work_in_both(stack, tmp_path):
    server = our_server(stack, write_tiny(tmp_path, "llama"))
    schema = {"enum": ["only"]}
    form = {"type": "json_schema", "schema": schema}
    message = server.anthropic.messages.create(**ASKED, output_config={"format": form})
    response = server.openai.responses.create(model="any", input="hello", text={"format": form | {"name": "x"}})
    assert message.content[0].text == '"only"'
    assert response.output_text == '"only"'
    choice = {"type": "tool", "name": "b", "disable_parallel_tool_use": True}
    forced = server.anthropic.messages.create(**ASKED, tools=CLAUDE_TOOLS, tool_choice=choice)
    assert [block.name for block in forced.content] == ["b"]


def test_no_think_is_a_default_that_a_request_may_change(stack, tmp_path, monkeypatch):
    server = our_server(stack, write_scripted(tmp_path, ["ok"]), think=False)
    prompt = last_prompt(server, monkeypatch)
    server.chat()
    assert prompt().endswith("</think>")
    server.chat(reasoning_effort="high")
    assert not prompt().endswith("</think>")
    server.chat(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert not prompt().endswith("</think>")


@pytest.mark.parametrize(
    ("path", "body", "ping"),
    [
        ("/v1/messages?beta=true", ASKED, "event: ping"),
        ("/v1/responses", {"input": "hello"}, "event: response.in_progress"),
        ("/v1/chat/completions", ASKED, ": ping"),
    ],
)
def test_a_stream_is_kept_alive_while_it_waits(stack, tmp_path, monkeypatch, path, body, ping):
    monkeypatch.setattr(streaming, "PING_SECONDS", 0.01)
    server = our_server(stack, write_scripted(tmp_path, ["Done"]))
    start = server.engine.start
    held = held_jobs(server, monkeypatch)
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        for _ in range(3):
            next(line for line in lines if line == ping)
        start(held)
        assert "Done" in "".join(lines)
