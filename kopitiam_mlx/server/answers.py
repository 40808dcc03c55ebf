"""What each API implements to send replies, either whole or as server-sent events."""

import abc
from collections.abc import Iterator
from typing import Any

import msgspec

from ..engine.reply import Piece
from .failures import Refusal

JsonObject = dict[str, Any]


def event(data: JsonObject, name: str = "") -> bytes:
    """Encode one server-sent event."""
    data_line = b"data: " + msgspec.json.encode(data) + b"\n\n"
    if name:
        return f"event: {name}\n".encode() + data_line
    return data_line


class ApiAnswer(abc.ABC):
    """A request's replies in one API's format. It is used either for `whole`, or for a stream of events."""

    stream_type = b"text/event-stream"

    @abc.abstractmethod
    def whole(self) -> JsonObject | list[JsonObject]:
        """The body of a response that isn't streamed. All the replies are done."""

    @abc.abstractmethod
    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        """The events for the next piece of the reply at `index`. This runs for every streamed token.

        A stream's first event waits for the first piece, because clients take its time as that of the first token.
        """

    @abc.abstractmethod
    def closing(self) -> Iterator[bytes]:
        """The events that end a stream once all the replies are done."""

    def progress(self) -> Iterator[bytes]:
        """The events that tell how far prefill has come, if the request asked for those."""
        return iter(())

    @property
    def is_slow_to_encode(self) -> bool:
        """Whether what it has yet to send is so large that encoding it would stall the event loop."""
        return False

    def abandon(self) -> None:  # noqa: B027
        """Take note that its stream has ended early, because of an error or a hang-up."""

    def ping(self) -> bytes:
        """An event that keeps a silent stream alive."""
        return b": ping\n\n"

    def failure(self, refusal: Refusal) -> bytes:
        """The event that ends a stream after an error, when it is too late for an HTTP status."""
        return event(refusal.body)
