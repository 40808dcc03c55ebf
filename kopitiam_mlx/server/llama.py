"""llama-server's own endpoints."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from .. import __version__
from ..engine.options import checked, options_from
from .exchange import Exchange

MOST_CHARACTERS = 1 << 21


class _Text(Struct):
    content: Annotated[str, Meta(max_length=MOST_CHARACTERS)] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Tokens(Struct):
    tokens: Annotated[list[int], Meta(max_length=MOST_CHARACTERS)] = []


async def health(exchange: Exchange) -> Any:
    return {"status": "ok"}


async def tokenize(exchange: Exchange) -> Any:
    body, codec = checked(exchange.body, _Text), exchange.engine.preparer.codec

    def tokens() -> list[Any]:
        ids = codec.encode(body.content, parse_special=body.parse_special)
        ids = codec.first + ids + codec.last if body.add_special else ids
        return [{"id": id, "piece": _piece(codec.vocabulary.bytes_of(id))} for id in ids] if body.with_pieces else ids

    return {"tokens": await exchange.off_loop(tokens)}


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeError:
        return list(spelling)


async def detokenize(exchange: Exchange) -> Any:
    ids = checked(exchange.body, _Tokens).tokens
    return {"content": await exchange.off_loop(exchange.engine.preparer.codec.decode, ids)}


async def props(exchange: Exchange) -> Any:
    engine, name = exchange.engine, exchange.service.name
    options, template = options_from(engine.defaults), engine.preparer.templates["default"]
    theirs = {
        "n_predict": -1,
        "repeat_penalty": options.repetition_penalty,
        "repeat_last_n": options.repetition_context_size,
    }
    return {
        "default_generation_settings": {"n_ctx": engine.context, "params": structs.asdict(options) | theirs},
        "total_slots": engine.parallel,
        "model_alias": name,
        "model_path": name,  # Where the file lies is no client's business.
        "modalities": {"vision": False, "audio": False},
        "chat_template": template.source,
        **template.tokens,
        "build_info": f"kopitiam-mlx {__version__}",
    }
