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

_PACKAGES = ("mlx", "mlx-lm", "numpy", "llvmlite", "gguf", "llama-cpp-python")
VIRTUAL_GPU_NOTE = "The GPU is virtual. These timings say little about real Apple hardware."
REFERENCE_BLAS_NOTE = "MLX is running on reference BLAS here, which makes its matmul far slower than on a Mac."


def describe() -> dict[str, str]:
    """The machine's processors, memory and system."""
    here = host.current
    machine = {
        "cpu": here.sysctl("machdep.cpu.brand_string") if here.is_mac else str(mx.device_info(mx.cpu)["device_name"]),
        "cores": str(here.cpu_count()),
        "instructions": instruction_sets.chosen().name,
        "memory": byte_size(here.memory()[0]),
        "system": here.system(),
    }
    if gpu := here.gpu():
        machine["gpu"] = gpu.name
    return machine


def versions() -> dict[str, str]:
    """The versions of Python, and of the installed packages that affect speed."""
    found = {"kopitiam-mlx": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            found.setdefault(package, installed.version)
    return found


def notes() -> list[str]:
    """Caveats about timings or errors that are measured on this machine."""
    found = []
    if _has_virtual_gpu():
        found.append(VIRTUAL_GPU_NOTE)
    if _mlx_runs_on_reference_blas():
        found.append(REFERENCE_BLAS_NOTE)
    if accuracy.uses_tf32():
        found.append(accuracy.TF32_NOTE)
    return found


def _has_virtual_gpu() -> bool:
    here = host.current
    gpu = here.gpu()
    if not gpu:
        return False
    return "virtual" in gpu.name.lower() or (here.is_mac and here.sysctl("kern.hv_vmm_present") == "1")


def _mlx_runs_on_reference_blas() -> bool:
    """MLX's wheels for Linux bundle it."""
    site_packages = Path(mx.__file__).parents[1]
    return not host.current.gpu_is_default() and any(site_packages.glob("mlx*.libs/libblas*"))


def numpy_blas() -> str:
    """Name the BLAS library that NumPy uses."""
    for library in threadpoolctl.threadpool_info():
        if library["user_api"] == "blas":
            return f"{library['internal_api']} for {library.get('architecture', 'this CPU')}"
    return "the system's BLAS"


def rotation_bytes() -> int:
    """The bytes of weights to cycle through, so that no copy is still in a CPU's cache when its turn comes again."""
    return 4 * host.current.cache_bytes()
