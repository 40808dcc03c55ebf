"""Finding a layer's gate, up and down in a model, and refusing blocks that are something else."""

import operator
import re
from collections import defaultdict
from typing import Literal

from ..errors import InputError
from ..formats.activations import checked_activation
from ..formats.matrix import BlockWeights, QuantizedMatrix
from .architectures import ARCHITECTURE_ACTIVATIONS, NAMED_ACTIVATIONS, REFUSED
from .header import MAX_TENSORS, LazyArray
from .model import ModelFile, ModelPath, open_model

Expert = int | Literal["shared"] | None  # None is a layer's dense block.
_DOWN = re.compile(
    r"blk\.(?P<layer>0|[1-9][0-9]{0,5})\.ffn_down"
    r"(?:(?P<stack>_exps)|(?P<shared>_shexp)|\.(?P<expert>[0-9]{1,5}))?\.weight"
)
_EXTRA_STEPS = {"ffn_sub_norm.weight": "an extra norm", "ffn.act.scales": "scales after its activation"}
MAX_EXPERTS = 16_384


def load_weights(
    path: ModelPath, layer: int = 0, *, expert: Expert = None, activation: str | None = None
) -> BlockWeights:
    """One layer's `gate`, `up` and `down` matrices, and its `activation`. Only the header is read."""
    return Blocks(open_model(path), activation).weights(layer, expert)


class Blocks:
    """The feed-forward blocks of one model."""

    def __init__(self, model: ModelFile, activation: str | None = None) -> None:
        self.model = model
        self._activation = None if activation is None else checked_activation(activation)
        self._dense: set[int] = set()
        self._shared: set[int] = set()
        self._experts: dict[int, int] = defaultdict(int)
        for name, tensor in model.tensors.items():
            if match := _DOWN.fullmatch(name):
                layer = int(match["layer"])
                if match["stack"] or match["expert"]:
                    count = tensor.shape[0] if match["stack"] else int(match["expert"]) + 1
                    if not 0 < count <= MAX_EXPERTS:
                        raise model.error(f"{name} has {count:,} experts, outside the limits of 1 to {MAX_EXPERTS:,}")
                    self._experts[layer] = max(self._experts[layer], count)
                else:
                    (self._shared if match["shared"] else self._dense).add(layer)

    @property
    def has_layers(self) -> bool:
        return bool(self._dense or self._experts)

    @property
    def layers(self) -> list[int]:
        if not self.has_layers:
            raise self.model.unsupported("the file has no feed-forward tensors (blk.N.ffn_down.weight)")
        return sorted(self._dense | self._experts.keys())

    def experts(self, layer: int) -> list[Expert]:
        """Every value that `expert` can take in this layer."""
        dense: list[Expert] = [None] if layer in self._dense else []
        shared: list[Expert] = ["shared"] if layer in self._shared else []
        return [*dense, *shared, *range(self._experts.get(layer, 0))]

    @property
    def activation(self) -> str:
        model, architecture = self.model, self.model.architecture
        if architecture in REFUSED:
            raise model.unsupported(f"{architecture}'s block has {REFUSED[architecture]}, so it isn't SwiGLU or GeGLU")
        if "prism.hadamard.version" in model.metadata:
            raise model.unsupported("its weights expect rotated activations (prism.hadamard), which isn't supported")
        if self._activation:
            return self._activation
        advice = 'if you know that it is plain SwiGLU or GeGLU, pass activation="silu" or "gelu" (--activation)'
        if named := model.get(f"{architecture}.hidden_activation", str, ""):
            if named not in NAMED_ACTIVATIONS:
                raise model.unsupported(f"the file names the activation {named!r}; {advice}")
            return NAMED_ACTIVATIONS[named]
        if architecture not in ARCHITECTURE_ACTIVATIONS:
            raise model.unsupported(f"the architecture {architecture!r} is unknown; {advice}")
        return ARCHITECTURE_ACTIVATIONS[architecture]

    def weights(self, layer: int, expert: Expert = None) -> BlockWeights:
        activation = self.activation
        layer, expert = self._checked_position(layer, expert)
        self._refuse_extra_steps(layer, expert)
        down = self._matrix(layer, "down", expert)
        if self._stem(layer, "gate", expert):
            gate, up = self._matrix(layer, "gate", expert), self._matrix(layer, "up", expert)
        else:
            fused = self._matrix(layer, "gate_up" if self._stem(layer, "gate_up", expert) else "up", expert)
            if fused.shape[0] != 2 * down.shape[1]:
                raise self.model.unsupported(f"layer {layer}'s block has no gate, so it isn't SwiGLU or GeGLU")
            gate, up = fused.split(2)
        try:
            return BlockWeights(gate, up, down, activation)
        except InputError as error:
            raise self.model.error(f"in layer {layer}, {error}") from None

    def _checked_position(self, layer: int, expert: Expert) -> tuple[int, Expert]:
        try:
            layer = operator.index(layer)
            expert = expert if expert in (None, "shared") else operator.index(expert)
        except TypeError:
            raise InputError(f"layer and expert must be whole numbers, not {layer!r} and {expert!r}") from None
        name, count = self.model.name, self._experts.get(layer, 0)
        if layer not in self._dense and not count:
            raise InputError(f"{name}: layer {layer} has no block; the layers are {ranges(self.layers)}")
        if expert == "shared":
            if layer not in self._shared:
                raise InputError(f"{name}: layer {layer} has no shared expert")
            return layer, expert
        if expert is not None and not count:
            raise InputError(f"{name}: layer {layer} has no experts")
        if (layer not in self._dense) if expert is None else (not 0 <= expert < count):
            raise InputError(f"{name}: layer {layer} has experts 0 to {count - 1}; choose one with expert=N (--expert)")
        return layer, expert

    def _refuse_extra_steps(self, layer: int, expert: Expert) -> None:
        model = self.model
        for suffix, step in _EXTRA_STEPS.items():
            if f"blk.{layer}.{suffix}" in model.tensors:
                raise model.unsupported(f"layer {layer}'s block has {step} (blk.{layer}.{suffix})")
        clamp = f"{model.architecture}.swiglu_clamp"
        # Some architectures give a dense block the experts' limit when it has none of its own.
        has_own = not isinstance(expert, int) and f"{clamp}_shexp" in model.metadata
        for key in (clamp, f"{clamp}_shexp" if has_own else f"{clamp}_exp"):
            limit = model.metadata.get(key, 0)
            if isinstance(limit, LazyArray):
                limit = limit.read()[layer] if layer < limit.count <= MAX_TENSORS else True
            if limit:
                raise model.unsupported(f"layer {layer}'s gate is clamped ({key}), so it isn't plain SwiGLU")

    def _stem(self, layer: int, role: str, expert: Expert) -> str | None:
        suffixes = [""] if expert is None else ["_shexp"] if expert == "shared" else ["_exps", f".{expert}"]
        stems = (f"blk.{layer}.ffn_{role}{suffix}" for suffix in suffixes)
        return next((stem for stem in stems if f"{stem}.weight" in self.model.tensors), None)

    def _matrix(self, layer: int, role: str, expert: Expert) -> QuantizedMatrix:
        stem = self._stem(layer, role, expert)
        if stem is None:
            raise self.model.error(f"layer {layer} has no ffn_{role} tensor")
        return self.model.matrix(stem, expert if isinstance(expert, int) and stem.endswith("_exps") else None)


def ranges(numbers: list[int]) -> str:
    """Ascending numbers as `0-2, 5`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ", ".join("-".join(map(str, run)) for run in runs)
