"""Writing each pattern's kernel: any loop from a `.metal` file, and statements for what surrounds it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from ....graph.nodes import Node
from ....support.arithmetic import ceil_div, round_up
from ...mlx.lowering import squeezed
from ...mlx.packed import STRIP
from ...mlx.stage import MIN_SORTED_CHOICES, Stage
from .. import kernels, variants
from ..kernels import SIMD_WIDTH
from ..launching import MOST_BUFFERS
from ..variants import KernelVariant
from .kernel import MOST_TOKENS, FusedKernel, KernelCode, KernelOutput
from .places import unflattened
from .regions import Pattern, Region, size_of
from .writing import UnfusableError, Writer, constant_array, metal_type, needs_team, offset

MOST_THREADS = 256  # Every Apple GPU allows this many in a threadgroup, whatever a kernel's use of registers.
MOST_SIMDGROUPS = MOST_THREADS // SIMD_WIDTH
MOST_SHARED_FLOATS = 7 << 10  # This leaves some of a threadgroup's 32 KiB for small arrays.
_RECURRENCE_INPUTS = ("queries", "keys", "values", "decays", "rates")  # as `head.metal` names them


class _KernelLayout(NamedTuple):
    """What a pattern's writer has decided. The fields that `KernelCode` also has mean the same."""

    threads: int
    groups: int
    groups_per_token: int
    most_tokens: int = MOST_TOKENS
    products: tuple[KernelVariant, ...] = ()
    states: tuple[str, ...] = ()  # the names of further inputs
    further_outputs: tuple[KernelOutput, ...] = ()


def write_kernel(region: Region) -> FusedKernel | None:
    """The kernel that computes a region, or None if there can't be one."""
    writer = Writer(region)
    write = {Pattern.ROWS: _write_rows, Pattern.PRODUCTS: _write_products, Pattern.RECURRENCE: _write_recurrence}
    try:
        layout = write[region.pattern](region, writer)
    except UnfusableError:
        return None
    inputs = (*writer.arrays, *writer.inputs.values(), *layout.states)
    outputs = [
        KernelOutput(f"output{index}", squeezed(node.shape), getattr(mx, node.dtype))
        for index, node in enumerate(region.outputs)
    ]
    outputs += layout.further_outputs
    if len(inputs) + len(outputs) > MOST_BUFFERS:
        return None
    arrays = tuple(writer.arrays.values())
    code = KernelCode(
        body="\n".join(
            [f"constexpr uint TEAM = {_team(region, layout)};", *writer.shared_arrays.values(), *writer.lines]
        ),
        products=layout.products,
        inputs=inputs,
        input_dtypes=(*(str(array.dtype) for array in arrays), *(node.dtype for node in region.inputs)),
        outputs=tuple(outputs),
        threads=layout.threads,
        groups=layout.groups,
        groups_per_token=layout.groups_per_token,
        most_tokens=layout.most_tokens,
    )
    return FusedKernel(region, code, arrays)


def _team(region: Region, layout: _KernelLayout) -> int:
    return layout.threads if region.pattern is Pattern.ROWS else SIMD_WIDTH


def _stored_views(region: Region, output: Node) -> list[Node]:
    """The node whose elements an output has, and the reshapes and transposes from it to the output."""
    views = [output]
    while views[0].operation in ("reshape", "transpose") and views[0] not in region.inputs:
        views.insert(0, views[0].inputs[0])
    return views


def _constants(**values: int) -> list[str]:
    return [f"constexpr uint {name} = {int(value)};" for name, value in values.items()]


def _write_rows(region: Region, writer: Writer) -> _KernelLayout:
    """A threadgroup takes one row of one output for one token. If no row is shared, it takes any run of elements."""
    widest = max((node.inputs[0].shape[-1] for node in region.nodes if needs_team(node)), default=MOST_THREADS)
    threads = min(round_up(widest, SIMD_WIDTH), MOST_THREADS)
    writer.lines += [
        "const uint group = threadgroup_position_in_grid.x;",
        "const uint token = threadgroup_position_in_grid.y;",
        "const uint member = thread_index_in_threadgroup;",
    ]
    start = 0
    for index, output in enumerate(region.outputs):
        views = _stored_views(region, output)
        shape = views[0].shape
        if any(map(needs_team, region.needed_for([output]))):
            groups = math.prod(shape[:-1])
            with writer.block(f"if (group - {start} < {groups})"), writer.columns(shape[-1]) as column:
                writer.store(f"output{index}", views, (*unflattened(f"(group - {start})", shape[:-1]), column))
        else:
            groups = ceil_div(size_of(output), threads)
            place = f"((group - {start}) * TEAM + member)"
            with writer.block(f"if (group - {start} < {groups} && {place} < {size_of(output)})"):
                writer.store(f"output{index}", views, unflattened(place, shape))
        start += groups
    return _KernelLayout(threads, groups=start, groups_per_token=1)


