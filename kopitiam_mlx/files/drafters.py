"""Telling from a header whether a file is a drafter, which can't run without the model that it was trained for."""

import enum

from .model import ModelFile


class DrafterKind(enum.Enum):
    """Each value is what messages call that kind."""

    DFLASH = "a DFlash drafter"
    GEMMA4_ASSISTANT = "Gemma 4's drafter (gemma4-assistant)"
    DRAFT_LAYER = "a lone draft (MTP) layer"
    DSPARK = "a DSpark drafter (dspark)"
    LILICORR = "a LiliCorr drafter"
    EAGLE3 = "an EAGLE-3 drafter (eagle3)"


def drafter_kind(file: ModelFile) -> DrafterKind | None:
    """The kind of drafter in a file. It is None for a whole model, even one that has a draft layer too."""
    match file.architecture:
        case "dflash" if "markov_w1.weight" in file.tensors:
            return DrafterKind.DSPARK
        case "dflash" if any(name.startswith("lilicorr.") for name in file.tensors):
            return DrafterKind.LILICORR
        case "dflash":
            return DrafterKind.DFLASH
        case "gemma4-assistant":
            return DrafterKind.GEMMA4_ASSISTANT
        case "eagle3":
            return DrafterKind.EAGLE3
    has_draft_layer = any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)
    has_first_layer = any(name.startswith("blk.0.") for name in file.tensors)
    return DrafterKind.DRAFT_LAYER if has_draft_layer and not has_first_layer else None


def is_companion(file: ModelFile) -> bool:
    """Whether a file is only a drafter, a projector or a vocabulary."""
    return bool(drafter_kind(file)) or file.architecture == "clip" or not file.tensors
