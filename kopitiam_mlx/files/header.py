"""A bounded parser for one GGUF file's header. Arrays are skipped until someone asks for them."""

import codecs
import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelFileError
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

DEFAULT_ALIGNMENT = 32

# GGUF's types of metadata values. Each scalar type has its code for `struct`.
_STRING = 8
_ARRAY = 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UINT32 = "I"
_UINT64 = "Q"
_STRING_LENGTH = struct.Struct("<Q")
_MAGIC_AND_VERSION_BYTES = 8
_MANY_STRINGS = 100_000  # For fewer, loading a kernel to skip them would take longer than it saves.


@dataclass(frozen=True)
class Tensor:
    """One tensor's type and shape, and where its data is."""

    name: str
    type_id: int
    shape: tuple[int, ...]  # outermost first, as in NumPy
    file: DataFile
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        """Zero for a type whose size we don't know."""
        known = FORMATS_BY_ID.get(self.type_id)
        return known.row_bytes(math.prod(self.shape)) if known else 0


@dataclass(frozen=True)
class LazyArray:
    """An array in the metadata that hasn't been parsed, such as a vocabulary. `start` and `stop` are file offsets."""

    file: DataFile
    start: int
    stop: int
    count: int  # Any later items in the file are left out.

    def read(self) -> list[Any]:
        """Parse the array's items from the file."""
        data = self.file.read(self.start, self.stop - self.start).tobytes()
        return _HeaderParser(self.file, data).array_items()[: self.count]


