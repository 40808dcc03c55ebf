import io
import sys

import pytest
from hypothesis import HealthCheck, settings

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import checks
from kopitiam_mlx.bench.hardware import limits
from kopitiam_mlx.cli import main
from kopitiam_mlx.support import host

from .helpers import macs
from .helpers.waiting import skip_waiting

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _default_threads_and_private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPITIAM_CACHE", str(tmp_path / "choices"))
    monkeypatch.setenv("MLX_ENABLE_TF32", "0")
    yield
    km.set_threads(None)


@pytest.fixture
def gpu(monkeypatch):
    """The metal backend with nothing checked or chosen yet: on the GPU of a Mac, and elsewhere as an 8 GB M1."""
    macs.forget_metal(monkeypatch)
    simulator = None if host.current.metal else macs.become(monkeypatch, macs.M1())
    yield simulator
    macs.forget_kernels()


@pytest.fixture
def simulator(request):
    """For faults that must never reach a real GPU."""
    if sys.platform != "linux":
        pytest.skip("the simulator runs on Linux")
    return request.getfixturevalue("gpu")


@pytest.fixture
def kernels_win(gpu):
    """Our kernels are chosen wherever they are right. On the simulator, real timing would always choose stock."""
    with macs.kernels_first():
        yield gpu
    assert not any(checks.results.values())


@pytest.fixture(params=["cpu", "mlx", "metal"])
def backend(request):
    if request.param == "metal":
        request.getfixturevalue("kernels_win")
    return request.param


@pytest.fixture
def no_waiting(monkeypatch):
    """For tests of what the harness reports. None depends on how long anything takes."""
    skip_waiting(monkeypatch)
    yield
    limits.probe.cache_clear()


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""

    def run(*words, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, out, "".join(line for line in err.splitlines(keepends=True) if "compiling kernels" not in line)

    return run
