"""Closing the connections that send no request."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from .failures import log

IDLE_SECONDS = 75  # A request's headers must be whole this long after the connection opens, or its last answer ends.


class TimedProtocol(H11Protocol):
    """uvicorn's HTTP with a deadline for headers. Its own timer starts only after an answer, and any byte stops it."""

    _idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_idle_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_idle_timer()

    def send_400_response(self, msg: str) -> None:
        log.info("refused with 400: the request isn't valid HTTP, as when a client tries https")
        super().send_400_response(msg)

    def _start_idle_timer(self) -> None:
        self._stop_idle_timer()
        if not self.transport.is_closing():
            self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
