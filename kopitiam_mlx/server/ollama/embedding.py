"""Ollama's `/api/embed`, and the older `/api/embeddings`."""

from typing import Annotated

from msgspec import Meta, field

from ...engine.options import checked
from ...errors import InputError
from ..answers import JsonObject
from ..embeddings import MOST_INPUTS, vectors_of
from ..exchange import Exchange
from .bodies import OllamaBody, RequestTimes, use_model
from .catalog import tagged


class EmbedBody(OllamaBody, kw_only=True):
    """A request for a vector for each text. With `truncate`, one that is longer than the context loses its end."""

    input: str | Annotated[list[str], Meta(max_length=MOST_INPUTS)] = field(default_factory=list)
    truncate: bool = True
    dimensions: Annotated[int, Meta(ge=0)] = 0


class OlderEmbedBody(OllamaBody, kw_only=True):
    """A request for the vector of one text."""

    prompt: str = ""


async def embed(exchange: Exchange) -> JsonObject:
    """Handle `POST /api/embed`."""
    body = checked(exchange.body, EmbedBody)
    times = await _use_named_model(exchange, body)
    texts = [body.input] if body.input and isinstance(body.input, str) else list(body.input)
    inputs = await exchange.off_loop(_truncated, exchange, texts) if body.truncate else texts
    vectors = await vectors_of(exchange, inputs, body.dimensions or None)
    return {
        "model": tagged(exchange.model.name),
        "embeddings": vectors,
        **times.durations(),
        "prompt_eval_count": sum(reply.usage.prompt_tokens for reply in exchange.replies),
    }


async def embeddings(exchange: Exchange) -> JsonObject:
    """Handle `POST /api/embeddings`."""
    body = checked(exchange.body, OlderEmbedBody)
    await _use_named_model(exchange, body)
    return {"embedding": (await vectors_of(exchange, [body.prompt]))[0] if body.prompt else []}


async def _use_named_model(exchange: Exchange, body: OllamaBody) -> RequestTimes:
    """Vectors from any other model than the one that was asked for would spoil the client's index unnoticed."""
    return await use_model(exchange, body, exchange.find_model(body.model, strictly=True))


def _truncated(exchange: Exchange, texts: list[str]) -> list[list[int]]:
    if not all(texts):
        raise InputError("input has an empty text")
    codec = exchange.engine.preparer.codec
    room = exchange.engine.context - len(codec.first) - len(codec.last)
    return [codec.with_bos(codec.head(text, room, parse_special=True)) + codec.last for text in texts]