@dataclass(frozen=True)
class Header:
    """The metadata and the tensors of one file, which may be a shard of a model."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _TensorEntry(NamedTuple):
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the data, which follows the header


def read_header(file: DataFile) -> Header:
    """Parse and check a file's header. For a file that isn't GGUF, the error says what it seems to be."""
    start = file.read(0, min(file.size, 512)).tobytes()
    if problem := _why_not_gguf(start):
        raise file.error(problem)
    with file.open() as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _HeaderParser(file, data).header()


def _why_not_gguf(start: bytes) -> str | None:
    if not start:
        return "the file is empty; download it again"
    if start.startswith(b"GGUF") or b"GGUF".startswith(start):
        version = int.from_bytes(start[4:8], "little")
        if len(start) < _MAGIC_AND_VERSION_BYTES or version in (2, 3):
            return None  # If the file is cut off, the parser will say so.
        if int.from_bytes(start[4:8], "big") in (1, 2, 3):
            return "this is a big-endian GGUF file; get the little-endian one, or convert it with gguf-convert-endian"
        return f"this is GGUF version {version}, and only versions 2 and 3 can be read"
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; run `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "this is an HTML page, not the model; download the file itself"
    if start[:4][::-1] in (b"ggml", b"ggmf", b"ggjt", b"ggla"):
        return "this is an old GGML file; get the model as GGUF"
    if start[4:9] == b"\0\0\0\0{":  # It starts with a 64-bit length and then JSON.
        return "this is a safetensors file; convert it with llama.cpp's convert_hf_to_gguf.py"
    return f"this is not a GGUF file: it starts with {start[:8]!r}"


class _HeaderParser:
    """Each method that parses something leaves `position` just after it."""

    def __init__(self, file: DataFile, data: bytes | mmap.mmap) -> None:
        self.file = file
        self.data = data
        self.position = 0
        self.string_count = 0
        self.nested_array_count = 0

    def header(self) -> Header:
        self.advance(_MAGIC_AND_VERSION_BYTES)
        tensor_count = self.limited(self.number(_UINT64), MAX_TENSORS, "the tensor count")
        key_count = self.limited(self.number(_UINT64), MAX_KEYS, "the count of metadata keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.new_name(metadata, "metadata key")
            metadata[key] = self.value(self.number(_UINT32))
        entries: dict[str, _TensorEntry] = {}
        for _ in range(tensor_count):
            name = self.new_name(entries, "tensor")
            shape = self.shape(name)
            type_id = self.number(_UINT32)
            offset = self.number(_UINT64)
            entries[name] = _TensorEntry(shape, type_id, offset)
        tensors = self.locate_tensors(entries, metadata.get("general.alignment", DEFAULT_ALIGNMENT))
        self.check_extents(tensors)
        return Header(metadata, tensors)

    def locate_tensors(self, entries: dict[str, _TensorEntry], alignment: object) -> dict[str, Tensor]:
        if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
            raise self.damaged(f"general.alignment is not a power of two up to {MAX_ALIGNMENT:,}")
        data_start = round_up(self.position, alignment)
        tensors = {}
        for name, (shape, type_id, offset) in entries.items():
            known = FORMATS_BY_ID.get(type_id)
            if known and shape[-1] % known.block_weights:
                raise self.damaged(f"{name} has rows of {shape[-1]}, which {known.name}'s blocks don't divide")
            if offset % alignment:
                raise self.damaged(f"{name} starts at offset {offset}, which is not a multiple of {alignment}")
            tensors[name] = Tensor(name, type_id, shape, self.file, data_start + offset)
        return tensors

    def check_extents(self, tensors: dict[str, Tensor]) -> None:
        """Refuse tensors that overlap, or that reach past the end of the file."""
        extents = sorted((tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors.items())
        end = 0
        previous = None
        for start, stop, name in extents:
            if start < end:
                raise self.damaged(f"{previous} and {name} overlap")
            end = stop
            previous = name
        if end > self.file.size:
            raise self.cut_off(f"its tensors need {end:,}")

    def shape(self, name: str) -> tuple[int, ...]:
        rank = self.limited(self.number(_UINT32), MAX_RANK, f"the rank of {name}")
        start = self.advance(8 * rank)
        innermost_first = struct.unpack_from(f"<{rank}Q", self.data, start)
        sizes = innermost_first[::-1] or (1,)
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
        """Move past an array, and return how many items it has."""
        self.limited(depth, MAX_NESTING, "the nesting of arrays")
        kind = self.number(_UINT32)
        count = self.number(_UINT64)
        if kind == _STRING:
            self.string_count = self.limited(self.string_count + count, MAX_STRINGS, "the count of strings")
            self.skip_strings(count)
        elif kind == _ARRAY:
            self.nested_array_count = self.limited(
                self.nested_array_count + count, MAX_NESTED_ARRAYS, "the count of arrays"
            )
            for _ in range(count):
                self.skip_array(depth + 1)
        else:
            self.advance(count * struct.calcsize(self.scalar_code(kind)))
        return count

    def skip_strings(self, count: int) -> None:
        """Most of the time of opening a file goes here, so the bounds are checked once, at the end."""
        if count >= _MANY_STRINGS:
            from .skipping import end_of_strings

            self.advance(end_of_strings(self.data, self.position, count) - self.position)
            return
        data = self.data
        position = self.position
        length_at = _STRING_LENGTH.unpack_from
        try:
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
        except (struct.error, OverflowError):
            position = len(data) + 1  # `advance` then reports that the file is cut off.
        self.advance(position - self.position)

    def array_items(self) -> list[Any]:
        kind = self.number(_UINT32)
        count = self.number(_UINT64)
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.array_items() for _ in range(count)]
        dtype = np.dtype("<" + self.scalar_code(kind))
        start = self.advance(count * dtype.itemsize)
        return np.frombuffer(self.data, dtype, count, start).tolist()

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so the bounds are checked for all of them first."""
        data = self.data
        end = self.position
        self.skip_strings(count)
        length_at = _STRING_LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "replace"))
        return strings

    def string(self, limit: int = MAX_HEADER_BYTES) -> str:
        length = self.limited(self.number(_UINT64), limit, "the length of a string")
        start = self.advance(length)
        return self.data[start : self.position].decode(errors="replace")

    def number(self, code: str) -> Any:
        start = self.advance(struct.calcsize(code))
        return struct.unpack_from("<" + code, self.data, start)[0]

    def scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a metadata value has the unknown type {kind}")
        return _SCALARS[kind]

    def advance(self, size: int) -> int:
        """Move past `size` bytes, and return where they start."""
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise self.cut_off("its header needs more")
        self.limited(self.position, MAX_HEADER_BYTES, "the header's size")
        return start

    def limited(self, value: int, limit: int, what: str) -> int:
        if value > limit:
            raise self.damaged(f"{what} is {value:,}, over the limit of {limit:,}")
        return value

    def damaged(self, problem: str) -> ModelFileError:
        return self.file.error(f"the header is damaged: {problem}")

    def cut_off(self, need: str) -> ModelFileError:
        return self.file.error(f"the file is cut off or damaged: it has {self.file.size:,} bytes and {need}")
