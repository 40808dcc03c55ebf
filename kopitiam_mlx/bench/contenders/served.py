"""`kopitiam-mlx serve` in another process, and a client of it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import psutil

from ...errors import UnsupportedError

_POLL_SECONDS = 0.02


class Served(NamedTuple):
    """A running server."""

    port: int
    process: psutil.Process

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Send a request, and return the JSON of its answer. Of a streamed answer, only the last event is returned."""
        text = self._request("POST", path, json.dumps(body))
        events = text.removesuffix(b"data: [DONE]\n\n").rstrip()
        last_event = events.rpartition(b"\n\n")[2]
        answer = json.loads(last_event.removeprefix(b"data: "))
        if "error" in answer:
            raise UnsupportedError(answer["error"]["message"])
        return answer

    def wait_until_asleep(self) -> None:
        """Wait for the engine's idle work, which would disturb whatever is timed next."""
        while b"engine_asleep 0\n" in self._request("GET", "/metrics"):
            time.sleep(_POLL_SECONDS)

    def _request(self, method: str, path: str, body: str | None = None) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body)
            return connection.getresponse().read()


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
