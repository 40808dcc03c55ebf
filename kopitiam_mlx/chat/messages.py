"""A chat, in OpenAI's shapes. Every other API is translated to these."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..errors import InputError

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
CALL_ID_LENGTH = 9  # Every template accepts ids of this length, and some accept no other.
# It replaces what the model can't read in a tool's result. Refusing that would end an agent's whole chat.
NOT_TEXT = "[something that isn't text was left out here]"


class ImageUrl(Struct):
    """Where an image is. Only a `data:` URL is taken."""

    url: str


class Part(Struct):
    """One part of a message's content: a text, or an image as a URL or as a file's bytes. Any other is refused."""

    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None
    image: bytes | None = None

    @property
    def is_image(self) -> bool:
        return self.image_url is not None or self.image is not None

    @property
    def url(self) -> str:
        """An image's URL, in whichever form it came."""
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url or ""


class Function(Struct):
    """The tool that a call or a `tool_choice` names, and a call's arguments as an object or as JSON text."""

    name: ToolName
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    """A call that the assistant made earlier in the chat."""

    function: Function
    id: str | None = None


class Message(Struct):
    """One message of a chat, as the client sent it."""

    role: Annotated[str, Meta(min_length=1)]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for `reasoning_content`
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @property
    def reasoning_text(self) -> str:
        """Its reasoning, under whichever name it came."""
        return self.reasoning_content or self.reasoning or ""

    @property
    def image_count(self) -> int:
        return sum(part.is_image for part in self.content) if isinstance(self.content, list) else 0


class Signature(Struct):
    """What the model is told about a tool."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None  # whether a grammar holds calls to that schema


class Tool(Struct):
    """An entry in a request's `tools`."""

    function: Signature
    type: Literal["function"] = "function"


class NamedTool(Struct):
    """A `tool_choice` that demands a call to one particular tool."""

    function: Function
    type: Literal["function"] = "function"


class Chat(Struct, kw_only=True):
    """All of a request that goes into its prompt: the messages, the tools and the template's variables."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=100_000)]
    tools: Annotated[list[Tool], Meta(max_length=1024)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    think: bool | None = None
    reasoning_effort: Annotated[str, Meta(pattern="^[a-z]{1,16}$")] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def image_count(self) -> int:
        return sum(message.image_count for message in self.messages)

    @property
    def offered(self) -> list[Signature]:
        """The tools that the model is told about. `tool_choice` doesn't change them, so the prompt stays cached."""
        return [tool.function for tool in self.tools]

    @property
    def demanded(self) -> list[Signature]:
        """The tools of which the reply must call one. It is empty if the reply needn't call any."""
        if self.tool_choice in ("auto", "none"):
            return []
        tools = self.offered
        if isinstance(self.tool_choice, NamedTool):
            tools = [tool for tool in tools if tool.name == self.tool_choice.function.name]
        if not tools:
            raise InputError("tool_choice asks for a tool that isn't in tools")
        return tools


def text_of(content: str | list[Part] | None) -> str:
    """A message's content as one string, with a newline between its parts."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if part.text is None:
            raise unreadable_part(part.type)
        texts.append(part.text)
    return "\n".join(texts)


def unreadable_part(kind: str) -> InputError:
    """The error for a part of this type that is neither a text nor an image."""
    return InputError(f"a message may hold only text and inline images, and this part of type {kind[:40]!r} is neither")


def new_call_id() -> str:
    """A random id for a call that the model has just made."""
    return secrets.token_hex(CALL_ID_LENGTH)[:CALL_ID_LENGTH]
