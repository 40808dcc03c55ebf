"""A tiny random model of each architecture, with its quirks."""

import itertools
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from kopitiam_mlx.bench.measure.model_reference import ReferenceBackend
from kopitiam_mlx.bench.workloads.presets import Preset
from kopitiam_mlx.bench.workloads.synthetic import RandomTensor, write_gguf
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.loading import build_model

HIDDEN = 64
FFN = 96
HEADS = 4
KEY_HEADS = 2
EXPERTS = 4
VOCABULARY = 300
CONTEXT = 2048
IDS = mx.array(np.random.default_rng(0).integers(VOCABULARY - 1, size=(1, 40)))
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 512}


class Variant(NamedTuple):
    architecture: str
    head_size: int
    settings: dict
    depth: int = 2
    is_tied: bool = False


VARIANTS = {
    "llama": Variant("llama", 16, {"rope.freq_base": 500_000.0, "attention.causal": True}),
    "llama3": Variant("llama", 32, {}, is_tied=True),
    "qwen2": Variant("qwen2", 16, {"rope.freq_base": 1e6}),
    "qwen3": Variant("qwen3", 32, YARN, is_tied=True),
    "qwen3moe": Variant(
        "qwen3moe", 32, {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": FFN}
    ),
    "phi3": Variant(
        "phi3",
        16,
        {"rope.dimension_count": 12, "rope.scaling.attn_factor": 1.2, "rope.scaling.original_context_length": 512},
    ),
    "gemma3": Variant(
        "gemma3",
        32,
        {
            "attention.sliding_window": 8,
            "rope.freq_base": 1e6,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
        depth=7,  # enough for a global layer, and a windowed one after it
        is_tied=True,
    ),
}


def write_tiny(folder, variant, quant="F32", settings=None, tensors=None, metadata=None, head_size=None, depth=None):
    """Write one of `VARIANTS` and return its path. Keys in `settings` omit the architecture's prefix."""
    architecture, usual_head_size, own_settings, usual_depth, is_tied = VARIANTS[variant]
    depth = depth or usual_depth
    head_size = head_size or usual_head_size
    preset = Preset(architecture, HIDDEN, FFN, depth, HEADS, KEY_HEADS, VOCABULARY, tied=is_tied)
    keys, contents = model_contents(preset, quant)
    rng = np.random.default_rng(1)

    def factors(size, most=1.5):
        return rng.uniform(0.7, most, size).astype(np.float32)

    for layer in range(depth):
        for stem, shape in _matrix_shapes(architecture, head_size).items():
            type_name = "F32" if stem == "ffn_gate_inp" else quant
            contents[f"blk.{layer}.{stem}.weight"] = RandomTensor(type_name, shape)
        for stem, size in _extra_norm_sizes(architecture, head_size).items():
            contents[f"blk.{layer}.{stem}.weight"] = factors(size)
        for stem in _REPLACED_MATRICES.get(architecture, ()):
            del contents[f"blk.{layer}.{stem}.weight"]
    if variant == "llama3":
        contents["rope_freqs.weight"] = factors(head_size // 2, most=8)
    if variant == "phi3":
        contents["rope_factors_short.weight"] = factors(6, most=4)
        contents["rope_factors_long.weight"] = factors(6, most=4)

    sizes = {"context_length": CONTEXT, "attention.key_length": head_size, "attention.value_length": head_size}
    for key, value in (sizes | own_settings | (settings or {})).items():
        keys[f"{architecture}.{key}"] = value
    keys["tokenizer.chat_template"] = TEMPLATE
    return write_gguf(folder / f"{variant}.gguf", architecture, contents | (tensors or {}), keys | (metadata or {}))


# Llama's matrices that these architectures hold in another form.
_REPLACED_MATRICES = {
    "phi3": ("attn_q", "attn_k", "attn_v", "ffn_gate"),
    "qwen3moe": ("ffn_gate", "ffn_up", "ffn_down"),
}


def _matrix_shapes(architecture, head_size):
    queries = HEADS * head_size
    keys = KEY_HEADS * head_size
    shapes = {
        "attn_q": (queries, HIDDEN),
        "attn_k": (keys, HIDDEN),
        "attn_v": (keys, HIDDEN),
        "attn_output": (HIDDEN, queries),
    }
    if architecture == "phi3":
        shapes |= {"attn_qkv": (queries + 2 * keys, HIDDEN), "ffn_up": (2 * FFN, HIDDEN)}
    if architecture == "qwen3moe":
        shapes |= {
            "ffn_gate_exps": (EXPERTS, FFN, HIDDEN),
            "ffn_up_exps": (EXPERTS, FFN, HIDDEN),
            "ffn_down_exps": (EXPERTS, HIDDEN, FFN),
            "ffn_gate_inp": (EXPERTS, HIDDEN),
        }
    return shapes


def _extra_norm_sizes(architecture, head_size):
    sizes = {}
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        sizes |= {"attn_q_norm": head_size, "attn_k_norm": head_size}
    if architecture == "gemma3":
        sizes |= {"post_attention_norm": HIDDEN, "post_ffw_norm": HIDDEN}
    return sizes


def reference_logits(path, ids=IDS):
    """The logits from mlx-lm's own layers, with float64 products."""
    return build_model(describe(open_model(path), "float32"), ReferenceBackend())(ids)


def cached_logits(model, ids=IDS, prompt=30, cache=None):
    """The logits of all the ids, run through a cache as a prompt, then three tokens at once, then one at a time."""
    cache = cache or make_prompt_cache(model)
    cuts = [0, prompt, *range(prompt + 3, ids.shape[1] + 1)]
    return mx.concatenate([model(ids[:, start:stop], cache=cache) for start, stop in itertools.pairwise(cuts)], axis=1)


DAMAGEABLE = {"attn_q": (HIDDEN, HIDDEN), "attn_k": (32, HIDDEN), "attn_v": (32, HIDDEN), "attn_norm": (HIDDEN,)}


def with_one_nan(folder, name="attn_q"):
    """Write a tiny Llama in which one weight of this tensor in layer 1 is NaN."""
    weights = np.full(DAMAGEABLE[name], 0.01, np.float32)
    weights.flat[5] = np.nan
    return write_tiny(folder, "llama", "Q8_0", tensors={f"blk.1.{name}.weight": weights})
