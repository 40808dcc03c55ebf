"""Which of a server's models are in memory."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..engine.engine import Engine
from .failures import Refusal
from .served import ModelState, ServedModel


@dataclass(eq=False)
class Lease:
    """A request's hold on a model. `wake` is called, from any thread, when it gets its engine or its refusal."""

    model: ServedModel
    wake: Callable[[], None]
    engine: Engine | None = None
    refusal: Refusal | None = None


class ModelPool:
    """Lends a server's models to requests."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = models
        self.idle_seconds: float | None = None

    @classmethod
    def of_engine(cls, engine: Engine, name: str) -> "ModelPool":
        """A pool of one model that is already running."""
        path = engine.preparer.codec.vocabulary.file.path
        model = ServedModel(name, path, state=ModelState.LOADED, engine=engine)
        model.context = engine.context
        model.has_vision = engine.has_vision
        model.memory_bytes = engine.budget.weight_bytes
        return cls([model])

    def lease(self, model: ServedModel, wake: Callable[[], None]) -> Lease:
        """Ask for a model. It stays in memory until the lease is released."""
        model.requests += 1
        return Lease(model, wake, model.engine)

    def release(self, lease: Lease) -> None:
        """End a lease, whether or not it has been granted."""
        lease.model.requests -= 1
        lease.model.last_used = time.monotonic()
        lease.engine = None
