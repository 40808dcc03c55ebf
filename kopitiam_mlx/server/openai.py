"""OpenAI's chat completions, completions and models, with llama-server's `timings`."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..chat.parsing import Call, CallPart
from ..engine.infill import InfillWriter
from ..engine.options import checked
from ..engine.reply import Piece, Reply, as_tool_call
from ..engine.requests import Request
from ..errors import InputError
from .answers import ApiAnswer, JsonObject, event
from .chat_completion_input import chat_fields, custom_tool_names
from .custom_tools import input_of
from .exchange import Exchange
from .llama import timings_of
from .logprobs import CompletionLogprobs, LogprobWriter, are_many
from .prompt_progress import ProgressReports
from .served import ServedModel
from .translating import (
    ResponseFormat,
    TextsOrTokens,
    chat_of,
    format_options,
    jobs_of,
    options_of,
    plain_prompt,
    prompts_of,
    start_requests,
)

MOST_CHOICES = 128
MOST_ECHOED_LOGPROBS = 1 << 19  # in one answer, where each takes about 100 bytes
ChoiceCount = Annotated[int, Meta(ge=1, le=MOST_CHOICES)]
TopCount = Annotated[int, Meta(ge=-1, le=100)]  # how many of the likeliest tokens to list at each position


class StreamOptions(Struct, frozen=True):
    """A request's `stream_options`."""

    include_usage: bool | None = None


class OpenAiBody(Struct, kw_only=True):
    """The fields that chats and completions share, beyond the engine's own options."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: ChoiceCount = 1
    response_format: ResponseFormat | None = None
    logprobs: bool | TopCount = False  # Chats give a flag here and the count in `top_logprobs`. Completions, the count.
    top_logprobs: TopCount = 0
    # These are llama-server's.
    n_cmpl: ChoiceCount | None = None
    n_probs: TopCount = 0
    timings_per_token: bool = False
    return_progress: bool = False

    @property
    def choices(self) -> int:
        """How many replies each prompt gets."""
        return self.n_cmpl or self.n

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not False or self.top_count > 0

    @property
    def top_count(self) -> int:
        """How many of the likeliest tokens to list at each position."""
        count = 0 if isinstance(self.logprobs, bool) else self.logprobs
        return max(count, self.top_logprobs, self.n_probs, 0)

    @property
    def logprobs_per_token(self) -> int:
        return 1 + self.top_count if self.wants_logprobs else 0

    def as_options(self) -> dict[str, Any]:
        """The engine's options for these fields."""
        options = format_options(self.response_format)
        if self.wants_logprobs:
            options["top_logprobs"] = self.top_count
        return options


class ChatCompletionBody(OpenAiBody, kw_only=True):
    """A request for a chat completion. `Chat` checks its messages and tools further."""

    messages: list[JsonObject]
    tools: list[JsonObject] = []
    tool_choice: Any = None
    verbosity: str | None = None


class CompletionBody(OpenAiBody, kw_only=True):
    """A request to continue one or more prompts."""

    prompt: TextsOrTokens
    suffix: str = ""  # the text that follows the completion
    echo: bool = False


async def chat_completions(exchange: Exchange) -> ApiAnswer:
    """Handle `POST /chat/completions`."""
    body = checked(exchange.body, ChatCompletionBody)
    await exchange.use_model()
    replies = await start_requests(exchange, await exchange.off_loop(chat_request, exchange, body))
    return ChatCompletionAnswer(exchange, body, replies)


def chat_request(exchange: Exchange, body: ChatCompletionBody) -> Request:
    """The engine's request for a chat completion."""
    chat = chat_of(exchange, exchange.body | chat_fields(body.messages, body.tools, body.tool_choice))
    if body.verbosity:
        chat.chat_template_kwargs.setdefault("verbosity", body.verbosity)
    # The last message's role decides whether it is continued. vLLM's flags for that are accepted only if they agree.
    is_continued = chat.messages[-1].role == "assistant"
    unsupported = {
        "continue_final_message": (is_continued,),
        "add_generation_prompt": (not is_continued,),
        "echo": (False,),
    }
    options = options_of(exchange, body.as_options(), also_unsupported=unsupported)
    return Request(chat, options, body.choices)


async def completions(exchange: Exchange) -> ApiAnswer:
    """Handle `POST /completions`."""
    body = checked(exchange.body, CompletionBody)
    await exchange.use_model()
    requests = await exchange.off_loop(_completion_requests, exchange, body)
    jobs = await exchange.off_loop(jobs_of, exchange, requests)
    echoes = []
    if body.echo:
        _check_echo_size(sum(job.prompt_length for job in jobs) * body.logprobs_per_token)
        echoes = await exchange.off_loop(_echoes, exchange, requests)
    return CompletionAnswer(exchange, body, exchange.start(jobs), echoes)


