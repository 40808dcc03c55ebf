"""Products for the reference of a large model, which would take minutes to dequantize whole.

The CPU's kernels do a product, and some of its rows are done again in float64. Only if those agree is it used.
"""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from ... import reference
from ...backends import get_backend
from ...backends.cpu.linear import BULK_FROM
from ...backends.cpu.panels import STRIP
from ...formats.matrix import QuantizedMatrix, joined
from ...reference import accuracy

MOST_WHOLE_WEIGHTS = 1 << 19  # A matrix of up to this many is quicker to do whole in float64.
SAMPLED_ROWS = 48  # of a larger one
RUN_LENGTH = 3  # Sampled rows come in runs of neighbours, spread from the first row to the last.
MOST_SAMPLE_ERROR = 1e-3  # This is under a tenth of what rounding activations to int8 does to a model's logits.


def rounded_to_int8(x: np.ndarray, block_size: int) -> np.ndarray:
    """Round `x: [..., columns]` to int8, with a scale for each block of columns."""
    columns = x.shape[-1]
    starts = np.arange(0, columns, block_size)
    largest = np.maximum.reduceat(np.abs(x), starts, axis=-1)
    scales = np.maximum(largest, 1e-300).repeat(block_size, axis=-1)[..., :columns] / 127
    return np.round(x / scales) * scales


def product(x: np.ndarray, matrix: QuantizedMatrix) -> np.ndarray:
    """What `reference.linear` gives, with a bounded amount of the matrix dequantized. x: `[..., columns]`."""
    rows, columns = matrix.shape
    if rows * columns <= MOST_WHOLE_WEIGHTS or rows <= SAMPLED_ROWS:
        return reference.linear(x, matrix)
    tokens = x.reshape(-1, columns)
    unbiased = replace(matrix, bias=None)
    result = _unrounded_product(tokens, unbiased)
    if not _sample_agrees(result, tokens, unbiased):
        return reference.linear(x, matrix)
    if matrix.bias is not None:
        result += matrix.bias
    return result.reshape(*x.shape[:-1], rows)


def _unrounded_product(x: np.ndarray, matrix: QuantizedMatrix) -> np.ndarray:
    """The kernels round each strip of a short input to int8. So they are given x as rounded, and then the remainder."""
    linear = get_backend("cpu").linear(matrix)
    rounded = rounded_to_int8(x, STRIP)
    terms = np.concatenate([rounded, x - rounded]).astype(np.float32)
    short_inputs = np.split(terms, range(BULK_FROM - 1, len(terms), BULK_FROM - 1))
    products = np.concatenate([reference.as_float64(linear(mx.array(each))) for each in short_inputs])
    return products[: len(x)] + products[len(x) :]


def _sample_agrees(result: np.ndarray, x: np.ndarray, matrix: QuantizedMatrix) -> bool:
    starts = np.linspace(0, matrix.shape[0] - RUN_LENGTH, SAMPLED_ROWS // RUN_LENGTH, dtype=int)
    sample = joined([matrix.rows(start, start + RUN_LENGTH) for start in starts.tolist()])
    sampled_rows = np.add.outer(starts, range(RUN_LENGTH)).ravel()
    errors = accuracy.row_errors(result[:, sampled_rows], reference.linear(x, sample))
    return bool(np.isfinite(result).all() and errors.max() <= MOST_SAMPLE_ERROR)
