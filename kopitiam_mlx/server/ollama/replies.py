"""Ollama's `/api/chat` and `/api/generate`."""

import abc
import json
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from ...engine.infill import InfillWriter
from ...engine.options import checked
from ...engine.reply import Piece, Reply
from ...engine.requests import Request
from ...errors import InputError
from ..answers import ApiAnswer, JsonObject
from ..exchange import Exchange
from ..failures import Refusal
from ..logprobs import LogprobWriter, are_many
from ..translating import chat_of, start_requests
from .bodies import OllamaMessage, ReplyBody, RequestTimes, chat_messages, nanoseconds, reply_options, use_model
from .catalog import tagged


class OllamaChatBody(ReplyBody, kw_only=True):
    """A request for a chat's next message. `Chat` checks its tools."""

    messages: list[OllamaMessage] = msgspec.field(default_factory=list)
    tools: list[JsonObject] = msgspec.field(default_factory=list)


class GenerateBody(ReplyBody, kw_only=True):
    """A request for the answer to one prompt. `context` has the tokens of an earlier prompt and its answer."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = msgspec.field(default_factory=list)
    context: list[int] = msgspec.field(default_factory=list)
    raw: bool = False


async def chat(exchange: Exchange) -> ApiAnswer | JsonObject:
    """Handle `POST /api/chat`."""
    body = checked(exchange.body, OllamaChatBody)
    if not body.messages:
        return await _load_or_unload(exchange, body) | {"message": {"role": "assistant", "content": ""}}
    times = await use_model(exchange, body)
    request = await exchange.off_loop(_chat_request, exchange, body)
    return OllamaChatAnswer(exchange, body, await _started(exchange, body, request), times)


def _chat_request(exchange: Exchange, body: OllamaChatBody) -> Request:
    fields = {"messages": chat_messages(body.messages), "tools": body.tools, **body.thinking_fields}
    return Request(chat_of(exchange, fields), reply_options(exchange, body))


async def generate(exchange: Exchange) -> ApiAnswer | JsonObject:
    """Handle `POST /api/generate`."""
    body = checked(exchange.body, GenerateBody)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(exchange, body) | {"response": ""}
    times = await use_model(exchange, body)
    request = await exchange.off_loop(_generate_request, exchange, body)
    return GenerateAnswer(exchange, body, await _started(exchange, body, request), times)


def _generate_request(exchange: Exchange, body: GenerateBody) -> Request:
    options = reply_options(exchange, body)
    if body.raw and (body.system or body.context or body.images):
        raise InputError("a raw prompt can't have system, context or images")
    if body.suffix and (body.context or body.images):
        raise InputError("a prompt with a suffix can't have context or images")
    if body.raw:
        return Request(body.prompt, options)
    if body.suffix:
        writer = InfillWriter(exchange.engine.preparer.codec, exchange.engine.context)
        return Request(writer.whole(body.prompt, body.suffix), options)
    messages = [OllamaMessage("system", body.system)] if body.system else []
    messages.append(OllamaMessage("user", body.prompt, images=body.images))
    fields = {"messages": chat_messages(messages), **body.thinking_fields}
    return Request(chat_of(exchange, fields), options, earlier_tokens=body.context)


async def _started(exchange: Exchange, body: ReplyBody, request: Request) -> Reply:
    exchange.body["stream"] = body.stream  # Unlike the other APIs, this one streams unless it is told not to.
    (reply,) = await start_requests(exchange, request)
    return reply


async def _load_or_unload(exchange: Exchange, body: ReplyBody) -> JsonObject:
    """A request with nothing to answer loads its model, or with a `keep_alive` of 0 unloads it."""
    model = exchange.find_model(body.model)
    unloads = body.keep_seconds == 0
    if unloads:
        exchange.service.pool.keep_alive(model, 0)
    else:
        await use_model(exchange, body, model)
    return _heading(tagged(model.name), done=True) | {"done_reason": "unload" if unloads else "load"}


def _heading(model: str, done: bool) -> JsonObject:
    return {"model": model, "created_at": datetime.now(UTC), "done": done}


def _line(fields: JsonObject) -> bytes:
    return msgspec.json.encode(fields) + b"\n"


class OllamaAnswer(ApiAnswer):
    """What both routes' answers share. A stream has one JSON object on each line."""

    stream_type = b"application/x-ndjson"

    def __init__(self, exchange: Exchange, body: ReplyBody, reply: Reply, times: RequestTimes) -> None:
        self._reply = reply
        self._model = tagged(exchange.model.name)
        self._times = times
        self._logprobs_per_token = 1 + body.top_logprobs if body.logprobs and not body.stream else 0
        self._logprob_writer = LogprobWriter(exchange.engine.preparer.codec)

    @abc.abstractmethod
    def _content(self, pieces: list[Piece]) -> JsonObject:
        """The fields that hold what these pieces say."""

    @property
    def is_slow_to_encode(self) -> bool:
        return are_many(self._reply.usage.tokens * self._logprobs_per_token)

    def whole(self) -> JsonObject:
        return self._last(self._reply.pieces)

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        if piece.text or piece.reasoning or piece.calls or piece.likelihood:
            yield _line(self._fields([piece], done=False))

    def closing(self) -> Iterator[bytes]:
        yield _line(self._last([]))

    def ping(self) -> bytes:
        """Every line must be an answer, so this is one with no text."""
        return _line(self._fields([], done=False))

    def failure(self, refusal: Refusal) -> bytes:
        return _line(refusal.ollama_body)

    def _fields(self, pieces: list[Piece], done: bool) -> JsonObject:
        fields = _heading(self._model, done) | self._content(pieces)
        if logprobs := self._logprob_writer.entries(pieces):
            fields["logprobs"] = logprobs
        return fields

    def _last(self, pieces: list[Piece]) -> JsonObject:
        usage = self._reply.usage
        return self._fields(pieces, done=True) | {
            "done_reason": "length" if self._reply.finish == "length" else "stop",
            **self._times.durations(),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(usage.prompt_seconds),
            "eval_count": usage.tokens,
            "eval_duration": nanoseconds(usage.seconds),
        }


def _thinking(pieces: list[Piece]) -> JsonObject:
    reasoning = "".join(piece.reasoning for piece in pieces)
    return {"thinking": reasoning} if reasoning else {}


class OllamaChatAnswer(OllamaAnswer):
    """A chat's next message. A call is given once it is whole, because its arguments are an object."""

    _calls_given = 0

    def _content(self, pieces: list[Piece]) -> JsonObject:
        message = {"role": "assistant", "content": "".join(piece.text for piece in pieces), **_thinking(pieces)}
        calls = []
        for piece in pieces:
            for call in piece.calls:
                function = {"index": self._calls_given, "name": call.name, "arguments": json.loads(call.arguments)}
                calls.append({"id": call.id, "function": function})
                self._calls_given += 1
        if calls:
            message["tool_calls"] = calls
        return {"message": message}


class GenerateAnswer(OllamaAnswer):
    """The answer to one prompt. It ends with the `context` that continues it, unless tokens can't stand for that."""

    def __init__(self, exchange: Exchange, body: GenerateBody, reply: Reply, times: RequestTimes) -> None:
        super().__init__(exchange, body, reply, times)
        self._has_context = not (body.raw or body.images)

    def _content(self, pieces: list[Piece]) -> JsonObject:
        return {"response": "".join(piece.text for piece in pieces), **_thinking(pieces)}

    def _last(self, pieces: list[Piece]) -> JsonObject:
        context = {"context": self._reply.prompt + self._reply.tokens} if self._has_context else {}
        return super()._last(pieces) | context
