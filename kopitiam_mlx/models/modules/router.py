"""A router with a bias and groups. mlx-lm's holds its matrix as a bare array, which can't be quantized or traced."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from ...backends.base import Linear

_SUM_EPSILON = 1e-20  # as in transformers, so that weights which are all zero don't give NaN
_DROPPED_GROUP_PENALTY = 1e30  # It is finite because it is multiplied by zero for the groups that are kept.


@dataclass(frozen=True)
class Routing:
    """How a router chooses experts and weighs them."""

    chosen: int
    sigmoid: bool  # or else softmax
    normalized: bool  # whether the chosen weights are made to sum to 1
    scale: float
    groups: int
    kept_groups: int  # Experts are chosen only from this many of the best groups.


class Router(nn.Module):
    """Chooses each token's experts, as DeepSeek does."""

    def __init__(self, product: Linear, bias: mx.array | None, routing: Routing) -> None:
        super().__init__()
        self.product = product
        self.bias = bias
        self.routing = routing

    def __call__(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """From x: `[..., hidden]` to the chosen experts and their weights, both `[..., chosen]`."""
        routing = self.routing
        logits = self.product(x.astype(mx.float32))
        scores = mx.sigmoid(logits) if routing.sigmoid else mx.softmax(logits, axis=-1)
        choice_scores = scores if self.bias is None else scores + self.bias  # The bias doesn't reach the weights.
        if routing.kept_groups < routing.groups:
            choice_scores = self._keep_best_groups(choice_scores)
        chosen = mx.argpartition(choice_scores, -routing.chosen)[..., -routing.chosen :]
        weights = mx.take_along_axis(scores, chosen, -1)
        if routing.normalized:
            weights = weights / (weights.sum(-1, keepdims=True) + _SUM_EPSILON)
        return chosen, weights * routing.scale

    def _keep_best_groups(self, scores: mx.array) -> mx.array:
        """DeepSeek V3 scores a group by its best two experts. V2, which has softmax, scores it by its best one."""
        counted = 2 if self.routing.sigmoid else 1
        grouped = mx.unflatten(scores, -1, (self.routing.groups, -1))
        best_experts = mx.argsort(-grouped)[..., :counted]
        group_scores = mx.take_along_axis(grouped, best_experts, -1).sum(-1)
        ranks = mx.argsort(mx.argsort(-group_scores)).astype(mx.float32)  # The best group has rank 0.
        dropped = mx.clip(ranks + 1 - self.routing.kept_groups, 0, 1)  # 1 for a dropped group, and 0 for a kept one
        return (grouped - _DROPPED_GROUP_PENALTY * dropped[..., None]).flatten(-2)


class RoutedValues(nn.Module):
    """Attention's values as a weighted sum of `silu(expert(x))`, over the chosen experts.

    A backend's routed experts are whole blocks, so this multiplies by every expert and then picks the chosen results.
    """

    def __init__(self, router: Router, experts: Linear, count: int) -> None:
        super().__init__()
        self.router = router
        self.experts = experts
        self.count = count

    def __call__(self, x: mx.array) -> mx.array:
        chosen, weights = self.router(x)
        every = mx.unflatten(self.experts(x), -1, (self.count, -1)).swapaxes(-1, -2)  # [..., width, experts]
        places = mx.broadcast_to(chosen[..., None, :], (*every.shape[:-1], chosen.shape[-1]))
        values = mx.take_along_axis(every, places, -1)
        return (values * mx.sigmoid(values) * weights[..., None, :]).sum(-1).astype(x.dtype)
