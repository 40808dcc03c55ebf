"""A call's arguments as they are written, and calls that are cut off. Most replies here are made by hand."""

import json
import random

import pytest

from kopitiam_mlx.chat.parsing import Call, CallPart
from kopitiam_mlx.engine.reply import Piece
from kopitiam_mlx.server.custom_tools import InputReader, input_of

from ..helpers.sdk_types import MESSAGES, RESPONSES, streamed, whole
from ..helpers.servers import CHAT, HELLO, events_in, held_jobs, last_prompt

ASKED = {"messages": HELLO, "input": "hello", "max_tokens": 50}
OSLO = '{"city": "Oslo"}'
ROME = '{"city": "Rome"}'


def piece(*parts, text="", calls=()):
    return Piece(1, text, "", list(calls), "", None, parts)


def first(arguments):
    return CallPart(0, "first", "a", arguments)


def second(arguments):
    return CallPart(1, "second", "b", arguments)


OPEN_CALL = [piece(text="Wait."), piece(first("")), piece(first('{"city": '), first('"Os'))]
TWO_CALLS = [
    *OPEN_CALL,
    piece(first('lo"}'), second('{"city"'), calls=[Call("first", "a", OSLO)]),
    piece(second(': "Rome"}'), text="Done.", calls=[Call("second", "b", ROME)]),
]


@pytest.fixture
def replies_with(counting, monkeypatch):
    """Make the server's replies consist of some pieces, and return its clients."""

    def set_reply(pieces, finish="stop", stop_text=None):
        def start(jobs):
            for job in jobs:
                job.reply.pieces += pieces
                job.reply.usage.tokens = ASKED["max_tokens"]
                job.reply._stop_filter.found = stop_text
                job.reply.close(finish)
            return [job.reply for job in jobs]

        monkeypatch.setattr(counting.engine, "start", start)
        return counting

    return set_reply


def of_type(events, name):
    return [event for event in events if event.type == name]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_arguments_reach_the_client_while_the_call_is_open(counting, monkeypatch, path):
    held = held_jobs(counting, monkeypatch)
    with counting.http.stream("POST", path, json=ASKED | {"stream": True}) as response:
        held[0].reply.pieces += OPEN_CALL
        held[0].reply.listeners[0]()
        next(event for event in events_in(response.iter_lines()) if r"\"Os" in json.dumps(event))
        assert not held[0].reply.is_done


def test_a_chats_stream_names_each_call_once(replies_with):
    chunks = streamed(replies_with(TWO_CALLS), CHAT, ASKED)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [(call.index, call.id, call.function.name, call.function.arguments) for call in deltas] == [
        (0, "first", "a", ""),
        (0, None, None, '{"city": "Os'),
        (0, None, None, 'lo"}'),
        (1, "second", "b", '{"city"'),
        (1, None, None, ': "Rome"}'),
    ]


def test_openais_client_joins_the_parts_to_the_calls_of_a_whole_chat(replies_with):
    server = replies_with(TWO_CALLS)
    with server.openai.chat.completions.stream(model="any", messages=HELLO) as stream:
        from_stream = stream.get_final_completion()
    for completion in (from_stream, whole(server, CHAT, ASKED)):
        calls = completion.choices[0].message.tool_calls
        assert [(call.id, call.function.arguments) for call in calls] == [("first", OSLO), ("second", ROME)]


def test_anthropics_client_joins_the_parts_to_the_blocks_of_a_whole_message(replies_with):
    server = replies_with(TWO_CALLS)
    with server.anthropic.messages.stream(model="any", messages=HELLO, max_tokens=50) as stream:
        from_stream = stream.get_final_message()
    for message in (from_stream, whole(server, MESSAGES, ASKED)):
        content = [block.text if block.type == "text" else block.input for block in message.content]
        assert content == ["Wait.", {"city": "Oslo"}, {"city": "Rome"}, "Done."]


