"""Running a chat template in a worker process.

A template is a program that comes with a model's file. In another process, its time and memory can be bounded.
"""

import atexit
import contextlib
import select
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ..errors import InputError

# The limit is on CPU time, so that a busy machine fails no chat. It grows with the chat, and generously, because some
# templates take time in the square of the number of messages.
BASE_SECONDS = 5
BYTES_PER_SECOND = 8 << 10
MOST_SECONDS = 120
MOST_BYTES = 512 << 20
MOST_CHARACTERS = 32 << 20
_MEMORY_POLL_MILLISECONDS = 10  # macOS enforces no limit on memory, so the parent polls the worker's.
_ATTEMPTS = 3  # for a worker that something else kills
_idle_workers: list[psutil.Popen] = []


class TemplateError(InputError):
    """The template refused a chat, or failed on it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the file's chat template failed on this chat: {cause}")


class RunawayError(TemplateError):
    """The template reached the limit of time or memory, or its process kept dying."""


def render(source: str, variables: dict[str, Any]) -> str:
    """The text that a template gives for these variables. Threads that call at once each get their own worker."""
    try:
        encoded = msgspec.json.encode(variables)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a chat must hold only valid text and JSON: {error}") from None
    seconds = min(BASE_SECONDS + len(encoded) // BYTES_PER_SECOND, MOST_SECONDS)
    question = msgspec.json.encode([source, msgspec.Raw(encoded), seconds]) + b"\n"
    answer = _answer(question, seconds)
    if "error" in answer:
        raise TemplateError(answer["error"])
    return answer["text"]


def start_worker_early() -> None:
    """Have a worker start while the caller does something else, so that the first rendering needn't wait for it."""
    if not _idle_workers:
        _idle_workers.append(_start_worker())


def _answer(question: bytes, seconds: int) -> dict[str, str]:
    for attempt in range(_ATTEMPTS):
        # Whatever killed one worker may be killing the idle ones too.
        idle_worker = None if attempt else _take_idle_worker()
        worker = idle_worker or _start_worker()
        try:
            answer = _ask(worker, question)
        except BaseException:
            _stop(worker)
            raise
        if answer is not None:
            _idle_workers.append(worker)
            return answer
        status = worker.wait()
        _stop(worker)
        if status == -signal.SIGPROF:
            raise RunawayError(f"it was stopped at the limit of {seconds} s of CPU time")
    raise RunawayError(f"its process died {_ATTEMPTS} times, the last with status {status}")


def _take_idle_worker() -> psutil.Popen | None:
    while True:
        try:
            worker = _idle_workers.pop()  # Another thread could empty the list between a check and this.
        except IndexError:
            return None
        if worker.poll() is None:
            return worker
        _stop(worker)


def _start_worker() -> psutil.Popen:
    program = Path(__file__).with_name("renderer.py")
    return psutil.Popen(
        [sys.executable, "-P", program, str(MOST_CHARACTERS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,  # Ctrl-C in a terminal isn't meant for the worker.
    )


def _ask(worker: psutil.Popen, question: bytes) -> dict[str, str] | None:
    """The worker's answer, or None if it died first."""
    try:
        worker.stdin.write(question)
        worker.stdin.flush()
    except BrokenPipeError:
        return None
    _wait_within_memory_limit(worker)
    line = worker.stdout.readline()
    if not line.endswith(b"\n"):
        return None
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        return {"error": "its text isn't valid Unicode"}


def _wait_within_memory_limit(worker: psutil.Popen) -> None:
    """Return once the worker has answered or ended."""
    output = select.poll()
    output.register(worker.stdout, select.POLLIN)
    with contextlib.suppress(psutil.NoSuchProcess):
        while not output.poll(_MEMORY_POLL_MILLISECONDS):
            if worker.memory_info().rss > MOST_BYTES:
                raise RunawayError(f"it was stopped at the limit of {MOST_BYTES >> 20} MiB")


def _stop(worker: psutil.Popen) -> None:
    # Leaving the worker's own context closes its pipes and waits for it.
    with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError), worker:
        worker.kill()


@atexit.register
def stop_idle_workers() -> None:
    """End the workers that are kept for reuse. The next rendering starts a new one."""
    while _idle_workers:
        _stop(_idle_workers.pop())