def _completion_requests(exchange: Exchange, body: CompletionBody) -> list[Request]:
    translated = body.as_options() | {"prompt_logprobs": body.echo and body.wants_logprobs}
    options = options_of(exchange, translated, also_unsupported={}, obeyed=["suffix"])
    given = prompts_of(body.prompt)
    check_choices(len(given) * body.choices)
    prompts = [plain_prompt(exchange, prompt) for prompt in given]
    if body.suffix:
        prompts = [_before_suffix(exchange, prompt, body) for prompt in prompts]
    return [Request(prompt, options, body.choices) for prompt in prompts]


def check_choices(count: int) -> None:
    """Refuse a request that would have too many replies."""
    if count > MOST_CHOICES:
        raise InputError(f"prompt and n ask for more than {MOST_CHOICES} choices")


def _before_suffix(exchange: Exchange, prompt: str | list[int], body: CompletionBody) -> list[int]:
    if body.echo or not isinstance(prompt, str):
        raise InputError("suffix needs a prompt that is a text, and no echo")
    return InfillWriter(exchange.engine.preparer.codec, exchange.engine.context).whole(prompt, body.suffix)


def _check_echo_size(logprobs: int) -> None:
    if logprobs > MOST_ECHOED_LOGPROBS:
        raise InputError(
            f"echo with logprobs asks for {logprobs:,} log-probabilities, over the limit of {MOST_ECHOED_LOGPROBS:,}; "
            "send fewer prompts at once, or lower logprobs"
        )


def _echoes(exchange: Exchange, requests: list[Request]) -> list[str]:
    """The text of each choice's prompt."""
    echoes = []
    for request in requests:
        prompt = request.prompt
        text = exchange.engine.preparer.codec.decode(prompt) if isinstance(prompt, list) else str(prompt)
        echoes += [text] * request.choices
    return echoes


async def models(exchange: Exchange) -> JsonObject:
    """Handle `GET /models` and `GET /models/NAME`.

    OpenAI and Anthropic have the same routes, so the answer has the fields of both.
    """
    await exchange.wait_for_start()
    service = exchange.service
    if name := exchange.request.path_params.get("name"):
        return _model_entry(exchange.find_model(name), service.created)
    data = [_model_entry(model, service.created) for model in service.pool.models]
    return {"object": "list", "data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}


def _model_entry(model: ServedModel, created: int) -> JsonObject:
    inputs = ["text", "image"] if model.has_vision else ["text"]
    most_tokens = model.context and model.context - 1  # A prompt and its reply share the context, and each has a token.
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "local",
        "aliases": model.other_names,
        "status": {"value": model.state},
        "meta": {"n_ctx": model.context},
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "max_input_tokens": most_tokens,
        "max_tokens": most_tokens,
    }


class ChoicesAnswer(ApiAnswer):
    """What the answers of chats and completions share. Each reply is one of the `choices`."""

    whole_object: str  # the `object` field of a whole response
    chunk_object: str  # and of a stream's chunk

    def __init__(self, exchange: Exchange, body: OpenAiBody, replies: list[Reply]) -> None:
        self._replies = replies
        self._body = body
        self._has_logprobs = body.wants_logprobs
        self._logprob_writer = LogprobWriter(exchange.engine.preparer.codec)
        self._progress = ProgressReports(replies if body.return_progress else [])
        self._common_fields = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": exchange.model.name,
            "system_fingerprint": "kopitiam-mlx",
        }

    @property
    def is_slow_to_encode(self) -> bool:
        return self._has_logprobs and are_many(self._tokens_due() * self._body.logprobs_per_token)

    def _tokens_due(self) -> int:
        """How many tokens are to be encoded at once. A stream has only a few at a time."""
        return 0 if self._body.stream else sum(reply.usage.tokens for reply in self._replies)

    def _response(self, choices: list[JsonObject]) -> JsonObject:
        return {
            **self._common_fields,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
            "timings": timings_of(self._replies[0]),
        }

    def _chunk(self, choices: list[JsonObject], **fields: Any) -> bytes:
        return event({**self._common_fields, "object": self.chunk_object, "choices": choices, **fields})

    def _piece_chunk(self, choice: JsonObject) -> bytes:
        if self._body.timings_per_token:
            return self._chunk([choice], timings=timings_of(self._replies[choice["index"]]))
        return self._chunk([choice])

    def _last_chunks(self, empty_content: JsonObject) -> Iterator[bytes]:
        """Each choice's finish reason, the usage if it was asked for, and the end of the stream."""
        for index, reply in enumerate(self._replies):
            choice = {"index": index, **empty_content, "finish_reason": reply.finish}
            yield self._chunk([choice], timings=timings_of(reply))
        if self._body.stream_options.include_usage:
            yield self._chunk([], usage=self._usage(), timings=timings_of(self._replies[0]))
        yield b"data: [DONE]\n\n"

    def _usage(self) -> JsonObject:
        first_choices = self._replies[:: self._body.choices]  # A prompt counts once, however many choices it has.
        prompt_tokens = sum(reply.usage.prompt_tokens for reply in first_choices)
        cached_tokens = sum(reply.usage.cached_tokens for reply in first_choices)
        completion_tokens = sum(reply.usage.tokens for reply in self._replies)
        reasoning_tokens = sum(reply.usage.reasoning_tokens for reply in self._replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }


