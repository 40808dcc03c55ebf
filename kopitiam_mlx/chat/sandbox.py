"""A template is a program from a file, so it runs in another process, where its time and memory can be bounded."""

import atexit
import contextlib
import select
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ..errors import InputError

MOST_SECONDS = 5
MOST_BYTES = 512 << 20
MOST_CHARACTERS = 32 << 20
_WATCH_SECONDS = 0.01  # macOS enforces no limit on memory, so it is watched.
_idle: list[psutil.Popen] = []


class TemplateError(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the file's chat template failed on this chat: {cause}")


class RunawayError(TemplateError):
    """It reached a limit."""


def render(source: str, variables: dict[str, Any]) -> str:
    try:
        question = msgspec.json.encode([source, variables]) + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a chat must hold only valid text and JSON: {error}") from None
    worker = _worker()
    try:
        answer = _ask(worker, question)
    except BaseException:
        _stop(worker)
        raise
    _idle.append(worker)
    if "error" in answer:
        raise TemplateError(answer["error"])
    return answer["text"]


def _worker() -> psutil.Popen:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _stop(worker)
        return worker
    command = [sys.executable, "-P", Path(__file__).with_name("renderer.py"), str(MOST_SECONDS), str(MOST_CHARACTERS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return psutil.Popen(command, **pipes, process_group=0)  # Ctrl-C in a terminal isn't meant for it.


def _ask(worker: psutil.Popen, question: bytes) -> dict[str, str]:
    worker.stdin.write(question)
    worker.stdin.flush()
    with contextlib.suppress(psutil.NoSuchProcess):
        watched = select.poll()
        watched.register(worker.stdout, select.POLLIN)
        while not watched.poll(1000 * _WATCH_SECONDS):
            if worker.memory_info().rss > MOST_BYTES:
                raise RunawayError(f"it was stopped at the limit of {MOST_BYTES >> 20} MiB")
    if not (line := worker.stdout.readline()):
        raise RunawayError(f"it was stopped at the limit of {MOST_SECONDS} s")
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        return {"error": "its text isn't valid Unicode"}


def _stop(worker: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _stop_all() -> None:
    while _idle:
        _stop(_idle.pop())
