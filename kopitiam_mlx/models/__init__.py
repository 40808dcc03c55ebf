"""Whole models: mlx-lm defines them, and we supply their weights, their kernels and their tokenizer."""

import mlx.core as mx

from ..errors import InputError, require_extra
from ..files.model import ModelPath, open_model
from ..support.background import meanwhile
from ..support.sizes import Size, optional_bytes
from .importing import import_models_alone, import_transformers
from .interface import EngineTokenizer, Model, Tokenizer

import_models_alone()  # Every module here is imported after this one.


def load(
    path: ModelPath,
    *,
    dtype: mx.Dtype | str | None = None,
    backend: str = "auto",
    context: int | None = None,
    memory: Size | None = None,
    wire: bool = True,
    mmproj: ModelPath | bool = True,
    image_tokens: int | None = None,
) -> tuple[Model, Tokenizer]:
    """Load a model and its tokenizer from a GGUF file, for `km.Engine` or for `mlx_lm.generate` and its relatives.

    - `dtype` is that of the activations and the KV cache. Each architecture has a safe default.
    - `context` lowers the model's context length.
    - `memory` is a budget, in bytes or as a text such as "12G". A model that can't run in it, or in what the machine
      has, is refused before its weights are read.
    - `wire=False` lets macOS page the weights out.
    - `mmproj` is the file through which the engine sees images. True takes a matching one beside the model, if there is
      one, and False takes none. Its weights are read at the first image.
    - `image_tokens` is the most tokens that one image may take.
    """
    require_extra("mlx_lm", "llm", "running a whole model")
    with meanwhile(import_transformers):
        model, tokenizer = load_for_engine(
            path,
            dtype=dtype,
            backend=backend,
            context=context,
            memory=memory,
            wire=wire,
            mmproj=mmproj,
            image_tokens=image_tokens,
        )
    from .for_mlx_lm.tokenizer import wrapped_for_mlx_lm

    return model, wrapped_for_mlx_lm(tokenizer)


def load_for_engine(
    path: ModelPath,
    *,
    dtype: mx.Dtype | str | None = None,
    backend: str = "auto",
    context: int | None = None,
    memory: Size | None = None,
    wire: bool = True,
    mmproj: ModelPath | bool = True,
    image_tokens: int | None = None,
) -> tuple[Model, EngineTokenizer]:
    """Like `load`, but the tokenizer has only what the engine needs, which saves importing transformers."""
    if not isinstance(context, int | None):
        raise InputError(f"context must be a whole number of tokens, not {context!r}")
    budget = optional_bytes(memory, "memory")
    require_extra("mlx_lm", "llm", "running a whole model")
    from ..backends import get_backend
    from .describing.description import describe
    from .loading import build_model
    from .projectors import chosen_projector
    from .text.tokenizer import build_tokenizer

    file = open_model(path, with_projector=mmproj is True)
    description = describe(file, dtype, context)
    tokenizer = build_tokenizer(file, description.vocabulary)
    chosen_backend = get_backend(backend)
    choice = chosen_projector(file, chosen_backend, mmproj, image_tokens)
    with file.held_open():
        model = build_model(description, chosen_backend, memory=budget, wire=wire)
    model.runtime.projector = choice.projector
    model.runtime.projector_refusal = choice.refusal
    return model, tokenizer


def load_tokenizer(path: ModelPath) -> Tokenizer:
    """The tokenizer of a GGUF model, or of a file that holds only a vocabulary."""
    require_extra("mlx_lm", "llm", "loading a tokenizer")
    from .for_mlx_lm.tokenizer import wrapped_for_mlx_lm
    from .text.tokenizer import build_tokenizer

    return wrapped_for_mlx_lm(build_tokenizer(open_model(path)))
