"""An experiment on `compare`: how often it passes the same code, and how often it catches code that is 20% slower."""

import subprocess
import sys
import tempfile
from pathlib import Path

PAIRS = 10
SLOWDOWN = 1.2
BENCH = ("bench", "--contenders", "cpu,llama.cpp")
# This runs a command with every call of the block stretched by the factor in its first argument.
STRETCHED = """
import os, sys, time
if float(sys.argv[1]) > 1:
    # Otherwise the workers would sleep in the added time, and waking them would add more than the factor.
    os.environ["KOPITIAM_KERNEL_CACHE"] = os.path.dirname(sys.argv[-1])
    from kopitiam_mlx.backends.cpu.runtime import scheduler
    scheduler.LINGER_NS = 5_000_000
from kopitiam_mlx import GatedMLP
from kopitiam_mlx.cli import main
call = GatedMLP.__call__
def stretched(self, x):
    start = time.perf_counter()
    result = call(self, x)
    end = start + (time.perf_counter() - start) * float(sys.argv[1])
    while time.perf_counter() < end: pass
    return result
GatedMLP.__call__ = stretched
sys.exit(main(sys.argv[2:]))
"""


def _exit_status(*arguments, stretch=1):
    command = [sys.executable, "-c", STRETCHED, str(stretch), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=False).returncode


def measure(folder):
    """Yield the table's rows. Each unchanged run is compared with the next, and with a slowed run between the two."""
    unchanged = [folder / f"same{index}.json" for index in range(PAIRS + 1)]
    slowed = [folder / f"slow{index}.json" for index in range(PAIRS)]
    for index, path in enumerate(unchanged):
        assert _exit_status(*BENCH, "--json", path) == 0
        if index < PAIRS:
            assert _exit_status(*BENCH, "--json", slowed[index], stretch=SLOWDOWN) == 0
    passed = sum(_exit_status("compare", unchanged[index], unchanged[index + 1]) == 0 for index in range(PAIRS))
    caught = sum(_exit_status("compare", unchanged[index], slowed[index]) == 1 for index in range(PAIRS))
    yield "`compare` passes two runs of the same code", f"{passed} of {PAIRS}"
    yield "`compare` catches a 20% slowdown", f"{caught} of {PAIRS}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for row in measure(Path(name)):
            print(*row, sep=": ")
