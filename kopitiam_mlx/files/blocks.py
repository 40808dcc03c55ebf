"""Finding a layer's gate, up and down in a model, and refusing blocks that are something else."""

import operator
import re
from typing import Literal

from ..errors import InputError
from ..formats.activations import checked_activation
from ..formats.matrix import BlockWeights, QuantizedMatrix
from .architectures import ARCHITECTURE_ACTIVATIONS, NAMED_ACTIVATIONS, REFUSED
from .header import MAX_TENSORS, LazyArray
from .model import ModelFile, ModelPath, open_model
from .rotation import is_rotated

Expert = int | Literal["shared"] | None  # None is a layer's dense block.
# Every block has a down matrix, so those tensors' names say which blocks a file has.
_DOWN = re.compile(
    r"blk\.(?P<layer>0|[1-9][0-9]{0,5})\.ffn_down"
    r"(?:(?P<stack>_exps)|(?P<shared>_shexp)|\.(?P<expert>[0-9]{1,5}))?\.weight"
)
# A layer with one of these tensors does something more than SwiGLU.
_EXTRA_STEPS = {"ffn_sub_norm.weight": "an extra norm", "ffn.act.scales": "scales after its activation"}
MAX_EXPERTS = 16_384


def load_weights(
    path: ModelPath, layer: int = 0, *, expert: Expert = None, activation: str | None = None
) -> BlockWeights:
    """One layer's `gate`, `up` and `down` matrices, and its `activation`. Only the header is read."""
    return Blocks(open_model(path), activation).weights(layer, expert)


