"""Run, verify and benchmark the SwiGLU feed-forward block with MLX, straight from GGUF files."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ContextError, InputError, KopitiamError, ModelFileError, ReportError, UnsupportedError

if TYPE_CHECKING:
    from . import reference
    from .engine.engine import Engine
    from .files.blocks import load_weights
    from .formats.matrix import QuantizedMatrix
    from .mlp import GatedMLP, swiglu_mlp
    from .models import load, load_tokenizer
    from .support.threads import set_threads

__version__ = "0.1.0"
__all__ = [
    "ContextError",
    "Engine",
    "GatedMLP",
    "InputError",
    "KopitiamError",
    "ModelFileError",
    "QuantizedMatrix",
    "ReportError",
    "UnsupportedError",
    "load",
    "load_tokenizer",
    "load_weights",
    "reference",
    "set_threads",
    "swiglu_mlp",
]

# Imported on first use, so that `--help` doesn't wait for MLX and NumPy.
_HOMES = {
    "Engine": ".engine.engine",
    "GatedMLP": ".mlp",
    "QuantizedMatrix": ".formats.matrix",
    "load": ".models",
    "load_tokenizer": ".models",
    "load_weights": ".files.blocks",
    "set_threads": ".support.threads",
    "swiglu_mlp": ".mlp",
}


def __getattr__(name: str) -> Any:
    if name == "reference":
        return importlib.import_module(".reference", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
