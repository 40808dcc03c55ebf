"""Opening an mmproj file for a text model."""

import hashlib
from typing import Any

import numpy as np

from ..backends.base import Backend
from ..errors import InputError
from ..files.companions import Role
from ..files.model import ModelFile, ModelPath, open_model
from ..files.ollama_towers import embedded_projector
from ..runner.encoder import Sliced
from . import pictures
from .encoding import TowerRunner
from .families import FAMILIES
from .families.base import VisionFamily
from .interface import CheckedImage, Projector, Tiles
from .reader import TowerReader


def open_projector(
    path: ModelPath, text_model: ModelFile, backend: Backend[Any], image_tokens: int | None = None
) -> Projector:
    """Read an mmproj file's header, and refuse it unless it suits the model. `image_tokens` bounds an image's rows."""
    if image_tokens is not None and (type(image_tokens) is not int or image_tokens < 1):
        raise InputError(f"image_tokens must be a positive whole number, not {image_tokens!r}")
    file = open_model(path, Role.PROJECTOR)
    if file.towers:
        file = embedded_projector(file)
    kind = _kind_of(file)
    reader = TowerReader(file)
    family = FAMILIES[kind](reader, text_model, image_tokens)
    reader.refuse_unread()
    if mismatch := _mismatch(family, reader, text_model):
        raise file.error(
            f"this {kind} projector doesn't match {text_model.name}: {mismatch}; use that model's own mmproj"
        )
    if image_tokens and family.max_tokens > image_tokens:
        raise InputError(f"image_tokens is {image_tokens}, but {file.name} needs {family.max_tokens} for an image")
    return _OpenedProjector(kind, family, reader, backend)


def _kind_of(file: ModelFile) -> str:
    if file.architecture != "clip":
        raise file.error(f"this is not an mmproj file: its architecture is {file.architecture!r}, and not 'clip'")
    only_kind = file.get("clip.projector_type", str, "")
    if not file.get("clip.has_vision_encoder", bool, False):
        kind = file.get("clip.audio.projector_type", str, only_kind)
        raise file.unsupported(f"the projector {kind!r} is for audio, and only images are supported")
    kind = file.get("clip.vision.projector_type", str, only_kind)
    if kind not in FAMILIES:
        raise file.unsupported(f"the projector {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    return kind


def _mismatch(family: VisionFamily, reader: TowerReader, text_model: ModelFile) -> str | None:
    architecture = text_model.architecture
    if architecture not in family.architectures:
        return f"it is for {' or '.join(family.architectures)}, and the model is {architecture}"
    width = text_model.get(f"{architecture}.embedding_length", int)
    if reader.text_width != width:
        return f"its rows are {reader.text_width} wide, and the model's are {width}"
    deepstack_layers = text_model.get(f"{architecture}.n_deepstack_layers", int, 0)
    if len(family.tower.deepstack) != deepstack_layers:
        return f"it has {len(family.tower.deepstack)} deepstack features, and the model takes {deepstack_layers}"
    if not text_model.has_token(family.opening):  # SmolVLM's text model differs from SmolLM2 in nothing else.
        return f"the model's vocabulary has no {family.opening}"
    return None


class _OpenedProjector:
    """A `Projector` that is made of a family and a runner for its tower."""

    def __init__(self, kind: str, family: VisionFamily, reader: TowerReader, backend: Backend[Any]) -> None:
        self.name = reader.file.name
        self.kind = kind
        self.width = reader.text_width
        self.deepstack_layers = len(family.tower.deepstack)
        self.is_two_way = family.is_two_way
        self.row_token = family.row_token
        self.max_tokens = family.max_tokens
        self._family = family
        self._file = reader.file
        self._runner = TowerRunner(family.tower, reader, backend)
        # The layout and the pixels depend only on the file, the bound on tokens and the image's bytes.
        path = next(iter(reader.file.tensors.values())).file.path.resolve()
        status = path.stat()
        self._identity = hashlib.sha256(repr((path, status.st_size, status.st_mtime_ns, self.max_tokens)).encode())

    @property
    def weight_bytes(self) -> int:
        return self._runner.weight_bytes

    def working_bytes(self, image: CheckedImage) -> int:
        pixel_bytes = 3 * self._family.tower.token_side**2
        result_bytes = 4 * self.width * (1 + self.deepstack_layers)
        tile_bytes = max(map(self._runner.working_bytes, image.grids))
        return tile_bytes + image.row_count * (pixel_bytes + 2 * result_bytes)  # The tiles' results are joined.

    def check(self, data: bytes) -> CheckedImage:
        size = pictures.upright_size(data)
        digest = self._identity.copy()
        digest.update(data)
        return CheckedImage(data, digest.digest(), size.width, size.height, self._family.layout(size))

    def decode(self, image: CheckedImage) -> Tiles:
        return [np.asarray(tile) for tile in self._family.tiles(pictures.decoded(image.data))]

    def encode(self, tiles: Tiles) -> Sliced[np.ndarray]:
        yield from self._runner.load()
        results = []
        for tile in tiles:
            results.append((yield from self._runner.encode(tile)))
        rows = np.concatenate(results)
        if not np.isfinite(rows).all():
            raise self._file.error("an image's rows aren't finite, so the weights are damaged; download the file again")
        return rows
