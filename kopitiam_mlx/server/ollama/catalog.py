"""What Ollama's API tells of the server and its models. Only headers are read, and no path is given away."""

import functools
import hashlib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from ...chat.syntaxes import syntax_of
from ...engine.infill import can_infill
from ...engine.prompts import template_sources
from ...errors import KopitiamError
from ...files.model import ModelFile, open_model
from ...models.listing import quantization_of, stored_bytes
from ...models.text.vocabulary import Vocabulary
from ..answers import JsonObject
from ..exchange import Exchange
from ..pool import ModelPool
from ..served import DEFAULT_TAG, ModelState, ServedModel

OLLAMA_VERSION = "0.32.0"  # whose API this follows. Apps refuse a server that gives a lower one than they need.
_FOR_EVER_SECONDS = 100 * 365 * 86_400  # Ollama's command line shows any time so far away as "Forever".


class ModelCard(NamedTuple):
    """What a model's header says. The defaults are for one that can't be read."""

    numbers: JsonObject  # The header's texts are left out, since any of them may hold a path.
    size: int = 0
    modified: float = 0
    family: str = ""
    parameters: int = 0
    quantization: str = ""
    template: str = ""
    capabilities: tuple[str, ...] = ()


def tagged(name: str) -> str:
    """Ollama's names all have a tag, and some apps look for a model only under such a name."""
    return name if ":" in name else name + DEFAULT_TAG


async def version(exchange: Exchange) -> JsonObject:
    """Handle `GET /api/version`."""
    return {"version": OLLAMA_VERSION}


async def tags(exchange: Exchange) -> JsonObject:
    """Handle `GET /api/tags`, which lists all the models."""
    await exchange.wait_for_start()
    return {"models": [await exchange.off_loop(_entry, model) for model in exchange.service.pool.models]}


async def running(exchange: Exchange) -> JsonObject:
    """Handle `GET /api/ps`, which lists the models that are in memory."""
    pool = exchange.service.pool
    loaded = [model for model in pool.models if model.state is ModelState.LOADED]
    return {"models": [await exchange.off_loop(_entry, model) | _in_memory(model, pool) for model in loaded]}


def _in_memory(model: ServedModel, pool: ModelPool) -> JsonObject:
    engine = model.engine
    is_on_gpu = engine is not None and engine.preparer.traits.is_async
    return {
        "size": model.memory_bytes,
        "size_vram": model.memory_bytes if is_on_gpu else 0,
        "context_length": model.context,
        "expires_at": datetime.now(UTC) + timedelta(seconds=min(pool.seconds_left(model), _FOR_EVER_SECONDS)),
    }


async def show(exchange: Exchange) -> JsonObject:
    """Handle `POST /api/show`. Apps size their prompts by its context, so that is the one that fits in memory."""
    await exchange.wait_for_start()
    model = exchange.find_model(exchange.body.get("model") or exchange.body.get("name"))
    card = await exchange.off_loop(_card_of, model)
    entry = await exchange.off_loop(_entry, model)
    info = {"general.architecture": card.family, "general.parameter_count": card.parameters}
    if model.context:
        info[f"{card.family}.context_length"] = model.context
    return {
        **{name: entry[name] for name in ("modified_at", "details", "capabilities")},
        "modelfile": "",
        "parameters": f"num_ctx {model.context}" if model.context else "",
        "template": card.template,
        "model_info": card.numbers | info,
    }


def _entry(model: ServedModel) -> JsonObject:
    card = _card_of(model)
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": card.family,
        "families": [card.family],
        "parameter_size": _short_count(card.parameters),
        "quantization_level": card.quantization,
        "context_length": model.context or 0,
    }
    return {
        "name": tagged(model.name),
        "model": tagged(model.name),
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
        "size": card.size,
        # Apps use it only to tell models apart, and hashing the weights would take minutes.
        "digest": hashlib.sha256(repr((model.name, card.size, card.modified)).encode()).hexdigest(),
        "details": details,
        "capabilities": [*card.capabilities, "vision"] if model.has_vision else card.capabilities,
    }


def _short_count(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _card_of(model: ServedModel) -> ModelCard:
    """A damaged model is still listed. A request to it is told what is wrong."""
    try:
        return _read_card(model.path, model.path.stat().st_mtime)
    except (KopitiamError, OSError):
        return ModelCard({})


@functools.lru_cache(maxsize=1024)
def _read_card(path: Path, modified: float) -> ModelCard:
    file = open_model(path)
    sources = template_sources(file)
    return ModelCard(
        numbers={key: value for key, value in file.metadata.items() if isinstance(value, int | float)},
        size=stored_bytes(file),
        modified=modified,
        family=file.architecture,
        parameters=file.parameters,
        quantization=quantization_of(file),
        template=sources["default"],
        capabilities=_capabilities(file, sources.get("tool_use", sources["default"])),
    )


def _capabilities(file: ModelFile, template: str) -> tuple[str, ...]:
    """Any model gives embeddings, but apps take that capability to mean that it does nothing else."""
    if file.metadata.get(f"{file.architecture}.pooling_type"):
        return ("embedding",)
    syntax = syntax_of(template)
    has = {
        "completion": True,
        "tools": syntax.is_known,
        "thinking": syntax.can_reason(template),
        "insert": can_infill(Vocabulary(file)),
    }
    return tuple(name for name in has if has[name])
