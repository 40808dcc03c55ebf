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
from .adapter import adapted
from .description import Description, Layer
from .quick_children import speed_up
from .rope import MlxRope
from .runner import Runner


class Embedding(nn.Module):
    def __init__(self, rows: Linear, dtype: mx.Dtype) -> None:
        super().__init__()
        self.rows, self.dtype = rows, dtype

    def __call__(self, ids: mx.array) -> mx.array:
        return self.rows.lookup(ids, self.dtype)

    def as_linear(self, x: mx.array) -> mx.array:
        return self.rows(x)


class Float32Norm(nn.RMSNorm):
    """For the CPU, whose programs work in float32 whatever the cache's dtype."""

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x).astype(x.dtype)


class GatedExperts(nn.Module):
    """Stands in for mlx-lm's `SwitchGLU`: the gated block of each expert that a token chose."""

    def __init__(self, operation: RoutedOperation) -> None:
        super().__init__()
        self.operation = operation

    def __call__(self, x: mx.array, experts: mx.array) -> mx.array:
        return self.operation(x, experts)


def build_model(description: Description, name: str | Backend[Any]) -> Any:
    backend = get_backend(name)
    require_memory(sum(map(backend.held_bytes, description.matrices)), description.name, "use a smaller quantization")
    model = mlx_lm_model(description, adapted)
    with progress_bar() as report:
        model.model.embed_tokens = Embedding(backend.linear(description.embedding), description.dtype)
        for index, (module, layer) in enumerate(zip(model.model.layers, description.layers, strict=True)):
            report(f"loading layer {index}", index / len(description.layers))
            _fill_layer(module, layer, description, backend)
        model.model.norm = _norm(description.final_norm, description, backend)
        if description.output:
            model.lm_head = backend.linear(description.output)
        else:
            model.pop("lm_head", None)
            model.tie_word_embeddings = True
    model.description, model.runner = description, Runner(description, backend)
    model.eval()
    if backend.name == "metal":
        # One token's graph, never evaluated. Generation's stages then have the first claim on time and memory.
        model(mx.zeros((1, 1), mx.uint32))
    model.runner.program(model)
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


def _fill_layer(module: Any, layer: Layer, description: Description, backend: Backend[Any]) -> None:
    for role, weight in layer.norms.items():
        *parents, name = description.architecture.norms[role][1].split(".")
        setattr(functools.reduce(getattr, parents, module), name, _norm(weight, description, backend))
    attention = module.self_attn
    for name, matrix in layer.projections.items():
        setattr(attention, name, backend.linear(matrix))
    attention.rope = MlxRope(layer.rope, description.dtype, not backend.is_lazy)
    attention.scale, attention.head_dim = description.attention_scale, description.head_size
    if layer.routing:
        module.mlp.gate = backend.linear(layer.routing.router)
        module.mlp.switch_mlp = GatedExperts(
            backend.experts(layer.stacks, layer.routing.experts, layer.block.activation)
        )
    else:
        module.mlp = GatedMLP(layer.block, backend)
    speed_up(module)


def _norm(weight: Any, description: Description, backend: Backend[Any]) -> nn.Module:
    """A plain RMS norm for Gemma too: the weights in its files already include the 1 that mlx-lm would add."""
    norm = (nn.RMSNorm if backend.is_lazy else Float32Norm)(len(weight), description.epsilon)
    norm.weight = mx.array(weight, description.dtype if backend.is_lazy else mx.float32)
    return norm
