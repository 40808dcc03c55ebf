"""Tiny models that see images, converted by llama.cpp, with what transformers gave for two pictures."""

import io
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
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


def projector_of(name, backend_name="cpu", *, mmproj=None, model=None, image_tokens=None):
    """An oracle's projector, with any of its files replaced."""
    oracle = vision_oracle(name)
    bound = image_tokens or VISION_RECIPES[name].image_tokens
    return open_projector(mmproj or oracle.mmproj, open_model(model or oracle.path), get_backend(backend_name), bound)


def changed_mmproj(name, path, change=lambda tensors: tensors, metadata=None):
    """Write a copy of an oracle's mmproj file. `change` takes and gives its tensors by name, which are float32."""
    source = gguf.GGUFReader(vision_oracle(name).mmproj)
    settings = {key: field.contents() for key, field in source.fields.items() if key.startswith("clip.")}
    tensors = {tensor.name: tensor.data.astype(np.float32) for tensor in source.tensors}
    return write_gguf(path, "clip", change(tensors), settings | (metadata or {}))


def image_bytes(picture, kind="PNG", **options):
    """One of Pillow's images as a file's bytes."""
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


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
