"""The one HTTP client that times every server, ours and others alike.

It uses no proxy and follows no redirect, so a key goes only to the address that was given. The text of each error is
our own, because a server's may quote its address, its key or a path, and errors are saved in reports.
"""

import contextlib
import http.client
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from .model_base import CallError

CHAT = "/chat/completions"
STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
MOST_ANSWER_BYTES = 16 << 20
_QUOTED_CHARACTERS = 300
_T = TypeVar("_T")


@dataclass(frozen=True)
class ServerAddress:
    """An OpenAI-compatible server, and what each request to it needs. None of this may reach a report."""

    url: str  # the base of its routes, such as http://127.0.0.1:8080/v1
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    timeout: float | None = None  # seconds for one request, from connecting to its last byte


class RefusedError(CallError):
    """A server answered with an error. `server_text` is what it said, which is for the terminal alone."""

    def __init__(self, message: str, status: int, server_text: str) -> None:
        super().__init__(message)
        self.status = status
        self.server_text = server_text


class HungError(CallError):
    """A server didn't finish its answer in time."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    message: _Delta | None = None  # from a server that doesn't stream
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _ClaimedUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _ClaimedTimings(msgspec.Struct):
    cache_n: int | None = None
    draft_n: int = 0
    draft_n_accepted: int = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _ClaimedUsage | None = None
    timings: _ClaimedTimings | None = None
    error: Any = None


@dataclass
class StreamedReply:
    """A reply as it arrived. Its times are in seconds from the start of the request."""

    pieces: list[str] = field(default_factory=list)  # the text of each event, reasoning included
    first_token_seconds: float = 0.0  # For a reply with no text, it is the whole time.
    seconds: float = 0.0
    has_reasoning: bool = False
    is_finished: bool = False
    # These are the server's own claims, if it makes them.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    tokens: int | None = None
    drafted: int = 0
    accepted: int = 0

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, chunk: _Chunk, seconds: float) -> None:
        """Take in an event that arrived at this time."""
        for choice in chunk.choices or ():
            delta = choice.delta or choice.message or _Delta()
            reasoning = delta.reasoning_content or delta.reasoning or ""
            if piece := reasoning + (delta.content or ""):
                self.pieces.append(piece)
                self.first_token_seconds = self.first_token_seconds or seconds
            self.has_reasoning |= bool(reasoning.strip())
            self.is_finished |= bool(choice.finish_reason)
        if timings := chunk.timings:
            self.cached_tokens = timings.cache_n
            self.drafted = timings.draft_n
            self.accepted = timings.draft_n_accepted
        if usage := chunk.usage:
            self.prompt_tokens = usage.prompt_tokens
            self.tokens = usage.completion_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens


class ApiClient:
    """A client of one OpenAI-compatible server, for any number of threads. Whatever goes wrong raises `CallError`."""

    def __init__(self, address: ServerAddress) -> None:
        self.address = address
        self._url = urlsplit(address.url)
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._sockets: set[socket.socket] = set()

    def text(self, route: str) -> str:
        """What a GET of this route gives."""
        with self._answer(route, None) as response:
            return response.read(MOST_ANSWER_BYTES).decode(errors="replace")

    def json(self, route: str, body: Mapping[str, Any] | None, kind: type[_T]) -> _T:
        """The whole answer to a POST, or with no body to a GET, which must be of this type."""
        with self._answer(route, body) as response:
            return msgspec.json.decode(response.read(MOST_ANSWER_BYTES), type=kind)

    def chat(self, body: Mapping[str, Any]) -> StreamedReply:
        """Time a chat completion. A reply that goes on far past its `max_tokens` is cut off."""
        reply = StreamedReply()
        most_pieces = 2 * body["max_tokens"] + 8
        start = time.perf_counter()
        with self._answer(CHAT, body) as response:
            for data in _event_data(response):
                if data == b"[DONE]" or len(reply.pieces) > most_pieces:
                    reply.is_finished = True
                    break
                chunk = msgspec.json.decode(data, type=_Chunk)
                if chunk.error:
                    raise RefusedError("it sent an error in its reply", response.status, self._quoted(data))
                reply.add(chunk, time.perf_counter() - start)
            reply.seconds = time.perf_counter() - start
            if not reply.is_finished:
                raise CallError("its reply broke off before the end")
        reply.first_token_seconds = reply.first_token_seconds or reply.seconds
        return reply

    def hang_up(self) -> None:
        """End the requests that other threads are waiting for."""
        for connected in self._sockets.copy():
            _shut_down(connected)

    @contextlib.contextmanager
    def _answer(self, route: str, body: Mapping[str, Any] | None) -> Iterator[http.client.HTTPResponse]:
        timeout = self.address.timeout
        start = time.monotonic()
        try:
            with self._connection() as connection:
                headers = {"Content-Type": "application/json"}
                if self.address.key:
                    headers["Authorization"] = f"Bearer {self.address.key}"
                content = None if body is None else msgspec.json.encode(body)
                connection.request("POST" if content else "GET", self._url.path + route, content, headers)
                with connection.getresponse() as response:
                    if response.status != http.HTTPStatus.OK:
                        raise self._refusal(response)
                    yield response
        except (OSError, http.client.HTTPException, ValueError, RecursionError, CallError) as error:
            if timeout and time.monotonic() - start >= timeout:
                raise HungError(f"it didn't finish an answer in {timeout:g} s (--peer-timeout)") from None
            if isinstance(error, CallError):
                raise
            raise CallError(_cause(error)) from None

    @contextlib.contextmanager
    def _connection(self) -> Iterator[http.client.HTTPConnection]:
        """A socket's own timeout is for each read, which a trickle of bytes would never reach. So a timer ends it."""
        timeout = self.address.timeout
        if self._tls:
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                self._url.netloc, timeout=timeout, context=self._tls
            )
        else:
            connection = http.client.HTTPConnection(self._url.netloc, timeout=timeout)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(connection.close)
            connection.connect()
            self._sockets.add(connection.sock)
            cleanup.callback(self._sockets.remove, connection.sock)
            if timeout:
                watchdog = threading.Timer(timeout, _shut_down, [connection.sock])
                cleanup.callback(watchdog.cancel)
                watchdog.start()
            yield connection

    def _refusal(self, response: http.client.HTTPResponse) -> RefusedError:
        phrase = http.client.responses.get(response.status, "")
        message = f"it answered HTTP {response.status} {phrase}".strip()
        return RefusedError(message, response.status, self._quoted(response.read(MOST_ANSWER_BYTES)))

    def _quoted(self, answer: bytes) -> str:
        text = answer.decode(errors="replace")
        if self.address.key:
            text = text.replace(self.address.key, "KEY")
        return text[:_QUOTED_CHARACTERS].strip()


def local_client(port: int, base: str = "/v1") -> ApiClient:
    """A client of the routes under `base`, on a server that this program started."""
    return ApiClient(ServerAddress(f"http://127.0.0.1:{port}{base}"))


def _event_data(response: http.client.HTTPResponse) -> Iterator[bytes]:
    """The data of each server-sent event. An answer that isn't a stream counts as one event."""
    if response.headers.get_content_type() == "application/json":
        yield response.read(MOST_ANSWER_BYTES)
        return
    bytes_left = MOST_ANSWER_BYTES
    while line := response.readline(bytes_left):
        bytes_left -= len(line)
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
            yield data


def _shut_down(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):  # It may have just been closed.
        connected.shutdown(socket.SHUT_RDWR)


def _cause(error: Exception) -> str:
    match error:
        case ConnectionRefusedError():
            return "nothing is listening at its address"
        case socket.gaierror():
            return "its host's name wasn't found"
        case ssl.SSLError():
            return "its TLS connection failed: check its certificate, and that it speaks https"
        case OSError() | http.client.IncompleteRead():
            return "the connection to it was lost"
    return "its answer isn't that of an OpenAI-compatible server"
