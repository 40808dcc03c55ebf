"""Runs any command as an 8 GB M1 with the simulator for its GPU. The times that it prints mean nothing."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from kopitiam_mlx.cli import main
from tests.helpers import macs

# The simulator would take many minutes over a GPU's trials and probes, and their times mean nothing anyway.
_SMALLER = {
    "kopitiam_mlx.backends.metal.timing.MOST_ROUNDS": 1,
    "kopitiam_mlx.backends.metal.stage_contest.MOST_CALLS": 1,
    "kopitiam_mlx.backends.metal.fusing.contest.MOST_CALLS": 1,
    "kopitiam_mlx.bench.hardware.machine.rotation_bytes": lambda: 1 << 20,
    "kopitiam_mlx.checks.diagnosis.SAMPLE_SHAPE": (256, 256),
}


def become_mac():
    patch = pytest.MonkeyPatch()
    for name, value in _SMALLER.items():
        patch.setattr(name, value)
    macs.become(patch, macs.Mac("Simulated Apple M1", 8, macs.M1().cores, virtual=True))


def _pass_on_to_new_processes(folder):
    """Python imports `sitecustomize` as it starts, so a server or a part of `report` is the same Mac."""
    Path(folder, "sitecustomize.py").write_text("from bench.simulated_mac import become_mac\n\nbecome_mac()\n")
    paths = [folder, str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


if __name__ == "__main__":
    print("This Mac is simulated: its results are checked, but its times are not any GPU's.", file=sys.stderr)
    become_mac()
    words = sys.argv[1:]
    if words[:1] == ["report"]:
        words.append("--tiny")  # The simulator would take days over the real sizes.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KOPITIAM_CACHE"] = folder  # Choices of kernels that were timed here mustn't be kept.
        _pass_on_to_new_processes(folder)
        sys.exit(main(words))