class ChatCompletionAnswer(ChoicesAnswer):
    """The answer to a chat: a message for each choice."""

    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, body: ChatCompletionBody, replies: list[Reply]) -> None:
        super().__init__(exchange, body, replies)
        self._custom_tools = custom_tool_names(body.tools)
        self._unopened = set(range(len(replies)))  # the choices whose role is still to be sent
        self._calls_started = [0] * len(replies)

    def whole(self) -> JsonObject:
        choices = [
            {
                "index": index,
                "message": self._message(reply),
                "logprobs": self._logprobs(reply.pieces),
                "finish_reason": reply.finish,
            }
            for index, reply in enumerate(self._replies)
        ]
        return self._response(choices)

    def progress(self) -> Iterator[bytes]:
        for index, report in self._progress.due():
            if index in self._unopened:
                yield self._role_chunk(index)
            yield self._chunk([{"index": index, "delta": {}, "finish_reason": None}], **report)

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        if index in self._unopened:
            yield self._role_chunk(index)
        delta: JsonObject = {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.text:
            delta["content"] = piece.text
        if piece.call_parts:
            delta["tool_calls"] = [self._call_delta(index, call) for call in _joined(piece.call_parts)]
        if delta or piece.likelihood:
            choice = {"index": index, "delta": delta, "logprobs": self._logprobs([piece]), "finish_reason": None}
            yield self._piece_chunk(choice)

    def closing(self) -> Iterator[bytes]:
        for index in sorted(self._unopened):  # These choices generated nothing.
            yield self._role_chunk(index)
        yield from self._last_chunks({"delta": {}})

    def _role_chunk(self, index: int) -> bytes:
        self._unopened.remove(index)
        return self._chunk([{"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])

    def _call_delta(self, index: int, part: CallPart) -> JsonObject:
        """Only a call's first delta has its id and name, because clients join every field that comes again.

        A chunk's type has no custom calls, so those are streamed as the functions that the model sees.
        """
        if part.number < self._calls_started[index]:
            return {"index": part.number, "function": {"arguments": part.arguments}}
        self._calls_started[index] += 1
        return {"index": part.number, **as_tool_call(Call(part.id, part.name, part.arguments))}

    def _message(self, reply: Reply) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls := _joined(part for piece in reply.pieces for part in piece.call_parts):
            message["content"] = reply.text or None  # OpenAI gives null for a message that has only calls.
            message["tool_calls"] = [self._tool_call(call) for call in calls]
        return message

    def _tool_call(self, call: CallPart) -> JsonObject:
        if call.name in self._custom_tools:
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": input_of(call.arguments)}}
        return as_tool_call(Call(call.id, call.name, call.arguments))

    def _logprobs(self, pieces: list[Piece]) -> JsonObject | None:
        if not self._has_logprobs:
            return None
        return {"content": self._logprob_writer.entries(pieces), "refusal": None}


class CompletionAnswer(ChoicesAnswer):
    """The answer to a request for completions. `echoes` has each choice's prompt, if its text is to start with that."""

    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, exchange: Exchange, body: OpenAiBody, replies: list[Reply], echoes: list[str]) -> None:
        super().__init__(exchange, body, replies)
        self._unsent_echoes = dict(enumerate(echoes))
        self._logprobs = [CompletionLogprobs(self._logprob_writer) for _ in replies]

    def whole(self) -> JsonObject:
        choices = []
        for index, reply in enumerate(self._replies):
            choices.append(self._choice(index, reply.pieces) | {"finish_reason": reply.finish})
        return self._response(choices)

    def progress(self) -> Iterator[bytes]:
        for index, report in self._progress.due():
            yield self._chunk([{"index": index, "text": "", "logprobs": None, "finish_reason": None}], **report)

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        if piece.text or piece.likelihood:
            yield self._piece_chunk(self._choice(index, [piece]))

    def closing(self) -> Iterator[bytes]:
        for index in list(self._unsent_echoes):  # These choices generated nothing.
            yield self._chunk([self._choice(index, [])])
        yield from self._last_chunks({"text": "", "logprobs": None})

    def _tokens_due(self) -> int:
        return super()._tokens_due() + sum(len(self._replies[index].prompt) for index in self._unsent_echoes)

    def _choice(self, index: int, pieces: list[Piece]) -> JsonObject:
        """These pieces of a choice, after its echo if that is still to be sent."""
        echo = self._unsent_echoes.pop(index, "")
        text = echo + "".join(piece.text for piece in pieces)
        logprobs = self._logprobs[index].next(self._replies[index], echo, pieces) if self._has_logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}


def _joined(parts: Iterable[CallPart]) -> list[CallPart]:
    """One part for each call, with the arguments of all its parts."""
    calls = []
    for _, group in itertools.groupby(parts, key=lambda part: part.number):
        same_call = list(group)
        calls.append(same_call[0]._replace(arguments="".join(part.arguments for part in same_call)))
    return calls
