"""`x @ W.T` for many tokens. Weights with blocks of 256 are first rounded to int8, so that few scales are left."""

from ....formats.form import Coded
from ....jit.compiler import Float
from ....jit.vectors import F32, I8, I16, I32, Address, Code, Value, Variable, rounded
from ..instruction_sets import InstructionSet
from ..panels import STEP, Layout
from ..runtime.memory import CACHE_LINE
from .decoding import CodedRecord
from .inputs import Encoding

BLOCK = 256  # weights that share a scale once they are widened
SPAN = 128  # inputs that share one. At 256 the error would be 1.09x llama.cpp's, for 3% more speed.
WIDE = Coded(8, block=BLOCK, group=BLOCK, zero=128)
MOST_TOKENS = 288
_PEAK = 126.4  # A rounded multiplier can add up to 0.25, and nothing may wrap.
_INPUT_AHEAD = 2048  # bytes
_UNROLLED = 32  # columns


def suits(layout: Layout) -> bool:
    """Other types have a scale for each 32 inputs in llama.cpp too, so this would be less accurate than it is."""
    return layout.isa.has_dot and isinstance(layout.form, Coded) and layout.form.block == BLOCK


def encoding_for(isa: InstructionSet) -> Encoding:
    return Encoding(SPAN, isa.offset(WIDE), columns=SPAN)


def bulk_product(
    code: Code,
    spec: tuple[Layout, int],
    task: Value,
    thread: Value,
    *,
    weights: Address,
    records: Value,
    scale: Float,
    bias: Address,
    x: Address,
    tiles: Value,
    out: Address,
    task_rows: Value,
    task_stride: Value,
    thread_stride: Value,
    token_stride: Value,
) -> None:
    """As `products.product`, but x is `[spans, tokens]`. One record at a time is widened, and serves every token."""
    layout, tile = spec
    isa, size = layout.isa, layout.record.itemsize
    rows, encoding, tokens = isa.panel_rows, encoding_for(isa), tiles * tile
    widened, totals = code.stack(rows * BLOCK), code.stack(rows * MOST_TOKENS * 4)

    def span_sums(start: Address, source: Address) -> list[Value]:
        inputs = [start + token * encoding.step_bytes for token in range(tile)]
        sums = [Variable(code, (at + encoding.sums_at).load(I32).broadcast(rows)) for at in inputs]
        with code.range(SPAN, step=_UNROLLED) as column:
            ahead = start + (_INPUT_AHEAD + column * (encoding.step_bytes * tile) // SPAN)
            for line in range(0, encoding.step_bytes * tile * _UNROLLED // SPAN, CACHE_LINE):
                (ahead + line).prefetch()
            quads = [(source + (column + quad) * rows).load(I32, rows) for quad in range(0, _UNROLLED, 4)]
            dots = isa.dots([total.value for total in sums], quads, [at + column for at in inputs], WIDE)
            for total, dot in zip(sums, dots, strict=True):
                total.value = dot
        return [total.value.to(F32) for total in sums]

    with code.range(task_rows, step=rows) as row:
        panel = weights + (task * task_rows + row) // rows * records * size
        with code.range(tokens) as token:
            (totals + token * 4 * rows).store(code.constant(0, F32, rows))
        with code.range(records) as index:
            record = CodedRecord(layout, panel + index * size)
            factor = _widened(record, widened, ahead=record.start + 2 * size)
            with code.range(tokens, step=tile) as first:
                parts: list[Value] = []
                for span in range(BLOCK // SPAN):
                    start = x + ((index * (BLOCK // SPAN) + span) * tokens + first) * encoding.step_bytes
                    sums = span_sums(start, widened + span * SPAN * rows)
                    own = [
                        (start + (place * encoding.step_bytes + encoding.scale_at)).load(F32) for place in range(tile)
                    ]
                    parts = [
                        a.fma(b, parts[i]) if span else a * b for i, (a, b) in enumerate(zip(sums, own, strict=True))
                    ]
                for place, part in enumerate(parts):
                    target = totals + (first + place) * 4 * rows
                    target.store(part.fma(factor, target.load(F32, rows)))
        row_bias = (bias + (task * task_rows + row) * 4).load(F32, rows)
        results = out + task * task_stride + thread * thread_stride + row * 4
        with code.range(tokens) as token:
            (results + token * token_stride).store((totals + token * 4 * rows).load(F32, rows).fma(scale, row_bias))


def _widened(record: CodedRecord, out: Address, ahead: Address) -> Value:
    """Returns the scale. Each byte becomes `byte * multiplier + addend` in 16 bits, of which the upper 8 are kept."""
    code, form, isa, rows = out.code, record.form, record.layout.isa, record.rows
    steps, groups, offset = record.layout.steps, range(STEP // form.group), isa.offset(form)
    ends, step_bytes = (min(form.values), max(form.values)), record.layout.record.itemsize // steps

    def factors(step: Value, group: int) -> tuple[Value, Value]:
        scale = record.group_factor("scales", step, group)
        return scale, record.group_factor("mins", step, group) if form.has_min else scale * 0.0

    peak = Variable(code, code.constant(1e-30, F32, rows))
    with code.range(steps) as step:
        for scale, minimum in (factors(step, group) for group in groups):
            for end in (scale.fma(float(value), -minimum).generic("fabs") for value in ends):
                # Compared as integers, NaN is the greatest, and reaches the results.
                peak.value = end.view(I32).at_least(peak.value.view(I32)).view(F32)
    unit, middle = 256 * _PEAK / peak.value, sum(ends) // 2
    with code.range(steps) as step:
        for line in range(0, step_bytes, CACHE_LINE):
            (ahead + (step * step_bytes + line)).prefetch(level=2)
        for group in groups:
            scale, minimum = factors(step, group)
            multiplier, centre = rounded(scale, unit), rounded(scale.fma(float(middle), -minimum), unit)
            addend = centre - multiplier * (middle + offset) + (256 * isa.offset(WIDE) + 128)
            multiplier, addend = ((word & 0xFFFF | word << 16).view(I16) for word in (multiplier, addend))
            for quad in range(group * form.group // 4, (group + 1) * form.group // 4):
                codes, shift = (
                    record.quad(step, quad).view(I16),
                    Value.shift_signed if offset + ends[0] < 0 else Value.__rshift__,
                )
                low, high = (shift(half, 8) * multiplier + addend for half in (codes << 8, codes))
                (out + (step * STEP + 4 * quad) * rows).store((low >> 8 | high & -256).view(I8))
    return peak.value * (1 / _PEAK)
