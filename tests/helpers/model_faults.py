"""Ways to get a model wrong, each as a change to its description. A check of logits must catch them all."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kopitiam_mlx.bench.contenders.lone_sequence import LoneSequence
from kopitiam_mlx.models.loading import build_model


class Fault(NamedTuple):
    oracle: str  # the model that it is tried on
    change: Callable  # from a sound description to a faulty one


def _in_parts(ending, change):
    def changed(description):
        parts = {path: change(part) if path.endswith(ending) else part for path, part in description.parts.items()}
        return replace(description, parts=parts)

    return changed


def _in_config(**changes):
    def changed(description):
        definition = description.definition
        return replace(description, definition=definition._replace(config=definition.config | changes))

    return changed


def _without_rotation(rope):
    return replace(rope, periods=np.full_like(rope.periods, 1e30))


def _with_other_pairing(rope):
    return replace(rope, adjacent_pairs=not rope.adjacent_pairs)


def _less_one(norm):
    return replace(norm, weight=norm.weight - 1)


def _in_one_group(norm):
    weight, _, epsilon = norm.arguments
    return replace(norm, arguments=(weight, 1, epsilon))


def _without_sigmoid(gate):
    return gate.arguments[0]


def _without_signs(description):
    return replace(description, rotation=replace(description.rotation, signs=None))


FAULTS = {
    "no RoPE": Fault("llama", _in_parts(".rope", _without_rotation)),
    "the wrong RoPE pairing": Fault("qwen2", _in_parts(".rope", _with_other_pairing)),
    "no window": Fault("gemma3", _in_config(sliding_window_pattern=1)),
    "a norm without its +1": Fault("gemma3", _in_parts("post_feedforward_layernorm", _less_one)),
    "experts not renormalized": Fault("qwen3moe", _in_config(norm_topk_prob=False)),
    "a gate without its sigmoid": Fault("lfm3", _in_parts("self_attn.gate", _without_sigmoid)),
    "a norm not in groups": Fault("k2-horizon", _in_parts("layernorm", _in_one_group)),
    "a rotation without its signs": Fault("qwen35.rotated", _without_signs),
}


def faulty_model(fault, description, backend):
    """Load a model with one of `FAULTS` in it."""
    return build_model(FAULTS[fault].change(description), backend)


def judged(check, model):
    """Whether the harness would accept the model."""
    error, limit = check.error_and_limit(LoneSequence(model).extend)
    return error <= limit
