"""Everything about a whole model that its file says, checked, before any weight is loaded."""

from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ..backends.base import FLOAT_DTYPES, dtype_name
from ..errors import InputError
from ..files.blocks import Blocks
from ..files.model import ModelFile
from ..formats.matrix import BlockWeights, QuantizedMatrix
from ..graph.nodes import Rope
from .families import ARCHITECTURES, Architecture
from .rope import read_rope, window_rope
from .settings import Settings

MAX_HEAD_SIZE = 1024


@dataclass(frozen=True)
class Routing:
    router: QuantizedMatrix
    chosen: int  # experts for each token

    @property
    def experts(self) -> int:
        return self.router.shape[0]


@dataclass(frozen=True)
class Layer:
    norms: dict[str, np.ndarray]  # by role
    projections: dict[str, QuantizedMatrix]  # by mlx-lm's name: the queries, keys and values in order, then o_proj
    block: BlockWeights  # the first expert's, if it is routed
    routing: Routing | None
    rope: Rope
    window: int | None

    @property
    def stacks(self) -> list[QuantizedMatrix]:
        """Gate, up and down, with all the experts end to end."""
        count = self.routing.experts if self.routing else 1
        return [replace(matrix, shape=(matrix.shape[0] * count, matrix.shape[1])) for matrix in self.block.matrices]

    @property
    def matrices(self) -> list[QuantizedMatrix]:
        return [*self.projections.values(), *self.stacks, *([self.routing.router] if self.routing else [])]


@dataclass(frozen=True)
class Description:
    name: str
    architecture: Architecture
    dtype: mx.Dtype
    context: int
    heads: int
    key_heads: int
    head_size: int
    attention_scale: float
    epsilon: float
    embedding: QuantizedMatrix
    layers: list[Layer]
    final_norm: np.ndarray
    output: QuantizedMatrix | None  # None where the embedding is tied

    @property
    def hidden(self) -> int:
        return self.embedding.shape[1]

    @property
    def matrices(self) -> list[QuantizedMatrix]:
        inner = (matrix for layer in self.layers for matrix in layer.matrices)
        return [self.embedding, *inner, *([self.output] if self.output else [])]


def describe(file: ModelFile, dtype: mx.Dtype | str | None = None, context: int | None = None) -> Description:
    if file.architecture not in ARCHITECTURES:
        raise file.unsupported(
            f"the architecture {file.architecture!r} can't run as a whole model; these can: {', '.join(ARCHITECTURES)}"
        )
    architecture, settings = ARCHITECTURES[file.architecture], Settings(file)
    hidden, depth, heads, longest = (
        settings.positive(key, int)
        for key in ("embedding_length", "block_count", "attention.head_count", "context_length")
    )
    if context is not None and not (isinstance(context, int) and 0 < context <= longest):
        raise InputError(f"context must be from 1 to this model's {longest:,}, not {context!r}")
    key_heads = settings.positive("attention.head_count_kv", int, heads)
    head_size = settings.positive("attention.key_length", int, hidden // heads)
    if (
        heads % key_heads
        or head_size > MAX_HEAD_SIZE
        or settings.get("attention.value_length", int, head_size) != head_size
    ):
        raise file.unsupported(f"{heads} query heads, {key_heads} key heads and their sizes don't fit together")
    if not settings.get("attention.causal", bool, True):
        raise file.unsupported("this model's attention isn't causal, so it can't generate text")
    if not architecture.routed and settings.get("expert_count", int, 0):
        raise file.unsupported(f"{file.architecture} with experts can't run as a whole model")

    reader = _LayerReader(settings, architecture, hidden, (heads, key_heads, head_size), context or longest)
    embedding = settings.matrix("token_embd", None, hidden)
    scaled_by = hidden // heads if depth == architecture.scale_by_width_at_depth else head_size
    description = Description(
        name=file.name,
        architecture=architecture,
        dtype=_checked_dtype(dtype or architecture.dtype),
        context=context or longest,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        attention_scale=scaled_by**-0.5,
        epsilon=settings.positive("attention.layer_norm_rms_epsilon", float),
        embedding=embedding,
        layers=[reader.layer(index) for index in range(depth)],
        final_norm=settings.vector("output_norm.weight", hidden),
        output=settings.matrix("output", embedding.shape[0], hidden) if settings.has_tensor("output.weight") else None,
    )
    settings.refuse_unread()
    return description


def _checked_dtype(dtype: mx.Dtype | str) -> mx.Dtype:
    if dtype_name(dtype) not in FLOAT_DTYPES:  # type: ignore[arg-type]
        raise InputError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}")
    return FLOAT_DTYPES[dtype_name(dtype)]  # type: ignore[arg-type]


class _LayerReader:
    def __init__(
        self, settings: Settings, architecture: Architecture, hidden: int, heads: tuple[int, int, int], context: int
    ) -> None:
        self.settings, self.architecture, self.hidden = settings, architecture, hidden
        self.blocks = Blocks(settings.file)
        query_heads, key_heads, self.head_size = heads
        self.query_width, self.key_width = query_heads * self.head_size, key_heads * self.head_size
        self.rope = read_rope(settings, self.head_size, architecture.adjacent_rope_pairs, context)
        # Phi-3's and Mistral's files may name a window too. Like llama.cpp, we apply one only where layers alternate.
        window = settings.get("attention.sliding_window", int, 0)
        self.window = window if architecture.window_pattern and window > 0 else None
        if self.window:
            self.window_rope = window_rope(settings, self.head_size, architecture.adjacent_rope_pairs)

    def layer(self, index: int) -> Layer:
        settings, prefix = self.settings, f"blk.{index}."
        norms = {
            role: settings.vector(f"{prefix}{name}.weight", self.head_size if role in ("query", "key") else self.hidden)
            for role, (name, _) in self.architecture.norms.items()
        }
        if self.architecture.fused_qkv:
            widths = {"qkv": self.query_width + 2 * self.key_width}
        else:
            widths = {"q": self.query_width, "k": self.key_width, "v": self.key_width}
        projections = {
            f"{name}_proj": settings.matrix(f"{prefix}attn_{name}", rows, self.hidden) for name, rows in widths.items()
        }
        projections["o_proj"] = settings.matrix(f"{prefix}attn_output", self.hidden, self.query_width)

        block = self.blocks.weights(index, 0 if self.architecture.routed else None)
        if block.hidden != self.hidden:
            raise settings.file.error(f"layer {index}'s block is {block.hidden} wide, but the model is {self.hidden}")
        for matrix in block.matrices:
            settings.mark_read(matrix, with_extras=not self.architecture.routed)
        routing = self._routing(prefix, block) if self.architecture.routed else None
        if self.window and (index + 1) % self.architecture.window_pattern:
            return Layer(norms, projections, block, routing, self.window_rope, self.window)
        return Layer(norms, projections, block, routing, self.rope, None)

    def _routing(self, prefix: str, block: BlockWeights) -> Routing:
        settings = self.settings
        count, chosen = settings.positive("expert_count", int), settings.positive("expert_used_count", int)
        if chosen > count or any(settings.file.tensor(m.name).shape != (count, *m.shape) for m in block.matrices):
            raise settings.file.unsupported(
                f"{prefix}ffn_*_exps aren't three stacks of {count} experts to choose {chosen} from"
            )
        return Routing(settings.matrix(f"{prefix}ffn_gate_inp", count, self.hidden), chosen)
