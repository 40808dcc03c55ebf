"""The messages and tools of a chat completion, reduced to the shapes that `Chat` takes: text, images and functions."""

from typing import Any

from msgspec import Struct

from ..engine.options import checked
from .answers import JsonObject
from .content import message_content, message_text
from .custom_tools import InputFormat, as_function


class CustomDefinition(Struct):
    """The `custom` of an entry in a request's `tools`."""

    name: str
    description: str | None = None
    format: InputFormat | None = None


def chat_fields(messages: list[JsonObject], tools: list[JsonObject], tool_choice: Any) -> JsonObject:
    """These fields of a `Chat`. What is malformed is passed on as it is, for `Chat` to refuse."""
    match tool_choice:
        case {"type": "custom", "custom": named}:
            tool_choice = {"function": named}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
            names = {_name_of(tool) for tool in allowed}
            tools = [tool for tool in tools if _name_of(tool) in names]
            tool_choice = mode
    return {
        "messages": [_plain_message(message) for message in messages],
        "tools": [_plain_tool(tool) for tool in tools],
        "tool_choice": tool_choice,
    }


def custom_tool_names(tools: list[JsonObject]) -> set[str | None]:
    """The names of the tools whose calls come back as free text."""
    return {_name_of(tool) for tool in tools if tool.get("type") == "custom"}


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return None


def _plain_tool(tool: JsonObject) -> JsonObject:
    if tool.get("type") != "custom":
        return tool
    custom = checked(tool.get("custom"), CustomDefinition)
    return {"function": as_function(custom.name, custom.description, custom.format)}


def _plain_message(message: JsonObject) -> JsonObject:
    role = message.get("role")
    if role == "function":  # This and `function_call` are the API's older shapes.
        role = "tool"
    content = message_content(role, message.get("content"))
    if refusal := message_text("assistant", message.get("refusal")):
        text = message_text(role, content)
        content = f"{text}\n{refusal}" if text else refusal

    calls = message.get("tool_calls")
    if isinstance(calls, list):
        calls = [_plain_call(call) for call in calls]
    if not calls and message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    return message | {"role": role, "content": content, "tool_calls": calls}


def _plain_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": text}}:
            return {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    return call
