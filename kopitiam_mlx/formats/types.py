"""One entry for each GGUF type: how its blocks of bytes become the common form, without loss.

Each docstring is the block's layout, as `field:bytes`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .bits import fields, half, lookup, span, word_fields
from .form import E2M1_DOUBLED, Coded, Dense, Form, Parts
from .grids import grid, iq1_grid, parity_signs, signed

Unpacker = Callable[[np.ndarray], Parts]


@dataclass(frozen=True)
class Format:
    name: str
    type_id: int
    block_weights: int
    block_bytes: int
    form: Form
    unpack_blocks: Unpacker

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_weights * self.block_bytes

    def unpack(self, raw: np.ndarray) -> Parts:
        """raw: uint8 `[rows, row_bytes]`."""
        parts = self.unpack_blocks(raw.reshape(-1, self.block_bytes))
        return Parts._make(None if part is None else part.reshape(len(raw), -1) for part in parts)

    @property
    def memory_ratio(self) -> float:
        """Bytes in memory for each byte in the file."""
        return self.form.bits_per_weight * self.block_weights / 8 / self.block_bytes


FORMATS: dict[str, Format] = {}


def _format(type_id: int, block_weights: int, block_bytes: int, form: Form) -> Callable[[Unpacker], Unpacker]:
    def register(unpack: Unpacker) -> Unpacker:
        name = unpack.__name__.upper()
        FORMATS[name] = Format(name, type_id, block_weights, block_bytes, form, unpack)
        return unpack

    return register


@_format(0, 1, 4, Dense("float32"))
def f32(blocks: np.ndarray) -> Parts:
    return Parts(blocks.view(np.uint32))


@_format(1, 1, 2, Dense("float16"))
def f16(blocks: np.ndarray) -> Parts:
    return Parts(blocks.view(np.uint16))


@_format(30, 1, 2, Dense("bfloat16"))
def bf16(blocks: np.ndarray) -> Parts:
    return Parts(blocks.view(np.uint16))


def _nibbles(blocks: np.ndarray, start: int, size: int = 16, run: int = 16) -> np.ndarray:
    return fields(span(blocks, start, size), 4, run)


def _five_bits(blocks: np.ndarray, start: int) -> np.ndarray:
    return _nibbles(blocks, start + 4) | fields(span(blocks, start, 4), 1, shift=4)


@_format(2, 32, 18, Coded(4, zero=8))
def q4_0(blocks: np.ndarray) -> Parts:
    """scale:2 codes:16"""
    return Parts(_nibbles(blocks, 2), half(blocks, 0))


@_format(3, 32, 20, Coded(4, has_min=True))
def q4_1(blocks: np.ndarray) -> Parts:
    """scale:2 offset:2 codes:16"""
    return Parts(_nibbles(blocks, 4), half(blocks, 0), -half(blocks, 2))


@_format(6, 32, 22, Coded(5, zero=16))
def q5_0(blocks: np.ndarray) -> Parts:
    """scale:2 high:4 low:16"""
    return Parts(_five_bits(blocks, 2), half(blocks, 0))


@_format(7, 32, 24, Coded(5, has_min=True))
def q5_1(blocks: np.ndarray) -> Parts:
    """scale:2 offset:2 high:4 low:16"""
    return Parts(_five_bits(blocks, 4), half(blocks, 0), -half(blocks, 2))


@_format(8, 32, 34, Coded(8, zero=128))
def q8_0(blocks: np.ndarray) -> Parts:
    """scale:2 values:32"""
    return Parts(span(blocks, 2, 32) ^ 0x80, half(blocks, 0))


@_format(10, 256, 84, Coded(2, block=256, group=16, grouped=True, has_min=True))
def q2_k(blocks: np.ndarray) -> Parts:
    """groups:16 (minimum over scale) codes:64 scale:2 min:2"""
    groups = span(blocks, 0, 16)
    return Parts(fields(span(blocks, 16, 64), 2, 32), half(blocks, 80), half(blocks, 82), groups & 15, groups // 16)


@_format(11, 256, 110, Coded(3, block=256, group=16, grouped=True, zero=4))
def q3_k(blocks: np.ndarray) -> Parts:
    """high:32 low:64 groups_low:8 groups_high:4 scale:2"""
    codes = fields(span(blocks, 32, 64), 2, 32) | fields(span(blocks, 0, 32), 1, 32, shift=2)
    groups = _nibbles(blocks, 96, 8, 8) | fields(span(blocks, 104, 4), 2, 4, shift=4)
    return Parts(codes, half(blocks, 108), group_scales=groups - 32)


def _with_k_scales(blocks: np.ndarray, codes: np.ndarray) -> Parts:
    """The 12 group bytes are three words. Groups 0-3 have six bits in each byte of the first two (scales, then
    minimums). Groups 4-7 have four bits in the third, and the other two above those six."""
    scales, mins, shared = span(blocks, 4, 12, np.uint32).T

    def six_bits(word: np.ndarray, low: np.ndarray) -> np.ndarray:
        return np.stack([word & 0x3F3F3F3F, low & 0x0F0F0F0F | word >> 2 & 0x30303030], axis=1).view(np.uint8)

    return Parts(codes, half(blocks, 0), half(blocks, 2), six_bits(scales, shared), six_bits(mins, shared >> 4))


@_format(12, 256, 144, Coded(4, block=256, grouped=True, has_min=True))
def q4_k(blocks: np.ndarray) -> Parts:
    """scale:2 min:2 groups:12 codes:128"""
    return _with_k_scales(blocks, _nibbles(blocks, 16, 128, 32))


@_format(13, 256, 176, Coded(5, block=256, grouped=True, has_min=True))
def q5_k(blocks: np.ndarray) -> Parts:
    """scale:2 min:2 groups:12 high:32 low:128"""
    return _with_k_scales(blocks, _nibbles(blocks, 48, 128, 32) | fields(span(blocks, 16, 32), 1, 32, shift=4))


@_format(14, 256, 210, Coded(6, block=256, group=16, grouped=True, zero=32))
def q6_k(blocks: np.ndarray) -> Parts:
    """low:128 high:64 groups:16 scale:2"""
    codes = _nibbles(blocks, 0, 128, 64) | fields(span(blocks, 128, 64), 2, 32, shift=4)
    return Parts(codes, half(blocks, 208), group_scales=span(blocks, 192, 16))


_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@_format(20, 32, 18, Coded(4, codebook=_IQ4_VALUES))
def iq4_nl(blocks: np.ndarray) -> Parts:
    """scale:2 codes:16"""
    return q4_0(blocks)


@_format(23, 256, 136, Coded(4, block=256, grouped=True, codebook=_IQ4_VALUES))
def iq4_xs(blocks: np.ndarray) -> Parts:
    """scale:2 groups_high:2 groups_low:4 codes:128"""
    groups = fields(span(blocks, 4, 4), 4) | fields(span(blocks, 2, 2), 2, shift=4)
    return Parts(_nibbles(blocks, 8, 128), half(blocks, 0), group_scales=groups - 32)


def _lattice(blocks: np.ndarray, points: np.ndarray, signs: np.ndarray, steps: np.ndarray) -> Parts:
    """IQ2 and IQ3 start with their scale, and a group's scale is an odd number."""
    points |= signs
    return Parts(points, half(blocks, 0), group_scales=2 * steps.astype(np.uint8) + 1)


