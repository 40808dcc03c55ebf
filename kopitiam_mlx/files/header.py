"""A bounded parser for one GGUF file's header. Arrays are skipped until someone asks for them."""

import itertools
import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..formats.types import FORMATS_BY_ID
from ..support.arithmetic import round_up
from .datafile import DataFile

# Several times what the largest real models need, and small enough to refuse a bad file within a second.
MAX_KEYS = 16_384
MAX_TENSORS = 65_536
MAX_STRINGS = 2_500_000  # in all of a file's arrays together
MAX_NESTED_ARRAYS = 16_384
MAX_NESTING = 4
MAX_NAME_BYTES = 1_024
MAX_HEADER_BYTES = 256 << 20
MAX_RANK = 4
MAX_DIMENSION = 2**31 - 1
MAX_ALIGNMENT = 1 << 20

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Tensor:
    name: str
    type_id: int
    shape: tuple[int, ...]  # outermost first, as in NumPy
    file: DataFile
    offset: int

    @property
    def nbytes(self) -> int:
        """Zero for a type whose size we don't know."""
        known = FORMATS_BY_ID.get(self.type_id)
        return known.row_bytes(math.prod(self.shape)) if known else 0


@dataclass(frozen=True)
class LazyArray:
    file: DataFile
    start: int
    stop: int
    count: int

    def read(self) -> list[Any]:
        return _Parser(self.file, self.file.read(self.start, self.stop - self.start).tobytes()).array_items()


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_header(file: DataFile) -> Header:
    start = file.read(0, min(file.size, 512)).tobytes()
    if problem := _why_not_gguf(start):
        raise file.error(problem)
    with file.open() as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(file, data).header()


def _why_not_gguf(start: bytes) -> str | None:
    if not start:
        return "the file is empty; download it again"
    if start.startswith(b"GGUF") or b"GGUF".startswith(start):
        version = int.from_bytes(start[4:8], "little")
        if len(start) < 8 or version in (2, 3):
            return None
        if int.from_bytes(start[4:8], "big") in (1, 2, 3):
            return "this is a big-endian GGUF file; get the little-endian one, or convert it with gguf-convert-endian"
        return f"this is GGUF version {version}, and only versions 2 and 3 can be read"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; run `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "this is an HTML page, not the model; download the file itself"
    if start[:4][::-1] in (b"ggml", b"ggmf", b"ggjt", b"ggla"):
        return "this is an old GGML file; get the model as GGUF"
    if start[4:9] == b"\0\0\0\0{":
        return "this is a safetensors file; convert it with llama.cpp's convert_hf_to_gguf.py"
    return f"this is not a GGUF file: it starts with {start[:8]!r}"


class _Parser:
    def __init__(self, file: DataFile, data: bytes | mmap.mmap) -> None:
        self.file = file
        self.data = data
        self.position = 0
        self.strings = 0
        self.nested_arrays = 0

    def header(self) -> Header:
        self.advance(8)
        tensor_count = self.limited(self.number("Q"), MAX_TENSORS, "the tensor count")
        key_count = self.limited(self.number("Q"), MAX_KEYS, "the count of metadata keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.new_name(metadata, "metadata key")
            metadata[key] = self.value(self.number("I"))
        entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(tensor_count):
            name = self.new_name(entries, "tensor")
            entries[name] = (self.shape(name), self.number("I"), self.number("Q"))
        return Header(metadata, self.placed(entries, metadata.get("general.alignment", 32)))

    def placed(self, entries: dict[str, tuple[tuple[int, ...], int, int]], alignment: Any) -> dict[str, Tensor]:
        if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
            raise self.damaged(f"general.alignment is not a power of two up to {MAX_ALIGNMENT:,}")
        base = round_up(self.position, alignment)
        tensors = {}
        for name, (shape, type_id, offset) in entries.items():
            known = FORMATS_BY_ID.get(type_id)
            if known and shape[-1] % known.block_weights:
                raise self.damaged(f"{name} has rows of {shape[-1]}, which {known.name}'s blocks don't divide")
            if offset % alignment:
                raise self.damaged(f"{name} starts at offset {offset}, which is not a multiple of {alignment}")
            tensors[name] = Tensor(name, type_id, shape, self.file, base + offset)
        extents = sorted((tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors.items())
        for (_, stop, name), (start, _, following) in itertools.pairwise(extents):
            if start < stop:
                raise self.damaged(f"{name} and {following} overlap")
        if extents and extents[-1][1] > self.file.size:
            raise self.cut_off(f"its tensors need {extents[-1][1]:,}")
        return tensors

    def shape(self, name: str) -> tuple[int, ...]:
        rank = self.limited(self.number("I"), MAX_RANK, f"the rank of {name}")
        sizes = struct.unpack_from(f"<{rank}Q", self.data, self.advance(8 * rank))[::-1] or (1,)
        self.limited(max(sizes), MAX_DIMENSION, f"a dimension of {name}")
        return sizes

    def new_name(self, seen: dict[str, Any], kind: str) -> str:
        name = self.string(MAX_NAME_BYTES)
        if name in seen:
            raise self.damaged(f"the {kind} {name} appears twice")
        return name

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            start = self.position
            count = self.skip_array(depth=1)
            return LazyArray(self.file, start, self.position, count)
        return self.number(self.scalar_code(kind))

    def skip_array(self, depth: int) -> int:
        self.limited(depth, MAX_NESTING, "the nesting of arrays")
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            self.strings = self.limited(self.strings + count, MAX_STRINGS, "the count of strings")
            self.skip_strings(count)
        elif kind == _ARRAY:
            self.nested_arrays = self.limited(self.nested_arrays + count, MAX_NESTED_ARRAYS, "the count of arrays")
            for _ in range(count):
                self.skip_array(depth + 1)
        else:
            self.advance(count * struct.calcsize(self.scalar_code(kind)))
        return count

    def skip_strings(self, count: int) -> None:
        """Most of the time of opening a file goes here, so the bounds are checked once, at the end."""
        data, position, length_at = self.data, self.position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
        except (struct.error, OverflowError):
            position = len(data) + 1
        self.advance(position - self.position)

    def array_items(self) -> list[Any]:
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind == _ARRAY:
            return [self.array_items() for _ in range(count)]
        dtype = np.dtype("<" + self.scalar_code(kind))
        return np.frombuffer(self.data, dtype, count, self.advance(count * dtype.itemsize)).tolist()

    def string(self, limit: int = MAX_HEADER_BYTES) -> str:
        start = self.advance(self.limited(self.number("Q"), limit, "the length of a string"))
        return self.data[start : self.position].decode(errors="replace")

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.advance(struct.calcsize(code)))[0]

    def scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a metadata value has the unknown type {kind}")
        return _SCALARS[kind]

    def advance(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise self.cut_off("its header needs more")
        self.limited(self.position, MAX_HEADER_BYTES, "the header's size")
        return start

    def limited(self, value: int, limit: int, what: str) -> int:
        if value > limit:
            raise self.damaged(f"{what} is {value:,}, over the limit of {limit:,}")
        return value

    def damaged(self, problem: str) -> Exception:
        return self.file.error(f"the header is damaged: {problem}")

    def cut_off(self, need: str) -> Exception:
        return self.file.error(f"the file is cut off or damaged: it has {self.file.size:,} bytes and {need}")
