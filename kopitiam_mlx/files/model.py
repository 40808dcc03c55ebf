"""A model's metadata and tensors, across all its shards."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..errors import InputError, ModelFileError, UnsupportedError
from ..formats.form import Dense
from ..formats.matrix import QuantizedMatrix
from ..formats.types import FORMATS_BY_ID, Format
from .companions import Role
from .datafile import DataFile
from .header import Header, LazyArray, Tensor, read_header
from .naming import locate
from .ollama_layouts import in_llama_cpp_layout
from .shards import shard_names

T = TypeVar("T")
ModelPath = str | os.PathLike[str]
_NEWER_THAN_GGUF_PACKAGE = {43: "F8_E4M3"}  # types that llama.cpp has and the `gguf` package can't name


@dataclass(frozen=True)
class ModelFile:
    """An opened model. It has the headers of all its shards, and reads a tensor's data only when asked."""

    name: str  # as the user wrote it
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    towers: dict[str, Tensor] = field(default_factory=dict)  # for images or audio, which Ollama embeds in the file

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str, "")

    @property
    def path(self) -> Path:
        """Where one of its shards is on disk. A link isn't followed. It must have a tensor."""
        return next(iter(self.tensors.values())).file.path

    @property
    def parameters(self) -> int:
        """The number of weights in all its tensors."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A metadata value of the given type. Without a default, the key is required."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"the metadata has no {key}")
        if isinstance(value, LazyArray) and kind is list:
            value = value.read()
        elif type(value) is int and kind is float:
            value = float(value)
        if not isinstance(value, kind):
            found = "list" if isinstance(value, LazyArray) else type(value).__name__
            raise self.error(f"{key} should be of type {kind.__name__}, not {found}")
        return value

    def has_token(self, token: str) -> bool:
        """Whether the vocabulary has this token. Its bytes are searched, since parsing it would slow the start."""
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, LazyArray):
            return False
        entry = len(token.encode()).to_bytes(8, "little") + token.encode()
        return entry in tokens.file.read(tokens.start, tokens.stop - tokens.start).tobytes()

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """Keep each shard open while its weights are loaded."""
        with contextlib.ExitStack() as stack:
            for shard in {tensor.file for tensor in self.tensors.values()}:
                stack.enter_context(shard.held_open())
            yield

    def tensor(self, name: str) -> Tensor:
        """A tensor that the file must have."""
        if name not in self.tensors:
            raise self.error(f"there is no tensor {name}")
        return self.tensors[name]

    def matrix(self, stem: str, expert: int | None = None, scaled: bool = True) -> QuantizedMatrix:
        """The matrix `stem.weight` with its scale and bias, or one expert's part of each."""
        tensor = self.tensor(f"{stem}.weight")
        rank = 2 if expert is None else 3
        if len(tensor.shape) != rank or 0 in tensor.shape:
            kind = "matrix" if expert is None else "stack of matrices"
            raise self.error(f"{tensor.name} is {list(tensor.shape)}, which is not a {kind}")
        count = 1 if expert is None else tensor.shape[0]
        index = expert or 0
        if index >= count:
            raise self.error(f"{tensor.name} has only {count} experts")
        rows, columns = tensor.shape[-2:]
        offset = tensor.offset + index * (tensor.nbytes // count)
        matrix = QuantizedMatrix(tensor.name, self.format_of(tensor), (rows, columns), tensor.file, offset)
        if scaled and f"{stem}.scale" in self.tensors:
            (scale,) = self.vector(f"{stem}.scale", size=count, start=index, count=1)
            matrix = replace(matrix, scale=float(scale))
        if f"{stem}.bias" in self.tensors:
            bias = self.vector(f"{stem}.bias", size=count * rows, start=index * rows, count=rows)
            matrix = replace(matrix, bias=bias)
        return matrix

    def stack(self, stem: str, count: int) -> QuantizedMatrix:
        """All the matrices of `stem.weight` end to end, with their biases but without their scales."""
        first = self.matrix(stem, expert=0, scaled=False)
        if self.tensor(first.name).shape[0] != count:
            raise self.error(f"{first.name} should be a stack of {count} matrices")
        rows = count * first.shape[0]
        bias = None if first.bias is None else self.vector(f"{stem}.bias", rows)
        return replace(first, shape=(rows, first.shape[1]), bias=bias)

    def vector(self, name: str, size: int, start: int = 0, count: int | None = None) -> np.ndarray:
        """An unquantized tensor of `size` numbers as flat float32, or only the `count` of them from `start`."""
        tensor = self.tensor(name)
        stored = self.format_of(tensor)
        if not isinstance(stored.form, Dense) or math.prod(tensor.shape) != size:
            raise self.error(f"{name} is {stored.name} {list(tensor.shape)}, but should be {size} plain numbers")
        raw = tensor.file.read(tensor.offset + stored.row_bytes(start), stored.row_bytes(count or size))
        if stored.form.dtype == "bfloat16":  # NumPy has no such type. It is the upper half of a float32.
            return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return raw.view(stored.form.dtype).astype(np.float32)

    def format_of(self, tensor: Tensor) -> Format:
        """How a tensor's weights are stored. A type that we can't decode is refused."""
        if tensor.type_id not in FORMATS_BY_ID:
            raise self.unsupported(
                f"{tensor.name} has type {type_name(tensor.type_id)}, which can't be decoded; use another quantization"
            )
        return FORMATS_BY_ID[tensor.type_id]

    def error(self, problem: str) -> ModelFileError:
        """An error to raise for a file that is damaged or inconsistent."""
        return ModelFileError(f"{self.name}: {problem}")

    def unsupported(self, problem: str) -> UnsupportedError:
        """An error to raise for a sound file that needs something we don't have."""
        return UnsupportedError(f"{self.name}: {problem}")

    def problem_in(self, error: Exception) -> str:
        """An error's message without the file's name, for a report that is all about this file."""
        return str(error).removeprefix(f"{self.name}: ")


def type_name(type_id: int) -> str:
    """GGUF's name for a tensor type, even one that we can't decode."""
    import gguf

    names = _NEWER_THAN_GGUF_PACKAGE | {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    return names.get(type_id, f"id {type_id}")


def open_model(path: ModelPath, role: Role = Role.MODEL, with_projector: bool = False) -> ModelFile:
    """Read the headers of a model, given any of its files or names. The other arguments are `hub.fetch`'s."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InputError(f"a model is a path or a name, not {path!r}")
    name, file_path = locate(path, role, with_projector)
    file = DataFile(file_path)
    header = read_header(file)
    model = ModelFile(name, header.metadata, header.tensors)
    count = model.get("split.count", int, 1)
    return in_llama_cpp_layout(model if count <= 1 else _joined(model, _shard_headers(file, count)))


def _shard_paths(file: DataFile, count: int) -> list[str]:
    # A link may carry the shard's name (Hugging Face's cache), or point to a file that does.
    for path in (file.path, file.path.resolve()):
        names = shard_names(str(path))
        if len(names) == count:
            return names
    raise file.error(f"this is one of {count} shards, so its name must end like -00001-of-{count:05}.gguf")


def _shard_headers(file: DataFile, count: int) -> list[Header]:
    names = _shard_paths(file, count)
    if missing := [Path(name).name for name in names if not Path(name).exists()]:
        raise file.error(f"the shard {missing[0]} is missing from its folder ({len(missing)} of {count} are)")
    return [read_header(DataFile(name)) for name in names]


def _joined(model: ModelFile, shards: list[Header]) -> ModelFile:
    tensors: dict[str, Tensor] = {}
    for number, shard in enumerate(shards):
        if shard.metadata.get("split.no") != number or shard.metadata.get("split.count") != len(shards):
            raise model.error(f"the file named as shard {number + 1} of {len(shards)} says that it is another")
        if repeated := tensors.keys() & shard.tensors.keys():
            raise model.error(f"the tensor {min(repeated)} is in two shards")
        tensors |= shard.tensors
    joined = ModelFile(model.name, shards[0].metadata, tensors)
    if joined.get("split.tensors.count", int, len(tensors)) != len(tensors):
        raise model.error("the shards don't hold the tensors that the first one counts; are they from one model?")
    return joined
