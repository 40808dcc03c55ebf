"""Counts what our Metal kernels and MLX's read and write for one block, and makes reports/metal-counts.md."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import pytest

from kopitiam_mlx.backends.metal import MetalBackend
from kopitiam_mlx.bench.workloads.presets import PRESETS
from kopitiam_mlx.mlp import GatedMLP
from tests.helpers import macs
from tests.helpers.builders import random_block
from tests.helpers.metal_simulator import Counter, mlx_kernels

from . import dispatch_counts
from .markdown import table

PAGE = Path(__file__).parents[1] / "reports/metal-counts.md"
HIDDEN = PRESETS["llama-3.1-8b"].hidden
FFN = PRESETS["llama-3.1-8b"].ffn
KERNELS = {1: "matvec", 2: "matvec", 4: "matvec", 8: "tile", 32: "tile", 256: "gemm"}  # our first choice, by length
TYPES = ("Q4_0", "Q4_K", "Q6_K", "IQ4_XS")
HELD_TO_MLX = ("Q4_0", "Q4_K")  # These types may move no more bytes than MLX's 4 bits.
COLUMNS = ["Tokens", "Weights and kernel", "Dispatches", "MB moved", "MB of hidden values", "Threadgroup memory, KiB"]


class Counts(NamedTuple):
    """What one call of a block takes."""

    dispatches: int
    bytes: int  # loaded and stored, apart from the hidden values
    hidden_bytes: int  # of the results of gate and up, and of their product
    threadgroup_bytes: int  # the most of any dispatch


def _block_counts(launches):
    """The last launch is down's. So the hidden values are its `x`, and the `y` of each launch before it."""
    other_bytes = hidden_bytes = 0
    for launch in launches:
        hidden_name = "x" if launch is launches[-1] else "y"
        for name, traffic in launch.traffic.items():
            if name == hidden_name:
                hidden_bytes += sum(traffic)
            else:
                other_bytes += sum(traffic)
    return Counts(len(launches), other_bytes, hidden_bytes, max(launch.threadgroup_bytes for launch in launches))


def ours(type_name, hidden=HIDDEN, ffn=FFN, kernels=KERNELS, sampling=True):
    """Our kernels' counts for a block of this type, by length. With `sampling`, one threadgroup stands for all."""
    weights = random_block(type_name, hidden, ffn)
    counter = Counter(sampling=sampling)
    counts = {}
    with pytest.MonkeyPatch.context() as patch:
        macs.become(patch, macs.M1())
        patch.setattr(mx.fast, "metal_kernel", counter.metal_kernel)
        for tokens, kernel in kernels.items():
            counter.launches.clear()
            GatedMLP(weights, MetalBackend(kernel))(mx.zeros((tokens, hidden), mx.float16))
            counts[tokens] = _block_counts(counter.launches)
    return counts


def mlxs(tokens, hidden=HIDDEN, ffn=FFN, sampling=True):
    """The counts of MLX's three 4-bit products. Of the dispatch that makes `gate * up`, the bytes are left out."""
    counter = Counter(strict=False, sampling=sampling)
    for rows, columns in ((ffn, hidden), (ffn, hidden), (hidden, ffn)):
        codes = mx.zeros((rows, columns // 8), mx.uint32)
        scales = mx.zeros((rows, columns // 32), mx.float16)
        mlx_kernels.quantized_matmul(counter, mx.zeros((tokens, columns), mx.float16), codes, scales, scales)
    counts = _block_counts(counter.launches)
    return counts._replace(dispatches=counts.dispatches + 1)


def measure():
    """The counts of MLX and of each of `TYPES`, by name and then by length."""
    counts = {"MLX": {tokens: mlxs(tokens) for tokens in KERNELS}}
    for type_name in TYPES:
        counts[type_name] = ours(type_name)
    return counts


def misses(counts):
    """Yield a line for each target that is missed."""
    for tokens, theirs in counts["MLX"].items():
        for name in HELD_TO_MLX:
            if counts[name][tokens].bytes > theirs.bytes:
                yield f"{name} at {tokens} tokens: more bytes than MLX"


def _row(tokens, name, counts):
    is_mlx = name == "MLX"
    return [
        str(tokens) if is_mlx else "",
        f"MLX 4-bit, `{mlx_kernels.chosen(tokens)}`" if is_mlx else f"{name}, `{KERNELS[tokens]}`",
        str(counts.dispatches),
        f"{counts.bytes / 1e6:,.0f}",
        f"{counts.hidden_bytes / 1e6:,.0f}",
        f"{counts.threadgroup_bytes / 1024:.1f}",
    ]


def _with_table(page, columns, rows):
    old_table = rf"(?m)^\| {columns[0]} \| {columns[1]}.*\n(\|.*\n)*"
    page, replaced = re.subn(old_table, table(columns, rows), page)
    assert replaced == 1
    return page


def page_with(counts, step_counts):
    """The text of reports/metal-counts.md, with these counts of a block and of whole steps in its tables."""
    page = _with_table(PAGE.read_text(), dispatch_counts.COLUMNS, dispatch_counts.rows(step_counts))
    return _with_table(
        page, COLUMNS, [_row(tokens, name, counts[name][tokens]) for tokens in KERNELS for name in counts]
    )


if __name__ == "__main__":
    for_block = measure()
    for_steps = dispatch_counts.measure()
    PAGE.write_text(page_with(for_block, for_steps))
    sys.exit("\n".join([*misses(for_block), *dispatch_counts.misses(for_steps)]) or None)
