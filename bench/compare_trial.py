"""An experiment on `compare`: how often it passes the same code, and how often it catches code that is 20% slower."""

import subprocess
import sys
import tempfile
from pathlib import Path

PAIRS = 10
BENCH = ("bench", "--contenders", "cpu,llama.cpp")
# Runs the command with every call of the block stretched by a factor.
STRETCHED = """
import os, sys, time
if float(sys.argv[1]) > 1:
    # Otherwise the workers would sleep in the added time, and waking them would add more than the factor.
    os.environ["NUMBA_CACHE_DIR"] = os.path.dirname(sys.argv[-1])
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


def status(stretch, *words):
    return subprocess.run(
        [sys.executable, "-c", STRETCHED, str(stretch), *map(str, words)], capture_output=True, check=False
    ).returncode


def measure(folder):
    """Each unchanged run is compared with the one before it, and with a slowed run that follows it."""
    same, slow = ([folder / f"{kind}{index}.json" for index in range(PAIRS + 1)] for kind in ("same", "slow"))
    for index in range(PAIRS + 1):
        assert status(1, *BENCH, "--json", same[index]) == 0
        assert index == PAIRS or status(1.2, *BENCH, "--json", slow[index]) == 0
    passed = sum(status(1, "compare", same[index], same[index + 1]) == 0 for index in range(PAIRS))
    caught = sum(status(1, "compare", same[index], slow[index]) == 1 for index in range(PAIRS))
    yield "`compare` passes two runs of the same code", f"{passed} of {PAIRS}"
    yield "`compare` catches a 20% slowdown", f"{caught} of {PAIRS}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for row in measure(Path(name)):
            print(*row, sep=": ")
