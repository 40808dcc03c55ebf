"""The metadata and tensors of a whole model of random weights, in a preset's shape."""

from typing import Any

import numpy as np

from .presets import Preset
from .synthetic import RandomTensor, Tensor, block_tensors, stored_type, vocabulary

SYNTHETIC_CONTEXT = 32768
_DELTA_SIZE, _TAPS, _ATTENTION_EVERY = 128, 4, 4  # as in every Qwen3.5


class _Layers:
    def __init__(self, preset: Preset, quant: str) -> None:
        self.preset, self.quant, self.rng = preset, quant, np.random.default_rng(0)
        self.head_size = preset.head_size or preset.hidden // preset.heads

    def matrix(self, rows: int, important: bool = False, columns: int = 0) -> RandomTensor:
        columns = columns or self.preset.hidden
        return RandomTensor(stored_type(self.quant, columns, important), (rows, columns))

    def near(self, centre: float, *shape: int) -> np.ndarray:
        return self.rng.normal(centre, 0.1, shape).astype(np.float32)

    def layer(self, index: int) -> dict[str, Tensor]:
        preset, eighth = self.preset, self.preset.layers // 8
        important = index < eighth or index >= 7 * preset.layers // 8 or (index - eighth) % 3 == 2
        second_norm = "post_attention_norm" if preset.delta_heads else "ffn_norm"
        own: dict[str, Tensor] = {f"{name}.weight": self.near(1, preset.hidden) for name in ("attn_norm", second_norm)}
        is_recurrent = preset.delta_heads and (index + 1) % _ATTENTION_EVERY
        own |= self._delta_net(important) if is_recurrent else self._attention(important)
        for name, tensor in block_tensors(preset.hidden, preset.ffn, self.quant, 0, important).items():
            name = name.removeprefix("blk.0.")
            if count := preset.experts[0]:
                name, tensor = name.replace(".", "_exps."), tensor._replace(shape=(count, *tensor.shape))
                own["ffn_gate_inp.weight"] = RandomTensor("F32", (count, preset.hidden))
            own[name] = tensor
        return {f"blk.{index}.{name}": tensor for name, tensor in own.items()}

    def _attention(self, important: bool) -> dict[str, Tensor]:
        preset, width = self.preset, self.preset.heads * self.head_size
        keys, own = preset.key_heads * self.head_size, dict[str, Tensor]()
        for name, rows in (("q", width * (2 if preset.delta_heads else 1)), ("k", keys), ("v", keys)):
            own[f"attn_{name}.weight"] = self.matrix(rows, important and name == "v")
            if preset.architecture == "qwen2":
                own[f"attn_{name}.bias"] = self.near(0, rows)
            elif preset.head_size and name != "v":
                own[f"attn_{name}_norm.weight"] = self.near(1, self.head_size)
        return own | {"attn_output.weight": self.matrix(preset.hidden, columns=width)}

    def _delta_net(self, important: bool) -> dict[str, Tensor]:
        heads, width = self.preset.delta_heads, self.preset.delta_heads * _DELTA_SIZE
        return {
            "attn_qkv.weight": self.matrix(3 * width, important),
            "attn_gate.weight": self.matrix(width),
            "ssm_alpha.weight": self.matrix(heads),
            "ssm_beta.weight": self.matrix(heads),
            "ssm_conv1d.weight": self.near(0.25, 3 * width, _TAPS),
            "ssm_a": -np.exp(self.near(-2, heads)),
            "ssm_dt.bias": self.near(0, heads),
            "ssm_norm.weight": self.near(1, _DELTA_SIZE),
            "ssm_out.weight": self.matrix(self.preset.hidden, columns=width),
        }


def model_contents(preset: Preset, quant: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    make = _Layers(preset, quant)
    tensors: dict[str, Tensor] = {
        "token_embd.weight": make.matrix(preset.vocabulary, preset.tied),
        "output_norm.weight": make.near(1, preset.hidden),
    }
    if not preset.tied:
        tensors["output.weight"] = make.matrix(preset.vocabulary, True)
    for index in range(preset.layers):
        tensors |= make.layer(index)
    settings = {f"{preset.architecture}.{key}": value for key, value in _settings(preset).items()}
    return settings | vocabulary(preset.vocabulary), tensors


def _settings(preset: Preset) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "context_length": SYNTHETIC_CONTEXT,
        "embedding_length": preset.hidden,
        "feed_forward_length": preset.ffn,
        "block_count": preset.layers,
        "attention.head_count": preset.heads,
        "attention.head_count_kv": preset.key_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    if preset.head_size:
        settings |= dict.fromkeys(("attention.key_length", "attention.value_length"), preset.head_size)
    if preset.experts[0]:
        keys = "expert_count", "expert_used_count", "expert_feed_forward_length"
        settings |= dict(zip(keys, (*preset.experts, preset.ffn), strict=True))
    if preset.delta_heads:
        settings |= {
            "full_attention_interval": _ATTENTION_EVERY,
            "rope.dimension_count": preset.head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": _TAPS,
            "ssm.state_size": _DELTA_SIZE,
            "ssm.inner_size": preset.delta_heads * _DELTA_SIZE,
            **dict.fromkeys(("ssm.group_count", "ssm.time_step_rank"), preset.delta_heads),
        }
    return settings
