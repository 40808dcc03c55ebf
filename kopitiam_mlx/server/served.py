"""The models that a server offers, and which of them a request's name stands for."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..engine.engine import Engine
from .failures import Refusal

_DEFAULT_TAG = ":latest"  # Ollama's clients add it to a name, or leave it out.


class ModelState(enum.StrEnum):
    """Whether a served model is in memory."""

    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"
    FAILED = "failed"  # Its next request tries again.


@dataclass(eq=False)
class ServedModel:
    """One model of a server. Only the pool changes it, and anyone may read it."""

    name: str
    path: Path  # It is private, so no client is told.
    other_names: list[str] = field(default_factory=list)
    state: ModelState = ModelState.UNLOADED
    failure: str = ""  # why it can't be loaded
    context: int | None = None  # It is an estimate until the first load, and None if the header can't be read.
    has_vision: bool = False  # an estimate until the first load too
    memory_bytes: int = 0  # what it takes when it is loaded, without its caches
    engine: Engine | None = None  # Whoever keeps this without a lease keeps the weights in memory.
    requests: int = 0  # those that hold a lease on it
    last_used: float = 0  # on the monotonic clock

    @property
    def names(self) -> list[str]:
        return [self.name, *self.other_names]


def named(name: str, models: Sequence[ServedModel]) -> ServedModel:
    """The model with this name, in any case, with or without `:latest`, or else without its owner."""
    wanted = _plain(name)
    exact = [model for model in models if wanted in map(_plain, model.names)]
    without_owner = [model for model in models if any(_plain(each).endswith(f"/{wanted}") for each in model.names)]
    matches = exact or without_owner
    if len(matches) != 1:
        raise Refusal(404, f"no model has that name; {choices(models)}", code="model_not_found")
    return matches[0]


def choices(models: Sequence[ServedModel]) -> str:
    """The end of a message that tells a client which names it can give."""
    return "this server has " + ", ".join(model.name for model in models)


def _plain(name: str) -> str:
    return name.lower().removesuffix(_DEFAULT_TAG)
