"""The memory that a process needs to run one model."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mlx.core as mx
import psutil

from ...files.model import open_model
from ...models.describing.description import describe
from ...support.progress import leave_terminal_to_parent
from ...support.threads import set_threads, thread_count
from ..contenders.model_base import TimedWork
from ..contenders.our_model import OurModel


def peak_bytes(path: Path, backend: str, dtype: str | None, work: TimedWork) -> int:
    """The peak memory of a new process that loads the model and does the work.

    This process can't be used, since it still holds memory that earlier files needed.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=leave_terminal_to_parent) as pool:
        return pool.submit(peak_here, path, backend, dtype, work, thread_count()).result()


def peak_here(path: Path, backend: str, dtype: str | None, work: TimedWork, threads: int) -> int:
    """Load the model and do the work in this process, and return its peak memory."""
    set_threads(threads)
    description = describe(open_model(path), dtype)
    resident_before = psutil.Process().memory_info().rss
    run = OurModel(description, backend).timed(work)
    run()
    # A GPU's buffers may not count as the process's, so MLX's own count is considered too.
    return max(_peak_resident_bytes(), resident_before + mx.get_peak_memory())


def _peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` starts from the parent's peak.
    status = Path("/proc/self/status").read_text()
    kibibytes = int(status.partition("VmHWM:")[2].split()[0])
    return kibibytes << 10
