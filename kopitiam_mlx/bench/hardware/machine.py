"""What a report says about the machine and its software. Nothing here identifies a person or a host."""

import importlib.metadata
import platform
from pathlib import Path

import mlx.core as mx
import threadpoolctl

from ... import __version__
from ...backends.cpu import instruction_sets
from ...reference import accuracy
from ...support import host
from ...support.text import byte_size

_PACKAGES = ("mlx", "mlx-lm", "numpy", "numba", "gguf", "llama-cpp-python")
VIRTUAL_GPU_NOTE = "The GPU is virtual. These timings say little about real Apple hardware."
REFERENCE_BLAS_NOTE = "MLX is running on reference BLAS here, which makes its matmul far slower than on a Mac."


def describe() -> dict[str, str]:
    here = host.current
    machine = {
        "cpu": here.sysctl("machdep.cpu.brand_string") if here.is_mac else str(mx.device_info(mx.cpu)["device_name"]),
        "cores": str(here.cpu_count()),
        "instructions": instruction_sets.chosen().name,
        "memory": byte_size(here.memory()[0]),
        "system": here.system(),
    }
    return machine | ({"gpu": gpu.name} if (gpu := here.gpu()) else {})


def versions() -> dict[str, str]:
    found = {"kopitiam-mlx": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            found.setdefault(package, installed.version)
    return found


def notes() -> list[str]:
    found, here = [], host.current
    if (gpu := here.gpu()) and (
        "virtual" in gpu.name.lower() or (here.is_mac and here.sysctl("kern.hv_vmm_present") == "1")
    ):
        found.append(VIRTUAL_GPU_NOTE)
    if not here.gpu_is_default() and any(Path(mx.__file__).parents[1].glob("mlx*.libs/libblas*")):
        found.append(REFERENCE_BLAS_NOTE)
    if accuracy.uses_tf32():
        found.append(accuracy.TF32_NOTE)
    return found


def numpy_blas() -> str:
    found = (entry for entry in threadpoolctl.threadpool_info() if entry["user_api"] == "blas")
    return next(
        (f"{entry['internal_api']} for {entry.get('architecture', 'this CPU')}" for entry in found), "the system's BLAS"
    )


def rotation_bytes() -> int:
    """Enough weights that none is still in a cache when its turn comes again."""
    return 4 * host.current.cache_bytes()
