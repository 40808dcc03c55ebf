"""The items of a request for a response: finding those that it refers to, and turning them into a chat's messages."""

from typing import Any

import msgspec
from msgspec import Struct

from ..engine.options import checked
from ..errors import InputError
from .answers import JsonObject
from .content import message_content, message_text, record_text
from .exchange import Exchange
from .failures import Refusal

_NOT_STORED = "isn't stored: it is too old, had store: false, or came before a restart. Send the whole conversation"


class CallItem(Struct):
    """An item that is a call to a function or to a custom tool."""

    name: str
    call_id: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None  # of a function
    input: str | None = None  # of a custom tool


def flat_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool, since templates have no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def all_items(exchange: Exchange, previous_response_id: str | None, given: list[JsonObject]) -> list[JsonObject]:
    """The chat of any previous response and then the given items, with each reference replaced by its item."""
    store = exchange.service.responses
    earlier = store.chat(previous_response_id) if previous_response_id else []
    if earlier is None:
        raise Refusal(400, f"previous_response_id: that response {_NOT_STORED}", code="previous_response_not_found")

    items: list[JsonObject | bytes] = [*earlier]
    for position, item in enumerate(given):
        item_id = _referred_id(item)
        found = item if item_id is None else store.item(item_id)
        if found is None:
            raise Refusal(404, f"input[{position}]: the item that it refers to {_NOT_STORED}")
        items.append(found)

    # A small body can refer to a large item many times.
    stored_bytes = sum(len(item) for item in items if isinstance(item, bytes))
    most_bytes = exchange.service.body_limits.most_bytes
    if stored_bytes > most_bytes:
        raise Refusal(413, f"the items that the request refers to are over the limit of {most_bytes:,} bytes")
    exchange.note_size(stored_bytes)
    return [msgspec.json.decode(item) if isinstance(item, bytes) else item for item in items]


def _referred_id(item: JsonObject) -> str | None:
    """A reference may leave out its type, as a message may."""
    is_bare = item.get("type") is None and "role" not in item and "content" not in item
    if not is_bare and item.get("type") != "item_reference":
        return None
    if not isinstance(item.get("id"), str):
        raise InputError("input: an item needs content, or the id of an item that it refers to")
    return item["id"]


def chat_messages(items: list[JsonObject]) -> list[JsonObject]:
    """The items as messages in the shapes of chat completions."""
    messages: list[JsonObject] = []
    for item in items:
        _add_item(messages, item)
    for message in messages:
        for name in ("content", "reasoning_content"):
            if message["role"] == "assistant" and name in message:
                message[name] = "\n".join(message[name])
    return messages


def _add_item(messages: list[JsonObject], item: JsonObject) -> None:
    """An assistant's reasoning, text and calls are separate items in this API, and one message to a template."""
    role = item.get("role") or "user"
    match item.get("type") or "message":
        case "message" if role == "assistant":
            message = _assistant_message(messages, without=("content",))
            message.setdefault("content", []).append(message_text(role, item.get("content")))
        case "message":
            messages.append({"role": role, "content": message_content(role, item.get("content"))})
        case "reasoning":
            if reasoning := message_text("assistant", item.get("content") or item.get("summary")):
                message = _assistant_message(messages, without=("content", "reasoning_content"))
                message.setdefault("reasoning_content", []).append(reasoning)
        case "function_call" | "custom_tool_call" as kind:
            call = checked(item, CallItem)
            arguments = call.arguments if kind == "function_call" else {"input": call.input}
            function = {"name": flat_name(call.namespace, call.name), "arguments": arguments}
            calls = _assistant_message(messages).setdefault("tool_calls", [])
            calls.append({"id": call.call_id, "function": function})
        case "function_call_output" | "custom_tool_call_output":
            output = message_content("tool", item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        case "additional_tools":
            pass  # They are offered with the request's other tools.
        case str(kind) if kind.endswith("_call"):  # The model isn't offered built-in tools, so it reads this as text.
            _assistant_message(messages).setdefault("content", []).append(record_text(item))
        case str():
            if text := record_text(item):
                messages.append({"role": "user", "content": text})
        case _:
            raise InputError("input: an item's type must be a text")


def _assistant_message(messages: list[JsonObject], without: tuple[str, ...] = ()) -> JsonObject:
    """The last message, if it is the assistant's and has none of the fields in `without`. Otherwise, a new one.

    A message with calls is always added to, because nothing may come between it and their results.
    """
    if messages and messages[-1]["role"] == "assistant":
        last = messages[-1]
        if "tool_calls" in last or not any(field in last for field in without):
            return last
    messages.append({"role": "assistant"})
    return messages[-1]
