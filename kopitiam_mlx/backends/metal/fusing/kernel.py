"""A region's kernel, and how to launch it."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ....graph.nodes import Shape
from .. import kernels, variants
from ..variants import KernelVariant
from .regions import Region

MOST_TOKENS = 8  # Longer steps take long enough that dispatches don't bind them.

Launch = Callable[..., list[mx.array]]


class KernelOutput(NamedTuple):
    """One of the arrays that a kernel writes."""

    name: str
    shape: Shape
    dtype: mx.Dtype
    is_state: bool = False  # Any other has one of `shape` for each token.


@dataclass(frozen=True)
class KernelCode:
    """All of a kernel but its arrays. Layers that are alike have equal ones, and so share a check and a ranking."""

    body: str
    products: tuple[KernelVariant, ...]  # Each has its types and its loop in a namespace of its own.
    inputs: tuple[str, ...]
    input_dtypes: tuple[str, ...]
    outputs: tuple[KernelOutput, ...]
    threads: int  # in a threadgroup
    groups: int  # along x
    groups_per_token: int  # along y, or zero if each threadgroup takes all the tokens
    most_tokens: int

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:8]


class FusedKernel(NamedTuple):
    """A region's kernel, with its constants and weights."""

    region: Region
    code: KernelCode
    arrays: tuple[mx.array, ...]

    def plan(self, tokens: int) -> Launch:
        """A function of the region's inputs and then any states, which gives all of `code.outputs`."""
        return functools.partial(launcher(self.code, tokens), *self.arrays)


@functools.cache
def launcher(code: KernelCode, tokens: int) -> Launch:
    """It is compiled, because MLX would otherwise write out the kernel's whole source at each launch."""
    header = variants.source("weights") + variants.source("fusing/elements")
    for index, variant in enumerate(code.products):
        header += f"namespace product{index} {{\n{variants.stripped(variants.own_header(variant))}}}\n"
    header = variants.stripped(header)
    body = variants.stripped(code.body)
    if not code.groups_per_token:
        body = f"constexpr int TOKENS = {tokens};\n{body}"
    name = f"kopitiam_fused_{hashlib.sha256((header + body).encode()).hexdigest()[:12]}"
    kernel: Any = mx.fast.metal_kernel(name, code.inputs, [output.name for output in code.outputs], body, header)

    def launch(*arrays: mx.array) -> Any:
        return kernel(
            inputs=list(arrays),
            output_shapes=[output.shape if output.is_state else (tokens, *output.shape) for output in code.outputs],
            output_dtypes=[output.dtype for output in code.outputs],
            grid=(code.groups * code.threads, max(code.groups_per_token * tokens, 1), 1),
            threadgroup=(code.threads, 1, 1),
        )

    compiled: Any = kernels.compiled_for_ever(launch)
    return compiled
