"""`kopitiam-mlx serve` in another process."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import psutil

from ...errors import UnsupportedError
from .client import ApiClient, local_client

_POLL_SECONDS = 0.02


class Served(NamedTuple):
    """A running server."""

    port: int
    process: psutil.Process

    @property
    def client(self) -> ApiClient:
        """A new client of its OpenAI routes."""
        return local_client(self.port)

    def wait_until_asleep(self) -> None:
        """Wait for the engine's idle work, which would disturb whatever is timed next."""
        root = local_client(self.port, base="")
        while "engine_asleep 0\n" in root.text("/metrics"):
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def served(*arguments: object) -> Iterator[Served]:
    """Run `serve` with these arguments on a free port, until the context ends."""
    command = [sys.executable, "-P", "-m", "kopitiam_mlx", "serve", "--port=0", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "KOPITIAM_API_KEY"}
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            port = _wait_for_port(process.stderr)
            log_reader = threading.Thread(target=_discard, args=(process.stderr,), daemon=True)
            log_reader.start()
            try:
                yield Served(port, process)
            finally:
                process.terminate()
                log_reader.join()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _wait_for_port(log: Iterable[str]) -> int:
    """Read the server's log until it announces its address. If it exits first, its last line says why."""
    line = ""
    for line in log:
        if address := re.search(r"http://127\.0\.0\.1:(\d+)/v1$", line):
            return int(address[1])
    raise UnsupportedError(f"the server didn't start: {line.strip().removeprefix('kopitiam-mlx: ')}")


def _discard(log: Iterable[str]) -> None:
    """The server would block if its log's pipe filled up."""
    for _ in log:
        pass
