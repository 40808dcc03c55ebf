"""What every route does around its handler: the queue's limit, sending the result or the error, and the log."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..engine.reply import Reply
from .answers import ApiAnswer, JsonObject
from .exchange import Exchange, Service
from .failures import Refusal, json_response, log
from .prefill_log import log_prefills
from .streaming import stream

HandlerResult = ApiAnswer | Response | JsonObject
Handler = Callable[[Exchange], Awaitable[HandlerResult]]


class Endpoint:
    """The ASGI application of one route."""

    def __init__(self, service: Service, path: str, handler: Handler) -> None:
        self._service = service
        self._path = path
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, Request(scope, receive))
        if scope["method"] != "POST":  # It gives no model any work, so it isn't queued.
            with contextlib.closing(exchange):
                status = await self._respond(exchange, send)
            if exchange.refusal:
                self._log(exchange, status)
            return
        self._service.free_slots -= 1
        try:
            await self._serve_post(exchange, send)
        finally:
            self._service.free_slots += 1
            exchange.close()

    async def _serve_post(self, exchange: Exchange, send: Send) -> None:
        try:
            if self._service.free_slots < 0:
                raise Refusal(503, "the server's queue is full; try again soon")
            await exchange.read()
        except Exception as error:
            self._log(exchange, await _refuse(exchange, error, send))
            return

        watcher = asyncio.create_task(exchange.cancel_on_hang_up())
        reporter = asyncio.create_task(log_prefills(exchange, self._path))
        status = 200
        try:
            status = await self._respond(exchange, send)
        finally:
            exchange.cancel()
            watcher.cancel()
            reporter.cancel()
            self._log(exchange, status)

    def _log(self, exchange: Exchange, status: int) -> None:
        cause = f": {exchange.refusal.cause}" if exchange.refusal else ""
        log.info("%s %d%s%s%s", self._path, status, exchange.model_in_log, cause, _token_counts(exchange.replies))

    async def _respond(self, exchange: Exchange, send: Send) -> int:
        """Run the handler, send its result or its error, and return the status to log."""
        try:
            result = await self._handler(exchange)
            if isinstance(result, ApiAnswer) and exchange.body.get("stream"):
                return await stream(exchange, result, send)
            await exchange.wait_for_replies()
            await _send(exchange, await _whole_response(exchange, result), send)
        except Exception as error:
            return await _refuse(exchange, error, send)
        return 200


async def _whole_response(exchange: Exchange, result: HandlerResult) -> Response:
    if isinstance(result, Response):
        return result
    if isinstance(result, ApiAnswer):
        return await exchange.encoded(result, lambda: json_response(result.whole()))
    return json_response(result)


async def _refuse(exchange: Exchange, error: Exception, send: Send) -> int:
    refusal = exchange.refusal = Refusal.of(error)
    await _send(exchange, refusal.response(exchange.request.scope["path"]), send)
    return refusal.status


async def _send(exchange: Exchange, response: Response, send: Send) -> None:
    await response(exchange.request.scope, exchange.request.receive, send)


def _token_counts(replies: list[Reply]) -> str:
    if not replies:
        return ""
    prompt = sum(reply.usage.prompt_tokens for reply in replies)
    cached = sum(reply.usage.cached_tokens for reply in replies)
    generated = sum(reply.usage.tokens for reply in replies)
    return f": prompt {prompt:,} ({cached:,} cached), reply {generated:,}"