def _indices(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint16) * 256 | low


@_format(21, 256, 110, Coded(4, block=256, grouped=True, codebook=signed((1, 3, 5, 7, 9, 11, 13, 15), 4)))
def iq3_s(blocks: np.ndarray) -> Parts:
    """scale:2 index_low:64 index_high:8 signs:32 groups:4"""
    points = lookup(grid("IQ3_S"), _indices(span(blocks, 2, 64), fields(span(blocks, 66, 8), 1)))
    return _lattice(blocks, points, fields(span(blocks, 74, 32), 1, shift=3), fields(span(blocks, 106, 4), 4))


_IQ3_XXS_VALUES = signed((4, 12, 20, 28, 36, 44, 52, 62), 4)


@_format(18, 256, 98, Coded(4, block=256, grouped=True, codebook=_IQ3_XXS_VALUES, factor=1 / 4))
def iq3_xxs(blocks: np.ndarray) -> Parts:
    """scale:2 indices:64 words:32 (a group's scale over four 7-bit sign fields)"""
    words = span(blocks, 66, 32, np.uint32)
    signs = lookup(parity_signs(3), word_fields(words, 7))
    return _lattice(blocks, lookup(grid("IQ3_XXS"), span(blocks, 2, 64)), signs, words >> 28)


def _iq2_form(group: int) -> Coded:
    return Coded(3, block=256, group=group, grouped=True, codebook=signed((8, 25, 43), 3), factor=1 / 8)


@_format(22, 256, 82, _iq2_form(16))
def iq2_s(blocks: np.ndarray) -> Parts:
    """scale:2 index_low:32 signs:32 index_high:8 groups:8"""
    points = lookup(grid("IQ2_S"), _indices(span(blocks, 2, 32), fields(span(blocks, 66, 8), 2)))
    return _lattice(blocks, points, fields(span(blocks, 34, 32), 1, shift=2), fields(span(blocks, 74, 8), 4))


