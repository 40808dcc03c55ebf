"""Errors, in one shape that both OpenAI's and Anthropic's clients read or in Ollama's, and the log."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec
from starlette.responses import Response

from ..engine.sharing_scheduler import NoRoomError
from ..engine.worker import ClosedError
from ..errors import ContextError, InputError, KopitiamError
from ..support.text import printable
from .causes import cause_of

log = logging.getLogger("kopitiam_mlx.server")
CLIENT_HUNG_UP = 499  # nginx's status for it
LONGEST_CAUSE = 300
OLLAMA_PREFIX = "/api"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Refusal(Exception):
    """An error as the client gets it. `code` is one of OpenAI's error codes.

    The log gets `cause`, which must be given if the message quotes the request.
    """

    def __init__(self, status: int, message: str, code: str | None = None, cause: str | None = None) -> None:
        self.status = status
        self.message = message.encode(errors="replace").decode()  # A lone surrogate couldn't be sent.
        self.code = code
        self.cause = printable(cause or message)[:LONGEST_CAUSE]

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        """The refusal for any error. An unexpected one is also logged."""
        match error:
            case Refusal():
                return error
            case ContextError():
                # Claude Code looks for these words, and then shortens its chat.
                message = f"prompt is too long: {error.tokens} tokens > {error.most_tokens} maximum ({error})"
                return cls(400, message, code="context_length_exceeded", cause=cause_of(error))
            case RecursionError():
                return cls(400, "the request is nested too deeply")
            case InputError():
                return cls(400, str(error), cause=cause_of(error))
            case ClosedError() | NoRoomError():
                return cls(503, str(error))
            case KopitiamError():
                return cls(500, str(error), cause=cause_of(error))
        # Its message may quote the request, so only its type and traceback are logged.
        log.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return cls(500, f"{type(error).__name__}: {printable(error)[:300]}", cause=type(error).__name__)

    @property
    def body(self) -> dict[str, Any]:
        """Its JSON, for a response or for a stream's last event."""
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message, "code": self.code, "param": None}}

    @property
    def ollama_body(self) -> dict[str, Any]:
        return {"error": self.message}

    def response(self, path: str = "") -> Response:
        """The HTTP response that reports it to a client of this route."""
        body = self.ollama_body if path.startswith(f"{OLLAMA_PREFIX}/") else self.body
        headers = {"Retry-After": "1"} if self.status == 503 else None
        return json_response(body, self.status, headers)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A response whose body is encoded by msgspec, as a stream's events are."""
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


@contextlib.contextmanager
def logging_to(stream: TextIO) -> Iterator[None]:
    """Write the server's log there meanwhile."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
