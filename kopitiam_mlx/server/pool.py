"""Which of a server's models are in memory. One thread loads and unloads them, a model at a time."""

import abc
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..engine.engine import Engine
from ..engine.shared_memory import MemoryShare, SharedMemory
from ..engine.worker import ClosedError, reused_cpu_stream
from ..support.freeing import return_unused_memory
from ..support.text import byte_size, printable
from .failures import Refusal, log
from .served import ModelState, ServedModel

POLL_SECONDS = 0.05  # how often memory is looked at while models may be waiting for one another's
_Task = Callable[[], None]


class ModelLoader(abc.ABC):
    """How a pool gets its engines. Only the pool's thread calls it."""

    memory: SharedMemory

    @abc.abstractmethod
    def loading_bytes(self, model: ServedModel) -> int:
        """What must be free for the model to load. It raises, before anything is unloaded, if it can't run."""

    @abc.abstractmethod
    def start(self, model: ServedModel, share: MemoryShare) -> Engine:
        """Load the model."""


@dataclass(eq=False)
class Lease:
    """A request's hold on a model. `wake` is called, from any thread, when it gets its engine or its refusal."""

    model: ServedModel
    wake: Callable[[], None]
    engine: Engine | None = None
    refusal: Refusal | None = None


class ModelPool:
    """Lends models to requests. It loads them in the order of their requests, and unloads idle ones for room.

    If every model that could give way is busy, the least recently used ones get no new requests until they have.
    """

    def __init__(
        self, models: Sequence[ServedModel], loader: ModelLoader | None = None, idle_seconds: float | None = None
    ) -> None:
        self.models = models
        self.idle_seconds = idle_seconds
        self.is_starting = loader is not None
        self.is_closed = False
        self._loader = loader
        self._changed = threading.Condition()
        self._waiting: list[Lease] = []  # the oldest first
        self._giving_way: list[ServedModel] = []
        self._kept_seconds: dict[ServedModel, float] = {}  # what clients have asked for, in place of `idle_seconds`
        self._loading_bytes: dict[ServedModel, int] = {}  # of a model that waits for room
        self._shares: dict[ServedModel, MemoryShare] = {}
        self._thread: threading.Thread | None = None

    @classmethod
    def of_engine(cls, engine: Engine, name: str) -> "ModelPool":
        """A pool of one model that is already running, and stays so."""
        model = ServedModel(name, engine.preparer.codec.vocabulary.file.path)
        model.note_loaded(engine)
        return cls([model])

    def start(self, on_ready: Callable[[Exception | None], None]) -> None:
        """Start the thread. It loads an only model at once, and then calls `on_ready` with any error of that."""
        self._thread = threading.Thread(target=self._run, args=(on_ready,), name="kopitiam-models", daemon=True)
        self._thread.start()

    @property
    def is_loading(self) -> bool:
        return any(model.state is ModelState.LOADING for model in self.models)

    def close(self, wait: bool = True) -> None:
        """Refuse the requests that wait, and close the engines. A load can't be interrupted, and isn't waited for."""
        with self._changed:
            self.is_closed = True
            for model in self.models:
                self._refuse(model, Refusal.of(ClosedError()))
            engines = [model.engine for model in self.models if model.engine]
            self._changed.notify()
        for engine in engines:
            engine.close(wait=False)
        if wait:
            for engine in engines:
                engine.close()
            if self._thread and not self.is_loading:
                self._thread.join()

    # Requests.

    def lease(self, model: ServedModel, wake: Callable[[], None]) -> Lease:
        """Ask for a model. It stays in memory until the lease is released."""
        lease = Lease(model, wake)
        with self._changed:
            self._waiting.append(lease)
            if self.is_closed:
                self._refuse(model, Refusal.of(ClosedError()))
            self._grant()
            self._changed.notify()
        return lease

    def release(self, lease: Lease) -> None:
        """End a lease, whether or not it has been granted."""
        with self._changed:
            if lease.engine:
                lease.engine = None
                lease.model.requests -= 1
                lease.model.last_used = time.monotonic()
            elif lease in self._waiting:
                self._waiting.remove(lease)
            self._changed.notify()

    def keep_alive(self, model: ServedModel, seconds: float) -> None:
        """Have a loaded model unloaded once it has had no request for this long, unless its memory is needed sooner."""
        with self._changed:
            if model.engine:
                self._kept_seconds[model] = seconds
                self._changed.notify()

    def _grant(self) -> None:
        for lease in self._waiting.copy():
            if lease.model.engine and lease.model not in self._giving_way:
                self._waiting.remove(lease)
                lease.model.requests += 1
                lease.model.last_used = time.monotonic()
                lease.engine = lease.model.engine
                lease.wake()

    def _refuse(self, model: ServedModel, refusal: Refusal) -> None:
        """Each request gets a copy, because raising one would tie it to that request's frames."""
        for lease in self._waiting.copy():
            if lease.model is model:
                self._waiting.remove(lease)
                lease.refusal = Refusal(refusal.status, refusal.message)
                lease.wake()

    # Deciding what to do. The thread holds the lock meanwhile.

    def _next_task(self) -> _Task | None:
        with self._changed:
            while not self.is_closed:
                task = self._plan()
                self._grant()
                if task:
                    return task
                self._changed.wait(self._seconds_to_sleep())
            return None

    def _plan(self) -> _Task | None:
        assert self._loader
        loaded = [model for model in self.models if model.engine]
        loaded.sort(key=lambda model: (model not in self._giving_way, model.last_used))
        self._giving_way = []
        for model in loaded:
            self._shares[model].must_give_up = False
            if self.seconds_left(model) <= 0:
                return self._take_out(model, "it is idle")

        held_up = [model for model in loaded if self._shares[model].lacking_bytes]
        if held_up:
            needy = held_up[-1]
            if len(held_up) == len(loaded):  # Each waits for another. The one that has the least to lose gives up.
                loser = min(held_up, key=lambda model: self._shares[model].is_busy)
                self._shares[loser].must_give_up = True
            others = [model for model in loaded if model is not needy]
            return self._make_room(self._shares[needy].lacking_bytes, needy, others)

        wanted = next((lease.model for lease in self._waiting if not lease.model.engine), None)
        if wanted is None:
            return None
        if wanted not in self._loading_bytes:
            return functools.partial(self._measure, wanted)
        if lacking_bytes := self._loader.memory.lacking_bytes(self._loading_bytes[wanted]):
            return self._make_room(lacking_bytes, wanted, loaded)
        return functools.partial(self._load_for_requests, wanted)

    def _make_room(self, nbytes: int, needy: ServedModel, others: Sequence[ServedModel]) -> _Task | None:
        for model in others:
            if not model.requests:
                return self._take_out(model, f"{needy.name} needs the memory")
        for model in others:
            if nbytes > 0:
                self._giving_way.append(model)
                nbytes -= self._shares[model].held_bytes
        return None

    def _take_out(self, model: ServedModel, reason: str) -> _Task:
        """The engine is handed over in a list, so that the task can drop the last reference to it."""
        assert model.engine
        engines = [model.engine]
        model.engine = None
        model.state = ModelState.UNLOADED
        self._kept_seconds.pop(model, None)
        return functools.partial(self._unload, model, engines, reason)

    def seconds_left(self, model: ServedModel) -> float:
        """How long a loaded model may stay, if no request comes."""
        if model.requests:
            return math.inf
        seconds = self._kept_seconds.get(model, self.idle_seconds)
        return math.inf if seconds is None else model.last_used + seconds - time.monotonic()

    def _seconds_to_sleep(self) -> float:
        loaded = [model for model in self.models if model.engine]
        if self._waiting or (len(loaded) > 1 and any(model.requests for model in loaded)):
            return POLL_SECONDS
        return min([threading.TIMEOUT_MAX, *map(self.seconds_left, loaded)])

    # Doing it, without the lock.

    def _run(self, on_ready: Callable[[Exception | None], None]) -> None:
        with reused_cpu_stream():
            try:
                if len(self.models) == 1:
                    self._load(self.models[0])
            except Exception as error:
                self.close(wait=False)
                on_ready(error)
                return
            self.is_starting = False
            on_ready(None)
            while task := self._next_task():
                task()

    def _measure(self, model: ServedModel) -> None:
        assert self._loader
        try:
            self._loading_bytes[model] = self._loader.loading_bytes(model)
        except Exception as error:
            self._fail(model, error)

    def _load_for_requests(self, model: ServedModel) -> None:
        start = time.monotonic()
        try:
            self._load(model)
        except Exception as error:
            self._fail(model, error)
        if model.engine:
            weights = byte_size(model.memory_bytes)
            seconds = time.monotonic() - start
            log.info("Loaded %s in %.1f s. Its weights take %s.", printable(model.name), seconds, weights)
        elif model in self._shares:
            self._free(model)

    def _load(self, model: ServedModel) -> None:
        assert self._loader
        share = self._loader.memory.claim(self._loading_bytes.pop(model, 0))
        if share is None:  # A running model has just taken the room.
            return
        with self._changed:
            if self.is_closed:
                return
            self._shares[model] = share
            model.state = ModelState.LOADING
        try:
            engine = self._loader.start(model, share)
        except Exception:
            model.state = ModelState.FAILED
            raise
        with self._changed:
            if not self.is_closed:
                model.note_loaded(engine)
                self._grant()
                return
        engine.close()
        model.state = ModelState.UNLOADED

    def _fail(self, model: ServedModel, error: Exception) -> None:
        with self._changed:
            model.note_failure(error)
            self._refuse(model, Refusal(500, f"{model.name} can't be loaded: {model.failure}"))

    def _unload(self, model: ServedModel, engines: list[Engine], reason: str) -> None:
        engines.pop().close()
        self._free(model)
        log.info("Unloaded %s, because %s.", printable(model.name), printable(reason))

    def _free(self, model: ServedModel) -> None:
        return_unused_memory()
        share = self._shares.pop(model)
        share.memory.release(share)
