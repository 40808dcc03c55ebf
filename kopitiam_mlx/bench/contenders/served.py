"""`kopitiam-mlx serve` in another process, and a client of it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

from ...errors import UnsupportedError


class Served(NamedTuple):
    port: int
    process: psutil.Process

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """The answer, or if it is a stream its last event."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, json.dumps(body))
            text = connection.getresponse().read()
        last = text.removesuffix(b"data: [DONE]\n\n").rstrip().rpartition(b"\n\n")[2]
        if "error" in (answer := json.loads(last.removeprefix(b"data: "))):
            raise UnsupportedError(answer["error"]["message"])
        return answer


@contextlib.contextmanager
def served(*words: object) -> Iterator[Served]:
    command = [sys.executable, "-P", "-m", "kopitiam_mlx", "serve", "--port=0", *map(str, words)]
    environment = {name: value for name, value in os.environ.items() if name != "KOPITIAM_API_KEY"}
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = ""
            for line in process.stderr:
                if address := re.search(r"http://127\.0\.0\.1:(\d+)/v1$", line):
                    break
            else:
                raise UnsupportedError(f"the server didn't start: {line.strip().removeprefix('kopitiam-mlx: ')}")
            (log := threading.Thread(target=lambda: all(process.stderr), daemon=True)).start()
            try:
                yield Served(int(address[1]), process)
            finally:
                process.terminate()
                log.join()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
