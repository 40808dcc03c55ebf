import sys

import mlx.core as mx
import pytest
from hypothesis import HealthCheck, settings

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import checks, choice, kernels
from kopitiam_mlx.cli import main

from .metal_simulator import Simulator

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
    """The metal backend with nothing checked or chosen yet: on the GPU of a Mac, and elsewhere on the simulator."""
    monkeypatch.setattr(checks, "results", {})
    monkeypatch.setattr(choice, "chooser", choice.Chooser(budget=600))
    simulator = None if mx.metal.is_available() else Simulator()
    if simulator:
        monkeypatch.setattr(mx.fast, "metal_kernel", simulator.metal_kernel)
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        info = {"device_name": "simulator", "max_recommended_working_set_size": 8 << 30}
        monkeypatch.setattr(mx, "device_info", lambda *device: info)
    kernels._kernel.cache_clear()
    yield simulator
    kernels._kernel.cache_clear()


@pytest.fixture
def simulator(request):
    """For faults that must never reach a real GPU."""
    if sys.platform != "linux":
        pytest.skip("the simulator runs on Linux")
    return request.getfixturevalue("gpu")


@pytest.fixture
def kernels_win(gpu, monkeypatch):
    """Our kernels are chosen wherever they are right. On the simulator, real timing would always choose stock."""
    monkeypatch.setattr(choice, "seconds_per_call", lambda candidate, *_: 2.0 if candidate.is_stock else 1.0)
    yield gpu
    assert not any(checks.results.values())


@pytest.fixture(params=["cpu", "mlx", "metal"])
def backend(request):
    if request.param == "metal":
        request.getfixturevalue("kernels_win")
    return request.param


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, out, "".join(line for line in err.splitlines(keepends=True) if "compiling kernels" not in line)

    return run
