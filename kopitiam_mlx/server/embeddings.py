"""OpenAI's embeddings, from the served model's hidden states."""

import base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ..engine.options import checked
from ..engine.requests import EmbeddingJob
from ..errors import ContextError, InputError
from .answers import JsonObject
from .exchange import Exchange
from .translating import TextsOrTokens, plain_prompt, prompts_of, refuse_unsupported

MOST_INPUTS = 2048
INPUTS_AT_A_TIME = 16  # Only this many are in the engine at once, so that other requests get their turn.


class EmbeddingsBody(Struct):
    """The fields that we read of a request for embeddings."""

    input: TextsOrTokens
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None


async def embeddings(exchange: Exchange) -> JsonObject:
    """Handle `POST /embeddings`, which gives a unit vector for each input."""
    body = checked(exchange.body, EmbeddingsBody)
    await exchange.use_model()
    refuse_unsupported(exchange, {"embd_normalize": (2,)})  # In llama-server, 2 is the Euclidean norm.
    texts = prompts_of(body.input)
    if len(texts) > MOST_INPUTS:
        raise InputError(f"input may have at most {MOST_INPUTS:,} texts")
    vectors = await vectors_of(exchange, texts, body.dimensions, body.encoding_format)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    tokens = sum(reply.usage.prompt_tokens for reply in exchange.replies)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": exchange.model.name, "data": data, "usage": usage}


async def vectors_of(
    exchange: Exchange, texts: list[Any], dimensions: int | None = None, encoding_format: str = "float"
) -> list[str | msgspec.Raw]:
    """Embed texts with the exchange's model, and give each vector ready for a JSON answer."""
    inputs = await exchange.off_loop(_embedding_jobs, exchange, texts)
    vectors = []
    for start in range(0, len(inputs), INPUTS_AT_A_TIME):
        batch = inputs[start : start + INPUTS_AT_A_TIME]
        exchange.start([embedding.job for embedding in batch])
        await exchange.wait_for_replies()
        vectors += [_encoded(embedding.pooler.vector(dimensions), encoding_format) for embedding in batch]
    return vectors


def _embedding_jobs(exchange: Exchange, texts: list[Any]) -> list[EmbeddingJob]:
    try:
        return [exchange.engine.preparer.embedding(plain_prompt(exchange, text)) for text in texts]
    except ContextError as error:  # A text that is refused while it is tokenized has been taken for a prompt.
        raise ContextError(error.tokens, error.context, error.is_estimate, needs_reply=False) from None


def _encoded(vector: np.ndarray, encoding_format: str) -> str | msgspec.Raw:
    """Each vector is encoded as it comes, because all of them at once would stall the event loop."""
    if encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))
