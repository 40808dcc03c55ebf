"""What a report says about the machine and its software. Nothing here identifies a person or a host."""

import importlib.metadata
import platform
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import psutil
import threadpoolctl

from .. import __version__, accuracy
from ..backends.cpu import instruction_sets
from ..text import byte_size

_PACKAGES = ("mlx", "mlx-lm", "numpy", "numba", "gguf", "llama-cpp-python")
VIRTUAL_GPU_NOTE = "The GPU is virtual. These timings say little about real Apple hardware."
REFERENCE_BLAS_NOTE = "MLX is running on reference BLAS here, which makes its matmul far slower than on a Mac."


def gpu_name() -> str | None:
    return str(mx.device_info(mx.gpu)["device_name"]) if mx.is_available(mx.gpu) else None


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, check=False).stdout.strip()


def describe() -> dict[str, str]:
    on_mac = sys.platform == "darwin"
    machine = {
        "cpu": _sysctl("machdep.cpu.brand_string") if on_mac else str(mx.device_info(mx.cpu)["device_name"]),
        "cores": str(psutil.cpu_count()),
        "instructions": instruction_sets.chosen().name,
        "memory": byte_size(psutil.virtual_memory().total),
        "system": f"{'macOS ' + platform.mac_ver()[0] if on_mac else platform.system()} {platform.machine()}",
    }
    return machine | ({"gpu": gpu} if (gpu := gpu_name()) else {})


def versions() -> dict[str, str]:
    found = {"kopitiam-mlx": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            found.setdefault(package, installed.version)
    return found


def notes() -> list[str]:
    found = []
    if (gpu := gpu_name()) and (
        "virtual" in gpu.lower() or (sys.platform == "darwin" and _sysctl("kern.hv_vmm_present") == "1")
    ):
        found.append(VIRTUAL_GPU_NOTE)
    if mx.default_device() == mx.cpu and any(Path(mx.__file__).parents[1].glob("mlx*.libs/libblas*")):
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
    sizes = [
        int(path.read_text().strip("K\n")) << 10 for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")
    ]
    # macOS doesn't tell the size of the system-level cache.
    return max(4 * max(sizes), 256 << 20) if sizes else 512 << 20
