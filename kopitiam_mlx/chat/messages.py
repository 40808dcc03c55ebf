"""A chat, in OpenAI's shapes. Every other API is translated to these."""

import hashlib
import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..errors import InputError

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
_ID_LENGTH = 9  # Mistral's templates take no other.


class Part(Struct):
    type: str
    text: str | None = None


class Function(Struct):
    name: ToolName
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: Function
    id: str | None = None


class Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for it
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Signature(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Signature
    type: Literal["function"] = "function"


class NamedTool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Chat(Struct, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=100_000)]
    tools: Annotated[list[Tool], Meta(max_length=1024)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    think: bool | None = None
    reasoning_effort: Annotated[str, Meta(pattern="^[a-z]{1,16}$")] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def offered(self) -> list[Signature]:
        """The tools that the model is told of."""
        return [] if self.tool_choice == "none" else [tool.function for tool in self.tools]

    @property
    def demanded(self) -> list[Signature]:
        """The reply must call one of these, if there are any."""
        if self.tool_choice in ("auto", "none"):
            return []
        named = self.tool_choice.function.name if isinstance(self.tool_choice, NamedTool) else None
        if found := [tool for tool in self.offered if named in (None, tool.name)]:
            return found
        raise InputError("tool_choice asks for a tool that isn't in tools")


def text_of(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.text is None:
            raise InputError(f"this model takes only text, not a part of type {part.type[:40]!r}")
    return "\n".join(part.text or "" for part in content)


def new_call_id() -> str:
    return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]


def short_call_id(given: str) -> str:
    is_short = len(given) == _ID_LENGTH and given.isalnum()
    return given if is_short else hashlib.sha256(given.encode()).hexdigest()[:_ID_LENGTH]
