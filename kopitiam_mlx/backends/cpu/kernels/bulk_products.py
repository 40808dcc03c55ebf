"""`x @ W.T` for many tokens, where the weights have blocks of 256. A record is decoded once, and serves them all.

The scales of groups would take a quarter of the multiplications, so they leave the inner loop in one of two ways.
"""

from collections.abc import Sequence

from ....formats.form import Coded
from ....jit.compiler import Float
from ....jit.vectors import F32, I8, I16, I32, Address, Code, Value, Variable, rounded
from ..instruction_sets import Avx2
from ..panels import STEP, Layout
from ..runtime.memory import CACHE_LINE
from .decoding import CodedRecord
from .inputs import Encoding

BLOCK = 256
SPAN = 128  # inputs that share a scale. At 256 the error would be 1.09x llama.cpp's, for 3% more speed.
WIDE = Coded(8, block=BLOCK, group=BLOCK, zero=128)
MOST_TOKENS = 288
_PEAK = 126.4  # A rounded multiplier can add up to 0.25, and nothing may wrap.
_INPUT_AHEAD = 2048  # bytes


def bulk_encoding(layout: Layout) -> Encoding | None:
    """None if this kernel isn't for that layout. With smaller blocks, llama.cpp too has a scale for each 32 inputs."""
    form, isa = layout.form, layout.isa
    if not isinstance(form, Coded) or form.block != BLOCK:
        return None
    if isinstance(isa, Avx2):
        return Encoding(form.group, columns=SPAN, sum_bytes=2)
    return Encoding(SPAN, isa.offset(WIDE), columns=SPAN) if isa.has_dot else None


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
    """As `products.product`, but x is `[spans, tokens]`."""
    (layout, tile), encoding = spec, bulk_encoding(spec[0])
    assert encoding
    rows, size, tokens = layout.isa.panel_rows, layout.record.itemsize, tiles * tile
    totals = code.stack(rows * MOST_TOKENS * 4)
    with code.range(task_rows, step=rows) as row:
        panel = weights + (task * task_rows + row) // rows * records * size
        with code.range(tokens) as token:
            (totals + token * 4 * rows).store(code.constant(0, F32, rows))
        with code.range(records) as index:
            decoded = (_Widened if layout.isa.has_dot else _Unpacked)(
                CodedRecord(layout, panel + index * size), encoding
            )
            with code.range(tokens, step=tile) as first:
                starts = (
                    x + ((index * (BLOCK // SPAN) + span) * tokens + first) * encoding.step_bytes
                    for span in range(BLOCK // SPAN)
                )
                inputs = [[start + place * encoding.step_bytes for place in range(tile)] for start in starts]
                decoded.add(inputs, [totals + (first + place) * 4 * rows for place in range(tile)])
        row_bias = (bias + (task * task_rows + row) * 4).load(F32, rows)
        results = out + task * task_stride + thread * thread_stride + row * 4
        with code.range(tokens) as token:
            (results + token * token_stride).store((totals + token * 4 * rows).load(F32, rows).fma(scale, row_bias))


def _twice(words: Value) -> Value:
    """Each lane's low half, in both its halves."""
    return (words & 0xFFFF | words << 16).view(I16)


class _Decoded:
    def __init__(self, record: CodedRecord, encoding: Encoding) -> None:
        self.record, self.encoding, self.code, self.rows = record, encoding, record.start.code, record.rows
        self.isa, self.form, self.groups = record.layout.isa, record.form, range(STEP // record.form.group)
        self.bytes = self.code.stack(self.rows * BLOCK)

    def fetch_weights(self, step: Value) -> None:
        size = self.record.layout.record.itemsize
        for line in range(0, size * STEP // BLOCK, CACHE_LINE):
            (self.record.start + (2 * size + step * (size * STEP // BLOCK) + line)).prefetch(level=2)

    def fetch_inputs(self, inputs: Sequence[Address], column: Value) -> None:
        size = self.encoding.step_bytes * len(inputs)
        for line in range(0, size * STEP // SPAN, CACHE_LINE):
            (inputs[0] + (_INPUT_AHEAD + column * size // SPAN + line)).prefetch()

    def quad_at(self, column: Value | int) -> Address:
        return self.bytes + column * self.rows

    def quads(self, first: Value, count: int) -> list[Value]:
        return [self.quad_at(first + column).load(I32, self.rows) for column in range(0, count, 4)]


class _Widened(_Decoded):
    """Where one instruction multiplies any bytes: the weights are rounded to int8, with one scale for the block."""

    def __init__(self, record: CodedRecord, encoding: Encoding) -> None:
        super().__init__(record, encoding)
        code, form, offset, ends = (
            self.code,
            self.form,
            self.isa.offset(self.form),
            (min(self.form.values), max(self.form.values)),
        )
        peak = Variable(code, code.constant(1e-30, F32, self.rows))
        with code.range(BLOCK // STEP) as step:
            for scale, minimum in (self._factors(step, group) for group in self.groups):
                for end in (scale.fma(float(value), -minimum).generic("fabs") for value in ends):
                    # Compared as integers, NaN is the greatest, and reaches the results.
                    peak.value = end.view(I32).at_least(peak.value.view(I32)).view(F32)
        self._scale, unit, middle = peak.value * (1 / _PEAK), 256 * _PEAK / peak.value, sum(ends) // 2
        shift = Value.shift_signed if offset + ends[0] < 0 else Value.__rshift__
        with code.range(BLOCK // STEP) as step:
            self.fetch_weights(step)
            for group in self.groups:
                # Each byte becomes `byte * multiplier + addend` in 16 bits, of which the upper 8 are kept.
                scale, minimum = self._factors(step, group)
                multiplier, centre = rounded(scale, unit), rounded(scale.fma(float(middle), -minimum), unit)
                addend = _twice(centre - multiplier * (middle + offset) + (256 * self.isa.offset(WIDE) + 128))
                for column in range(group * form.group, (group + 1) * form.group, 4):
                    codes = record.quad(step, column // 4).view(I16)
                    low, high = (shift(half, 8) * _twice(multiplier) + addend for half in (codes << 8, codes))
                    self.quad_at(step * STEP + column).store((low >> 8 | high & -256).view(I8))

    def _factors(self, step: Value, group: int) -> tuple[Value, Value]:
        scale = self.record.group_factor("scales", step, group)
        return scale, self.record.group_factor("mins", step, group) if self.form.has_min else scale * 0.0

    def add(self, spans: list[list[Address]], totals: list[Address]) -> None:
        parts: list[Value] = []
        for span, inputs in enumerate(spans):
            starts = (
                (at + self.encoding.sums_at).load(I32) if self.encoding.offset else self.code.constant(0, I32)
                for at in inputs
            )
            sums = [Variable(self.code, start.broadcast(self.rows)) for start in starts]
            with self.code.range(SPAN, step=STEP) as column:
                self.fetch_inputs(inputs, column)
                quads = self.quads(span * SPAN + column, STEP)
                dots = self.isa.dots([total.value for total in sums], quads, [at + column for at in inputs], WIDE)
                for total, dot in zip(sums, dots, strict=True):
                    total.value = dot
            terms = [
                (total.value.to(F32), (at + self.encoding.scale_at).load(F32))
                for total, at in zip(sums, inputs, strict=True)
            ]
            parts = [dot.fma(scale, parts[place]) if span else dot * scale for place, (dot, scale) in enumerate(terms)]
        for target, part in zip(totals, parts, strict=True):
            target.store(part.fma(self._scale, target.load(F32, self.rows)))


class _Unpacked(_Decoded):
    """On AVX2 the codes stay small and exact, and the step that widens their sums applies each group's scale."""

    def __init__(self, record: CodedRecord, encoding: Encoding) -> None:
        super().__init__(record, encoding)
        code, form, size = self.code, self.form, 4 * self.rows
        self._offset, self._count = self.isa.offset(form), BLOCK // form.group
        # For each group its scale. For each two, what their inputs' sums count for: minimums, or the codes' offset.
        self._scales, self._pairs = code.stack(size * self._count), code.stack(size * self._count // 2)
        with code.range(BLOCK // STEP) as step:
            self.fetch_weights(step)
            for column in range(0, STEP, 4):
                self.quad_at(step * STEP + column).store(record.quad(step, column // 4))
            for group in self.groups:
                number, scale = step * len(self.groups) + group, record.group_code("scales", step, group)
                (self._scales + number * size).store(_twice(scale))
                if form.has_min or self._offset:
                    own, pair = (
                        -record.group_code("mins", step, group) if form.has_min else scale * -self._offset,
                        self._pairs + number // 2 * size,
                    )
                    pair.store(pair.load(I32, self.rows) >> 16 | own << 16)
        self._factors = [record.block_factor(field) for field in ("scales", "mins")[: 1 + form.has_min]]

    def add(self, spans: list[list[Address]], totals: list[Address]) -> None:
        code, form, isa, size = self.code, self.form, self.isa, 4 * self.rows
        assert isinstance(isa, Avx2)
        for span, inputs in enumerate(spans):
            sums = [code.zeros(self.rows, I32) for _ in inputs]
            with code.range(SPAN, step=STEP) as column:
                self.fetch_inputs(inputs, column)
                for first in (column + group * form.group for group in self.groups):
                    scale = (self._scales + (span * SPAN + first) // form.group * size).load(I16, 2 * self.rows)
                    quads = self.quads(span * SPAN + first, form.group)
                    dots = isa.dots([total.value for total in sums], quads, [at + first for at in inputs], form, scale)
                    for total, dot in zip(sums, dots, strict=True):
                        total.value = dot
            for at, total, target in zip(inputs, sums, totals, strict=True):
                rest = code.constant(0, I32, self.rows)
                for pair in range(SPAN // form.group // 2) if form.has_min or self._offset else ():
                    amounts = (self._pairs + (span * SPAN // form.group // 2 + pair) * size).load(I16, 2 * self.rows)
                    rest += isa.pair_sums(
                        amounts, (at + (self.encoding.sums_at + 4 * pair)).load(I32).broadcast(self.rows).view(I16)
                    )
                whole = (total.value if form.has_min else total.value + rest).to(F32) * self._factors[0]
                whole = rest.to(F32).fma(self._factors[1], whole) if form.has_min else whole
                target.store(whole.fma((at + self.encoding.scale_at).load(F32), target.load(F32, self.rows)))
