"""The scratch memory that all programs share."""

import sys

import numpy as np
import pytest

from kopitiam_mlx.backends.cpu.runtime import memory, programs
from kopitiam_mlx.support.freeing import return_unused_memory


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux drops such pages at once, so that they read as zeros.")
def test_its_pages_go_back_to_the_system_and_its_addresses_stay_usable():
    with programs.lock:
        rows = memory.scratch("rows", (1 << 16,), np.uint8)
        rows[:] = 1
        return_unused_memory()
        assert not rows.any()