def test_a_responses_deltas_join_to_its_items(replies_with):
    events = streamed(replies_with(TWO_CALLS), RESPONSES, ASKED)
    deltas = of_type(events, "response.function_call_arguments.delta")
    output = events[-1].response.output
    assert [item.type for item in output] == ["message", "function_call", "function_call", "message"]
    assert [event.item for event in of_type(events, "response.output_item.done")] == output
    assert [event.delta for event in deltas if event.item_id == output[1].id] == ['{"city": ', '"Os', 'lo"}']
    assert [event.arguments for event in of_type(events, "response.function_call_arguments.done")] == [OSLO, ROME]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_a_response_with_text_after_its_calls_comes_back_as_one_turn(replies_with, monkeypatch):
    server = replies_with(TWO_CALLS)
    prompt = last_prompt(server, monkeypatch)
    response = whole(server, RESPONSES, ASKED)
    results = [{"type": "function_call_output", "call_id": name, "output": "Sun"} for name in ("first", "second")]
    whole(server, RESPONSES, {"previous_response_id": response.id, "input": results})
    assert "Wait.\nDone.<tool_call>" in prompt()


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_a_cut_call_ends_a_chat_with_that_reason(replies_with, finish):
    server = replies_with(OPEN_CALL, finish)
    (choice,) = whole(server, CHAT, ASKED).choices
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Os'
    assert choice.finish_reason == finish
    assert streamed(server, CHAT, ASKED)[-1].choices[0].finish_reason == finish


@pytest.mark.parametrize(
    ("finish", "stop_text", "reason"), [("length", None, "max_tokens"), ("stop", "lo", "stop_sequence")]
)
def test_a_cut_call_ends_a_message_with_that_reason(replies_with, finish, stop_text, reason):
    server = replies_with(OPEN_CALL, finish, stop_text)
    message = whole(server, MESSAGES, ASKED)
    assert message.content[-1].input == {}
    assert message.stop_reason == reason
    *_, block_stop, message_delta, _ = streamed(server, MESSAGES, ASKED)
    assert block_stop.type == "content_block_stop"
    assert message_delta.delta.stop_reason == reason


@pytest.mark.parametrize(("finish", "reason"), [("length", "max_output_tokens"), ("stop", None)])
def test_a_cut_call_is_an_incomplete_item_of_an_incomplete_response(replies_with, finish, reason):
    server = replies_with(OPEN_CALL, finish)
    last_event = streamed(server, RESPONSES, ASKED)[-1]
    assert last_event.type == "response.incomplete"
    for response in (whole(server, RESPONSES, ASKED), last_event.response):
        assert [item.status for item in response.output] == ["completed", "incomplete"]
        assert (response.incomplete_details and response.incomplete_details.reason) == reason


def test_a_whole_call_is_complete_though_the_limit_came_with_it(replies_with):
    server = replies_with([piece(first(OSLO), calls=[Call("first", "a", OSLO)])], "length")
    assert whole(server, RESPONSES, ASKED).output[0].status == "completed"


def test_a_custom_tools_text_is_streamed_without_its_json(replies_with):
    parts = ['{"inp', 'ut": "*** Begin\\', 'n+\\"x', '\\""}']
    pieces = [*(piece(first(part)) for part in parts), piece(calls=[Call("first", "a", "".join(parts))])]
    events = streamed(replies_with(pieces), RESPONSES, ASKED | {"tools": [{"type": "custom", "name": "a"}]})
    deltas = of_type(events, "response.custom_tool_call_input.delta")
    assert [event.delta for event in deltas] == ["*** Begin", '\n+"x', '"']
    assert events[-1].response.output[0].input == '*** Begin\n+"x"'


def test_a_chats_custom_call_comes_back_as_its_text(replies_with):
    arguments = '{"input": "go"}'
    server = replies_with([piece(first(arguments), calls=[Call("first", "a", arguments)])])
    completion = whole(server, CHAT, ASKED | {"tools": [{"type": "custom", "custom": {"name": "a"}}]})
    assert completion.choices[0].message.tool_calls[0].custom.input == "go"


def test_a_custom_tools_text_is_the_same_wherever_its_arguments_are_split():
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices('a"\\\n/u{}é😀\x01', k=generator.randrange(12)))
        arguments = json.dumps({"input": text}, ensure_ascii=generator.random() < 0.5)
        reader = InputReader()
        read = ""
        while arguments:
            length = generator.randrange(1, 8)
            read += reader.feed(arguments[:length])
            arguments = arguments[length:]
        assert read + reader.finish() == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"x": 1, "input": "go"}', "go"), ('{"patch": "go"}', '{"patch": "go"}'), ('{"input": "g', "g"), ('{"in', "")],
)
def test_a_custom_tool_gets_what_there_is_of_odd_arguments(arguments, text):
    assert input_of(arguments) == text