def _write_products(region: Region, writer: Writer) -> _KernelLayout:
    """Each product has its own run of threadgroups. A routed one is always alone in its region."""
    writer.shared_arrays["codebooks"] = variants.CODEBOOKS
    parts: list[_KernelLayout] = []
    for index, output in enumerate(region.outputs):
        (node,) = (node for node in region.needed_for([output]) if node.operation == "stage")
        is_summed = size_of(output) < size_of(node)
        part = _product_layout(node, is_summed)
        start = sum(earlier.groups for earlier in parts)
        with writer.block(f"if (threadgroup_position_in_grid.x - {start} < {part.groups})"):
            writer.lines.append(f"using namespace product{index};")
            writer.lines.append(f"const uint own_group = threadgroup_position_in_grid.x - {start};")
            _write_product(writer, node, part, is_summed)
            with writer.block("if (is_held)"):
                writer.store(f"output{index}", [output], unflattened("place", output.shape))
        parts.append(part)
    products = tuple(variant for part in parts for variant in part.products)
    return parts[0]._replace(groups=sum(part.groups for part in parts), products=products)


def _product_layout(node: Node, is_summed: bool) -> _KernelLayout:
    stage: Stage = node.setting
    choices = size_of(node) // stage.rows
    band = kernels.simdgroup_rows(stage)
    simdgroups = kernels.MATVEC_SIMDGROUPS
    if is_summed:
        simdgroups = ceil_div(choices, ceil_div(choices, MOST_SIMDGROUPS))  # Each then has as many experts to take.
    tiling = {
        "SIMDGROUPS": simdgroups,
        "ROWS": kernels.MATVEC_ROW_SUMS // len(stage.matrices),
        "LANES": kernels.team_lanes(stage),
        "CHOICES": choices,
        "SHARING": choices * stage.columns // size_of(node.inputs[0]),
        "BAND": band,
    }
    variant = KernelVariant(
        name="matvec",
        inputs=(*kernels.weight_buffers(stage), *(["experts"] if stage.expert_count else [])),
        matrices=tuple(map(kernels.matrix_variant, stage.matrices)),
        activation=stage.activation,
        x_dtype=stage.x_dtype,
        result_dtype=mx.float32,
        tiling=tuple(tiling.items()),
    )
    threads = simdgroups * SIMD_WIDTH
    groups = ceil_div(stage.rows, band if is_summed else band * simdgroups)
    if not stage.expert_count:
        return _KernelLayout(
            threads, groups, groups_per_token=0, most_tokens=kernels.MATVEC_TOKENS, products=(variant,)
        )
    most_tokens = min((MIN_SORTED_CHOICES - 1) // choices, MOST_TOKENS)  # With more, a stage expects sorted choices.
    groups_per_token = 1 if is_summed else choices
    return _KernelLayout(threads, groups, groups_per_token, most_tokens, products=(variant,))


def _write_product(writer: Writer, node: Node, layout: _KernelLayout, is_summed: bool) -> None:
    """Give the kernel's buffers the names that a product's source uses, and then add that source."""
    stage: Stage = node.setting
    x, *chosen = node.inputs
    buffers = {role: writer.array((node, role), array) for role, array in kernels.weight_buffers(stage).items()}
    buffers["norm_weights"] = "nullptr"
    epsilon = 0.0
    is_normed = x not in writer.inputs
    if is_normed:
        epsilon = float(x.setting)
        x, weights = x.inputs
        buffers["norm_weights"] = writer.array(weights, constant_array(weights))
    buffers["x"] = writer.inputs[x]
    if chosen:
        buffers["experts"] = writer.inputs[chosen[0]]
        writer.lines.append("constexpr int TOKENS = 1;")
    writer.lines += [f"const auto {role} = {name};" for role, name in buffers.items()]
    writer.lines += [
        f"const uint sizes[3] = {{{stage.rows}, {stage.columns // STRIP}, TOKENS}};",
        f"constexpr bool NORMED = {int(is_normed)};",
        f"constexpr float epsilon = {epsilon!r}f;",
        variants.opening(layout.products[0]),
        variants.source("fusing/experts" if is_summed else "fusing/product"),
    ]
    if is_summed:
        terms = writer.shared_array("terms", size_of(node) // stage.rows * kernels.simdgroup_rows(stage))
        writer.held[node] = lambda place: f"{terms}[{place[-2]} * BAND + thread_index_in_threadgroup]"
    else:
        writer.held[node] = lambda place: "sum.value"


def _write_recurrence(region: Region, writer: Writer) -> _KernelLayout:
    """A threadgroup takes one head. Its simdgroups are the teams, and share out the head's inputs and its tokens."""
    *convolutions, recurrence = region.recurrent
    if len(convolutions) > 1 or any(node.operation == "argsort" for node in region.nodes):
        raise UnfusableError("it has several convolutions, or a sort")
    heads, value_size, key_size = recurrence.setting[0].shape
    writer.lines += _constants(
        SIMDGROUPS=MOST_SIMDGROUPS, KEY_SIZE=key_size, VALUE_SIZE=value_size, IS_DELTA=len(recurrence.inputs) == 5
    )
    writer.lines += [
        "const uint head = threadgroup_position_in_grid.x;",
        "const uint member = thread_index_in_simdgroup;",
    ]
    outputs = _write_head_inputs(writer, recurrence.inputs, heads)
    writer.shared_array("rates", "TOKENS")  # A scan has none, and never reads them.
    results = writer.shared_array("results", f"TOKENS * {value_size}")
    writer.lines.append(variants.source("fusing/head"))

    writer.held[recurrence] = lambda place: f"{results}[token * VALUE_SIZE + {place[-1]}]"
    with writer.block(_each_token(first_team=0)), writer.columns(value_size) as column:
        writer.store("output0", _stored_views(region, region.outputs[0]), ("0", "0", "head", column))
    for convolution in convolutions:
        outputs.append(_write_new_history(writer, convolution, threads=heads * MOST_THREADS))
    outputs.append(KernelOutput("new_state", recurrence.setting[0].shape, mx.float32, is_state=True))
    return _KernelLayout(
        threads=MOST_THREADS,
        groups=heads,
        groups_per_token=0,
        most_tokens=min(MOST_SHARED_FLOATS // (2 * key_size + 2 * value_size), MOST_TOKENS),
        states=("history", "state") if convolutions else ("state",),
        further_outputs=tuple(outputs),
    )


def _each_token(first_team: int) -> str:
    first_token = f"(simdgroup_index_in_threadgroup + SIMDGROUPS - {first_team}) % SIMDGROUPS"
    return f"for (uint token = {first_token}; token < TOKENS; token += SIMDGROUPS)"


def _write_head_inputs(writer: Writer, inputs: Sequence[Node], heads: int) -> list[KernelOutput]:
    """Compute the recurrence's inputs for this head. They are outputs too, because undoing a draft replays them."""
    outputs = []
    for index, (name, node) in enumerate(zip(_RECURRENCE_INPUTS, inputs, strict=False)):
        own_heads, *row = node.shape[2:]
        width = math.prod(row)
        sharing = heads // own_heads
        writer.shared_array(name, f"TOKENS * {width}")
        with writer.block(_each_token(first_team=index)), writer.columns(width) as column:
            place = ("0", "0", f"(head / {sharing})", column)[: len(node.shape)]
            rounded = f"static_cast<{metal_type(node)}>({writer.element(node, place)})"
            writer.lines.append(f"{name}[token * {width} + {column}] = float({rounded});")
            writer.lines.append(f"if (head % {sharing} == 0) all_{name}[{offset(node, place)}] = {rounded};")
        outputs.append(KernelOutput(f"all_{name}", node.shape[2:], getattr(mx, node.dtype)))
    return outputs


def _write_new_history(writer: Writer, convolution: Node, threads: int) -> KernelOutput:
    shape = convolution.setting[0].shape
    row, channel = unflattened("at", shape)
    with writer.block(f"for (uint at = thread_position_in_grid.x; at < {math.prod(shape)}; at += {threads})"):
        kept = writer.window(convolution, f"TOKENS + {row}", channel)
        writer.lines.append(f"new_history[at] = static_cast<{metal_type(convolution)}>({kept});")
    return KernelOutput("new_history", shape, getattr(mx, convolution.dtype), is_state=True)
