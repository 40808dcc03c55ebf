"""One of mlx-lm's models, with our modules in place of its weights."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backends import get_backend
from ..backends.base import Backend, Linear, RoutedOperation
from ..mlp import GatedMLP
from ..support.capacity import require_memory
from ..support.progress import progress_bar
from .description import Description, Layer
from .quick_children import speed_up
from .rope import MlxRope


class Embedding(nn.Module):
    def __init__(self, rows: Linear, dtype: mx.Dtype) -> None:
        super().__init__()
        self.rows, self.dtype = rows, dtype

    def __call__(self, ids: mx.array) -> mx.array:
        return self.rows.lookup(ids, self.dtype)

    def as_linear(self, x: mx.array) -> mx.array:
        return self.rows(x)


class GatedExperts(nn.Module):
    """Stands in for mlx-lm's `SwitchGLU`: the gated block of each expert that a token chose."""

    def __init__(self, operation: RoutedOperation) -> None:
        super().__init__()
        self.operation = operation

    def __call__(self, x: mx.array, experts: mx.array) -> mx.array:
        return self.operation(x, experts)


def build_model(description: Description, backend: str | Backend[Any]) -> Any:
    runner = get_backend(backend)
    require_memory(sum(map(runner.held_bytes, description.matrices)), description.name, "use a smaller quantization")
    if runner.name == "cpu":
        from .cpu_model import on_cpu

        model = mlx_lm_model(description, on_cpu)
    else:
        model = mlx_lm_model(description)
    with progress_bar() as report:
        model.model.embed_tokens = Embedding(runner.linear(description.embedding), description.dtype)
        for index, (module, layer) in enumerate(zip(model.model.layers, description.layers, strict=True)):
            report(f"loading layer {index}", index / len(description.layers))
            _fill_layer(module, layer, description, runner)
        model.model.norm = _norm(description.final_norm, description)
        if description.output:
            model.lm_head = runner.linear(description.output)
        else:
            model.pop("lm_head", None)
            model.tie_word_embeddings = True
    model.description = description
    model.eval()
    if runner.name == "metal":
        # One token's graph, never evaluated. Generation's stages then have the first claim on time and memory.
        model(mx.zeros((1, 1), mx.uint32))
    return model


def mlx_lm_model(description: Description, adapt: Callable[[Any], Any] = lambda model_class: model_class) -> Any:
    """With mlx-lm's own random weights, which cost nothing until they are evaluated."""
    definition = importlib.import_module(f"mlx_lm.models.{description.architecture.module}")
    return adapt(definition.Model)(definition.ModelArgs.from_dict(_config(description)))


def _config(description: Description) -> dict[str, Any]:
    """Only what shapes a model's code. Its RoPE, norms and weights are all replaced."""
    first = description.layers[0]
    window = next((layer.window for layer in description.layers if layer.window), None)
    config = {
        "model_type": description.architecture.module,
        "vocab_size": description.embedding.shape[0],
        "hidden_size": description.hidden,
        "intermediate_size": first.block.ffn,
        "num_hidden_layers": len(description.layers),
        "num_attention_heads": description.heads,
        "num_key_value_heads": description.key_heads,
        "head_dim": description.head_size,
        "rms_norm_eps": description.epsilon,
        "rope_theta": 10_000.0,
        "max_position_embeddings": description.context,
        "tie_word_embeddings": description.output is None,
        "sliding_window": window,
        "sliding_window_pattern": description.architecture.window_pattern if window else 1,
    }
    if first.routing:
        config |= {
            "num_experts": first.routing.experts,
            "num_experts_per_tok": first.routing.chosen,
            "moe_intermediate_size": first.block.ffn,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "norm_topk_prob": True,
        }
    return config


def _fill_layer(module: Any, layer: Layer, description: Description, runner: Backend[Any]) -> None:
    for role, weight in layer.norms.items():
        *parents, name = description.architecture.norms[role][1].split(".")
        setattr(functools.reduce(getattr, parents, module), name, _norm(weight, description))
    attention = module.self_attn
    for name, matrix in layer.projections.items():
        setattr(attention, name, runner.linear(matrix))
    attention.rope = MlxRope(layer.rope, description.dtype)
    attention.scale, attention.head_dim = description.attention_scale, description.head_size
    if layer.routing:
        module.mlp.gate = runner.linear(layer.routing.router)
        module.mlp.switch_mlp = GatedExperts(
            runner.experts(layer.stacks, layer.routing.experts, layer.block.activation)
        )
    else:
        module.mlp = GatedMLP(layer.block, runner)
    speed_up(module)


def _norm(weight: Any, description: Description) -> nn.Module:
    """A plain RMS norm for Gemma too: the weights in its files already include the 1 that mlx-lm would add."""
    norm = nn.RMSNorm(len(weight), description.epsilon)
    norm.weight = mx.array(weight, description.dtype)
    return norm
