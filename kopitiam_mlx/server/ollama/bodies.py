"""The fields of Ollama's requests, and what they are in the engine's terms."""

import math
import re
import time
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ...chat.messages import ToolCall
from ...engine.options import OPTION_NAMES, Options, checked
from ...errors import InputError
from ..answers import JsonObject
from ..exchange import Exchange
from ..served import ServedModel
from ..translating import ONE_PLAIN_CHOICE, options_of

MOST_CALLS = 256  # in one message
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = re.compile(r"\d+(?:\.\d*)?|\.\d+")
_DURATION_PART = re.compile(rf"({_NUMBER.pattern})({'|'.join(_SECONDS_IN)})")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern})+")


class OllamaBody(Struct, kw_only=True):
    """What every request that runs a model may have."""

    model: str = ""
    keep_alive: float | Annotated[str, Meta(max_length=64)] | None = None

    @property
    def keep_seconds(self) -> float | None:
        """How long the model should stay loaded after this request. A negative time is for ever."""
        if self.keep_alive is None:
            return None
        seconds = _seconds_in(self.keep_alive) if isinstance(self.keep_alive, str) else self.keep_alive
        return math.inf if seconds < 0 else seconds


def _seconds_in(duration: str) -> float:
    """Go writes a duration as "1h30m"."""
    sign = -1 if duration.startswith("-") else 1
    unsigned = duration.removeprefix("-")
    if _NUMBER.fullmatch(unsigned):
        return sign * float(unsigned)
    if not _DURATION.fullmatch(unsigned):
        raise InputError('keep_alive must be a number of seconds, or a duration such as "10m" or "1h30m"')
    return sign * sum(float(count) * _SECONDS_IN[unit] for count, unit in _DURATION_PART.findall(unsigned))


def nanoseconds(seconds: float) -> int:
    """Ollama's unit of time. It is never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


class RequestTimes(NamedTuple):
    """When a request came, and when its model was ready."""

    start: float
    loaded: float

    def durations(self) -> JsonObject:
        """The fields of an answer that ends now."""
        total = time.monotonic() - self.start
        return {"total_duration": nanoseconds(total), "load_duration": nanoseconds(self.loaded - self.start)}


async def use_model(exchange: Exchange, body: OllamaBody, model: ServedModel | None = None) -> RequestTimes:
    """Give the exchange its model, and obey `keep_alive`."""
    start = time.monotonic()
    seconds = body.keep_seconds
    await exchange.use_model(model)
    if seconds is not None:
        exchange.service.pool.keep_alive(exchange.model, seconds)
    return RequestTimes(start, time.monotonic())


class ReplyBody(OllamaBody, kw_only=True):
    """The fields that `/api/chat` and `/api/generate` share."""

    stream: bool = True
    format: Literal["", "json"] | JsonObject = ""
    options: JsonObject = {}
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0

    @property
    def thinking_fields(self) -> JsonObject:
        """`think` as a `Chat` has it."""
        return {"reasoning_effort": self.think} if isinstance(self.think, str) else {"think": self.think}


class TokenLimit(Struct):
    """The entry of `options` that has a name and values of its own. Any negative one is no limit."""

    num_predict: Annotated[int, Meta(le=2**31 - 1)] | None = None


def reply_options(exchange: Exchange, body: ReplyBody) -> Options:
    """The engine's options. Like Ollama, this ignores entries that it doesn't know, such as those for loading."""
    exchange.body |= {name: body.options[name] for name in (*OPTION_NAMES, "typical_p") if name in body.options}
    translated: JsonObject = {"top_logprobs": body.top_logprobs if body.logprobs else None}
    limit = checked(body.options, TokenLimit).num_predict
    if limit is not None:
        translated["max_tokens"] = max(limit, -1)
    if body.format != "":
        translated["json_schema"] = {"type": "object"} if body.format == "json" else body.format
    unsupported = {**ONE_PLAIN_CHOICE, "template": ("",)}
    return options_of(exchange, translated, unsupported, obeyed=("suffix", "top_logprobs"))


class OllamaMessage(Struct):
    """One message. Its images are in base64."""

    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=MOST_CALLS)] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def chat_messages(messages: list[OllamaMessage]) -> list[JsonObject]:
    """The messages in OpenAI's shapes. Calls and their results needn't have ids here, so they are given some."""
    translated = []
    unanswered: dict[str, str] = {}  # the names of the latest calls, by id
    for message in messages:
        role = message.role.lower()
        fields: JsonObject = {"role": role, "content": _content(message), "reasoning_content": message.thinking}
        if message.tool_calls:
            calls = [ToolCall(call.function, call.id or str(index)) for index, call in enumerate(message.tool_calls)]
            unanswered = {str(call.id): call.function.name for call in calls}
            fields["tool_calls"] = calls
        if role == "tool":
            call_id = message.tool_call_id or _first_call_to(message.tool_name, unanswered)
            unanswered.pop(call_id, None)
            fields |= {"tool_call_id": call_id, "name": message.tool_name}
        translated.append(fields)
    return translated


def _first_call_to(name: str | None, unanswered: dict[str, str]) -> str:
    return next((call_id for call_id, called in unanswered.items() if not name or name == called), "")


def _content(message: OllamaMessage) -> str | list[JsonObject]:
    """Ollama puts a message's images before its text."""
    if not message.images:
        return message.content or ""
    urls = [image if image.startswith("data:") else f"data:;base64,{image}" for image in message.images]
    images = [{"type": "image_url", "image_url": url} for url in urls]
    return [*images, {"type": "text", "text": message.content or ""}]
