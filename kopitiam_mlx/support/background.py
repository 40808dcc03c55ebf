"""Start-up work that is done on another thread, while the caller gets on with its own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_THREAD_NAME = "kopitiam-start-up"


@contextlib.contextmanager
def meanwhile(work: Callable[[], T]) -> Iterator[Future[T]]:
    """Do this work while the `with` block runs. The block's end waits for it. It must make no MLX array."""
    with ThreadPoolExecutor(1, _THREAD_NAME) as pool:
        future = pool.submit(work)
        pool.shutdown(wait=False)  # The thread then ends with its work.
        yield future


def wait_for_background_work() -> None:
    """Return once all such work has ended, so that it can't disturb a timing."""
    for thread in threading.enumerate():
        if thread.name.startswith(_THREAD_NAME):
            thread.join()
