"""A reply as it grows. The engine's thread writes it, and other threads or tasks read it."""

import asyncio
import codecs
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from ..chat.calls import Call, CallPart, OpenCall
from ..chat.parsing import Parser
from ..errors import InputError
from .codec import Codec
from .stopping import LineLimits, LineStopFilter, StopFilter

Finish = Literal["stop", "length", "tool_calls", "cancelled"]


class Likelihood(NamedTuple):
    """How probable the model found a token, and the tokens that it found most probable in that place."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    """What one token adds to a reply. Text that may turn out to be a stop text or a marker comes with a later piece."""

    token: int | None  # A last piece that only releases such text has none.
    text: str
    reasoning: str
    calls: list[Call]
    raw: str  # the text, the reasoning and the calls as the model wrote them
    likelihood: Likelihood | None
    call_parts: Sequence[CallPart] = ()  # These come as a call is written. `calls` has it once it is whole.


class PrefillProgress(NamedTuple):
    """How far the engine has come with a reply's prompt. The counts are of tokens, images' among them."""

    total: int
    cached: int
    done: int  # This includes the cached ones.
    seconds: float  # from the start of prefill until it came this far
    is_encoding_image: bool = False


@dataclass
class Usage:
    """A reply's counts of tokens, and its times."""

    prompt_tokens: int
    cached_tokens: int = 0
    tokens: int = 0
    reasoning_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    prompt_seconds: float = 0  # from the start of prefill to the first token
    seconds: float = 0  # from the first token to the last


