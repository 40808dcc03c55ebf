"""Reading an mmproj file's header as modules. Each checks its tensors' shapes at once, and reads their data later."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from .. import reference
from ..backends.base import Backend, Operation
from ..files.header import Tensor
from ..files.model import ModelFile
from ..formats.matrix import QuantizedMatrix

LazyVector = Callable[[], mx.array]  # It is called as its module is traced, and becomes a constant of the graph.
_AUDIO_TENSORS = ("a.", "mm.a.")


@dataclass
class TowerProduct:
    """`x @ W.T + bias`. It can be called once it is loaded."""

    matrix: QuantizedMatrix
    bias: Callable[[], np.ndarray] | None
    is_transposed: bool  # whether the file has W.T
    linear: Operation | None = None

    def load(self, backend: Backend[Any]) -> None:
        """Read the weights into a backend's layout."""
        matrix = self.matrix
        if self.is_transposed:
            matrix = QuantizedMatrix.from_bytes(matrix.name, "F32", reference.dequantize(matrix).T)
        self.linear = backend.linear(replace(matrix, bias=self.bias() if self.bias else None))

    def held_bytes(self, backend: Backend[Any]) -> int:
        """The memory that it takes once it is loaded."""
        return 4 * math.prod(self.matrix.shape) if self.is_transposed else backend.held_bytes(self.matrix)

    def __call__(self, x: mx.array) -> mx.array:
        assert self.linear is not None
        return self.linear(x)


class TowerReader:
    """Makes a tower's modules, and keeps track of which tensors they use."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.products: list[TowerProduct] = []
        self.array_bytes = 0  # of its vectors and tables, in float32
        self._unread = {name for name in file.tensors if not name.startswith(_AUDIO_TENSORS)}
        self.patch = self.size("patch_size")
        self.width = self.size("embedding_length")
        self.text_width = self.size("projection_dim")
        self.epsilon = file.get("clip.vision.attention.layer_norm_epsilon", float)

    def size(self, key: str, default: int | None = None) -> int:
        """A setting that must be a positive whole number."""
        value = self.file.get(f"clip.vision.{key}", int, default)
        if value < 1:
            raise self.file.error(f"clip.vision.{key} is {value}, but must be positive")
        return value

    def colours(self, key: str) -> np.ndarray:
        """A setting that has a number for each of red, green and blue."""
        values = self.file.get(f"clip.vision.{key}", list)
        if len(values) != 3 or not all(isinstance(value, int | float) for value in values):
            raise self.file.error(f"clip.vision.{key} should be three numbers")
        return np.array(values, np.float32)

    def has(self, name: str) -> bool:
        """Whether the file has this tensor."""
        return name in self.file.tensors

    def vector(self, name: str, size: int) -> LazyVector:
        """A tensor of plain numbers."""
        read = self._numbers(name, size)
        return lambda: mx.array(read())

    def table(self, name: str, shape: tuple[int, ...], rows: slice) -> Callable[[], np.ndarray]:
        """Some rows of a table, counted across all but its last axis. They are read at the first call, and kept."""
        matrix = self._matrix(self._tensor(name, shape), shape[-1]).rows(rows.start, rows.stop)
        self.array_bytes += 4 * math.prod(matrix.shape)
        return functools.cache(lambda: reference.dequantize(matrix))

    def product(self, stem: str, rows: int, columns: int, is_transposed: bool = False) -> Operation:
        """The product with `stem.weight`, with its bias and its clamps if it has them."""
        tensor = self._tensor(f"{stem}.weight", (columns, rows) if is_transposed else (rows, columns))
        product = self._product(tensor, f"{stem}.bias", is_transposed)
        clamp_input = self._clamp(f"{stem}.input")
        clamp_output = self._clamp(f"{stem}.output")
        return lambda x: clamp_output(product(clamp_input(x)))

    def patch_kernel(self, suffix: str = "") -> Operation:
        """The convolution that embeds patches, as a product with each patch's `[3, patch, patch]` pixels."""
        tensor = self._tensor(f"v.patch_embd.weight{suffix}", (self.width, 3, self.patch, self.patch))
        return self._product(tensor, f"v.patch_embd.bias{suffix}", is_transposed=False)

    def two_frame_kernel(self) -> Operation:
        """The same for a convolution over two frames, both of which a still picture is. Ollama keeps it whole."""
        if self.has("v.patch_embd.weight.1"):
            first_frame = self.patch_kernel()
            second_frame = self.patch_kernel(".1")
            return lambda pixels: first_frame(pixels) + second_frame(pixels)
        tensor = self._tensor("v.patch_embd.weight", (self.width * 3, 2, self.patch, self.patch))
        by_row = replace(tensor, shape=(self.width, 3 * 2 * self.patch**2))
        product = self._product(by_row, "v.patch_embd.bias", is_transposed=False)
        return lambda pixels: product(mx.concatenate([pixels.reshape(3, -1)] * 2, axis=1).flatten())

    def layer_norm(self, stem: str, size: int, epsilon: float | None = None) -> Operation:
        """LayerNorm on the last axis, which is RMSNorm of the differences from their mean, and a bias."""
        weight = self.vector(f"{stem}.weight", size)
        bias = self.vector(f"{stem}.bias", size)

        def norm(x: mx.array) -> mx.array:
            total = mx.broadcast_to(x.sum(axis=-1, keepdims=True), x.shape)  # The next line then fuses.
            centred = x - total * (1 / size)
            return mx.fast.rms_norm(centred, weight(), epsilon or self.epsilon) + bias()

        return norm

    def rms_norm(self, stem: str, size: int) -> Operation:
        """RMSNorm on the last axis."""
        weight = self.vector(f"{stem}.weight", size)
        return lambda x: mx.fast.rms_norm(x, weight(), self.epsilon)

    def plain_rms_norm(self, x: mx.array) -> mx.array:
        """RMSNorm on the last axis, without weights."""
        return mx.fast.rms_norm(x, None, self.epsilon)

    def refuse_unread(self) -> None:
        """A tensor that no module uses means a variant of the tower, whose results would be wrong."""
        if self._unread:
            raise self.file.unsupported(f"it has the tensor {min(self._unread)}, which this kind of tower doesn't use")

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.file.tensor(name)
        if tensor.shape != shape:
            raise self.file.error(f"{name} is {list(tensor.shape)}, but the file's settings make it {list(shape)}")
        self._unread.discard(name)
        return tensor

    def _matrix(self, tensor: Tensor, columns: int) -> QuantizedMatrix:
        shape = (math.prod(tensor.shape) // columns, columns)
        return QuantizedMatrix(tensor.name, self.file.format_of(tensor), shape, tensor.file, tensor.offset)

    def _numbers(self, name: str, size: int) -> Callable[[], np.ndarray]:
        self._tensor(name, (size,))
        self.array_bytes += 4 * size
        return functools.partial(self.file.vector, name, size)

    def _product(self, tensor: Tensor, bias_name: str, is_transposed: bool) -> TowerProduct:
        matrix = self._matrix(tensor, math.prod(tensor.shape[1:]))
        rows = matrix.shape[1 if is_transposed else 0]
        bias = self._numbers(bias_name, rows) if self.has(bias_name) else None
        self.products.append(TowerProduct(matrix, bias, is_transposed))
        return self.products[-1]

    def _clamp(self, stem: str) -> Operation:
        if not self.has(f"{stem}_min"):
            return lambda x: x
        least = self.vector(f"{stem}_min", 1)
        most = self.vector(f"{stem}_max", 1)
        return lambda x: mx.clip(x, least(), most())
