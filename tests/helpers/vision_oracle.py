"""Tiny models that see images, converted by llama.cpp, with what transformers gave for two pictures."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from .builders import ROOT

FOLDER = ROOT / "tests/data/vision"


class VisionOracle(NamedTuple):
    path: Path
    mmproj: Path
    pictures: list[bytes]  # a wide PNG and a tall one
    ids: np.ndarray  # the rendered chat of `vision_recipes.TEXTS` around the pictures, and then `REPLY`
    logits: np.ndarray  # for all the ids
    rows: np.ndarray  # the projector's, for both pictures


def vision_oracle(name):
    """The model that was made from this entry of `vision_recipes.VISION_RECIPES`."""
    arrays = dict(np.load(FOLDER / f"{name}.npz"))
    pictures = [arrays.pop(f"picture{index}").tobytes() for index in range(2)]
    return VisionOracle(FOLDER / f"{name}.gguf", FOLDER / f"mmproj-{name}.gguf", pictures, **arrays)
