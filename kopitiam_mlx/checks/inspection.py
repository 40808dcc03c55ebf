"""What a model's header says of its feed-forward blocks, as plain data."""

from collections import defaultdict
from typing import Any

from ..errors import KopitiamError
from ..files.blocks import Blocks
from ..files.model import ModelFile, type_name
from ..formats.types import FORMATS_BY_ID


def inspect_model(model: ModelFile, activation: str | None = None) -> dict[str, Any]:
    """Layers that are alike are folded into one group."""
    problems: dict[str, None] = {}

    def note(error: KopitiamError) -> None:
        problems[str(error).removeprefix(f"{model.name}: ")] = None

    try:
        activation = Blocks(model, activation).activation
    except KopitiamError as error:
        note(error)
    # Shapes and types are worth showing even when the activation is in doubt.
    blocks, groups = Blocks(model, activation or "silu"), defaultdict(list)
    for layer in blocks.layers if blocks.has_layers else []:
        experts = blocks.experts(layer)
        for expert in (expert for expert in experts[:3] if expert in (None, "shared", 0)):
            try:
                weights = blocks.weights(layer, expert)
            except KopitiamError as error:
                note(error)
                continue
            count = len(experts) - experts.index(0) if expert == 0 else 0
            sizes = weights.nbytes * max(count, 1), weights.loaded_bytes * max(count, 1)
            groups[weights.hidden, weights.ffn, count, tuple(weights.type_names), sizes].append(layer)
    if not blocks.has_layers:
        problems["the file has no feed-forward tensors"] = None
    undecodable = sorted({tensor.type_id for tensor in model.tensors.values()} - FORMATS_BY_ID.keys())
    if undecodable:
        problems[
            f"the file has tensors of types that can't be decoded: {', '.join(map(type_name, undecodable[:20]))}"
        ] = None
    found = [
        {
            "layers": layers,
            "hidden": hidden,
            "ffn": ffn,
            "experts": experts,
            "types": dict(zip(("gate", "up", "down"), types, strict=True)),
            "file_bytes": file_bytes * len(layers),
            "memory_bytes": memory_bytes * len(layers),
        }
        for (hidden, ffn, experts, types, (file_bytes, memory_bytes)), layers in groups.items()
    ]
    totals = {key: sum(group[key] for group in found) for key in ("file_bytes", "memory_bytes")}  # type: ignore[misc]
    summary = {"model": model.name, "architecture": model.architecture, "activation": activation}
    return summary | {"groups": found, **totals, "unsupported": list(problems)}
