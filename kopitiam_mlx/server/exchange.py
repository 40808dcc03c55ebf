"""One request's state: reading its body, preparing it off the event loop, and waiting for its replies."""

import asyncio
import codecs
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from ..engine.engine import PARALLEL, Engine
from ..engine.job import Job
from ..engine.reply import Reply, listener_that_sets
from ..errors import InputError
from ..support.text import printable
from .answers import ApiAnswer
from .bodies import BodyLimits, BodyMeter
from .failures import CLIENT_HUNG_UP, Refusal
from .pool import POLL_SECONDS, Lease, ModelPool
from .served import ServedModel, choices, named
from .store import STORE_BYTES, ResponseStore

T = TypeVar("T")
LARGE_BODY_BYTES = 1 << 19  # Larger requests are prepared one at a time, so that they can't stall the others.
QUEUE = 256  # the requests that may wait, beyond those that the engine runs at once
SILENCE_SECONDS = 120  # how long a client may take to send its body, or to accept a part of a stream


class Service:
    """What all requests share. `think` is for chats that don't say whether to reason."""

    def __init__(
        self, pool: ModelPool, think: bool | None = None, queue: int = QUEUE, parallel: int = PARALLEL
    ) -> None:
        self.pool = pool
        self.think = think
        self.created = int(time.time())
        self.free_slots = parallel + queue  # Each POST request holds one until it is answered.
        self.small_request_threads = ThreadPoolExecutor(4)
        self.large_request_thread = ThreadPoolExecutor(1)
        self.large_answer_thread = ThreadPoolExecutor(1)
        self.body_limits = BodyLimits(any(model.has_vision for model in pool.models))
        self.responses = ResponseStore(max(STORE_BYTES, 2 * self.body_limits.most_bytes))


class Exchange:
    """One HTTP request, and the replies that the engine is generating for it."""

    def __init__(self, service: Service, request: Request) -> None:
        self.service = service
        self.request = request
        self.body: dict[str, Any] = {}
        self.replies: list[Reply] = []
        self.body_meter = BodyMeter(service.body_limits)
        self.is_cancelled = False
        self.news = asyncio.Event()  # It is set when a reply ends, or when one that is awaited gets a piece.
        self._executor = service.small_request_threads
        self.refusal: Refusal | None = None  # the error that the client got, for the log
        self._lease: Lease | None = None

    def find_model(self, name: object, *, strictly: bool = False) -> ServedModel:
        """The model that a client's name stands for. An only model answers to any name, unless `strictly`."""
        models = self.service.pool.models
        if len(models) == 1 and not (strictly and name):
            return models[0]
        if not name or not isinstance(name, str):
            raise Refusal(400, f"the request must name its model; {choices(models)}", cause="no model is named")
        return named(name, models)

    async def use_model(self, model: ServedModel | None = None) -> None:
        """Wait until a model is loaded, by default the body's. It is then `model`, and stays until the answer ends."""
        assert self._lease is None
        model = model or self.find_model(self.body.get("model"))
        lease = self._lease = self.service.pool.lease(model, listener_that_sets(self.news))
        while lease.engine is None:
            if lease.refusal:
                raise lease.refusal
            if self.is_cancelled:
                raise Refusal(CLIENT_HUNG_UP, "the client hung up")
            await self.news.wait()
            self.news.clear()

    @property
    def model_in_log(self) -> str:
        """The words by which the log names its model, if it has one of several."""
        return f" from {printable(self.model.name)}" if self._lease and len(self.service.pool.models) > 1 else ""

    async def wait_for_start(self) -> None:
        """Wait until an only model has loaded, for a route that tells of it without using it."""
        pool = self.service.pool
        while pool.is_starting and not pool.is_closed:
            await asyncio.sleep(POLL_SECONDS)

    @property
    def model(self) -> ServedModel:
        """The model that `use_model` has given it."""
        assert self._lease
        return self._lease.model

    @property
    def engine(self) -> Engine:
        """That model's engine."""
        assert self._lease and self._lease.engine
        return self._lease.engine

    def close(self) -> None:
        """Give back its model, and its share of the room for bodies."""
        self.body_meter.release()
        if self._lease:
            self.service.pool.release(self._lease)

    async def read(self) -> None:
        """Receive the request's body, and decode it into `body`."""
        data = await self._receive_body()
        try:
            self.body = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"the body isn't a JSON object: {error}") from None
        self.note_size(len(data))

    def note_size(self, nbytes: int) -> None:
        """Say how much there is to prepare, which decides the thread for that."""
        if nbytes > LARGE_BODY_BYTES:
            self.note_slow_work()

    def note_slow_work(self) -> None:
        """Prepare the rest on the thread for large requests."""
        self._executor = self.service.large_request_thread

    async def _receive_body(self) -> bytearray:
        self.service.body_limits.check_size(int(self.request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                async for chunk in self.request.stream():
                    data += chunk
                    self.body_meter.check(data)  # A chunked body states no length.
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, "the body didn't arrive") from None
        return data

    async def off_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run slow work, such as rendering and tokenizing, in a thread, so that other streams go on."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, work, *arguments)

    async def encoded(self, answer: ApiAnswer, encode: Callable[..., T], *arguments: Any) -> T:
        """Encode some of an answer: at once, or in a thread if it is large, so that other streams go on."""
        if not answer.is_slow_to_encode:
            return encode(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self.service.large_answer_thread, encode, *arguments)

    def start(self, jobs: Sequence[Job]) -> list[Reply]:
        """Hand jobs to the engine, and return their replies."""
        wake = listener_that_sets(self.news)
        for job in jobs:
            job.reply.listeners.append(wake)
            job.reply.is_cancelled = self.is_cancelled  # The client may have hung up while the job was prepared.
            self.replies.append(job.reply)
        return self.engine.start(jobs)

    async def cancel_on_hang_up(self) -> None:
        """Wait until the client disconnects, and then cancel. This runs as a task beside the handler."""
        while True:
            message = await self.request.receive()
            if message["type"] == "http.disconnect":
                self.cancel()
                return

    def cancel(self) -> None:
        """Stop all its replies, and any that are started later."""
        self.is_cancelled = True
        for reply in self.replies:
            reply.cancel()
        self.news.set()

    def poll(self) -> bool:
        """Clear `news`, and return whether all the replies are done. If one has failed, raise its error."""
        self.news.clear()
        for reply in self.replies:
            if reply.error:
                raise reply.error
        return all(reply.is_done for reply in self.replies)

    async def wait_for_replies(self) -> None:
        """Return once all the replies are done. Raise if one fails, or if the client has hung up."""
        while not self.poll():
            await self.news.wait()
        if self.is_cancelled:
            raise Refusal(CLIENT_HUNG_UP, "the client hung up")
