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
from . import anthropic, embeddings, llama, metrics, openai, responses
from .connections import IDLE_SECONDS, TimedProtocol
from .endpoint import Endpoint, Handler
from .exchange import Service
from .failures import Refusal, log
from .guards import PAGE_PATHS, Access, Guard, is_loopback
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
    },
    "GET": {
        "/models": openai.models,
        "/models/{name:path}": openai.models,
        "/health": llama.health,
        "/metrics": metrics.metrics,
        "/props": llama.props,
    },
}


def application(service: Service, access: Access) -> ASGIApp:
    """The ASGI application with all the routes, behind the checks of `access`."""
    routes = []
    for method, handlers in ROUTES.items():
        for path, handler in handlers.items():
            for full_path in (f"/v1{path}", path):
                routes.append(Route(full_path, Endpoint(service, full_path, handler), methods=[method]))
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
    return Refusal(error.status_code, f"{error.detail}: {cause}").response()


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
