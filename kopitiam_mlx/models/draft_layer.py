"""A draft (MTP) layer, from a model's file or from a lone one, loaded as a model of one layer.

It takes each token together with the main model's hidden state from the position before, and predicts the next token.
"""

import types
import warnings
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from ..errors import KopitiamError
from ..files.header import Tensor
from ..files.model import ModelFile
from ..files.rotation import with_renamed_rotation
from ..graph import markers
from .describing.description import Description, describe
from .describing.parts import Built, ModelPart, Norm, matrices_of
from .describing.settings import Settings
from .drafters.traced import require_equal
from .interface import Model
from .loading import build_model

ARCHITECTURES = ("qwen35", "qwen35moe", "glm4moe", "deepseek2")
# A draft layer may have its own embedding, final norm and head. These are their names in an ordinary file.
_ORDINARY_STEMS = {"embed_tokens": "token_embd", "shared_head_norm": "output_norm", "shared_head_head": "output"}
# With these, a family's function reads a single layer, which has attention and the model's experts if there are any.
_ONE_LAYER_SETTINGS = {
    "block_count": 1,
    "nextn_predict_layers": 0,
    "leading_dense_block_count": 0,
    "full_attention_interval": 1,
}


class DraftEmbedding(nn.Module):
    """Replaces the embedding. It joins each token's embedding with a hidden state, and projects the two to one."""

    def __init__(self, table: nn.Module, token_norm: nn.Module, state_norm: nn.Module, product: nn.Module) -> None:
        super().__init__()
        self.table = table
        self.token_norm = token_norm
        self.state_norm = state_norm
        self.product = product
        # `LayerRunner` leaves the hidden states here. They are one level down, so that setting them doesn't count as
        # a change to the model.
        self.given = types.SimpleNamespace(states=None)

    def __call__(self, ids: mx.array) -> mx.array:
        tokens = self.table(ids)
        states = markers.mark("hidden_input", [ids], tokens.shape) if markers.is_tracing() else self.given.states
        states = mx.zeros_like(tokens) if states is None else states.astype(tokens.dtype)
        return self.product(mx.concatenate([self.token_norm(tokens), self.state_norm(states)], axis=-1))


def has_draft_layer(model: Model, file: ModelFile) -> bool:
    """Whether a model's own file has a draft layer of a kind that we can run."""
    return file.architecture in ARCHITECTURES and f"blk.{model.description.depth}.nextn.eh_proj.weight" in file.tensors


def draft_layer_of(model: Model, file: ModelFile) -> Model | None:
    """Load the draft layer that goes with a model, or return None if its file has none that we can run."""
    if not has_draft_layer(model, file):
        return None
    try:
        return build_model(_describe(model, file), model.runtime.backend.name, wire=model.runtime.is_wired)
    except KopitiamError as error:
        warnings.warn(f"The file's draft layer isn't used: {error}", RuntimeWarning, stacklevel=2)
        return None


def describe_lone_draft_layer(file: ModelFile, target: Model) -> Description:
    """Describe the layer in a file that has no other. The file's copies of the embedding and the head aren't loaded."""
    main = target.description
    architecture = file.architecture
    require_equal(file, target, "architecture", architecture, main.file.architecture)
    if architecture not in ARCHITECTURES:
        raise file.unsupported(f"{architecture}'s draft layer isn't supported; those of {', '.join(ARCHITECTURES)} are")
    width_key = f"{architecture}.embedding_length"
    require_equal(file, target, "width", file.get(width_key, int), main.file.get(width_key, int))
    depth = file.get(f"{architecture}.block_count", int) - file.get(f"{architecture}.nextn_predict_layers", int)
    require_equal(file, target, "number of layers", depth, main.depth)
    ends = {name: tensor for name, tensor in main.file.tensors.items() if not name.startswith("blk.")}
    layer = {name: tensor for name, tensor in file.tensors.items() if name.startswith("blk.")}
    return _describe(target, replace(file, tensors=layer | ends))


def _describe(model: Model, file: ModelFile) -> Description:
    main = model.description
    prefix = f"blk.{main.depth}."
    tensors = _tensors_by_ordinary_name(file, prefix)
    draft = describe(_one_layer_file(file, tensors), main.dtype, main.context)

    def shared_or_own(path: str, main_module: nn.Module) -> ModelPart:
        """The main model's loaded module if both use the same tensor, so that it is held only once."""
        draft_matrix = next(matrices_of(draft.parts[path]))
        main_matrix = next(matrices_of(main.parts[path]))
        is_shared = tensors[draft_matrix.name] is file.tensors[main_matrix.name]
        return main_module if is_shared else draft.parts[path]

    final_norm = draft.parts["model.norm"]
    assert isinstance(final_norm, Norm)
    hidden = len(final_norm.weight)
    settings = Settings(file)
    main_modules: nn.Module = model
    table = shared_or_own("model.embed_tokens", main_modules.model.embed_tokens)
    token_norm = Norm(settings.vector(f"{prefix}nextn.enorm.weight", hidden), final_norm.epsilon)
    state_norm = Norm(settings.vector(f"{prefix}nextn.hnorm.weight", hidden), final_norm.epsilon)
    projection = settings.matrix(f"{prefix}nextn.eh_proj", hidden, 2 * hidden)

    parts = dict(draft.parts)
    parts["model.embed_tokens"] = Built(DraftEmbedding, (table, token_norm, state_norm, projection))
    parts["lm_head"] = shared_or_own("lm_head", main_modules.lm_head)
    # mlx-lm's Qwen3.5 takes a recurrent layer's cache at this index. There is none, so it gets an empty slice.
    parts["model.ssm_idx"] = slice(0)
    return replace(draft, parts=parts, hidden_input_width=hidden)


def _tensors_by_ordinary_name(file: ModelFile, prefix: str) -> dict[str, Tensor]:
    """The draft layer as layer 0, with its own embedding, final norm and head, or else the main model's."""
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith("blk.")}
    for name, tensor in file.tensors.items():
        if not name.startswith(prefix):
            continue
        stem, _, ending = name.removeprefix(f"{prefix}nextn.").rpartition(".")
        if stem in _ORDINARY_STEMS:
            tensors[f"{_ORDINARY_STEMS[stem]}.{ending}"] = tensor
        elif ".nextn." not in name:
            tensors[name.replace(prefix, "blk.0.")] = tensor
    return tensors


def _one_layer_file(file: ModelFile, tensors: dict[str, Tensor]) -> ModelFile:
    metadata = with_renamed_rotation(file, {name: tensor.name for name, tensor in tensors.items()})
    metadata = {key: value for key, value in metadata.items() if not key.endswith(".recurrent_layers")}
    metadata |= {f"{file.architecture}.{key}": value for key, value in _ONE_LAYER_SETTINGS.items()}
    renamed = {name: replace(tensor, name=name) for name, tensor in tensors.items()}
    return ModelFile(file.name, metadata, renamed)
