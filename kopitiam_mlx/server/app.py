"""The routes, and running them on uvicorn."""

import contextlib
import functools
import socket
from collections.abc import Callable, Iterator
from types import FrameType

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ..errors import InputError
from . import anthropic, embeddings, llama, llama_completion, metrics, openai, responses
from .connections import IDLE_SECONDS, TimedProtocol
from .endpoint import Endpoint, Handler
from .exchange import Service
from .failures import OLLAMA_PREFIX, Refusal, log
from .guards import PAGE_PATHS, Access, Guard, is_loopback
from .ollama import catalog, embedding, replies
from .page import page

# Each is served with and without `/v1`.
ROUTES: dict[str, dict[str, Handler]] = {
    "POST": {
        "/chat/completions": openai.chat_completions,
        "/completions": openai.completions,
        "/embeddings": embeddings.embeddings,
        "/responses": responses.responses,
        "/messages": anthropic.messages,
        "/messages/count_tokens": anthropic.count_tokens,
        "/tokenize": llama.tokenize,
        "/detokenize": llama.detokenize,
        "/completion": llama_completion.completion,
        "/infill": llama_completion.infill,
        "/apply-template": llama_completion.apply_template,
    },
    "GET": {
        "/models": openai.models,
        "/models/{name:path}": openai.models,
        "/health": llama.health,
        "/metrics": metrics.metrics,
        "/props": llama.props,
    },
}
# Each is served under `/api`.
OLLAMA_ROUTES: dict[str, dict[str, Handler]] = {
    "POST": {
        "/chat": replies.chat,
        "/generate": replies.generate,
        "/embed": embedding.embed,
        "/embeddings": embedding.embeddings,
        "/show": catalog.show,
    },
    "GET": {"/tags": catalog.tags, "/ps": catalog.running, "/version": catalog.version},
}
_LIBRARY_CHANGES = ("/pull", "/push", "/create", "/copy", "/delete", "/blobs/{digest}")  # Ollama's, which are refused


def application(service: Service, access: Access) -> ASGIApp:
    """The ASGI application with all the routes, behind the checks of `access`."""
    routes = []
    for prefix, table in (("/v1", ROUTES), ("", ROUTES), (OLLAMA_PREFIX, OLLAMA_ROUTES)):
        for method, handlers in table.items():
            for path, handler in handlers.items():
                routes.append(Route(prefix + path, Endpoint(service, prefix + path, handler), methods=[method]))
    routes += [Route(OLLAMA_PREFIX + path, _refuse_change, methods=["POST", "DELETE"]) for path in _LIBRARY_CHANGES]
    show_page = functools.partial(page, needs_key=bool(access.api_key))
    routes += [Route(path, Endpoint(service, path, show_page), methods=["GET"]) for path in PAGE_PATHS]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse_unrouted})
    with_cors = CORSMiddleware(app, allow_origins=list(access.origins), allow_methods=list(ROUTES), allow_headers=["*"])
    return Guard(with_cors, access)


async def _refuse_unrouted(request: Request, error: Exception) -> Response:
    """Give the router's own 404 and 405 the shape of our other errors."""
    assert isinstance(error, HTTPException)
    cause = "no route has that path" if error.status_code == 404 else "the route doesn't take that method"
    log.info("refused with %d: %s", error.status_code, cause)
    return Refusal(error.status_code, f"{error.detail}: {cause}").response(request.scope["path"])


async def _refuse_change(request: Request) -> Response:
    """A request may neither start a download nor touch a file. Its body, which may be a whole model, isn't read."""
    refusal = Refusal(403, "a request can't change this server's models; run `kopitiam-mlx pull`, and start it again")
    log.info("refused with %d: %s", refusal.status, refusal.cause)
    return refusal.response(request.scope["path"])


def is_local(host: str, port: int) -> bool:
    """Whether `listen` would take a loopback address. Nothing is opened."""
    with _reported(host, port):
        *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return is_loopback(str(address[0]))


def listen(host: str, port: int) -> socket.socket:
    """Open the server's socket. Call this before loading the model, so that a port in use is reported at once."""
    with _reported(host, port):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


@contextlib.contextmanager
def _reported(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise InputError(f"can't listen on {host} port {port}: {getattr(error, 'strerror', error)}") from error


class Server(uvicorn.Server):
    """uvicorn with our settings. `run([listener])` serves until a signal comes, or `should_exit` is set.

    `on_signal` gets the signal's number before uvicorn starts to shut down.
    """

    def __init__(self, app: ASGIApp, on_signal: Callable[[int], None] = lambda number: None) -> None:
        config = uvicorn.Config(
            app,
            http=TimedProtocol,
            timeout_graceful_shutdown=1,
            timeout_keep_alive=IDLE_SECONDS,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            # uvicorn's own logs would quote requests.
            log_config=None,
            log_level="critical",
            access_log=False,
        )
        super().__init__(config)
        self._on_signal = on_signal

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._on_signal(sig)
        super().handle_exit(sig, frame)
