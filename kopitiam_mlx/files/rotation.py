"""Files whose weights have a Hadamard rotation folded in (`prism.hadamard`), which evens them out for quantizing.

Such a file holds `W D H` in place of `W`, where `D` flips some signs and `H` is the orthonormal Hadamard matrix of each
block of columns. Both are their own inverses, so the product with `W` is the stored one's with `H D x`.
"""

import itertools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from .header import MAX_TENSORS, LazyArray
from .model import ModelFile

PREFIX = "prism.hadamard."
MAX_BLOCK = 8192
_MAX_SIGNS = 1 << 20
_ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe")  # those for which it is defined
_KNOWN_VALUES: dict[str, tuple[object, ...]] = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}
# Routed experts aren't among these, because no backend can rotate between an expert's products.
_ROTATABLE = re.compile(r"(token_embd|output|blk\.\d+\.(attn_\w+|ssm_out|ffn_(gate|up|down)(_shexp)?))\.weight")
_NAME_LISTS = ("weight_names", "inverse_weight_names")  # Those of the second are looked up, and then rotated back.
_OTHER_KEYS = ("block_size", "sign_widths", "sign_values", "tied_output", "gdn_v_grouped")


@dataclass(frozen=True)
class Rotation:
    """Which of a file's matrices are rotated, and how."""

    names: frozenset[str] = frozenset()
    block: int = 1
    signs: dict[int, np.ndarray] | None = None  # by a matrix's number of columns, unless none are flipped
    # Whether the columns of a rotated `ssm_out` have their heads in groups, although the file interleaves the others.
    has_grouped_heads: bool = False


def is_rotated(file: ModelFile) -> bool:
    """Whether the file says that any of its weights are rotated."""
    return f"{PREFIX}version" in file.metadata


def read_rotation(file: ModelFile) -> Rotation:
    """The file's rotation, which names no matrix if it has none. One that we can't follow exactly is refused."""
    if not is_rotated(file):
        return Rotation()
    _refuse_unknown(file)
    block = file.get(f"{PREFIX}block_size", int)
    if not 1 < block <= MAX_BLOCK or block.bit_count() != 1:
        raise file.unsupported(f"{PREFIX}block_size is {block}, but must be a power of two from 2 to {MAX_BLOCK:,}")
    names = frozenset(name for key in _NAME_LISTS for name in _items(file, key, str, MAX_TENSORS))
    if not names:
        raise file.error(f"{PREFIX}weight_names doesn't say which weights are rotated")
    signs = _signs(file) if file.metadata[f"{PREFIX}sign_mode"] == "explicit" else None
    for name in sorted(names):
        shape = file.tensor(name).shape
        if len(shape) != 2 or not _ROTATABLE.fullmatch(name):
            raise file.unsupported(f"{name} is rotated (prism.hadamard), which isn't supported for such a tensor")
        if shape[1] % block or (signs is not None and shape[1] not in signs):
            raise file.error(f"the {shape[1]} columns of {name} don't suit the blocks or the signs of its rotation")
    return Rotation(names, block, signs, file.get(f"{PREFIX}gdn_v_grouped", bool, False))


def with_renamed_rotation(file: ModelFile, old_names: dict[str, str]) -> dict[str, Any]:
    """The file's metadata for a choice of its tensors under other names. `old_names` is by their new names."""
    rotated = read_rotation(file).names
    names = [new for new, old in old_names.items() if old in rotated]
    if not names:
        return {key: value for key, value in file.metadata.items() if not key.startswith(PREFIX)}
    return file.metadata | {f"{PREFIX}weight_names": names, f"{PREFIX}inverse_weight_names": []}


def _refuse_unknown(file: ModelFile) -> None:
    if file.architecture not in _ARCHITECTURES:
        raise file.unsupported(f"rotated weights (prism.hadamard) are supported only in {', '.join(_ARCHITECTURES)}")
    for key, known in _KNOWN_VALUES.items():
        if (value := file.get(PREFIX + key, type(known[0]))) not in known:
            raise file.unsupported(f"{PREFIX}{key} is {value!r}, but must be {' or '.join(map(repr, known))}")
    keys = {key.removeprefix(PREFIX) for key in file.metadata if key.startswith(PREFIX)}
    if unknown := keys.difference(_KNOWN_VALUES, _NAME_LISTS, _OTHER_KEYS):
        raise file.unsupported(f"the setting {PREFIX}{min(unknown)} isn't supported")


def _items(file: ModelFile, key: str, kind: type, limit: int) -> list[Any]:
    array = file.metadata.get(PREFIX + key)
    if isinstance(array, LazyArray) and array.count > limit:
        raise file.error(f"{PREFIX}{key} has {array.count:,} items, over the limit of {limit:,}")
    items = file.get(PREFIX + key, list, [])
    if items and not isinstance(items[0], kind):
        raise file.error(f"{PREFIX}{key} can't be a list of {type(items[0]).__name__}")
    return items


def _signs(file: ModelFile) -> dict[int, np.ndarray]:
    widths = _items(file, "sign_widths", int, MAX_TENSORS)
    values = np.array(_items(file, "sign_values", int, _MAX_SIGNS), np.float32)
    are_sound = min(widths, default=0) > 0 and len(set(widths)) == len(widths)
    if not are_sound or sum(widths) != len(values) or np.any(np.abs(values) != 1):
        raise file.error(f"{PREFIX}sign_values should have a 1 or a -1 for each column of each of sign_widths")
    return dict(zip(widths, np.split(values, list(itertools.accumulate(widths[:-1]))), strict=True))