class Blocks:
    """The feed-forward blocks of one model. Rotated weights are refused, unless the caller `applies_rotation`."""

    def __init__(self, model: ModelFile, activation: str | None = None, *, applies_rotation: bool = False) -> None:
        self.model = model
        self._applies_rotation = applies_rotation
        self._activation = None if activation is None else checked_activation(activation)
        self._dense_layers: set[int] = set()
        self._shared_expert_layers: set[int] = set()
        self._expert_counts: dict[int, int] = {}  # by layer
        for name, tensor in model.tensors.items():
            match = _DOWN.fullmatch(name)
            if not match:
                continue
            layer = int(match["layer"])
            if match["stack"]:
                self._note_experts(layer, tensor.shape[0], name)
            elif match["expert"]:  # Older files have a tensor for each expert.
                self._note_experts(layer, int(match["expert"]) + 1, name)
            elif match["shared"]:
                self._shared_expert_layers.add(layer)
            else:
                self._dense_layers.add(layer)

    def _note_experts(self, layer: int, count: int, tensor_name: str) -> None:
        if not 0 < count <= MAX_EXPERTS:
            raise self.model.error(f"{tensor_name} has {count:,} experts, outside the limits of 1 to {MAX_EXPERTS:,}")
        self._expert_counts[layer] = max(self.expert_count(layer), count)

    @property
    def has_layers(self) -> bool:
        return bool(self._dense_layers or self._expert_counts)

    @property
    def layers(self) -> list[int]:
        """The layers that have a block. A file with none is refused."""
        if not self.has_layers:
            raise self.model.unsupported("the file has no feed-forward tensors (blk.N.ffn_down.weight)")
        return sorted(self._dense_layers | self._expert_counts.keys())

    def expert_count(self, layer: int) -> int:
        """How many routed experts this layer has."""
        return self._expert_counts.get(layer, 0)

    def experts(self, layer: int) -> list[Expert]:
        """Every value that `expert` can take in this layer."""
        experts: list[Expert] = []
        if layer in self._dense_layers:
            experts.append(None)
        if layer in self._shared_expert_layers:
            experts.append("shared")
        experts.extend(range(self.expert_count(layer)))
        return experts

    @property
    def activation(self) -> str:
        """The activation that the caller gave, or else the one that the file names or its architecture implies."""
        model = self.model
        architecture = model.architecture
        if architecture in REFUSED:
            raise model.unsupported(f"{architecture}'s block has {REFUSED[architecture]}, so it isn't SwiGLU or GeGLU")
        if is_rotated(model) and not self._applies_rotation:
            raise model.unsupported("its weights are rotated (prism.hadamard), so a block runs only in the whole model")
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
        """One block's matrices and activation. Their values stay in the file until they are loaded."""
        activation = self.activation
        layer, expert = _as_integers(layer, expert)
        self._require_block(layer, expert)
        self._refuse_extra_steps(layer)
        self._refuse_clamp(layer, expert)
        down = self._matrix(layer, "down", expert)
        if self._stem(layer, "gate", expert):
            gate = self._matrix(layer, "gate", expert)
            up = self._matrix(layer, "up", expert)
        else:
            # Gate and up are one matrix, with the gate first. Phi and GLM call it `ffn_up`.
            fused_role = "gate_up" if self._stem(layer, "gate_up", expert) else "up"
            fused = self._matrix(layer, fused_role, expert)
            if fused.shape[0] != 2 * down.shape[1]:
                raise self.model.unsupported(f"layer {layer}'s block has no gate, so it isn't SwiGLU or GeGLU")
            gate, up = fused.split(2)
        try:
            return BlockWeights(gate, up, down, activation)
        except InputError as error:
            raise self.model.error(f"in layer {layer}, {error}") from None

    def _require_block(self, layer: int, expert: Expert) -> None:
        place = f"{self.model.name}: layer {layer}"
        count = self.expert_count(layer)
        is_dense = layer in self._dense_layers
        if not is_dense and not count:
            raise InputError(f"{place} has no block; the layers are {ranges(self.layers)}")
        if expert == "shared":
            if layer not in self._shared_expert_layers:
                raise InputError(f"{place} has no shared expert")
            return
        if expert is not None and not count:
            raise InputError(f"{place} has no experts")
        exists = is_dense if expert is None else 0 <= expert < count
        if not exists:
            raise InputError(f"{place} has experts 0 to {count - 1}; choose one with expert=N (--expert)")

    def _refuse_extra_steps(self, layer: int) -> None:
        for suffix, step in _EXTRA_STEPS.items():
            if f"blk.{layer}.{suffix}" in self.model.tensors:
                raise self.model.unsupported(f"layer {layer}'s block has {step} (blk.{layer}.{suffix})")

    def _refuse_clamp(self, layer: int, expert: Expert) -> None:
        metadata = self.model.metadata
        general_key = f"{self.model.architecture}.swiglu_clamp"
        # `_shexp` covers the shared expert and the dense block. Without it, they have the routed experts' limit.
        has_own_limit = not isinstance(expert, int) and f"{general_key}_shexp" in metadata
        specific_key = f"{general_key}_shexp" if has_own_limit else f"{general_key}_exp"
        for key in (general_key, specific_key):
            if _is_clamped(metadata.get(key), layer):
                raise self.model.unsupported(f"layer {layer}'s gate is clamped ({key}), so it isn't plain SwiGLU")

    def _stem(self, layer: int, role: str, expert: Expert) -> str | None:
        """The name, without `.weight`, of the tensor that holds this matrix of a block, if there is one."""
        if expert is None:
            suffixes = [""]
        elif expert == "shared":
            suffixes = ["_shexp"]
        else:
            suffixes = ["_exps", f".{expert}"]
        for suffix in suffixes:
            stem = f"blk.{layer}.ffn_{role}{suffix}"
            if f"{stem}.weight" in self.model.tensors:
                return stem
        return None

    def _matrix(self, layer: int, role: str, expert: Expert) -> QuantizedMatrix:
        stem = self._stem(layer, role, expert)
        if stem is None:
            raise self.model.error(f"layer {layer} has no ffn_{role} tensor")
        if isinstance(expert, int) and stem.endswith("_exps"):
            return self.model.matrix(stem, expert)
        return self.model.matrix(stem)


def _as_integers(layer: int, expert: Expert) -> tuple[int, Expert]:
    """Accept anything that acts as an integer, such as NumPy's."""
    try:
        layer = operator.index(layer)
        if expert not in (None, "shared"):
            expert = operator.index(expert)
    except TypeError:
        raise InputError(f"layer and expert must be whole numbers, not {layer!r} and {expert!r}") from None
    return layer, expert


def _is_clamped(limit: object, layer: int) -> bool:
    """The limit is one number, or a list with one for each layer. Zero means no clamp."""
    if not isinstance(limit, LazyArray):
        return bool(limit)
    if not layer < limit.count <= MAX_TENSORS:
        return True  # The list doesn't fit the model, so the safe answer is to refuse.
    return bool(limit.read()[layer])


def ranges(numbers: list[int]) -> str:
    """Ascending numbers as `0-2, 5`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
