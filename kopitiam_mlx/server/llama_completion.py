"""llama-server's `/completion` and `/infill`, which editors use, and its `/apply-template`."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from ..chat.messages import Chat
from ..engine.infill import InfillWriter, Snippet
from ..engine.options import Options, TokenCount, checked
from ..engine.reply import Piece, Reply
from ..engine.requests import Request
from ..engine.stopping import LineLimits
from .answers import ApiAnswer, JsonObject, event
from .exchange import Exchange
from .llama import settings_of, timings_of
from .logprobs import LogprobWriter, are_many
from .openai import ChatCompletionBody, OpenAiBody, chat_request, check_choices
from .prompt_progress import ProgressReports
from .translating import TextsOrTokens, options_of, plain_prompt, prompts_of, start_requests

_OWN_FIELDS = ("n_indent", "t_max_predict_ms", "response_fields", "return_tokens")  # Other routes refuse these.
_INFILL_SAMPLER = "infill"


class LlamaBody(OpenAiBody, kw_only=True):
    """The fields that both routes have, beyond the engine's own options."""

    n_indent: TokenCount = 0
    t_max_predict_ms: Annotated[float, Meta(ge=-1, le=2**63)] = 0
    response_fields: Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=256)] = field(
        default_factory=list
    )
    return_tokens: bool = False

    @property
    def line_limits(self) -> LineLimits | None:
        limits = LineLimits(max(self.n_indent, 0), max(self.t_max_predict_ms, 0) / 1000)
        return limits if any(limits) else None


class LlamaCompletionBody(LlamaBody, kw_only=True):
    """A request to continue one or more prompts."""

    prompt: TextsOrTokens


class ExtraInput(Struct):
    """An entry in `input_extra`."""

    text: str
    filename: str = "tmp"


class InfillBody(LlamaBody, kw_only=True):
    """A request for the text at an editor's cursor. `prompt` is the line up to there."""

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraInput], Meta(max_length=4096)] = field(default_factory=list)
    prompt: str = ""


async def completion(exchange: Exchange) -> ApiAnswer:
    """Handle `POST /completion`."""
    body = checked(exchange.body, LlamaCompletionBody)
    prompts = prompts_of(body.prompt)
    check_choices(len(prompts) * body.choices)
    await exchange.use_model()
    plain_prompts = await exchange.off_loop(lambda: [plain_prompt(exchange, prompt) for prompt in prompts])
    return await _started(exchange, body, plain_prompts)


async def infill(exchange: Exchange) -> ApiAnswer:
    """Handle `POST /infill`."""
    body = checked(exchange.body, InfillBody)
    await exchange.use_model()
    writer = InfillWriter(exchange.engine.preparer.codec, exchange.engine.context)
    snippets = [Snippet(extra.text, extra.filename) for extra in body.input_extra]
    prompt = await exchange.off_loop(writer.for_editor, body.input_prefix, body.prompt, body.input_suffix, snippets)
    return await _started(exchange, body, [prompt])


async def _started(exchange: Exchange, body: LlamaBody, prompts: list[Any]) -> ApiAnswer:
    options = await exchange.off_loop(_options, exchange, body)
    requests = [Request(prompt, options, body.choices, line_limits=body.line_limits) for prompt in prompts]
    return LlamaAnswer(exchange, body, options, await start_requests(exchange, *requests))


def _options(exchange: Exchange, body: LlamaBody) -> Options:
    translated = body.as_options()
    obeyed = list(_OWN_FIELDS)
    samplers = exchange.body.get("samplers")
    if isinstance(samplers, list) and _INFILL_SAMPLER in samplers:
        # That sampler leaves only the few likeliest tokens. Of ours, the greedy one is nearest.
        translated["temperature"] = 0
        obeyed.append("samplers")
    elif exchange.body.get("n_predict") == 0:  # Editors fill the cache so, and nothing is sampled.
        obeyed.append("samplers")
    return options_of(exchange, translated, also_unsupported={}, obeyed=obeyed)


