"""The models that a server offers, and which of them a request's name stands for."""

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..engine.engine import Engine
from ..errors import KopitiamError
from ..support.text import printable
from .failures import Refusal, log

_UNKNOWN = "no model has that name"
DEFAULT_TAG = ":latest"  # Ollama's clients add it to a name, or leave it out.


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

    def answers_to(self, name: str) -> bool:
        """Whether this is one of its names, in any case, with or without `:latest`."""
        return _plain(name) in map(_plain, self.names)

    def rename(self, name: str) -> None:
        """Go by this name from now on, and still answer to the earlier ones."""
        self.other_names = [other for other in self.names if other != name]
        self.name = name

    def note_loaded(self, engine: Engine) -> None:
        """Take a running engine, and the facts that only it knows."""
        self.context = engine.context
        self.has_vision = engine.has_vision
        self.memory_bytes = engine.budget.weight_bytes
        self.last_used = time.monotonic()
        self.failure = ""
        self.engine = engine
        self.state = ModelState.LOADED

    def note_failure(self, error: Exception) -> None:
        """Log why it can't be loaded, and keep that for clients, without its folder."""
        reason = str(error) if isinstance(error, KopitiamError) else f"{type(error).__name__}: {error}"
        log.info("%s can't be loaded: %s", printable(self.name), printable(reason))
        reason = reason.removeprefix(f"{self.path}: ").replace(str(self.path), self.name)
        for folder in (self.path.absolute().parent, self.path.resolve().parent):
            reason = reason.replace(f"{folder}/", "")
        self.failure = reason
        self.state = ModelState.FAILED


def named(name: str, models: Sequence[ServedModel]) -> ServedModel:
    """The model with this name, in any case, with or without `:latest`, or else without its owner."""
    ending = f"/{_plain(name)}"
    exact = [model for model in models if model.answers_to(name)]
    without_owner = [model for model in models if any(_plain(each).endswith(ending) for each in model.names)]
    matches = exact or without_owner
    if len(matches) != 1:
        raise Refusal(404, f"{_UNKNOWN}; {choices(models)}", code="model_not_found", cause=_UNKNOWN)
    return matches[0]


def choices(models: Sequence[ServedModel]) -> str:
    """The end of a message that tells a client which names it can give."""
    return "this server has " + ", ".join(model.name for model in models)


def _plain(name: str) -> str:
    return name.lower().removesuffix(DEFAULT_TAG)
