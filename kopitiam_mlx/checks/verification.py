"""Every block of a model on one backend against the reference, and every other tensor for damage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from .. import reference
from ..backends.base import Backend
from ..errors import KopitiamError
from ..files.blocks import Blocks, Expert
from ..files.model import type_name
from ..formats.matrix import BlockWeights, QuantizedMatrix
from ..formats.types import FORMATS_BY_ID
from ..mlp import GatedMLP
from ..reference import accuracy
from ..support.progress import Reporter

LENGTHS = (1, 8, 33)  # One for each of the Metal backend's paths.


@dataclass
class BlockCheck:
    layer: int
    expert: Expert
    types: list[str] = field(default_factory=list)
    error: float | None = None  # of the worst row; None if it isn't finite or wasn't measured
    limit: float | None = None
    problems: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)  # whose weights it has read


def verify_blocks(blocks: Blocks, backend: Backend, dtype: mx.Dtype, report: Reporter) -> list[BlockCheck]:
    checks = [BlockCheck(layer, expert) for layer in blocks.layers for expert in blocks.experts(layer)]
    for index, check in enumerate(checks):
        report(f"layer {check.layer}", index / len(checks))
        try:
            _verify(check, blocks.weights(check.layer, check.expert), backend, dtype)
        except KopitiamError as error:
            check.problems.append(str(error).removeprefix(f"{blocks.model.name}: "))
    return checks


def other_tensors(blocks: Blocks, checks: Sequence[BlockCheck], report: Reporter) -> tuple[list[str], list[str]]:
    """What is wrong with the tensors that no block has covered, and those that can't be read."""
    model, covered = blocks.model, {name for check in checks for name in check.tensors}
    others = [tensor for name, tensor in model.tensors.items() if name not in covered and all(tensor.shape)]
    problems, unread = [], []
    for index, tensor in enumerate(others):
        report(tensor.name, index / len(others))
        if tensor.type_id not in FORMATS_BY_ID:
            unread.append(f"{tensor.name} wasn't read, because its type is {type_name(tensor.type_id)}.")
            continue
        shape = math.prod(tensor.shape[:-1]), tensor.shape[-1]
        problems += _non_finite(
            QuantizedMatrix(tensor.name, model.format_of(tensor), shape, tensor.file, tensor.offset)
        )
    return problems, unread


def worst_error(block: GatedMLP, dtype: mx.Dtype, lengths: Sequence[int], seed: int = 0) -> float:
    """Of any row at any of the lengths, on random input. Infinite if the result or the reference isn't finite."""
    weights = block.weights
    x = mx.array(np.random.default_rng(seed).standard_normal((max(lengths), weights.hidden), np.float32), dtype)
    expected = reference.swiglu_mlp(x, *weights.matrices, activation=weights.activation)
    return float(max(accuracy.row_errors(block(x[:length]), expected[:length]).max() for length in lengths))


def _verify(check: BlockCheck, weights: BlockWeights, backend: Backend, dtype: mx.Dtype) -> None:
    check.types, check.limit = weights.type_names, accuracy.error_limit(weights, dtype, backend.name)
    check.tensors = list(dict.fromkeys(matrix.name for matrix in weights.matrices))
    error = worst_error(GatedMLP(weights, backend), dtype, LENGTHS, seed=check.layer)
    if not math.isfinite(error):
        check.problems += [problem for matrix in weights.matrices for problem in _non_finite(matrix)]
    check.error = error if math.isfinite(error) else None
    if error > check.limit and not check.problems:
        check.problems.append(f"the error is {error:.1e}, over the limit of {check.limit:.0e}")


def _non_finite(matrix: QuantizedMatrix) -> list[str]:
    """Codes are always finite, so a quantized weight that isn't has a damaged scale."""
    slabs = (matrix.rows(start, start + 256) for start in range(0, matrix.shape[0], 256))
    rows = np.flatnonzero(np.concatenate([~np.isfinite(reference.dequantize(slab)).all(axis=1) for slab in slabs]))
    what = "scales" if matrix.format.block_weights > 1 else "weights"
    found = [f"{matrix.name} has non-finite {what} in {len(rows)} of its rows, from row {rows[0]}"] if rows.size else []
    for name, values in (("scale", matrix.scale), ("bias", matrix.bias)):
        if values is not None and not np.isfinite(values).all():
            found.append(f"{matrix.name.removesuffix('weight')}{name} is not finite")
    return found
