"""Tiny models that see images, converted by llama.cpp, with what transformers gave for two pictures."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.vision.projector import open_projector

from .builders import ROOT
from .vision_recipes import VISION_RECIPES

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


def projector_of(name, backend_name="cpu", *, mmproj=None, image_tokens=None):
    """An oracle's projector, or another file opened in its place."""
    oracle = vision_oracle(name)
    bound = image_tokens or VISION_RECIPES[name].image_tokens
    return open_projector(mmproj or oracle.mmproj, open_model(oracle.path), get_backend(backend_name), bound)


def finished(work):
    """Run sliced work to its end, and return its result."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value


def encoded(projector, data):
    """The rows of the image that has these bytes."""
    return finished(projector.encode(projector.decode(projector.check(data))))