async def apply_template(exchange: Exchange) -> JsonObject:
    """Handle `POST /apply-template`, which gives the prompt that a chat completion would have."""
    body = checked(exchange.body, ChatCompletionBody)
    await exchange.use_model()
    request = await exchange.off_loop(chat_request, exchange, body)
    assert isinstance(request.prompt, Chat)
    preparer = exchange.engine.preparer
    prompt = await exchange.off_loop(preparer.chat_prompt, request.prompt)
    # Whoever tokenizes the text adds the BOS again.
    return {"prompt": prompt.rendered.text.removeprefix(preparer.codec.decode(preparer.codec.first))}


class LlamaAnswer(ApiAnswer):
    """One result for each reply. If there are several, the whole answer is a list."""

    def __init__(self, exchange: Exchange, body: LlamaBody, options: Options, replies: list[Reply]) -> None:
        self._body = body
        self._replies = replies
        self._model = exchange.model.name
        self._options = options
        self._codec = exchange.engine.preparer.codec
        self._logprob_writer = LogprobWriter(self._codec)
        self._progress = ProgressReports(replies if body.return_progress else [])
        self._tokens_sent = [0] * len(replies)

    @property
    def is_slow_to_encode(self) -> bool:
        """A result has its prompt's text, and may have log-probabilities."""
        ended = [reply for reply in self._replies if reply.is_done]
        logprobs = sum(reply.usage.tokens for reply in ended) * self._body.logprobs_per_token
        return are_many(logprobs + sum(len(reply.prompt) for reply in ended))

    def whole(self) -> JsonObject | list[JsonObject]:
        results = [self._result(index, reply.pieces) for index, reply in enumerate(self._replies)]
        return results if len(results) > 1 else results[0]

    def progress(self) -> Iterator[bytes]:
        for index, report in self._progress.due():
            yield event(self._partial(index, []) | report)

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        if piece.token is not None:
            self._tokens_sent[index] += 1
        partial = self._partial(index, [piece])
        if self._body.timings_per_token:
            partial["timings"] = timings_of(self._replies[index])
        yield event(partial)

    def closing(self) -> Iterator[bytes]:
        for index in range(len(self._replies)):
            yield event(self._result(index, []))

    def _partial(self, index: int, pieces: list[Piece]) -> JsonObject:
        has_tokens = self._body.return_tokens or self._body.stream
        fields: JsonObject = {
            "index": index,
            "content": "".join(piece.text for piece in pieces),
            "tokens": [piece.token for piece in pieces if has_tokens and piece.token is not None],
            "id_slot": -1,
            "stop": False,
            "tokens_predicted": self._tokens_sent[index],
            "tokens_evaluated": self._replies[index].usage.prompt_tokens,
        }
        if entries := self._logprob_writer.entries(pieces):
            fields["completion_probabilities"] = entries
        return fields

    def _result(self, index: int, pieces: list[Piece]) -> JsonObject:
        reply = self._replies[index]
        usage = reply.usage
        fills_context = reply.finish == "length" and usage.tokens != self._options.max_tokens
        result = self._partial(index, pieces) | {
            "stop": True,
            "model": self._model,
            "tokens_predicted": usage.tokens,
            "generation_settings": settings_of(self._options),
            "prompt": self._codec.decode(reply.prompt),
            "has_new_line": "\n" in reply.text,
            "truncated": fills_context,
            "stop_type": _stop_type(reply),
            "stopping_word": reply.stop_text or "",
            "tokens_cached": usage.prompt_tokens + max(usage.tokens - 1, 0),
            "timings": timings_of(reply),
        }
        return _selected(result, self._body.response_fields) if self._body.response_fields else result


def _stop_type(reply: Reply) -> str:
    if reply.stop_text:
        return "word"
    is_at_line_limit = reply.stop_text == ""
    return "limit" if reply.finish == "length" or is_at_line_limit else "eos"


def _selected(result: JsonObject, paths: list[str]) -> JsonObject:
    """The values at paths such as `timings/prompt_n`, each under its path. One that leads nowhere is left out."""
    selected = {}
    for path in paths:
        with contextlib.suppress(KeyError, TypeError):
            selected[path] = functools.reduce(operator.getitem, path.split("/"), result)
    return selected
