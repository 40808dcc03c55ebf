"""GGUF files of random weights."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...formats.matrix import QuantizedMatrix
from ...formats.synthetic import random_matrix
from ...formats.types import FORMATS

# The usual type, and the wider one that llama.cpp's quantizer gives to the matrices that matter most.
MIXES = {"Q4_K_M": ("Q4_K", "Q6_K"), "Q5_K_M": ("Q5_K", "Q6_K")}
# What it falls back to when a row isn't a whole number of 256-weight blocks.
_FOR_NARROW_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class RandomTensor(NamedTuple):
    type_name: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return FORMATS[self.type_name].row_bytes(int(np.prod(self.shape)))


Tensor = RandomTensor | QuantizedMatrix | np.ndarray


def stored_type(quant: str, columns: int, important: bool = False) -> str:
    """The type that a matrix with rows this long has in a file of this quantization."""
    if quant not in FORMATS and quant not in MIXES:
        raise InputError(f"{quant!r} is not a weight type; choose from {', '.join([*MIXES, *FORMATS])}")
    name = MIXES[quant][important] if quant in MIXES else quant
    if columns % FORMATS[name].block_weights == 0:
        return name
    if columns % 32:
        raise InputError(f"rows of {columns} can't be {quant}: quantized rows are multiples of 32")
    return _FOR_NARROW_ROWS.get(name, "IQ4_NL")


def block_tensors(hidden: int, ffn: int, quant: str, layer: int = 0, important: bool = True) -> dict[str, RandomTensor]:
    widening = RandomTensor(stored_type(quant, hidden), (ffn, hidden))
    down = RandomTensor(stored_type(quant, ffn, important), (hidden, ffn))
    return {
        f"blk.{layer}.ffn_{role}.weight": tensor
        for role, tensor in (("gate", widening), ("up", widening), ("down", down))
    }


def vocabulary(size: int) -> dict[str, Any]:
    """Byte-level BPE: every byte, then ever longer runs of letters, then one token that ends a text."""
    import gguf

    def merges() -> Iterator[tuple[str, str]]:
        for length in itertools.count(2):
            yield from (
                ("".join(word[:-1]), word[-1])
                for word in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=length)
            )

    pairs = list(itertools.islice(merges(), size - 257))
    values = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*gguf.vocab.bytes_to_unicode().values(), *map("".join, pairs), "<|endoftext|>"],
        "token_type": [gguf.TokenType.NORMAL.value] * (size - 1) + [gguf.TokenType.CONTROL.value],
        "merges": [*map(" ".join, pairs)],
        "bos_token_id": size - 1,
        "eos_token_id": size - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def write_gguf(
    path: Path,
    architecture: str,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, Any] | None = None,
    configure: Callable[[Any], None] = lambda writer: None,
) -> Path:
    """Random tensors are drawn one at a time, as they are written."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    configure(writer)
    for key, value in (metadata or {}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        stored: Any = None if isinstance(tensor, np.ndarray) else FORMATS[tensor.type_name].type_id
        writer.add_tensor_info(
            name, tensor.shape, getattr(tensor, "dtype", np.dtype(np.float32)), tensor.nbytes, stored
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        if isinstance(tensor, RandomTensor):
            rows = int(np.prod(tensor.shape[:-1]))
            tensor = random_matrix(tensor.type_name, (rows, tensor.shape[-1]), zlib.crc32(name.encode()))
        writer.write_tensor_data(tensor if isinstance(tensor, np.ndarray) else tensor.raw())
    writer.close()
    return path
