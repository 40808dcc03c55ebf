"""Serve models through OpenAI's, Anthropic's and Ollama's APIs."""

import argparse
import os
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING

from ..errors import InputError, require_extra
from ..support.open_files import raise_open_file_limit
from ..support.text import byte_size, printable
from . import options, replying

if TYPE_CHECKING:
    from ..server.guards import Access
    from ..server.pool import ModelPool

# After a signal, the process ends within this time. A large model's step can take longer, and can't be interrupted.
LAST_SECONDS = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    models_help = f"a folder, {options.MODEL_HELP} (default: all that `list` shows)"
    add("models", nargs="*", action="extend", metavar="MODEL", help=models_help)
    options.add_model_options(parser, "models")
    replying.add_loading_arguments(parser)
    replying.add_sampling_arguments(parser, "the file's own, or 0.8")
    alias_help = "the name that a model goes by; of several, say which with NAME=MODEL"
    add("-a", "--alias", action="append", default=[], metavar="NAME", help=alias_help)
    idle_help = "unload a model that has had no request for this long, such as 5m (default: never)"
    add("--idle-unload", type=options.duration, metavar="TIME", help=idle_help)
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=options.between(0, 65535), default=8080, metavar="N", help="default: 8080; 0 takes a free one")
    key = parser.add_mutually_exclusive_group().add_argument
    key("--api-key", metavar="KEY", help="that clients must give (default: KOPITIAM_API_KEY, or none)")
    key("--no-api-key", action="store_true", help="ask for no key, even on an address that other machines can reach")
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="a web origin that may call it (default: none)",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a host name that it answers to, besides localhost",
    )
    add(
        "-np", "--parallel", type=options.between(1, 240), default=32, metavar="N", help="replies at once (default: 32)"
    )
    add(
        "--queue",
        type=options.between(0, 10**5),
        default=256,
        metavar="N",
        help="requests that may wait (default: 256)",
    )
    add("--cache-memory", type=options.size, metavar="SIZE", help="the most for the prefix cache, such as 2G")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    for module in ("mlx_lm", "starlette", "uvicorn", "llguidance"):
        require_extra(module, "llm", "serving a model")
    from ..server.app import listen
    from ..server.failures import log, logging_to
    from ..server.pool import ModelPool
    from ..support.freeing import use_one_heap
    from .served_models import CommandLoader, served_models

    access = _access(arguments)
    raise_open_file_limit()
    use_one_heap()
    with listen(arguments.host, arguments.port) as listener, logging_to(sys.stderr):
        models = served_models(arguments)
        loader = CommandLoader(arguments, models)
        loader.survey_all()
        if len(models) > 1:
            budget = byte_size(loader.memory.total)
            log.info(f"Models are loaded on first use, and share a budget of {budget}. They are:")
            for model in models:
                log.info("  %s", printable(model.name))
        _serve(ModelPool(models, loader, arguments.idle_unload), listener, access, arguments)
    return 0


def _access(arguments: argparse.Namespace) -> "Access":
    from ..server.app import is_local
    from ..server.guards import Access

    key = arguments.api_key
    if key is None and not arguments.no_api_key:
        key = os.environ.get("KOPITIAM_API_KEY")
    if key == "":
        raise InputError("the API key is empty")
    access = Access(arguments.allow_origin, arguments.allow_host, key, is_local(arguments.host, arguments.port))
    if not (access.is_local or key or arguments.no_api_key):
        raise InputError(
            f"other machines can reach {arguments.host}, so give --api-key KEY or set KOPITIAM_API_KEY; "
            "to let anyone there use the models, give --no-api-key"
        )
    return access


def _serve(pool: "ModelPool", listener: socket.socket, access: "Access", arguments: argparse.Namespace) -> None:
    """Answer until a signal comes. If an only model can't be loaded, raise its error."""
    from ..server.app import Server, application
    from ..server.exchange import Service
    from ..server.failures import log

    failures: list[Exception] = []
    exit_status = options.INTERRUPTED

    def stop(number: int) -> None:
        nonlocal exit_status
        exit_status = 128 + number
        pool.close(wait=False)
        if not arguments.cache_dir:  # Otherwise the caches are saved first, however long that takes.
            deadline = threading.Timer(LAST_SECONDS, os._exit, [exit_status])
            deadline.daemon = True
            deadline.start()

    def on_ready(error: Exception | None) -> None:
        if error:
            failures.append(error)
            server.should_exit = True
        elif not pool.is_closed:
            served = printable(pool.models[0].name) if len(pool.models) == 1 else f"{len(pool.models):,} models"
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            log.info("Serving %s at http://%s:%d/v1", served, printable(host), listener.getsockname()[1])

    server = Server(application(Service(pool, arguments.think, arguments.queue, arguments.parallel), access), stop)
    # uvicorn raises the signal again once it has stopped, which would kill us before the engines had closed.
    earlier_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        pool.start(on_ready)
        server.run([listener])
    finally:
        pool.close()
        if pool.is_loading:  # A load can't be interrupted, and Python mustn't be torn down under it.
            os._exit(exit_status)
        signal.signal(signal.SIGTERM, earlier_handler)
    if failures:
        raise failures[0]