@_format(17, 256, 74, _iq2_form(16))
def iq2_xs(blocks: np.ndarray) -> Parts:
    """scale:2 words:64 (seven sign bits over a 9-bit index) groups:8"""
    words = span(blocks, 2, 64, np.uint16)
    signs = lookup(parity_signs(2), words >> 9)
    return _lattice(blocks, lookup(grid("IQ2_XS"), words & 511), signs, fields(span(blocks, 66, 8), 4))


@_format(16, 256, 66, _iq2_form(32))
def iq2_xxs(blocks: np.ndarray) -> Parts:
    """scale:2, then for each group indices:4 word:4 (its scale over four 7-bit sign fields)"""
    groups = span(blocks, 2, 64, np.uint64)
    indices, words = groups.astype(np.uint32).view(np.uint8), groups >> 32
    signs = lookup(parity_signs(2), word_fields(words, 7))
    return _lattice(blocks, lookup(grid("IQ2_XXS"), indices), signs, words >> 28)


@_format(19, 256, 50, Coded(2, block=256, grouped=True, codebook=(-7, 1, 9, 0), factor=1 / 8))
def iq1_s(blocks: np.ndarray) -> Parts:
    """scale:2 index_low:32 words:16 (the offset's sign, a 3-bit scale, four 3-bit index fields)

    `s * (g - 1/8)` is `-s * (-g + 1/8)`: with the offset's sign moved into the group's scale, two bits are enough.
    """
    words = span(blocks, 34, 16, np.uint16)
    negative = words >> 15
    high = word_fields(words, 3) | (negative * np.uint32(0x08080808)).view(np.uint8)
    codes = lookup(iq1_grid(mirrored=True), _indices(span(blocks, 2, 32), high))
    return Parts(codes, half(blocks, 0), group_scales=((words >> 11 & 14 | 1) * (1 - 2 * negative)).astype(np.uint8))


@_format(29, 256, 56, Coded(3, block=256, group=16, grouped=True, codebook=(-7, 1, 9, 0, -9, -1, 7, 0), factor=1 / 8))
def iq1_m(blocks: np.ndarray) -> Parts:
    """index_low:32 nibbles:16 (the offset's sign over three index bits) words:8 (a nibble of the scale over four
    3-bit group scales)"""
    words = span(blocks, 48, 8, np.uint16)
    first, second, third, fourth = (words >> 12).T
    scale = (first | second << 4 | third << 8 | fourth << 12).view(np.float16)
    codes = lookup(iq1_grid(mirrored=False), _indices(span(blocks, 0, 32), fields(span(blocks, 32, 16), 4)))
    return Parts(codes, scale, group_scales=2 * word_fields(words, 3) + 1)


@_format(34, 256, 54, Coded(2, block=256, zero=1))
def tq1_0(blocks: np.ndarray) -> Parts:
    """trits:32 trits:16 (five to a byte, as a base-3 fraction) trits:4 (four to a byte) scale:2"""
    codes = np.empty((len(blocks), 256), np.uint8)
    filled = 0
    for start, run, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        fraction = span(blocks, start, run)
        for _ in range(digits):
            trits = (fraction > 85).view(np.uint8) + (fraction > 170).view(np.uint8)
            codes[:, filled : filled + run].view(f"V{run}")[:] = trits.view(f"V{run}")
            fraction *= 3
            filled += run
    return Parts(codes, half(blocks, 52))


@_format(35, 256, 66, Coded(2, block=256, zero=1))
def tq2_0(blocks: np.ndarray) -> Parts:
    """codes:64 scale:2"""
    return Parts(fields(span(blocks, 0, 64), 2, 32), half(blocks, 64))


@_format(39, 32, 17, Coded(4, codebook=E2M1_DOUBLED, encoding="e8m0"))
def mxfp4(blocks: np.ndarray) -> Parts:
    """exponent:1 codes:16"""
    return Parts(_nibbles(blocks, 1), span(blocks, 0, 1))


@_format(40, 64, 36, Coded(4, block=16, group=16, codebook=E2M1_DOUBLED, encoding="ue4m3"))
def nvfp4(blocks: np.ndarray) -> Parts:
    """scales:4 (0x7F means zero) codes:32"""
    scales = span(blocks, 0, 4)
    return Parts(_nibbles(blocks, 4, 32, 8), (scales & 0x7F) * (scales != 0x7F))


FORMATS_BY_ID = {entry.type_id: entry for entry in FORMATS.values()}
