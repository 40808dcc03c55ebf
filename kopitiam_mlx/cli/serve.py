"""Serve one model through an OpenAI-compatible API."""

import argparse
import sys
from pathlib import Path

from ..errors import require_extra
from ..support.text import printable
from . import options, replying


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replying.add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; there is no authentication")
    add("--port", type=options.between(0, 65535), default=8080, metavar="N", help="default: 8080; 0 takes a free one")
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="a web origin that may call it (default: none)",
    )


def run(arguments: argparse.Namespace) -> int:
    require_extra("mlx_lm", "llm", "serving a model")
    from ..server.openai import listen, serving

    name = Path(arguments.model).name.removesuffix(".gguf")
    with (
        listen(arguments.host, arguments.port) as http,
        serving(http, *replying.load_model(arguments), name, arguments.allow_origin),
    ):
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        print(printable(f"Serving {name} at http://{host}:{http.server_port}/v1"), file=sys.stderr, flush=True)
        http.serve_forever()
    return 0
