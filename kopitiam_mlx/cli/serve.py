"""Serve one model through OpenAI's and Anthropic's APIs."""

import argparse
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from ..errors import InputError, require_extra
from ..support.open_files import raise_open_file_limit
from ..support.text import byte_size, printable
from . import options, replying

# After a signal, the process ends within this time. A large model's step can take longer, and can't be interrupted.
LAST_SECONDS = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    replying.add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=options.between(0, 65535), default=8080, metavar="N", help="default: 8080; 0 takes a free one")
    add("--api-key", metavar="KEY", help="that clients must give (default: KOPITIAM_API_KEY, or none)")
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
    add("--parallel", type=options.between(1, 240), default=32, metavar="N", help="replies at once (default: 32)")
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
    from ..server.app import Server, application, listen
    from ..server.exchange import Service
    from ..server.failures import log
    from ..server.guards import Access, is_loopback
    from ..server.pool import ModelPool

    key = os.environ.get("KOPITIAM_API_KEY") if arguments.api_key is None else arguments.api_key
    if key == "":
        raise InputError("the API key is empty")
    raise_open_file_limit()
    name = printable(Path(arguments.model).name.removesuffix(".gguf"))
    with (
        listen(arguments.host, arguments.port) as listener,
        replying.start_engine(arguments, parallel=arguments.parallel, cache_memory=arguments.cache_memory) as engine,
    ):

        def stop(number: int) -> None:
            engine.close(wait=False)
            if not arguments.cache_dir:  # Otherwise the caches are saved first, however long that takes.
                deadline = threading.Timer(LAST_SECONDS, os._exit, [128 + number])
                deadline.daemon = True
                deadline.start()

        # uvicorn raises the signal again once it has stopped, which would kill us before the engine had closed.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

        address, port = listener.getsockname()[:2]
        access = Access(arguments.allow_origin, arguments.allow_host, key, is_loopback(address))
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
        replying.note_missing_template(engine)
        budget = engine.budget
        log.info(
            f"A context of {budget.context:,} tokens fits. Of a budget of {byte_size(budget.total)}, caches may take "
            f"{byte_size(budget.cache_bytes)}, and the prefix cache {byte_size(budget.prefix_limit)} of that."
        )
        if engine.context_with_q8_0 > budget.context:
            log.info(f"With --cache-type q8_0, a context of {engine.context_with_q8_0:,} tokens would fit.")
        if projector := engine.preparer.images.vision.projector:
            weights = byte_size(projector.weight_bytes)
            log.info(
                f"It sees images through {printable(projector.name)}, which takes {weights} from the first one on."
            )
        if not (key or access.is_local):
            log.info("Anyone who can reach this address may use the model; see --api-key.")
        service = Service(ModelPool.of_engine(engine, name), arguments.think, arguments.queue, arguments.parallel)
        server = Server(application(service, access), stop)
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        log.info("Serving %s at http://%s:%d/v1", name, printable(host), port)
        server.run([listener])
    return 0
