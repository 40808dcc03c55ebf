"""Ways to get a model wrong, each as a change to its description. A check of logits must catch them all."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from kopitiam_mlx.models.model import build_model
from kopitiam_mlx.models.sequences import new_sequence


def _in_layers(change):
    return lambda description: replace(description, layers=[replace(la, **change(la)) for la in description.layers])


def _in_rope(change):
    return _in_layers(lambda layer: {"rope": replace(layer.rope, **change(layer.rope))})


def _not_renormalized(model):
    for layer in model.model.layers:
        layer.mlp.norm_topk_prob = False


# The architecture that it is tried on, the change to its description, and then the change to its model.
FAULTS = {
    "no RoPE": ("llama", _in_rope(lambda rope: {"periods": np.full_like(rope.periods, 1e30)}), None),
    "the wrong RoPE pairing": ("qwen2", _in_rope(lambda rope: {"adjacent_pairs": not rope.adjacent_pairs}), None),
    "no window": ("gemma3", _in_layers(lambda layer: {"window": None}), None),
    "a norm without its +1": (
        "gemma3",
        _in_layers(lambda layer: {"norms": layer.norms | {"after_block": layer.norms["after_block"] - 1}}),
        None,
    ),
    "experts not renormalized": ("qwen3moe", None, _not_renormalized),
}


def faulty_model(fault, description, backend):
    _, in_description, in_model = FAULTS[fault]
    model = build_model(in_description(description) if in_description else description, backend)
    if in_model:
        in_model(model)
    return model


def judged(check, model):
    """Whether the harness would accept the model."""
    sequence = new_sequence(model)
    error, limit = check.error_and_limit(lambda ids: sequence.advance(mx.array(ids))[0])
    return error <= limit
