"""From a drafter's file to a loaded drafter, in two steps, so that its memory is known before its weights are read."""

from collections.abc import Callable

from ...files.drafters import DrafterKind
from ...files.model import ModelFile
from ..describing.description import Description
from ..draft_layer import describe_lone_draft_layer
from ..interface import Model
from ..loading import build_model, filled_model
from .dflash import DFlash, describe_dflash
from .gemma4 import Gemma4Assistant, describe_assistant
from .traced import TracedDrafter

_DESCRIBERS: dict[DrafterKind, Callable[[ModelFile, Model], Description]] = {
    DrafterKind.DFLASH: describe_dflash,
    DrafterKind.GEMMA4_ASSISTANT: describe_assistant,
    DrafterKind.DRAFT_LAYER: describe_lone_draft_layer,
}
_OUR_MODULES: dict[str, Callable[[Description], TracedDrafter]] = {
    "dflash": DFlash,
    "gemma4-assistant": Gemma4Assistant,
}


def describe_drafter(file: ModelFile, kind: DrafterKind, target: Model) -> Description:
    """Describe a drafter, or refuse one that we can't run or that doesn't match the target."""
    if kind not in _DESCRIBERS:
        supported = ", ".join(kind.value for kind in _DESCRIBERS)
        raise file.unsupported(f"this is {kind.value}, which isn't supported; use {supported}, or a smaller model")
    return _DESCRIBERS[kind](file, target)


def load_drafter(description: Description, target: Model, memory: int | None = None) -> Model:
    """Load a drafter onto its target's backend. It is refused first if it can't run in `memory` bytes."""
    backend = target.runtime.backend.name
    wire = target.runtime.is_wired
    with description.file.held_open():
        if make := _OUR_MODULES.get(description.definition.module):
            return filled_model(make, description, backend, memory=memory, wire=wire)
        return build_model(description, backend, memory=memory, wire=wire)
