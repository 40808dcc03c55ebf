"""A router with a bias and groups. mlx-lm's holds its matrix as a bare array, which can't be quantized or traced."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from ...backends.base import Linear


@dataclass(frozen=True)
class Routing:
    chosen: int
    sigmoid: bool  # or else softmax
    normalized: bool  # whether the chosen weights are made to sum to 1
    scale: float
    groups: int
    kept_groups: int


class Router(nn.Module):
    def __init__(self, product: Linear, bias: mx.array | None, routing: Routing) -> None:
        super().__init__()
        self.product, self.bias, self.routing = product, bias, routing

    def __call__(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """The chosen experts, and their weights. The bias sways only the choice."""
        routing, logits = self.routing, self.product(x.astype(mx.float32))
        scores = mx.sigmoid(logits) if routing.sigmoid else mx.softmax(logits, axis=-1)
        merits = scores if self.bias is None else scores + self.bias
        if routing.kept_groups < routing.groups:
            merits = self._in_best_groups(merits)
        chosen = mx.argpartition(merits, -routing.chosen)[..., -routing.chosen :]
        weights = mx.take_along_axis(scores, chosen, -1)
        if routing.normalized:
            weights = weights / (weights.sum(-1, keepdims=True) + 1e-20)
        return chosen, weights * routing.scale

    def _in_best_groups(self, merits: mx.array) -> mx.array:
        """A group is judged by its best two experts in DeepSeek V3, and with V2's softmax by its best."""
        grouped = mx.unflatten(merits, -1, (self.routing.groups, -1))
        best = mx.take_along_axis(grouped, mx.argsort(-grouped)[..., : 1 + self.routing.sigmoid], -1).sum(-1)
        rank = mx.argsort(mx.argsort(-best)).astype(mx.float32)
        return (grouped - 1e30 * mx.clip(rank + 1 - self.routing.kept_groups, 0, 1)[..., None]).flatten(-2)
