"""Assembling the source of each variant of a kernel from this folder's `.metal` files.

The header is `weights.metal`, the variant's types and constants, `tokens.metal`, and for `matvec` also `sums.metal`.
The body is the variant's own declarations, `opening.metal`, and the kernel's file. MLX writes the signature around it.
"""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from ...formats.activations import ACTIVATIONS, Activation
from ...formats.form import Coded, Dense, Form

MATRIX_ROLES = ("first", "second")  # In a gated stage, these are gate and up.

METAL_TYPES = {mx.float32: "float", mx.float16: "half", mx.bfloat16: "bfloat", mx.uint32: "uint", mx.int32: "int"}
CODEBOOKS = "threadgroup float codebooks[32];\n"  # `opening.metal` fills it. It is declared outside any block.
_CODEBOOK_ENTRIES = 16
_NO_ACTIVATION = Activation(linear=0.0, cubic=0.0)
# Each argument costs time in every call, so a launch passes only those that it has. The source sees the rest as null.
_OPTIONAL_INPUT_TYPES = {
    "experts": "uint",
    "first_codes": "uint",
    "first_side": "uchar",
    "first_finish": "uint",
    "second_codes": "uint",
    "second_side": "uchar",
    "second_finish": "uint",
}
_COMMENTS_AND_INDENTS = re.compile(r"^/\*(?s:.*?)\*/\n|^ +| *//.*", re.MULTILINE)


class MatrixVariant(NamedTuple):
    """What a kernel is compiled to know about one of its matrices."""

    form: Form
    is_scaled: bool
    is_biased: bool


class KernelVariant(NamedTuple):
    """All that a kernel is compiled for. Sizes are inputs, so that one variant serves every shape."""

    name: str  # of its `.metal` file
    inputs: tuple[str, ...]
    matrices: tuple[MatrixVariant, ...]
    activation: str | None
    x_dtype: mx.Dtype
    result_dtype: mx.Dtype
    tiling: tuple[tuple[str, int], ...]  # the names and values of the constants that its file needs


def source(name: str) -> str:
    """The text of one of the `.metal` files."""
    return (Path(__file__).parent / f"{name}.metal").read_text(encoding="ascii")


def source_digest() -> str:
    """A hash of this folder's files, which changes whenever saved timings may have become stale."""
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".metal", ".py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def kernel(variant: KernelVariant) -> Any:
    """MLX's launchable kernel for this variant."""
    header = stripped(source("weights") + own_header(variant))
    body = stripped(CODEBOOKS + opening(variant) + source(variant.name))
    # Some versions of MLX cache compiled kernels by name alone, so each source gets a name of its own.
    digest = hashlib.sha256((header + body).encode()).hexdigest()[:12]
    return mx.fast.metal_kernel(f"kopitiam_{variant.name}_{digest}", variant.inputs, ["y"], body, header)


def own_header(variant: KernelVariant) -> str:
    """The part of the header that depends on the variant's types."""
    loop = source("sums") if variant.name == "matvec" else ""
    return _types_and_constants(variant) + source("tokens") + loop


def opening(variant: KernelVariant) -> str:
    """The start of the variant's body, which declares its constants and its matrices."""
    return _declarations(variant) + source("opening")


def stripped(text: str) -> str:
    """MLX copies and hashes the source for every launch, so comments and indents are left out of it."""
    return _COMMENTS_AND_INDENTS.sub("", text)


def _declarations(variant: KernelVariant) -> str:
    absent_inputs = [
        f"const device {metal_type}* {name} = nullptr;\n"
        for name, metal_type in _OPTIONAL_INPUT_TYPES.items()
        if name not in variant.inputs
    ]
    tiling = [f"constexpr int {name} = {value};\n" for name, value in variant.tiling]
    return "".join(absent_inputs + tiling)


def _types_and_constants(variant: KernelVariant) -> str:
    first = variant.matrices[0]
    second = variant.matrices[-1]  # With one matrix, the source still needs a type for the second.
    codebooks = ", ".join(f"{value}.0f" for value in _padded_codebook(first.form) + _padded_codebook(second.form))
    activation = ACTIVATIONS[variant.activation] if variant.activation else _NO_ACTIVATION
    return f"""
using KmFirst = {_strip_type(first.form)};
using KmSecond = {_strip_type(second.form)};
using KmIn = {METAL_TYPES[variant.x_dtype]};
using KmOut = {METAL_TYPES[variant.result_dtype]};
KM_CONSTANT float km_codebooks[32] = {{{codebooks}}};
KM_CONSTANT float km_linear = {activation.linear!r}f;
KM_CONSTANT float km_cubic = {activation.cubic!r}f;
KM_CONSTANT float km_limit = {activation.limit!r}f;
KM_CONSTANT bool km_gated = {_metal_bool(bool(variant.activation))};
KM_CONSTANT bool km_routed = {_metal_bool("experts" in variant.inputs)};
KM_CONSTANT bool km_first_scaled = {_metal_bool(first.is_scaled)};
KM_CONSTANT bool km_first_biased = {_metal_bool(first.is_biased)};
KM_CONSTANT bool km_second_scaled = {_metal_bool(second.is_scaled)};
KM_CONSTANT bool km_second_biased = {_metal_bool(second.is_biased)};
"""


def _padded_codebook(form: Form) -> tuple[int, ...]:
    codebook = form.codebook if isinstance(form, Coded) else ()
    return codebook + (0,) * (_CODEBOOK_ENTRIES - len(codebook))


def _strip_type(form: Form) -> str:
    """The instance of the template `KmStrip`, in `weights.metal`, that decodes this form."""
    if isinstance(form, Dense):
        return f"KmStrip<{form.bits}, km_{form.dtype}, km_none, 32, 32, false, false, 0>"
    arguments = [
        form.bits,
        "km_codebook" if form.codebook else "km_integers",
        f"km_{form.encoding}",
        form.block,
        form.group,
        _metal_bool(form.grouped),
        _metal_bool(form.has_min),
        form.zero,
    ]
    lattice = form.lattice
    if lattice:
        arguments.append(f"KmLattice<{lattice.size}, {lattice.high_bits}, {lattice.flags}, {lattice.rest_bytes}>")
    return f"KmStrip<{', '.join(map(str, arguments))}>"


def _metal_bool(value: bool) -> str:
    return "true" if value else "false"
