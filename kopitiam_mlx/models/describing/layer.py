"""One layer of a model that is being described: reading its tensors, and putting them in mlx-lm's modules."""

import enum
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...files.blocks import Expert
from ...formats.matrix import BlockWeights, QuantizedMatrix, joined
from ...graph.nodes import Attention, Rope
from ...runner.layout import KvShape
from ..modules.attention import GeneralAttention
from ..modules.rope import no_rope
from ..modules.router import Router, Routing
from ..modules.small import Convolution
from .parts import Built, Experts, Float32, ModelPart, Norm

if TYPE_CHECKING:
    from .reader import Reader

# Llama's norms: from the module's name in mlx-lm to the tensor's name in GGUF.
NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
# mlx-lm's usual names for the norms of each query head and each key head.
HEAD_NORMS = ("q_norm", "k_norm")


class GatingFunction(enum.IntEnum):
    """The values of GGUF's `expert_gating_func`."""

    UNSPECIFIED = 0
    SOFTMAX = 1
    SIGMOID = 2


class AttentionWidths(NamedTuple):
    """The size of one token's queries, and of its keys or its values, over all heads."""

    queries: int
    keys: int


class Layer:
    """One layer. A `path` is within mlx-lm's layer, and a `stem` is a tensor's name between `blk.N.` and `.weight`."""

    def __init__(self, model: "Reader", index: int) -> None:
        self.model = model
        self.index = index
        self.prefix = f"blk.{index}."
        # A hybrid model's file gives zero for a layer that has no attention.
        self.key_heads = model.get("attention.head_count_kv", int, model.heads, layer=index)

    def put(self, path: str, part: ModelPart) -> None:
        """Put a part at this path."""
        self.model.put(f"layers.{self.index}.{path}", part)

    def put_in(self, path: str, /, **children: ModelPart) -> None:
        """Put several parts in the module at this path, each under its keyword."""
        for name, child in children.items():
            self.put(f"{path}.{name}", child)

    def take(self, path: str) -> ModelPart:
        """Remove the part at this path, and return it."""
        return self.model.parts.pop(f"{self.model.trunk}.layers.{self.index}.{path}")

    # Tensors.

    def has(self, stem: str) -> bool:
        """Whether the layer has this weight."""
        return self.model.has_tensor(f"{self.prefix}{stem}.weight")

    def vector(self, name: str, size: int) -> np.ndarray:
        """An unquantized tensor as flat float32. Its name includes the ending, such as `.bias`."""
        return self.model.vector(self.prefix + name, size)

    def optional_vector(self, name: str, size: int) -> np.ndarray | None:
        """Like `vector`, but None if the file doesn't have it."""
        return self.vector(name, size) if self.model.has_tensor(self.prefix + name) else None

    def matrix(self, stem: str, rows: int | None, columns: int, *, scaled: bool = True) -> QuantizedMatrix:
        """A matrix with its bias and scale. It may have any number of rows if `rows` is None."""
        return self.model.matrix(self.prefix + stem, rows, columns, scaled=scaled)

    def stack(self, stem: str, count: int, rows: int | None, columns: int) -> QuantizedMatrix:
        """`count` matrices of one shape, as one matrix of `[count * rows, columns]`."""
        return self.model.stack(self.prefix + stem, count, rows, columns)

    def projections(self, fused_stem: str, rows_by_stem: Mapping[str, int]) -> list[QuantizedMatrix]:
        """Several matrices that take the layer's input. The file may hold them apart, or end to end as `fused_stem`."""
        hidden = self.model.hidden
        if not self.has(fused_stem):
            return [self.matrix(stem, rows, hidden) for stem, rows in rows_by_stem.items()]
        fused = self.matrix(fused_stem, sum(rows_by_stem.values()), hidden)
        boundaries = itertools.accumulate(rows_by_stem.values(), initial=0)
        return [fused.rows(start, stop) for start, stop in itertools.pairwise(boundaries)]

    def row(self, stem: str) -> QuantizedMatrix:
        """A matrix of one row, which older files hold as a vector."""
        values = self.vector(f"{stem}.weight", self.model.hidden)
        return QuantizedMatrix.from_bytes(self.prefix + stem, "F32", values[None])

    # Norms.

    def norm(self, stem: str, size: int | None = None, epsilon: float | None = None) -> Norm:
        """An RMS norm. By default it has the model's hidden size and epsilon."""
        weight = self.vector(f"{stem}.weight", size or self.model.hidden)
        return Norm(weight, epsilon or self.model.epsilon)

    def norms(self, stems_by_path: Mapping[str, str] = NORMS) -> None:
        """Put the norms of the layer's hidden state."""
        for path, stem in stems_by_path.items():
            self.put(path, self.norm(stem))

    # Attention.

    def attention(
        self,
        rope: Rope | None,
        path: str = "self_attn",
        *,
        window: int | None = None,
        general: Attention | None = None,
        head_norms: tuple[str, str] | None = None,
        has_query_gate: bool = False,
        fused_qkv: bool = False,
        output: str = "o_proj",
    ) -> None:
        """Put the layer's attention, and declare its KV cache.

        `window` is a sliding window that mlx-lm's module applies itself. `general` replaces that module with ours, for
        a kind of attention that it lacks. `head_norms` and `output` are the module's names for its norms of Q and K,
        and for its last projection. With `fused_qkv`, the module takes Q, K and V as one matrix.
        """
        model = self.model
        head_size = model.head_size
        widths = self.attention_widths(head_size)
        if general:
            window = general.window
            if general.cap:
                model.has_capped_scores = True
            self.put(path, Built(GeneralAttention, (model.heads, self.key_heads, general)))

        if fused_qkv:
            self.put_in(path, qkv_proj=self.matrix("attn_qkv", widths.queries + 2 * widths.keys, model.hidden))
        else:
            query_rows = 2 * widths.queries if has_query_gate else widths.queries
            q, k, v = self.projections("attn_qkv", {"attn_q": query_rows, "attn_k": widths.keys, "attn_v": widths.keys})
            self.put_in(path, q_proj=q, k_proj=k, v_proj=v)
        self.put(f"{path}.{output}", self.matrix("attn_output", model.hidden, widths.queries))
        self.put_in(path, rope=rope or no_rope, scale=head_size**-0.5, head_dim=head_size)
        if head_norms:
            query_norm, key_norm = head_norms
            self.put(f"{path}.{query_norm}", self.norm("attn_q_norm", head_size))
            self.put(f"{path}.{key_norm}", self.norm("attn_k_norm", head_size))
        self.add_kv_cache(widths.keys, self.key_heads, window)

    def attention_widths(self, head_size: int) -> AttentionWidths:
        """The widths for heads of this size. Values must be the same size as keys."""
        heads = self.model.heads
        if self.key_heads < 1 or heads % self.key_heads or head_size != self.model.value_size:
            raise self.model.file.unsupported(
                f"{heads} query heads, {self.key_heads} key heads and their sizes don't fit together"
            )
        return AttentionWidths(queries=heads * head_size, keys=self.key_heads * head_size)

    def is_windowed(self, default_period: int) -> bool:
        """Whether the layer has a sliding window. Unless the file lists them, all but each period's last layer do."""
        key = "attention.sliding_window_pattern"
        if self.model.is_list(key):
            return self.model.get(key, bool, layer=self.index)
        period = self.model.get(key, int, default_period)
        return period == 0 or not self.ends_period(period)

    def ends_period(self, period: int) -> bool:
        """Whether this is the last layer of a group, when the layers are taken `period` at a time."""
        return (self.index + 1) % period == 0

    def add_kv_cache(self, width: int, heads: int, window: int | None = None) -> None:
        """Declare that this layer caches keys and values, with `width` numbers of each in all of a token's heads."""
        self.model.recurrent_arrays.append(0)
        self.model.kv_shapes += [KvShape(width, window, heads)] * 2

    def add_latent_cache(self, key_width: int, latent_width: int) -> None:
        """Declare that this layer caches one key for a token, which starts with the latent that is also its value."""
        self.model.recurrent_arrays.append(0)
        self.model.kv_shapes.append(KvShape(key_width, latent_width=latent_width))

    # Feed-forward blocks and experts.

    def block(self, expert: Expert = None) -> BlockWeights:
        """The layer's dense feed-forward block, or its `"shared"` expert, or one routed expert."""
        model = self.model
        block = model.blocks.weights(self.index, expert)
        if block.hidden != model.hidden:
            raise model.file.error(
                f"layer {self.index}'s block is {block.hidden} wide, but the model is {model.hidden}"
            )
        is_routed_expert = isinstance(expert, int)  # Routed experts run as a stack, which applies no scales.
        for matrix in block.matrices:
            model.mark_read(matrix, with_scale=not is_routed_expert)
        return block

    @property
    def has_router(self) -> bool:
        return self.has("ffn_gate_inp")

    def experts(self) -> Experts:
        """All the layer's routed experts."""
        count = self.model.expert_counts().total
        hidden = self.model.hidden
        first = self.block(expert=0)
        if self.has("ffn_gate_up_exps"):
            gate, up = deinterleaved(self.stack("ffn_gate_up_exps", count, 2 * first.ffn, hidden), count)
        else:
            gate = self.stack("ffn_gate_exps", count, first.ffn, hidden)
            up = self.stack("ffn_up_exps", count, first.ffn, hidden)
        down = self.stack("ffn_down_exps", count, hidden, first.ffn)
        return Experts((gate, up, down), count, first.activation)

    def router_matrix(self) -> QuantizedMatrix:
        """The matrix that scores the experts for a token: `[experts, hidden]`."""
        return self.matrix("ffn_gate_inp", self.model.expert_counts().total, self.model.hidden)

    def routing_bias(self) -> Float32 | None:
        """The bias that sways which experts are chosen, if the file has one."""
        bias = self.optional_vector("exp_probs_b.bias", self.model.expert_counts().total)
        return None if bias is None else Float32(bias)

    def biased_router(self, default_gating: GatingFunction) -> Built:
        """DeepSeek's router, which GLM and Nemotron share. `default_gating` is for a file that doesn't name one."""
        routing = read_routing(self.model, default_gating)
        bias = self.routing_bias()
        return Built(Router, (self.router_matrix(), bias, routing))

    # Recurrent layers.

    def convolution(self, stem: str, channels: int, taps: int, channel_order: np.ndarray | None = None) -> Built:
        """A depthwise convolution along the tokens. `channel_order` says which of the file's channels each one is."""
        if taps < 2:
            raise self.model.file.error(f"{self.prefix}{stem} must have at least 2 taps")
        weight = self.vector(f"{stem}.weight", channels * taps).reshape(channels, taps, 1)
        bias = self.optional_vector(f"{stem}.bias", channels)
        if channel_order is not None:
            weight = weight[channel_order]
            bias = None if bias is None else bias[channel_order]
        return Built(Convolution, (weight, bias))

    def decay_rates(self, heads: int) -> np.ndarray:
        """mlx-lm's `A_log`. The file holds `-exp(A_log)`."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.log(-self.vector("ssm_a", heads))

    def add_recurrent_cache(
        self, channels: int, taps: int, state_shape: Sequence[int] = (), scalars_per_head: int = 0
    ) -> None:
        """Declare that this layer caches a convolution's last inputs, and the state of any recurrence after it.

        The recurrence takes the convolution's channels as its queries, keys and values, and some scalars for each head.
        """
        model = self.model
        model.recurrent_arrays.append(2 if state_shape else 1)
        model.recurrent_numbers += channels * (taps - 1)
        model.recurrent_input_numbers += channels
        if state_shape:
            heads = state_shape[0]
            model.recurrent_numbers += math.prod(state_shape)
            model.recurrent_input_numbers += channels + scalars_per_head * heads


def deinterleaved(matrix: QuantizedMatrix, pairs: int) -> tuple[QuantizedMatrix, QuantizedMatrix]:
    """The two matrices whose rows alternate in this one, where each is cut into `pairs` equal runs of rows."""
    runs = matrix.split(2 * pairs)
    return joined(runs[::2]), joined(runs[1::2])


def read_routing(model: "Reader", default_gating: GatingFunction) -> Routing:
    """How the file's routers choose and weigh experts."""
    total, chosen = model.expert_counts()
    groups = model.optional("expert_group_count", int) or 1
    stated_kept_groups = model.optional("expert_group_used_count", int)
    kept_groups = stated_kept_groups or groups
    gating = model.get("expert_gating_func", int, GatingFunction.UNSPECIFIED)
    if gating not in list(GatingFunction):
        raise model.file.unsupported(f"expert_gating_func {gating} isn't supported")
    if gating == GatingFunction.UNSPECIFIED:
        gating = default_gating
    candidates = kept_groups * total // groups
    if total % groups or not chosen <= candidates <= total:
        raise model.file.error(
            f"{chosen} of {total} experts can't be chosen from {stated_kept_groups} of {groups} groups"
        )
    return Routing(
        chosen=chosen,
        sigmoid=gating == GatingFunction.SIGMOID,
        scale=model.optional("expert_weights_scale", float) or 1.0,
        normalized=model.get("expert_weights_norm", bool, False),
        groups=groups,
        kept_groups=kept_groups,
    )
