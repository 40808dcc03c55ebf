"""OpenAI's chat completions, completions and models, with llama-server's `timings`."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta

from ..chat.parsing import Call
from ..engine.options import checked
from ..engine.reply import Likelihood, Piece, Reply
from ..engine.requests import Request
from ..errors import InputError
from .exchange import Answer, Exchange, event
from .translating import MOST_CHOICES, Common, Format, chat_of, options_of, started

Top = Annotated[int, Meta(ge=-1, le=100)]
Texts = str | list[str | int | list[int]]


class _Body(Common, kw_only=True):
    response_format: Format | None = None
    logprobs: bool | Top = False
    top_logprobs: Top = 0

    def as_options(self) -> dict[str, Any]:
        is_wanted = self.logprobs is not False or self.top_logprobs > 0
        top = max(self.top_logprobs, 0 if isinstance(self.logprobs, bool) else self.logprobs, 0)
        return {"top_logprobs": top if is_wanted else None} | (self.response_format or Format(type="text")).as_options()


class _ChatBody(_Body, kw_only=True):
    verbosity: str | None = None


class _CompletionBody(_Body, kw_only=True):
    prompt: Texts
    echo: bool = False


async def chat(exchange: Exchange) -> Answer:
    body, chat = checked(exchange.body, _ChatBody), chat_of(exchange, exchange.body)
    if body.verbosity:
        chat.chat_template_kwargs.setdefault("verbosity", body.verbosity)
    is_continued = chat.messages[-1].role == "assistant"
    flags = {"continue_final_message": (is_continued,), "add_generation_prompt": (not is_continued,), "echo": (False,)}
    options = options_of(exchange, body.as_options(), **flags)
    return _ChatAnswer(exchange, body, await started(exchange, Request(chat, options, body.n)))


async def completions(exchange: Exchange) -> Answer:
    body = checked(exchange.body, _CompletionBody)
    scores = body.echo and body.as_options()["top_logprobs"] is not None
    options, prompts = (
        options_of(exchange, body.as_options(), {"prompt_logprobs": scores}),
        listed(body.prompt, "prompt"),
    )
    if len(prompts) * body.n > MOST_CHOICES:
        raise InputError(f"prompt and n ask for more than {MOST_CHOICES} choices")
    replies = await started(exchange, *(Request(prompt, options, body.n) for prompt in prompts))
    echoed = [p if isinstance(p, str) else exchange.engine.preparer.codec.decode(p) for p in prompts if body.echo]
    return _CompletionAnswer(exchange, body, replies, echoed)


def listed(given: Texts, name: str) -> list[Any]:
    """A text, token ids, or a list of either."""
    if isinstance(given, str) or all(isinstance(item, int) for item in given):
        return [given]
    if any(isinstance(item, int) for item in given):
        raise InputError(f"{name}: a list can't mix token ids and texts")
    return given


async def models(exchange: Exchange) -> Any:
    service = exchange.service
    model = {"id": service.name, "object": "model", "created": service.created, "owned_by": "local"}
    model |= {"meta": {"n_ctx": service.engine.context}}
    return model if exchange.request.path_params.get("name") else {"object": "list", "data": [model]}


def timings(reply: Reply) -> dict[str, float]:
    """The first token comes with the prompt, so the rate of generation leaves it out."""
    usage, figures = reply.usage, dict[str, float]()
    new = usage.prompt_tokens - usage.cached_tokens
    for name, count, timed, seconds in (
        ("prompt", new, new, usage.prompt_seconds),
        ("predicted", usage.tokens, usage.tokens - 1, usage.seconds),
    ):
        figures |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds}
        figures[f"{name}_per_token_ms"] = 1000 * seconds / timed if seconds else 0.0
        figures[f"{name}_per_second"] = timed / seconds if seconds else 0.0
    return {"cache_n": usage.cached_tokens, **figures, "draft_n": usage.drafted, "draft_n_accepted": usage.accepted}


class _Choices(Answer):
    whole_kind: str
    chunk_kind: str

    def __init__(self, exchange: Exchange, body: _Body, replies: list[Reply]) -> None:
        self.replies, self._body, self._vocabulary = replies, body, exchange.engine.preparer.codec.vocabulary
        self._has_logprobs = body.as_options()["top_logprobs"] is not None
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": exchange.service.name,
            "system_fingerprint": "kopitiam-mlx",
        }

    def _chunk(self, choices: list[Any], **more: Any) -> bytes:
        return event({**self._head, "object": self.chunk_kind, "choices": choices, **more})

    def _whole(self, choices: list[Any]) -> Any:
        figures = {"usage": self._usage(), "timings": timings(self.replies[0])}
        return {**self._head, "object": self.whole_kind, "choices": choices, **figures}

    def _closing(self, nothing: dict[str, Any]) -> Iterator[bytes]:
        for index, reply in enumerate(self.replies):
            yield self._chunk([{"index": index, **nothing, "finish_reason": reply.finish}], timings=timings(reply))
        if self._body.stream_options.include_usage:
            yield self._chunk([], usage=self._usage(), timings=timings(self.replies[0]))
        yield b"data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        prompts, usages = [reply.usage for reply in self.replies[:: self._body.n]], [r.usage for r in self.replies]
        prompt, tokens = sum(usage.prompt_tokens for usage in prompts), sum(usage.tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
        }

    def _token(self, token: int, logprob: float | None) -> dict[str, Any]:
        spelling = self._vocabulary.bytes_of(token)
        return {"id": token, "token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": logprob}

    def _entries(self, likelihoods: list[Likelihood | None]) -> list[dict[str, Any]]:
        return [
            self._token(token, logprob) | {"top_logprobs": [self._token(*other) for other in top]}
            for token, logprob, top in filter(None, likelihoods)
        ]


class _ChatAnswer(_Choices):
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def whole(self) -> Any:
        choices = []
        for index, reply in enumerate(self.replies):
            message: dict[str, Any] = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
            message |= _present(reasoning_content=reply.reasoning, tool_calls=list(map(_call, reply.calls)))
            logprobs = self._logprobs(reply.pieces)
            choices.append({"index": index, "message": message, "logprobs": logprobs, "finish_reason": reply.finish})
        return self._whole(choices)

    def opening(self) -> Iterator[bytes]:
        self._calls = [0] * len(self.replies)
        for index in range(len(self.replies)):
            yield self._chunk([{"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        calls = [{"index": number} | _call(call) for number, call in enumerate(piece.calls, self._calls[index])]
        self._calls[index] += len(calls)
        delta = _present(reasoning_content=piece.reasoning, content=piece.text, tool_calls=calls)
        if delta or piece.likelihood:
            yield self._chunk(
                [{"index": index, "delta": delta, "logprobs": self._logprobs([piece]), "finish_reason": None}]
            )

    def closing(self) -> Iterator[bytes]:
        return self._closing({"delta": {}})

    def _logprobs(self, pieces: list[Piece]) -> Any:
        return {"content": self._entries([piece.likelihood for piece in pieces])} if self._has_logprobs else None


class _CompletionAnswer(_Choices):
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, exchange: Exchange, body: _Body, replies: list[Reply], echoed: list[str]) -> None:
        super().__init__(exchange, body, replies)
        self._unechoed = dict(enumerate(text for text in echoed for _ in range(body.n)))
        self._offsets = [0] * len(replies)

    def whole(self) -> Any:
        replies = enumerate(self.replies)
        return self._whole(
            [self._choice(index, reply.pieces) | {"finish_reason": reply.finish} for index, reply in replies]
        )

    def opening(self) -> Iterator[bytes]:
        return iter(())

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        if piece.text or piece.likelihood:
            yield self._chunk([self._choice(index, [piece])])

    def closing(self) -> Iterator[bytes]:
        for index in list(self._unechoed):
            yield self._chunk([self._choice(index, [])])
        yield from self._closing({"text": "", "logprobs": None})

    def _choice(self, index: int, pieces: list[Piece]) -> dict[str, Any]:
        """Log-probabilities are in both OpenAI's shape and llama-server's."""
        reply, echo, logprobs = self.replies[index], self._unechoed.pop(index, None), None
        if self._has_logprobs:
            entries = self._entries([*(reply.prompt_likelihoods if echo else ()), *(p.likelihood for p in pieces)])
            entries[:0] = [self._token(reply.prompt[0], None) | {"top_logprobs": None}] if echo else []
            offsets = []
            for entry in entries:
                offsets.append(self._offsets[index])
                is_added = len(offsets) == 1 and echo and not echo.startswith(entry["token"])  # BOS
                self._offsets[index] += 0 if is_added else len(entry["token"])
            tops = (entry["top_logprobs"] for entry in entries)
            logprobs = {
                "tokens": [entry["token"] for entry in entries],
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [top if top is None else {e["token"]: e["logprob"] for e in top[::-1]} for top in tops],
                "text_offset": offsets,
                "content": entries,
            }
        text = (echo or "") + "".join(piece.text for piece in pieces)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}


def _call(call: Call) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
