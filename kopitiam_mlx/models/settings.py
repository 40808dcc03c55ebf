"""Reading an architecture's settings and tensors, and noticing the ones that were never read."""

import math
from typing import TypeVar

import numpy as np

from ..files.model import ModelFile
from ..formats.matrix import QuantizedMatrix

T = TypeVar("T")
# Settings that change the arithmetic. One that is present but unread would give wrong logits without a sign.
_MUST_BE_READ = ("rope.", "attention.", "final_logit_softcapping", "attn_logit_softcapping", "logit_scale", "expert_")
_DESCRIPTIVE = ("rope.scaling.finetuned", "expert_feed_forward_length", "expert_shared_feed_forward_length")


class Settings:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._prefix = f"{file.architecture}."
        self._read_keys = set(_DESCRIPTIVE)
        self._read_tensors: set[str] = set()

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._read_keys.add(key)
        return self.file.get(self._prefix + key, kind, default)

    def positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.get(key, kind, default)
        if not 0 < value < math.inf:  # type: ignore[operator]
            raise self.file.error(f"{self._prefix}{key} is {value}, but must be positive")
        return value

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors

    def vector(self, name: str, size: int) -> np.ndarray:
        self._read_tensors.add(name)
        return self.file.vector(name, size)

    def matrix(self, stem: str, rows: int | None, columns: int) -> QuantizedMatrix:
        matrix = self.file.matrix(stem)
        if matrix.shape != (rows or matrix.shape[0], columns):
            raise self.file.error(
                f"{matrix.name} is {list(matrix.shape)}, but the metadata implies [{rows or 'any'}, {columns}]"
            )
        self.mark_read(matrix)
        return matrix

    def mark_read(self, matrix: QuantizedMatrix, with_extras: bool = True) -> None:
        # An input scale is for hardware that quantizes activations to FP4.
        parts = ("weight", "scale", "bias", "input_scale") if with_extras else ("weight",)
        self._read_tensors |= {matrix.name.removesuffix("weight") + part for part in parts}

    def refuse_unread(self) -> None:
        if unread := sorted(self.file.tensors.keys() - self._read_tensors):
            raise self.file.unsupported(
                f"the tensor {unread[0]} has no place in {self.file.architecture} as it runs here"
            )
        for name, value in self.file.metadata.items():
            key = name.removeprefix(self._prefix)
            if key != name and key.startswith(_MUST_BE_READ) and key not in self._read_keys and value != 0:
                raise self.file.unsupported(f"the setting {name} isn't supported")
