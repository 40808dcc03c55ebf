"""Everything that a file says about a whole model, checked before any weight is loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from ...backends.base import FLOAT_DTYPES, dtype_name
from ...errors import InputError, UnsupportedError
from ...files.drafters import drafter_kind
from ...files.model import ModelFile
from ...files.rotation import Rotation
from ...formats.activations import SQUARED_RELU
from ...formats.matrix import BlockWeights, QuantizedMatrix
from ...graph.nodes import Rope
from ...runner.layout import CacheLayout
from ..families import ARCHITECTURES
from .parts import Experts, ModelPart, Table, matrices_of
from .reader import Definition, Reader


class AttentionHeads(NamedTuple):
    """What decides how much memory attention's scores take."""

    query_heads: int
    key_size: int
    value_size: int
    is_capped: bool


class FeedForwardShape(NamedTuple):
    """The sizes and activation of one feed-forward block."""

    hidden: int
    ffn: int
    activation: str


@dataclass(frozen=True)
class Description:
    """A model as plain data. It is enough to load the model, or to estimate its memory without loading it."""

    name: str
    file: ModelFile
    definition: Definition  # with its whole configuration
    parts: dict[str, ModelPart]  # by their path in mlx-lm's model; a module comes before its children
    trunk: str  # the path of the module that holds everything but the output head
    dtype: mx.Dtype
    context: int
    vocabulary: int
    window: int  # the widest sliding window of any layer, or zero
    recurrent_arrays: tuple[int, ...]  # how many each of mlx-lm's caches holds, where zero means a KV cache
    cache_layout: CacheLayout
    heads: AttentionHeads
    rotation: Rotation
    hidden_input_width: int = 0  # the size of the hidden state that a draft layer takes with each token

    @property
    def depth(self) -> int:
        """The number of layers, without any draft layers."""
        return self.definition.config["num_hidden_layers"]

    @property
    def matrices(self) -> list[QuantizedMatrix]:
        """Every matrix, once each."""
        every = (matrix for part in self.parts.values() for matrix in matrices_of(part))
        return list(dict.fromkeys(every))

    @property
    def short_range(self) -> int | None:
        """The longest sequence that has LongRoPE's short factors, or None if the factors never change."""
        for part in self.parts.values():
            if isinstance(part, Rope):
                return part.short_range
        return None

    @property
    def has_mrope(self) -> bool:
        """Whether an image's tokens have positions by their rows and columns."""
        return any(isinstance(part, Rope) and part.pair_axes is not None for part in self.parts.values())

    @property
    def has_only_kv_caches(self) -> bool:
        """Whether every layer has a KV cache of its own, so that none is recurrent or without a cache."""
        return self.recurrent_arrays == (0,) * self.depth

    @property
    def block_shape(self) -> FeedForwardShape:
        """The shape of the first feed-forward block."""
        for path, part in self.parts.items():
            match part:
                case BlockWeights():
                    return FeedForwardShape(part.hidden, part.ffn, part.activation)
                case Experts(stacks):
                    return FeedForwardShape(stacks[0].shape[1], stacks[-1].shape[1], part.activation)
                case QuantizedMatrix() if path.endswith("down_proj"):  # Only an ungated block is put in pieces.
                    return FeedForwardShape(part.shape[0], part.shape[1], SQUARED_RELU)
        raise UnsupportedError(f"{self.name} has no feed-forward block")

    @property
    def lookup_only_tables(self) -> set[QuantizedMatrix]:
        """The embeddings that no product uses. A tied embedding isn't one."""
        if "lm_head" not in self.parts:  # mlx-lm's model then multiplies by its embedding.
            return set()
        tables = set()
        multiplied: set[QuantizedMatrix] = set()
        for part in self.parts.values():
            if isinstance(part, Table):
                tables.add(part.matrix)
            else:
                multiplied.update(matrices_of(part))
        return tables - multiplied


Family = Callable[[Reader], Definition]


def describe(
    file: ModelFile, dtype: mx.Dtype | str | None = None, context: int | None = None, family: Family | None = None
) -> Description:
    """Describe the model in a file, or refuse it if anything in the file would be ignored or is inconsistent.

    A drafter brings its own `family`, and a whole model's is that of its architecture.
    """
    family = family or _family_of(file)
    reader = Reader(file, context)
    definition = family(reader)
    reader.refuse_unread()
    dtype = _checked_dtype(dtype or definition.dtype)
    config = {"model_type": definition.module, **reader.common_config(), **definition.config}
    description = Description(
        name=file.name,
        file=file,
        definition=definition._replace(config=config),
        parts=reader.parts,
        trunk=reader.trunk,
        dtype=dtype,
        context=reader.context,
        vocabulary=reader.vocabulary,
        window=reader.window,
        recurrent_arrays=tuple(reader.recurrent_arrays),
        cache_layout=reader.cache_layout(dtype.size),
        heads=AttentionHeads(reader.heads, reader.head_size, reader.value_size, reader.has_capped_scores),
        rotation=reader.rotation,
    )
    if not reader.kv_shapes and file.architecture in ARCHITECTURES:  # A drafter may borrow all its keys and values.
        raise file.unsupported("a model with no layer of attention isn't supported")
    if description.short_range and not description.has_only_kv_caches:
        raise file.unsupported(f"LongRoPE isn't supported in {file.architecture}")
    return description


def _family_of(file: ModelFile) -> Family:
    if kind := drafter_kind(file):
        raise file.unsupported(
            f"this is {kind.value}, not a whole model; give the model that it was made for, and any drafter as --draft"
        )
    if file.architecture not in ARCHITECTURES:
        raise file.unsupported(
            f"the architecture {file.architecture!r} can't run as a whole model; these can: {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[file.architecture]


def _checked_dtype(dtype: mx.Dtype | str) -> mx.Dtype:
    name = dtype_name(dtype)  # type: ignore[arg-type]
    if name not in FLOAT_DTYPES:
        raise InputError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}")
    return FLOAT_DTYPES[name]
