"""Reading an architecture's settings and tensors, and noticing the ones that were never read."""

import math
from typing import TypeVar

import numpy as np

from ...files.header import MAX_TENSORS, LazyArray
from ...files.model import ModelFile
from ...formats.matrix import QuantizedMatrix

T = TypeVar("T")

# Settings that start with these change the arithmetic. Ignoring one would give wrong logits with no warning.
_MUST_BE_READ = (
    "rope.",
    "attention.",
    "expert_",
    "moe_",
    "ssm.",
    "shortconv.",
    "final_logit_softcapping",
    "attn_logit_softcapping",
    "logit_scale",
    "embedding_scale",
    "residual_scale",
)
# These repeat what the tensors' shapes say, or only describe how the model was trained.
_DESCRIPTIVE = (
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_shared_count",
    "rope.scaling.finetuned",
)
# Any setting has no effect at zero, and these have none at one either.
_NO_EFFECT_AT_ONE = ("expert_group_count", "expert_group_used_count", "expert_weights_scale")


class Settings:
    """A file's settings and tensors, with a record of which have been read. Keys omit the architecture's prefix."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._prefix = f"{file.architecture}."
        self._read_keys = set(_DESCRIPTIVE)
        self._read_tensors: set[str] = set()

    # Settings.

    def is_list(self, key: str) -> bool:
        """Whether the file has a list of values for this setting, such as one for each layer."""
        return isinstance(self.file.metadata.get(self._prefix + key), LazyArray | list)

    def get(self, key: str, kind: type[T], default: T | None = None, *, layer: int | None = None) -> T:
        """A setting, which is required unless it has a default. With `layer`, the file may have one for each layer."""
        self._read_keys.add(key)
        if layer is None or not self.is_list(key):
            return self.file.get(self._prefix + key, kind, default)
        values = self.file.metadata[self._prefix + key]
        count = values.count if isinstance(values, LazyArray) else len(values)
        value = self.file.get(self._prefix + key, list)[layer] if layer < count <= MAX_TENSORS else None
        if not isinstance(value, int):
            raise self.file.error(f"{self._prefix}{key} has no whole number for layer {layer}")
        return kind(value)  # type: ignore[call-arg]

    def positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A setting that must be positive and finite."""
        value = self.get(key, kind, default)
        if not 0 < value < math.inf:  # type: ignore[operator]
            raise self.file.error(f"{self._prefix}{key} is {value}, but must be positive")
        return value

    def optional(self, key: str, kind: type[T]) -> T | None:
        """A positive setting, or None if it is absent or zero."""
        zero = kind()
        return self.positive(key, kind) if self.get(key, kind, zero) else None

    def expect(self, key: str, value: T, *, layer: int | None = None) -> None:
        """Refuse a file that gives this setting any other value, because the model's code fixes it."""
        found = self.get(key, type(value), value, layer=layer)
        if found != value:
            raise self.file.unsupported(f"{self._prefix}{key} is {found}, but only {value} is supported here")

    def ignore(self, *keys: str) -> None:
        """Count these settings as read, because they have no effect on text."""
        self._read_keys.update(keys)

    # Tensors.

    def has_tensor(self, name: str) -> bool:
        """Whether the file has a tensor of this name. Asking doesn't count as reading it."""
        return name in self.file.tensors

    def ignore_tensors(self, *prefixes: str) -> None:
        """Count every tensor whose name starts with one of these as read."""
        self._read_tensors.update(name for name in self.file.tensors if name.startswith(prefixes))

    def vector(self, name: str, size: int) -> np.ndarray:
        """An unquantized tensor of `size` numbers, as flat float32."""
        self._read_tensors.add(name)
        return self.file.vector(name, size)

    def matrix(self, stem: str, rows: int | None, columns: int, *, scaled: bool = True) -> QuantizedMatrix:
        """The matrix `stem.weight`, with its bias and scale. It may have any number of rows if `rows` is None."""
        matrix = self.file.matrix(stem, scaled=scaled)
        self._check_shape(matrix, rows, columns)
        self.mark_read(matrix, with_scale=scaled)
        return matrix

    def stack(self, stem: str, count: int, rows: int | None, columns: int) -> QuantizedMatrix:
        """`count` matrices of one shape, as one matrix of `[count * rows, columns]`."""
        stack = self.file.stack(stem, count)
        self._check_shape(stack, rows, columns, count)
        self.mark_read(stack, with_scale=False)
        return stack

    def _check_shape(self, matrix: QuantizedMatrix, rows: int | None, columns: int, count: int = 1) -> None:
        found = [matrix.shape[0] // count, matrix.shape[1]]
        if found != [rows or found[0], columns]:
            raise self.file.error(f"{matrix.name} is {found}, but the metadata implies [{rows or 'any'}, {columns}]")

    def mark_read(self, matrix: QuantizedMatrix, *, with_scale: bool) -> None:
        """Count a matrix as read, with the small tensors that go with it."""
        # An input scale is only for hardware that quantizes activations to FP4, so it is safe to ignore.
        suffixes = ["weight", "bias", "input_scale"]
        if with_scale:
            suffixes.append("scale")
        stem = matrix.name.removesuffix("weight")
        self._read_tensors.update(stem + suffix for suffix in suffixes)

    def refuse_unread(self) -> None:
        """Refuse the file if it has a tensor, or a setting that changes the arithmetic, which nothing has read."""
        unread = self.file.tensors.keys() - self._read_tensors
        if unread:
            raise self.file.unsupported(
                f"the tensor {min(unread)} has no place in {self.file.architecture} as it runs here"
            )
        for name, value in self.file.metadata.items():
            if not name.startswith(self._prefix):
                continue
            key = name.removeprefix(self._prefix)
            has_no_effect = value == 0 or (value == 1 and key in _NO_EFFECT_AT_ONE)
            if key.startswith(_MUST_BE_READ) and key not in self._read_keys and not has_no_effect:
                raise self.file.unsupported(f"the setting {name} isn't supported")
