"""What a family's function is given: the file's common settings, and the list of parts that the function fills in."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import InputError
from ...files.blocks import Blocks
from ...files.model import ModelFile
from ...files.rotation import read_rotation
from ...formats.matrix import BlockWeights
from ...graph.nodes import Rope, TwoWay
from ...runner.layout import CacheLayout, KvShape
from .layer import Layer
from .parts import Experts, ModelPart, Norm, Table
from .rope import DEFAULT_BASE, USUAL_YARN, YarnOptions, read_rope
from .settings import Settings

MAX_HEAD_SIZE = 1024
PLACEHOLDER_SIZE = 32  # for a module of mlx-lm's whose weights are all replaced before it runs

# mlx-lm's models have several names for each of these settings.
_EPSILON_KEYS = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_CHOSEN_EXPERTS_KEYS = ("num_experts_per_tok", "top_k_experts")
_FFN_KEYS = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
)


class Definition(NamedTuple):
    """Which of mlx-lm's models to make. A family's function returns it."""

    module: str  # in mlx_lm.models
    config: Mapping[str, Any] = {}  # what the model's code needs besides `Reader.common_config`
    dtype: str = "bfloat16"  # float16 where activations are known to stay in its range
    model_class: str = "Model"
    config_class: str = "ModelArgs"
    two_way_layers: TwoWay = TwoWay.ALL  # for an image whose projector makes it two-way


class ExpertCounts(NamedTuple):
    """How many routed experts a layer has, and how many of them each token uses."""

    total: int
    chosen: int


class RecurrentSizes(NamedTuple):
    """The sizes of a Mamba or gated delta layer, whose state is `[heads, head_size, key_size]`."""

    heads: int
    head_size: int
    key_heads: int  # Mamba's groups: several heads share each key.
    key_size: int
    taps: int  # of the convolution before the recurrence


class Reader(Settings):
    """Reads one model's file, and collects the parts and the caches that its family's function declares."""

    def __init__(self, file: ModelFile, context: int | None) -> None:
        super().__init__(file)
        self.hidden = self.positive("embedding_length", int)
        block_count = self.positive("block_count", int)
        self.context = self._read_context(context)
        self.heads = self.positive("attention.head_count", int)
        self.depth = self._without_draft_layers(block_count)
        if not self.get("attention.causal", bool, True):
            raise file.unsupported("this model's attention isn't causal, so it can't generate text")
        self.head_size = self.read_head_size()
        nemotron_epsilon = self.optional("attention.layer_norm_epsilon", float)  # Its files use LayerNorm's key.
        self.epsilon = self.positive("attention.layer_norm_rms_epsilon", float, nemotron_epsilon)
        self.embedding = self.matrix("token_embd", None, self.hidden)
        self.vocabulary = self.embedding.shape[0]
        self.blocks = Blocks(file, applies_rotation=True)
        self.rotation = read_rotation(file)

        # A family's function may change these.
        self.trunk = "model"  # the path of the module that holds everything but the output head
        self.window = 0  # the widest sliding window of any layer
        self.normalizes_experts = True  # whether the chosen experts' weights are made to sum to 1

        # These are collected from the layers.
        self.parts: dict[str, ModelPart] = {}  # by their path in mlx-lm's model
        self.recurrent_arrays: list[int] = []  # how many each of mlx-lm's caches holds, where zero means a KV cache
        self.kv_shapes: list[KvShape] = []  # each layer's keys, and then its values
        self.recurrent_numbers = 0  # the size of one sequence's recurrent states
        self.recurrent_input_numbers = 0  # the size of what the recurrent layers take for one token
        self.has_capped_scores = False

    def _read_context(self, wanted: int | None) -> int:
        longest = self.positive("context_length", int)
        if wanted is None:
            return longest
        if not (isinstance(wanted, int) and 0 < wanted <= longest):
            raise InputError(f"context must be from 1 to this model's {longest:,}, not {wanted!r}")
        return wanted

    def _without_draft_layers(self, block_count: int) -> int:
        """The last blocks may be draft (MTP) layers, which are read as a model of their own."""
        draft_layers = self.optional("nextn_predict_layers", int) or 0
        depth = block_count - draft_layers
        if depth < 1 or draft_layers > len(self.file.tensors):
            raise self.file.error(f"{draft_layers} of the {block_count} layers are said to be draft layers")
        self.ignore_tensors(*(f"blk.{index}." for index in range(depth, block_count)))
        return depth

    # Settings that several families have.

    def read_head_size(self, suffix: str = "") -> int:
        """Return the size of a key head, and set `value_size`. The suffix `_swa` selects the windowed layers' sizes."""
        size = self.positive(f"attention.key_length{suffix}", int, self.hidden // self.heads)
        self.value_size = self.positive(f"attention.value_length{suffix}", int, size)
        if max(size, self.value_size) > MAX_HEAD_SIZE:
            raise self.file.unsupported(f"heads of {size} are past the limit of {MAX_HEAD_SIZE}")
        return size

    def rope(self, *, adjacent_pairs: bool = False, yarn: YarnOptions = USUAL_YARN) -> Rope:
        """The model's RoPE. Its pairs are adjacent in the families whose Q and K llama.cpp's converter permutes."""
        return read_rope(self, self.head_size, self.context, adjacent_pairs=adjacent_pairs, yarn=yarn)

    def has_experts(self) -> bool:
        """Whether the file says that the model has routed experts."""
        return self.optional("expert_count", int) is not None

    def expert_counts(self) -> ExpertCounts:
        """The numbers of experts, which the file must give."""
        total = self.positive("expert_count", int)
        chosen = self.positive("expert_used_count", int)
        if chosen > total:
            raise self.file.error(f"a token can't choose {chosen} of {total} experts")
        return ExpertCounts(total, chosen)

    def leading_dense_layers(self) -> int:
        """How many layers have a dense block before the first that has experts."""
        return self.get("leading_dense_block_count", int, 0) if self.has_experts() else self.depth

    def read_experts_norm(self) -> None:
        """Let the file say whether the chosen experts' weights are normalized, for a router that can do either."""
        self.normalizes_experts = self.get("expert_weights_norm", bool, True)

    def recurrent_sizes(self) -> RecurrentSizes:
        """The sizes of the recurrent layers. GGUF gives them under the names of the first Mamba."""
        heads = self.positive("ssm.time_step_rank", int)
        width = self.positive("ssm.inner_size", int)
        key_heads = self.positive("ssm.group_count", int)
        key_size = self.positive("ssm.state_size", int)
        taps = self.positive("ssm.conv_kernel", int)
        if heads % key_heads or width % heads:
            raise self.file.error(f"{heads} heads, {key_heads} groups and {width} values don't fit together")
        return RecurrentSizes(heads, width // heads, key_heads, key_size, taps)

    # Parts.

    def put(self, path: str, part: ModelPart) -> None:
        """Put a part at this path within the trunk."""
        self.parts[f"{self.trunk}.{path}"] = part

    def ends(
        self, *, table: str = "embed_tokens", norm: str = "norm", norm_stem: str = "output_norm", has_head: bool = True
    ) -> None:
        """Put the embedding, the final norm and the output head. A tied model's head is its embedding."""
        self.put(table, Table(self.embedding))
        self.put(norm, Norm(self.vector(f"{norm_stem}.weight", self.hidden), self.epsilon))
        if has_head:
            is_tied = not self.has_tensor("output.weight")
            self.parts["lm_head"] = self.embedding if is_tied else self.matrix("output", self.vocabulary, self.hidden)

    def layers(self) -> Iterator[Layer]:
        """Each layer in turn. It is lazy, so that an absurd depth is refused at the first missing tensor."""
        return (Layer(self, index) for index in range(self.depth))

    # What `describe` takes, once the family's function has run.

    def cache_layout(self, item_size: int) -> CacheLayout:
        """The sizes of the layers' caches, where a key or a value is made of numbers of `item_size` bytes."""
        return CacheLayout(tuple(self.kv_shapes), item_size, self.recurrent_numbers, self.recurrent_input_numbers)

    def common_config(self) -> dict[str, Any]:
        """What most of mlx-lm's models require. Much is a placeholder, since we replace weights, norms and RoPE."""
        ffn_sizes = (part.ffn for part in self.parts.values() if isinstance(part, BlockWeights))
        config = {
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "num_key_value_heads": max(layer.key_heads for layer in self.layers()),
            "head_dim": self.head_size,
            "max_position_embeddings": self.context,
            "rope_theta": DEFAULT_BASE,
            "rope_scaling": None,
            "partial_rotary_factor": 1.0,
            "norm_topk_prob": self.normalizes_experts,
            "tie_word_embeddings": False,
            "attention_bias": False,
            "mlp_bias": False,
        }
        config |= dict.fromkeys(_EPSILON_KEYS, self.epsilon)
        config |= dict.fromkeys(_FFN_KEYS, next(ffn_sizes, PLACEHOLDER_SIZE))
        if any(isinstance(part, Experts) for part in self.parts.values()):
            experts = self.expert_counts()
            config |= dict.fromkeys(_EXPERT_COUNT_KEYS, experts.total)
            config |= dict.fromkeys(_CHOSEN_EXPERTS_KEYS, experts.chosen)
        return config


def layer_type(is_windowed: bool) -> str:
    """An attention layer's entry in mlx-lm's `layer_types`."""
    return "sliding_attention" if is_windowed else "full_attention"
