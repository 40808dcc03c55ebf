"""Random weights of any type. Any bytes are a valid block once its scales are sane, so no quantizer is needed."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..jit.vectors import Address, Value
from .form import Coded, Dense, Parts, scale_table
from .loading import load_into
from .matrix import QuantizedMatrix
from .types import FORMATS, Format

_POOL_BLOCKS = 1 << 12


def random_matrix(type_name: str, shape: tuple[int, int], seed: int = 0) -> QuantizedMatrix:
    """Weights with a mean near zero and a spread near `columns ** -0.5`, so that products stay near 1."""
    stored, (rows, columns) = FORMATS[type_name], shape
    rng = np.random.default_rng(seed)
    pool = _block_pool(type_name, round(np.log2(columns) / 2))
    blocks = pool.take(rng.integers(len(pool), size=(rows, columns // stored.block_weights), dtype=np.uint16))
    return QuantizedMatrix.from_bytes(f"random {type_name}", type_name, blocks)


@functools.cache
def _block_pool(type_name: str, halvings: int) -> np.ndarray:
    """Random blocks whose weights have a spread near `2 ** -halvings`, as opaque items."""
    stored, rng = FORMATS[type_name], np.random.default_rng(0)
    if isinstance(stored.form, Dense):
        values = (rng.standard_normal(_POOL_BLOCKS) * 2.0**-halvings).astype(np.float32)
        values = np.concatenate([values, -values])
        if stored.form.dtype == "bfloat16":
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(stored.form.dtype)
    blocks = rng.integers(256, size=(_POOL_BLOCKS, stored.block_bytes), dtype=np.uint8)
    _set_scales(stored, blocks, 2.0**-halvings * rng.uniform(0.5, 1.5, (_POOL_BLOCKS, 1)), rng)
    return blocks.view(f"V{stored.block_bytes}").ravel()


@dataclass(frozen=True)
class _Field:
    """A layout that keeps one field of the common form, for a matrix with one block in each row."""

    name: str

    def store(self, parts: Parts, row: Value, column: Value, columns: Value, targets: Sequence[Address]) -> None:
        values = getattr(parts, self.name)
        (targets[0] + row * values.lanes).store(values)

    def read(self, stored: Format, blocks: np.ndarray) -> np.ndarray:
        assert isinstance(stored.form, Coded)
        if self.name not in stored.form.side_fields:
            return np.ones((len(blocks), 1))
        dtype, shared_by = stored.form.side_fields[self.name]
        values = np.empty((len(blocks), stored.block_weights // shared_by), dtype)
        load_into(QuantizedMatrix.from_bytes(self.name, stored.name, blocks), self, values)
        return values

    def write(self, stored: Format, blocks: np.ndarray, wanted: np.ndarray) -> None:
        """Flipping one bit of a block at a time shows where the type keeps this field."""
        flips = np.packbits(np.eye(8 * stored.block_bytes + 1, 8 * stored.block_bytes, dtype=np.uint8), axis=1)
        probed = np.unpackbits(self.read(stored, flips).view(np.uint8), axis=1)
        origin = probed[-1]  # what a block of zeros gives
        block_bit, field_bit = np.nonzero(probed != origin)
        bits = np.unpackbits(blocks, axis=1)
        bits[:, block_bit] = (np.unpackbits(wanted.view(np.uint8), axis=1) ^ origin)[:, field_bit]
        blocks[:] = np.packbits(bits, axis=1)


def _set_scales(stored: Format, blocks: np.ndarray, spread: np.ndarray, rng: np.random.Generator) -> None:
    form = stored.form
    assert isinstance(form, Coded)
    if form.lattice:
        group_scales, group_mins = np.arange(1, 2 << form.lattice.scale_bits, 2), np.ones(1)
    else:
        group_scales, group_mins = (_Field(name).read(stored, blocks) for name in ("group_scales", "group_mins"))
    values = np.array([value for value in form.values if value or not form.lattice])
    unit = form.factor * (values.std() if form.has_min else np.sqrt(np.mean(values**2)))
    scales = spread / (unit * np.sqrt(np.mean(np.square(group_scales, dtype=float))))
    if form.encoding != "f16":
        wanted = scales * rng.uniform(0.7, 1.4, (len(blocks), stored.block_weights // form.block))
        nearest = np.abs(scale_table(form.encoding)[1:127] - wanted[..., None]).argmin(axis=-1) + 1
        _Field("scales").write(stored, blocks, nearest.astype(np.uint8))
        return
    scales *= rng.choice([-1, 1], scales.shape)
    _Field("scales").write(stored, blocks, scales.astype(np.float16))
    if form.has_min:
        mins = scales * values.mean() * np.mean(group_scales) / np.mean(group_mins)
        _Field("mins").write(stored, blocks, mins.astype(np.float16))
