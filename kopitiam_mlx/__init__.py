"""Run, verify and benchmark the SwiGLU feed-forward block with MLX, straight from GGUF files."""

import importlib
from typing import TYPE_CHECKING

from .errors import ContextError, InputError, KopitiamError, ModelFileError, ReportError, UnsupportedError

__version__ = "0.2.0"
__all__ = [
    "BlockWeights",
    "Call",
    "ChatOptions",
    "ContextError",
    "Engine",
    "GatedMLP",
    "InputError",
    "KopitiamError",
    "Likelihood",
    "Model",
    "ModelFileError",
    "Piece",
    "PrefillProgress",
    "QuantizedMatrix",
    "Reply",
    "ReplyOptions",
    "ReportError",
    "Tokenizer",
    "UnsupportedError",
    "Usage",
    "load",
    "load_tokenizer",
    "load_weights",
    "reference",
    "set_threads",
    "swiglu_mlp",
]

if TYPE_CHECKING:
    from . import reference
    from .chat.parsing import Call
    from .engine.engine import Engine
    from .engine.keywords import ChatOptions, ReplyOptions
    from .engine.reply import Likelihood, Piece, PrefillProgress, Reply, Usage
    from .files.blocks import load_weights
    from .formats.matrix import BlockWeights, QuantizedMatrix
    from .mlp import GatedMLP, swiglu_mlp
    from .models import load, load_tokenizer
    from .models.interface import Model, Tokenizer
    from .support.threads import set_threads
else:
    # The same names are imported on first use, so that `--help` doesn't wait for MLX and NumPy.
    _NAMES_BY_MODULE = {
        ".chat.parsing": ["Call"],
        ".engine.engine": ["Engine"],
        ".engine.keywords": ["ChatOptions", "ReplyOptions"],
        ".engine.reply": ["Likelihood", "Piece", "PrefillProgress", "Reply", "Usage"],
        ".files.blocks": ["load_weights"],
        ".formats.matrix": ["BlockWeights", "QuantizedMatrix"],
        ".mlp": ["GatedMLP", "swiglu_mlp"],
        ".models": ["load", "load_tokenizer"],
        ".models.interface": ["Model", "Tokenizer"],
        ".support.threads": ["set_threads"],
    }

    def __getattr__(name: str) -> object:
        if name == "reference":
            return importlib.import_module(".reference", __name__)
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
