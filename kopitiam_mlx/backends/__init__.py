"""The three ways to run weights: `cpu`, `metal` and `mlx`."""

from typing import Any

from ..errors import InputError, UnsupportedError
from ..support import host
from ..support.forks import refuse_if_forked
from .base import Backend


def default_backend() -> str:
    if host.current.metal:
        return "metal"
    return "mlx" if host.current.gpu_is_default() else "cpu"


def get_backend(name: str | Backend[Any]) -> Backend[Any]:
    refuse_if_forked()
    if isinstance(name, Backend):
        return name
    name = default_backend() if name == "auto" else name
    if name == "cpu":
        from .cpu import CpuBackend

        return CpuBackend()
    if name == "mlx":
        from .mlx import MlxBackend

        return MlxBackend()
    if name == "metal":
        if not host.current.metal:
            raise UnsupportedError("the metal backend needs a Mac with Apple silicon")
        from .metal import MetalBackend

        return MetalBackend()
    raise InputError(f"backend must be 'auto', 'metal', 'cpu' or 'mlx', not {name!r}")
