"""A kernel is compiled again when any source that it could have baked in changes, and only then."""

import os
import shutil

import pytest

from ...helpers.builders import ROOT, python

KERNEL = """
import numpy as np
from kopitiam_mlx.jit.compiler import compiled
from kopitiam_mlx.jit.vectors import Address
from .reexported import NUMBER

def write_number(code, spec, task, thread, *, out: Address):
    out.store(code.integer(NUMBER))

out = np.zeros(1, np.int64)
arguments = np.array([out.ctypes.data], np.int64)
compiled(write_number, None).ctypes(arguments.ctypes.data, 0, 0)
print(out[0])
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package with one more kernel, whose constant is two imports away."""
    copy = shutil.copytree(
        ROOT / "kopitiam_mlx", tmp_path / "kopitiam_mlx", ignore=shutil.ignore_patterns("__pycache__")
    )
    (copy / "engine/number_kernel.py").write_text(KERNEL)
    (copy / "engine/reexported.py").write_text("from ..support.number import (\n    NUMBER,\n)\n")
    (copy / "support/number.py").write_text("NUMBER = 1\n")
    return copy


def run_kernel(package):
    script = f"import sys; sys.path.insert(0, {str(package.parent)!r}); import kopitiam_mlx.engine.number_kernel"
    finished = python("-c", script, env=os.environ | {"KOPITIAM_KERNEL_CACHE": str(package.parent / "kernels")})
    assert finished.returncode == 0, finished.stderr
    return finished


def append_comment(path):
    path.write_text(path.read_text() + "# changed\n")


def test_a_kernel_is_compiled_again_only_when_something_that_it_imports_changes(package):
    assert run_kernel(package).stdout == "1\n"

    (package / "support/number.py").write_text("NUMBER = 22\n")
    assert run_kernel(package).stdout == "22\n"

    append_comment(package / "server/app.py")
    assert "compiling kernels" not in run_kernel(package).stderr

    append_comment(package / "support/threads.py")  # Only the backends import it, and a spec can come from there.
    assert "compiling kernels" in run_kernel(package).stderr
