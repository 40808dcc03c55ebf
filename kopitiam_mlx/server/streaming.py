"""Sending replies as server-sent events while the engine generates them."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct
from starlette.types import Send

from ..engine.options import checked
from ..engine.reply import Piece
from .answers import ApiAnswer
from .exchange import SILENCE_SECONDS, Exchange
from .failures import CLIENT_HUNG_UP, Refusal

PING_SECONDS = 5.0  # A stream that has been silent for this long gets a ping, so that its client doesn't give up.
PACE_SECONDS = 0.05  # Tokens are gathered for this long, because each write takes a core from the model for a moment.


class StreamFields(Struct):
    """The fields of a request that every API's stream obeys."""

    sse_ping_interval: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # in seconds. 0 and -1 are no pings.

    @property
    def ping_seconds(self) -> float:
        if self.sse_ping_interval is None:
            return PING_SECONDS
        return self.sse_ping_interval if self.sse_ping_interval > 0 else math.inf


async def stream(exchange: Exchange, answer: ApiAnswer, send: Send) -> int:
    """Send the whole response as a stream. Return the status to log, since the client always gets 200."""
    ping_seconds = checked(exchange.body, StreamFields).ping_seconds
    headers = [(b"content-type", answer.stream_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        await _send_events(exchange, answer, send, ping_seconds)
    except TimeoutError:  # The client has stopped reading. Returning closes its connection.
        answer.abandon()
        return CLIENT_HUNG_UP
    except Exception as error:
        answer.abandon()
        refusal = exchange.refusal = Refusal.of(error)
        await send({"type": "http.response.body", "body": answer.failure(refusal)})
        return refusal.status
    status = 200
    if exchange.is_cancelled:
        answer.abandon()
        status = CLIENT_HUNG_UP
    await send({"type": "http.response.body", "body": b""})
    return status


async def _send_events(exchange: Exchange, answer: ApiAnswer, send: Send, ping_seconds: float) -> None:
    last_write = time.monotonic()
    async for data in _event_batches(exchange, answer, min(ping_seconds, PING_SECONDS)):
        if data or time.monotonic() - last_write >= ping_seconds:
            async with asyncio.timeout(SILENCE_SECONDS):
                await send({"type": "http.response.body", "body": data or answer.ping(), "more_body": True})
            last_write = time.monotonic()


async def _event_batches(exchange: Exchange, answer: ApiAnswer, longest_sleep: float) -> AsyncIterator[bytes]:
    """The events that have become due, each time that the stream wakes. A batch is empty if there are none.

    While tokens flow, a timer wakes the stream. Once none has come, the engine wakes it at the next token.
    """
    pieces_sent = [0] * len(exchange.replies)
    while not exchange.is_cancelled:
        is_done = exchange.poll()
        new_pieces = []
        for index, reply in enumerate(exchange.replies):
            reply.is_awaited = True  # This comes first, so that a piece added after the next line still wakes us.
            new_pieces.append(reply.pieces[pieces_sent[index] :])
            pieces_sent[index] += len(new_pieces[index])
        events = await exchange.encoded(answer, _events, answer, new_pieces, is_done)
        if is_done:
            yield events
            return

        if events:
            for reply in exchange.replies:
                reply.is_awaited = False
        yield events
        delay = PACE_SECONDS if events else longest_sleep
        timer = asyncio.get_running_loop().call_later(delay, exchange.news.set)
        await exchange.news.wait()
        timer.cancel()


def _events(answer: ApiAnswer, new_pieces: list[list[Piece]], is_done: bool) -> bytes:
    """The events for any progress and for each reply's new pieces, and then the closing if there will be no more."""
    events = list(answer.progress())
    for index, pieces in enumerate(new_pieces):
        for piece in pieces:
            events += answer.piece(index, piece)
    if is_done:
        events += answer.closing()
    return b"".join(events)