class Reply:
    """The answer to one request.

    Take its pieces as they come with `for` or `async for`, or the whole of it with `wait()` or `await`. If any of those
    is left early, as by `break`, Ctrl-C or a cancelled task, the reply is cancelled.
    """

    def __init__(
        self,
        prompt: list[int],
        codec: Codec | None = None,
        stops: Sequence[str] = (),
        parser: Parser | None = None,
        line_limits: LineLimits | None = None,
    ) -> None:
        """Without a codec, the reply has tokens but no text."""
        self.prompt = prompt
        self.prompt_likelihoods: list[Likelihood] = []  # from the prompt's second token on
        self.usage = Usage(len(prompt))
        self.progress: PrefillProgress | None = None  # There is none while it waits for its turn.
        self.pieces: list[Piece] = []
        self.finish: Finish | None = None
        self.error: BaseException | None = None
        self.is_done = False
        self.is_cancelled = False
        # The engine's thread calls the listeners at the end, and at the next piece or progress while it `is_awaited`.
        self.listeners: list[Callable[[], object]] = []
        self.is_awaited = False
        self._has_ended = threading.Event()
        self._codec = codec
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_filter = LineStopFilter(stops, line_limits) if line_limits else StopFilter(stops)
        self._parser = parser

    # What it holds so far.

    @property
    def tokens(self) -> list[int]:
        """The ids that were generated."""
        return [piece.token for piece in self.pieces if piece.token is not None]

    @property
    def text(self) -> str:
        """The answer, without reasoning or tool calls."""
        return "".join(piece.text for piece in self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self.pieces)

    @property
    def calls(self) -> list[Call]:
        """The tools that the model has called."""
        return [call for piece in self.pieces for call in piece.calls]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message in OpenAI's shape, to be appended to a chat's messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = list(map(as_tool_call, self.calls))
        return message

    @property
    def stop_text(self) -> str | None:
        """The stop text that ended the reply, if one did. It is empty if a limit on lines did."""
        return self._stop_filter.found

    # Waiting for it.

    def cancel(self) -> None:
        """End the reply at the engine's next step. It keeps what it has, and its `finish` becomes "cancelled"."""
        self.is_cancelled = True

    def wait(self, timeout: float | None = None) -> Self:
        """Return the reply once it has ended, or raise the error that ended it.

        After `timeout` seconds this raises `TimeoutError`. The reply then goes on, and may be waited for again.
        """
        if not isinstance(timeout, int | float | None):
            raise InputError(f"timeout must be a number of seconds, not {timeout!r}")
        with self._cancelled_if_left():
            has_ended = self._has_ended.wait(timeout and min(timeout, threading.TIMEOUT_MAX))
        if not has_ended:
            raise TimeoutError(f"the reply hadn't ended after {timeout:g} s")
        if self.error:
            raise self.error
        return self

    def watch_prefill(self, every: float | None = None) -> Iterator[PrefillProgress | None]:
        """Yield `progress` now and whenever it changes, until the reply has a piece or has ended.

        With `every`, it is yielded again after that many seconds without a change, which lets a display keep moving.
        """
        news = threading.Event()
        with self._listening(news.set):
            while True:
                # This comes before the look at the reply, so that no change can slip in between.
                self.is_awaited = True
                if self.pieces or self.is_done:
                    return
                yield self.progress
                news.wait(every)
                news.clear()

    def __iter__(self) -> Iterator[Piece]:
        news = threading.Event()
        with self._listening(news.set):
            for piece in self._pieces_or_pauses():
                if piece:
                    yield piece
                else:
                    news.wait()
                    news.clear()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        news = asyncio.Event()
        with self._listening(listener_that_sets(news)):
            for piece in self._pieces_or_pauses():
                if piece:
                    yield piece
                else:
                    await news.wait()
                    news.clear()

    def __await__(self) -> Generator[Any, None, Self]:
        async def whole() -> Self:
            async for _ in self:
                pass
            return self

        return whole().__await__()

    def _pieces_or_pauses(self) -> Iterator[Piece | None]:
        """Each piece in turn, and None wherever the reader has to wait for a listener to be called."""
        taken = 0
        while True:
            self.is_awaited = True  # This comes before the look at the pieces, so that none can slip in between.
            was_done = self.is_done
            if taken < len(self.pieces):
                yield self.pieces[taken]
                taken += 1
            elif was_done:
                break
            else:
                yield None
        if self.error:
            raise self.error

    @contextlib.contextmanager
    def _listening(self, listener: Callable[[], object]) -> Iterator[None]:
        self.listeners.append(listener)
        try:
            with self._cancelled_if_left():
                yield
        finally:
            self.listeners.remove(listener)

    @contextlib.contextmanager
    def _cancelled_if_left(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.is_cancelled |= not self.is_done
            raise

    # The rest is for the engine's thread.

    @property
    def is_reasoning(self) -> bool:
        """Whether the model is inside its reasoning."""
        return bool(self._parser and self._parser.is_reasoning)

    @property
    def open_call(self) -> OpenCall | None:
        """The call that the model is writing."""
        return self._parser.open_call if self._parser else None

    @property
    def bytes_from_name(self) -> bytes:
        """All that the model has written of the open call from the start of its name, with what is held back."""
        assert self._parser
        unfinished_character, _ = self._utf8.getstate()
        return (self._parser.text_from_name + self._stop_filter.held).encode() + unfinished_character

    def note_progress(self, progress: PrefillProgress) -> None:
        """Say how far the prefill has come."""
        self.progress = progress
        if self.is_awaited:
            self.is_awaited = False
            self._notify()

    def add(self, token: int, likelihood: Likelihood | None) -> bool:
        """Add a generated token. Returns whether the text says that the reply is over."""
        raw = self._stop_filter.passed(self._utf8.decode(self._codec.shown(token))) if self._codec else ""
        self.usage.tokens += 1
        if self.is_reasoning:
            self.usage.reasoning_tokens += 1
        reasoning, text, calls = self._parser.feed(raw) if self._parser else ("", raw, [])
        self.pieces.append(Piece(token, text, reasoning, calls, raw, likelihood, self._new_parts()))
        if self.is_awaited:
            self.is_awaited = False
            self._notify()
        return self._stop_filter.found is not None or bool(self._parser and self._parser.is_done)

    def close(self, finish: Finish | None, error: BaseException | None = None) -> None:
        """End the reply, for a reason or with an error."""
        if finish:
            self._release_held_text(finish)
        self.finish = "tool_calls" if finish == "stop" and self._has_only_whole_calls() else finish
        self.error = error
        self.is_done = True
        self._has_ended.set()
        self._notify()

    def _release_held_text(self, finish: Finish) -> None:
        raw = "" if self.stop_text else self._stop_filter.held + self._utf8.decode(b"", final=True)
        model_ended_it = finish == "stop" and not self.stop_text
        reasoning, text, calls = self._parser.finish(raw, model_ended_it) if self._parser else ("", raw, [])
        parts = self._new_parts()
        if raw or reasoning or text or calls or parts:
            self.pieces.append(Piece(None, text, reasoning, calls, raw, None, parts))

    def _new_parts(self) -> Sequence[CallPart]:
        parser = self._parser
        return parser.log.take_parts() if parser and parser.log.new_parts else ()

    def _has_only_whole_calls(self) -> bool:
        return bool(self._parser and 0 < self._parser.log.ended == self._parser.log.begun)

    def _notify(self) -> None:
        for listener in self.listeners.copy():
            listener()


def listener_that_sets(event: asyncio.Event) -> Callable[[], None]:
    """A listener for a reply, which sets an event of the running event loop from the engine's thread."""
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(event.set)

    return wake


def as_tool_call(call: Call) -> dict[str, Any]:
    """A call in the shape that OpenAI's messages have."""
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
