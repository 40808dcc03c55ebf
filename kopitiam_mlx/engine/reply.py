"""A reply as it grows. The engine's thread writes it, and any one other thread reads it."""

import codecs
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..chat.holding import first_of, safe_length
from ..chat.parsing import Call, Parser
from .codec import Codec

Finish = Literal["stop", "length", "tool_calls", "cancelled"]


class Likelihood(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    """What one token adds. Text that may become a stop text or a marker comes with a later one."""

    token: int | None  # None in a last piece that only releases such text
    text: str
    reasoning: str
    calls: list[Call]
    raw: str  # all three as the model wrote them
    likelihood: Likelihood | None


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    tokens: int = 0
    reasoning_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    prompt_seconds: float = 0  # until the first token
    seconds: float = 0  # since then


class Reply:
    """Iterate over it for its pieces as they come, or `wait` for the whole."""

    def __init__(
        self,
        prompt: list[int],
        codec: Codec | None = None,
        stops: list[str] | None = None,
        parser: Parser | None = None,
    ) -> None:
        """Without a codec it has only tokens."""
        self.prompt, self.usage, self.pieces = prompt, Usage(len(prompt)), list[Piece]()
        self.prompt_likelihoods: list[Likelihood] = []  # from the prompt's second token on
        self.finish: Finish | None = None
        self.stop_text: str | None = None
        self.error: BaseException | None = None
        self.is_done = self.is_cancelled = False
        # `on_news` is called in the engine's thread: at the end, and at the next piece while `is_awaited` is set.
        self._news = threading.Event()
        self.on_news: Callable[[], object] = self._news.set
        self.is_awaited = False
        self._codec, self._stops, self._parser, self._held = codec, stops or [], parser, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def cancel(self) -> None:
        self.is_cancelled = True

    def __iter__(self) -> Iterator[Piece]:
        """Leaving the loop early cancels the reply."""
        with self._cancelled_if_left():
            taken = 0
            while True:
                self._news.clear()
                self.is_awaited, is_done = True, self.is_done
                while taken < len(self.pieces):
                    taken += 1
                    yield self.pieces[taken - 1]
                if is_done:
                    break
                self._news.wait()
        self.wait()

    def wait(self) -> "Reply":
        with self._cancelled_if_left():
            while not self.is_done:
                self._news.wait()
                self._news.clear()
        if self.error:
            raise self.error
        return self

    @contextlib.contextmanager
    def _cancelled_if_left(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.is_cancelled |= not self.is_done

    @property
    def tokens(self) -> list[int]:
        return [piece.token for piece in self.pieces if piece.token is not None]

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self.pieces)

    @property
    def calls(self) -> list[Call]:
        return [call for piece in self.pieces for call in piece.calls]

    # The rest is for the engine's thread.

    @property
    def is_reasoning(self) -> bool:
        return bool(self._parser and self._parser.is_reasoning)

    def add(self, token: int, likelihood: Likelihood | None) -> bool:
        """Whether the reply's text says that it is over."""
        raw = self._unstopped(self._decoder.decode(self._codec.shown(token))) if self._codec else ""
        self.usage.tokens += 1
        self.usage.reasoning_tokens += self.is_reasoning
        reasoning, text, calls = self._parser.feed(raw) if self._parser else ("", raw, [])
        self.pieces.append(Piece(token, text, reasoning, calls, raw, likelihood))
        if self.is_awaited:
            self.is_awaited = False
            self.on_news()
        return self.stop_text is not None or bool(self._parser and self._parser.is_done)

    def _unstopped(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        end, self.stop_text = first_of(self._stops, text) or (safe_length(self._stops, text), None)
        self._held = text[end:]
        return text[:end]

    def close(self, finish: Finish | None, error: BaseException | None = None) -> None:
        if finish:
            raw = "" if self.stop_text else self._held + self._decoder.decode(b"", final=True)
            is_whole = finish == "stop" and not self.stop_text
            reasoning, text, calls = self._parser.finish(raw, is_whole) if self._parser else ("", raw, [])
            if raw or reasoning or text or calls:
                self.pieces.append(Piece(None, text, reasoning, calls, raw, None))
        self.finish, self.error = "tool_calls" if finish == "stop" and self.calls else finish, error
        self.is_done = True
        self.on_news()
