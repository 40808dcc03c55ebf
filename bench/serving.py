"""`kopitiam-mlx serve` in another process."""

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def served(*words: object) -> Iterator[tuple[str, psutil.Process]]:
    """Its address and its process. Anything that it logs but a request's figures is passed on."""
    command = [sys.executable, "-m", "kopitiam_mlx", "serve", "--port=0", *map(str, words)]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(filter(None, (re.search(r"(http://\S+)/v1", line) for line in process.stderr)))
            unusual = (line for line in process.stderr if not line.startswith("/"))
            threading.Thread(target=sys.stderr.writelines, args=(unusual,), daemon=True).start()
            yield address[1], process
        finally:
            process.terminate()
            process.wait()
