"""llama-server's own endpoints that run no model, and its shapes for settings and timings."""

from typing import Annotated

from msgspec import Meta, Struct, structs
from starlette.responses import Response

from .. import __version__
from ..engine.codec import Codec
from ..engine.engine import Engine
from ..engine.options import Options, checked, options_from
from ..engine.reply import Reply
from .answers import JsonObject
from .exchange import Exchange
from .failures import Refusal

LONGEST_INPUT = 1 << 21  # in characters or tokens


class TokenizeBody(Struct):
    """A request to tokenize a text."""

    content: Annotated[str, Meta(max_length=LONGEST_INPUT)] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Struct):
    """A request for the text of some tokens."""

    tokens: Annotated[list[int], Meta(max_length=LONGEST_INPUT)] = []


async def health(exchange: Exchange) -> JsonObject | Response:
    """Handle `GET /health`. Clients poll it, so its 503 is returned and not raised, which keeps it out of the log."""
    pool = exchange.service.pool
    if pool.is_closed:
        return Refusal(503, "the server is stopping").response()
    if pool.is_starting:
        return Refusal(503, "the model is loading").response()
    return {"status": "ok"}


async def tokenize(exchange: Exchange) -> JsonObject:
    """Handle `POST /tokenize`."""
    body = checked(exchange.body, TokenizeBody)
    await exchange.use_model()
    return {"tokens": await exchange.off_loop(_tokens, exchange.engine.preparer.codec, body)}


def _tokens(codec: Codec, body: TokenizeBody) -> list[int] | list[JsonObject]:
    tokens = codec.encode(body.content, parse_special=body.parse_special)
    if body.add_special:
        tokens = codec.first + tokens + codec.last
    if not body.with_pieces:
        return tokens
    return [{"id": token, "piece": _text_or_bytes(codec.vocabulary.bytes_of(token))} for token in tokens]


def _text_or_bytes(spelling: bytes) -> str | list[int]:
    """llama-server gives a token that isn't whole UTF-8 as a list of its bytes."""
    try:
        return spelling.decode()
    except UnicodeError:
        return list(spelling)


async def detokenize(exchange: Exchange) -> JsonObject:
    """Handle `POST /detokenize`."""
    body = checked(exchange.body, DetokenizeBody)
    await exchange.use_model()
    return {"content": await exchange.off_loop(exchange.engine.preparer.codec.decode, body.tokens)}


async def props(exchange: Exchange) -> JsonObject:
    """Handle `GET /props`, which gives a model's settings and template. Of several models, `?model=` names one.

    It loads nothing, since any web page can make a browser send a GET. So a model that isn't loaded has fewer fields.
    """
    await exchange.wait_for_start()
    about_server = {"build_info": f"kopitiam-mlx {__version__}"}
    name = exchange.request.query_params.get("model")
    if not name and len(exchange.service.pool.models) > 1:
        return about_server | {"role": "router"}
    model = exchange.find_model(name)
    engine = model.engine
    about_model = {
        "default_generation_settings": {"n_ctx": model.context},
        "model_alias": model.name,
        "model_path": model.name,  # The real path is private.
        "modalities": {"vision": model.has_vision, "audio": False},
        "is_sleeping": engine is None,
    }
    return about_server | about_model | (_engine_props(engine) if engine else {})


def _engine_props(engine: Engine) -> JsonObject:
    template = engine.preparer.prompter.templates["default"]
    params = settings_of(options_from(engine.defaults))
    return {
        "default_generation_settings": {"n_ctx": engine.context, "params": params},
        "total_slots": engine.parallel,
        "chat_template": template.source,
        **template.tokens,
    }


def settings_of(options: Options) -> JsonObject:
    """The options, under both our names and llama-server's."""
    under_llama_names = {
        "n_predict": options.max_tokens,
        "repeat_penalty": options.repetition_penalty,
        "repeat_last_n": options.repetition_context_size,
    }
    return structs.asdict(options) | under_llama_names


def timings_of(reply: Reply) -> dict[str, float]:
    """llama-server's `timings`. The first token comes from prefill, so the rate of decoding leaves it out."""
    usage = reply.usage
    prefilled = usage.prompt_tokens - usage.cached_tokens
    return {
        "cache_n": usage.cached_tokens,
        **_phase_timings("prompt", tokens=prefilled, timed_tokens=prefilled, seconds=usage.prompt_seconds),
        **_phase_timings("predicted", tokens=usage.tokens, timed_tokens=usage.tokens - 1, seconds=usage.seconds),
        "draft_n": usage.drafted,
        "draft_n_accepted": usage.accepted,
    }


def _phase_timings(phase: str, *, tokens: int, timed_tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / timed_tokens if seconds else 0.0,
        f"{phase}_per_second": timed_tokens / seconds if seconds else 0.0,
    }
