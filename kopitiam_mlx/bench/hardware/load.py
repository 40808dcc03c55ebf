"""What else uses the CPU. Threads that spin while they wait for each other collapse beside it."""

import time
from collections.abc import Callable, Sequence

import psutil

from ...support import host
from ...support.threads import thread_count

TICK = 0.01  # seconds; the system counts each CPU's time in these
TOLERATED = 0.15  # cores, and as many more for each core that the run leaves idle


def watch(helpers: Sequence[psutil.Process]) -> Callable[[], bool]:
    """The result says whether others have since used enough to disturb a timing. `helpers` are a part of the run."""
    cpus = range(psutil.cpu_count() or 1) if host.current.is_mac else host.current.allowed_cpus()

    def others() -> tuple[float, float]:
        """The time, and the seconds that were neither idle nor ours. A host's other guests count too."""
        times, now = psutil.cpu_times(percpu=True), time.perf_counter()
        idle = sum(times[cpu].idle + getattr(times[cpu], "iowait", 0) for cpu in cpus if cpu < len(times))
        ours = time.process_time() + sum(sum(helper.cpu_times()[:2]) for helper in helpers)
        return now, now * len(cpus) - idle - ours

    def was_disturbed() -> bool:
        end, after = others()
        cores = TOLERATED * (1 + max(len(cpus) - thread_count(), 0))
        return after - before > cores * (end - start) + TICK * (len(cpus) + len(helpers))

    start, before = others()
    return was_disturbed
