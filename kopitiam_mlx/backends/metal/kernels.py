"""Building and launching the kernels in this folder's `.metal` files. Every launch is lazy."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from ...activations import ACTIVATIONS, Activation
from ...formats.form import Dense, Form
from ..packed import LEAST_ELEMENTS, STEP, PackedMatrix

SIMD_WIDTH = 32
MATVEC_SIMDGROUPS = 2
MATVEC_ROW_SUMS = 4  # for each simdgroup: four rows, or two of gate and two of up
TILE_SIMDGROUPS = 4  # Splitting the columns keeps a large GPU full when there are few rows.
TILE_ROW_TILES = 2
MAX_TILE_TOKENS = 32

_MATRIX_INPUTS = [f"{matrix}_{part}" for matrix in ("first", "second") for part in ("codes", "side", "finish")]
_INPUTS = {
    "matvec": ["x", "rows", "experts", *_MATRIX_INPUTS],
    "tile": ["x", "rows", *_MATRIX_INPUTS],
    "dequantize": ["ids", "rows", "columns", *_MATRIX_INPUTS[:3]],
}


def source(name: str) -> str:
    return Path(__file__).with_name(f"{name}.metal").read_text(encoding="ascii")


def source_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.*"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files if path.is_file())).hexdigest()


def _step_type(form: Form) -> str:
    if isinstance(form, Dense):
        return f"KmStep<{form.bits}, km_{form.dtype}, km_none, 32, 32, false, false, 0>"
    codes = "km_codebook" if form.codebook else "km_integers"
    arguments = (form.bits, codes, f"km_{form.encoding}", form.block, form.group, form.grouped, form.has_min, form.zero)
    return f"KmStep<{', '.join(str(argument).lower() for argument in arguments)}>"


@functools.cache
def _kernel(name: str, forms: tuple[Form, ...], biased: tuple[bool, ...], activation: str | None) -> Any:
    first, second = forms[0], forms[-1]
    codebooks = [value for form in (first, second) for value in (*getattr(form, "codebook", ()), *[0] * 16)[:16]]
    linear, cubic = ACTIVATIONS[activation] if activation else Activation(0.0, 0.0)
    variant = f"""
using KmFirst = {_step_type(first)};
using KmSecond = {_step_type(second)};
KM_CONSTANT float km_codebooks[32] = {{{", ".join(f"{value}.0f" for value in codebooks)}}};
KM_CONSTANT bool km_gated = {str(bool(activation)).lower()};
KM_CONSTANT bool km_first_biased = {str(biased[0]).lower()};
KM_CONSTANT bool km_second_biased = {str(biased[-1]).lower()};
KM_CONSTANT float km_linear = {linear!r}f;
KM_CONSTANT float km_cubic = {cubic!r}f;
"""
    header, body = source("weights") + variant + source("result"), source(name)
    # MLX has cached compiled kernels by name, so each source gets its own.
    digest = hashlib.sha256((header + body).encode()).hexdigest()[:12]
    return mx.fast.metal_kernel(f"kopitiam_{name}_{digest}", _INPUTS[name], ["y"], body, header)


@functools.cache
def _constant(number: int, count: int | None = None) -> mx.array:
    """Sizes are inputs, not template arguments, so that one compiled kernel serves every shape."""
    return mx.array(number if count is None else [number] * count, mx.int32)


def _launch(
    name: str,
    matrices: Sequence[PackedMatrix],
    activation: str | None,
    inputs: list[mx.array],
    shape: tuple[int, int],
    dtype: mx.Dtype,
    template: dict[str, int],
    groups: tuple[int, int],
    threads: int,
) -> mx.array:
    kernel = _kernel(name, tuple(m.form for m in matrices), tuple(m.biased for m in matrices), activation)
    # A single product names its matrix twice, so that one source serves it and the gated pair.
    buffers = [array for m in (matrices[0], matrices[-1]) for array in (m.flat_codes, m.flat_side, m.finish)]
    return kernel(
        inputs=[*inputs, *buffers][: len(_INPUTS[name])],
        template=[("Out", dtype), *template.items()],
        grid=(groups[0] * threads, groups[1], 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[shape],
        output_dtypes=[dtype],
    )[0]


def _padded(x: mx.array, matrix: PackedMatrix) -> mx.array:
    missing = matrix.padded_columns - matrix.columns
    return mx.pad(x, [(0, 0), (0, missing)]) if missing else x


def _in_device_space(ids: mx.array) -> mx.array:
    """Few ids would arrive in constant memory, which makes another variant than the one that was checked."""
    return mx.pad(ids, (0, LEAST_ELEMENTS)) if len(ids) < LEAST_ELEMENTS else ids


def matvec(
    matrices: Sequence[PackedMatrix],
    activation: str | None,
    x: mx.array,
    dtype: mx.Dtype,
    experts: mx.array | None = None,
    expert_count: int = 1,
) -> mx.array:
    """One product, or a gated pair. x: `[tokens, columns]`; experts: `[tokens]`."""
    rows, per_simdgroup = matrices[0].rows // expert_count, MATVEC_ROW_SUMS // len(matrices)
    inputs = [
        _padded(x, matrices[0]),
        _constant(rows),
        _constant(0, LEAST_ELEMENTS) if experts is None else _in_device_space(experts),
    ]
    template = {"SIMDGROUPS": MATVEC_SIMDGROUPS, "ROWS": per_simdgroup, "ROUTED": experts is not None}
    groups = -(-rows // (per_simdgroup * MATVEC_SIMDGROUPS)), len(x)
    threads = SIMD_WIDTH * MATVEC_SIMDGROUPS
    return _launch("matvec", matrices, activation, inputs, (len(x), rows), dtype, template, groups, threads)


def tile(matrices: Sequence[PackedMatrix], activation: str | None, x: mx.array, dtype: mx.Dtype) -> mx.array:
    """One product, or a gated pair, for at most MAX_TILE_TOKENS tokens."""
    rows = matrices[0].rows
    inputs = [_padded(x, matrices[0]), _constant(rows)]
    template = {"SIMDGROUPS": TILE_SIMDGROUPS, "ROW_TILES": TILE_ROW_TILES, "TOKEN_TILES": -(-len(x) // 8)}
    groups, threads = (-(-rows // (8 * TILE_ROW_TILES)), 1), SIMD_WIDTH * TILE_SIMDGROUPS
    return _launch("tile", matrices, activation, inputs, (len(x), rows), dtype, template, groups, threads)


def lookup(matrix: PackedMatrix, ids: mx.array, dtype: mx.Dtype) -> mx.array:
    """The rows `W[ids] * scale`, as `[len(ids), columns]`."""
    count, columns = len(ids), matrix.padded_columns
    inputs = [_in_device_space(ids).astype(mx.uint32), _constant(matrix.rows), _constant(columns)]
    groups = -(-columns // (STEP * SIMD_WIDTH)), count
    rows = _launch("dequantize", [matrix], None, inputs, (count, columns), dtype, {}, groups, SIMD_WIDTH)
    return rows[:, : matrix.columns]
