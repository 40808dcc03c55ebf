"""`x @ W.T` for many tokens, where the weights have blocks of 256.

Each record is decoded once, to bytes on the stack, and then serves all the tokens. Applying each group's scale would
take a quarter of the multiplications, so the scales leave the inner loop in one of two ways: see `_RequantizedRecord`
and `_UnpackedRecord`.
"""

import abc
from collections.abc import Sequence

from ....formats.form import Coded
from ....jit.compiler import Float
from ....jit.vectors import F32, I8, I16, I32, Address, Code, Value, Variable, rounded
from ..instruction_sets import Avx2
from ..panels import STRIP, Layout
from ..runtime.memory import CACHE_LINE
from .decoding import CodedRecord
from .inputs import Encoding
from .products import ProductSpec

BLOCK = 256
SPAN = 128  # inputs that share a scale. At 256 the error would be 1.09x llama.cpp's, for 3% more speed.
PASS_TOKENS = 288  # in one pass over a panel. Their accumulators are on the stack, and every tile size divides it.
_SPANS = BLOCK // SPAN  # in a record
_INT8_FORM = Coded(8, block=BLOCK, group=BLOCK, zero=128)  # of requantized weights
_INT8_PEAK = 126.4  # A rounded multiplier can add up to 0.25, and nothing may wrap.
_INPUT_PREFETCH_BYTES = 2048


def bulk_encoding(layout: Layout) -> Encoding | None:
    """How `bulk_product` takes its input for this layout, or None if it doesn't serve the layout.

    It doesn't serve smaller blocks, for which llama.cpp too keeps a scale for each 32 inputs.
    """
    form = layout.form
    if not isinstance(form, Coded) or form.block != BLOCK:
        return None
    if isinstance(layout.isa, Avx2):
        return Encoding(group=form.group, columns=SPAN, sum_bytes=2)
    if layout.isa.has_dot:
        return Encoding(group=SPAN, offset=layout.isa.offset(_INT8_FORM), columns=SPAN)
    return None


def bulk_product(
    code: Code,
    spec: ProductSpec,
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
    """Like `products.product`, but x is `[spans, tokens]` in the layout's `bulk_encoding`.

    The loops go over the task's panels, any passes, a panel's records, the tiles of tokens, and a record's spans.
    """
    layout, tile = spec
    encoding = bulk_encoding(layout)
    assert encoding
    decode = _RequantizedRecord if layout.isa.has_dot else _UnpackedRecord
    rows = layout.isa.panel_rows
    record_bytes = layout.record.itemsize
    tokens = tiles * tile
    totals = code.stack(rows * PASS_TOKENS * 4)  # float32 `[tokens, rows]`

    with code.range(task_rows, step=rows) as row, code.range(tokens, step=PASS_TOKENS) as pass_start:
        panel = weights + (task * task_rows + row) // rows * records * record_bytes
        count = (tokens - pass_start).at_most(PASS_TOKENS)
        row_bias = bias + (task * task_rows + row) * 4
        results = out + task * task_stride + thread * thread_stride + pass_start * token_stride + row * 4
        with code.range(records) as record:
            decoded = decode(CodedRecord(layout, panel + record * record_bytes), encoding)
            with code.range(count, step=tile) as first:
                tile_totals = [totals + (first + token) * 4 * rows for token in range(tile)]
                with code.when(record.equals(0)):
                    for total in tile_totals:
                        total.store(code.constant(0, F32, rows))
                with code.range(_SPANS) as span:
                    start = x + ((record * _SPANS + span) * tokens + pass_start + first) * encoding.strip_bytes
                    inputs = [start + token * encoding.strip_bytes for token in range(tile)]
                    decoded.accumulate(span, inputs, tile_totals)
                # Each result misses the cache. Stored tile by tile, they wait while the next tile is multiplied.
                with code.when(record.equals(records - 1)):
                    for token, total in enumerate(tile_totals):
                        result = total.load(F32, rows).fma(scale, row_bias.load(F32, rows))
                        (results + (first + token) * token_stride).store(result)


def _in_both_halves(words: Value) -> Value:
    """Each int32 lane's low half twice, as two int16 lanes."""
    return (words & 0xFFFF | words << 16).view(I16)


def _assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value


class _DecodedRecord(abc.ABC):
    """A record's weights as quads of bytes on the stack. Making one emits the code that decodes them."""

    def __init__(self, record: CodedRecord, encoding: Encoding) -> None:
        self.record = record
        self.encoding = encoding
        self.code = record.start.code
        self.rows = record.rows
        self.isa = record.layout.isa
        self.form = record.form
        self.groups = range(STRIP // record.form.group)  # in a strip
        self._bytes = self.code.stack(self.rows * BLOCK)

    @abc.abstractmethod
    def accumulate(self, span: Value, inputs: list[Address], totals: list[Address]) -> None:
        """For each token of a tile, add the products of one of the record's spans with its inputs to its totals."""

    def prefetch_weights(self, strip: Value) -> None:
        """Prefetch this strip's part of the record after next."""
        record_bytes = self.record.layout.record.itemsize
        strip_bytes = record_bytes * STRIP // BLOCK
        for line in range(0, strip_bytes, CACHE_LINE):
            (self.record.start + (2 * record_bytes + strip * strip_bytes + line)).prefetch(level=2)

    def prefetch_inputs(self, inputs: Sequence[Address], column: Value) -> None:
        """Prefetch a strip's worth of a later tile's inputs."""
        tile_bytes = self.encoding.strip_bytes * len(inputs)
        for line in range(0, tile_bytes * STRIP // SPAN, CACHE_LINE):
            (inputs[0] + (_INPUT_PREFETCH_BYTES + column * tile_bytes // SPAN + line)).prefetch()

    def quad_at(self, column: Value | int) -> Address:
        return self._bytes + column * self.rows

    def quads(self, first_column: Value, columns: int) -> list[Value]:
        return [self.quad_at(first_column + column).load(I32, self.rows) for column in range(0, columns, 4)]


class _RequantizedRecord(_DecodedRecord):
    """For CPUs with an int8 dot product: the weights are rounded to int8, with one scale for each row's block."""

    def __init__(self, record: CodedRecord, encoding: Encoding) -> None:
        super().__init__(record, encoding)
        peak = self._peak()
        self._scale = peak.value * (1 / _INT8_PEAK)
        self._requantize(unit=256 * _INT8_PEAK / peak.value)

    def _peak(self) -> Variable:
        """For each row, the greatest magnitude that any code could have in this block."""
        extremes = min(self.form.values), max(self.form.values)
        peak = self.code.variable(self.code.constant(1e-30, F32, self.rows))
        with self.code.range(BLOCK // STRIP) as strip:
            for group in self.groups:
                scale, minimum = self._scale_and_minimum(strip, group)
                for value in extremes:
                    magnitude = abs(scale.fma(float(value), -minimum))
                    # Compared as integers, NaN is the greatest, so it reaches the results.
                    peak.value = magnitude.view(I32).at_least(peak.value.view(I32)).view(F32)
        return peak

    def _requantize(self, unit: Value) -> None:
        """Each code's byte becomes `byte * multiplier + addend` in 16 bits, of which the upper 8 are the new weight.

        `unit` is what a weight of one is in those 16 bits. The line is anchored at the middle code, which halves the
        error that rounding the multiplier causes.
        """
        form = self.form
        offset = self.isa.offset(form)
        middle = (min(form.values) + max(form.values)) // 2
        bytes_are_signed = offset + min(form.values) < 0
        shift_right = Value.shift_signed if bytes_are_signed else Value.__rshift__
        offset_and_rounding = 256 * self.isa.offset(_INT8_FORM) + 128
        with self.code.range(BLOCK // STRIP) as strip:
            self.prefetch_weights(strip)
            for group in self.groups:
                scale, minimum = self._scale_and_minimum(strip, group)
                multiplier = rounded(scale, unit)
                middle_weight = rounded(scale.fma(float(middle), -minimum), unit)
                addend = _in_both_halves(middle_weight - multiplier * (middle + offset) + offset_and_rounding)
                for column in range(group * form.group, (group + 1) * form.group, 4):
                    pairs = self.record.quad(strip, column // 4).view(I16)
                    low = shift_right(pairs << 8, 8) * _in_both_halves(multiplier) + addend
                    high = shift_right(pairs, 8) * _in_both_halves(multiplier) + addend
                    self.quad_at(strip * STRIP + column).store((low >> 8 | high & -256).view(I8))

    def _scale_and_minimum(self, strip: Value, group: int) -> tuple[Value, Value]:
        scale = self.record.group_factor("scales", strip, group)
        minimum = self.record.group_factor("mins", strip, group) if self.form.has_min else scale * 0.0
        return scale, minimum

    def accumulate(self, span: Value, inputs: list[Address], totals: list[Address]) -> None:
        sums = [self.code.variable(self._offset_correction(x).broadcast(self.rows)) for x in inputs]
        with self.code.range(SPAN, step=STRIP) as column:
            self.prefetch_inputs(inputs, column)
            quads = self.quads(span * SPAN + column, STRIP)
            so_far = [total.value for total in sums]
            _assign(sums, self.isa.dots(so_far, quads, [x + column for x in inputs], _INT8_FORM))
        for x, total, target in zip(inputs, sums, totals, strict=True):
            span_sum = total.value.to(F32) * (x + self.encoding.scale_at).load(F32)
            target.store(span_sum.fma(self._scale, target.load(F32, self.rows)))

    def _offset_correction(self, x: Address) -> Value:
        """What a span's sum starts from, so as to cancel the offset that makes the weights unsigned."""
        if self.encoding.offset:
            return (x + self.encoding.sums_at).load(I32)
        return self.code.constant(0, I32)


class _UnpackedRecord(_DecodedRecord):
    """For AVX2: the codes stay small and exact, and the instruction that widens their sums applies each group's scale.

    A minimum, or the offset that makes the codes unsigned, adds a multiple of the sum of each group's inputs. That
    multiple is the group's *correction*.
    """

    def __init__(self, record: CodedRecord, encoding: Encoding) -> None:
        super().__init__(record, encoding)
        form = self.form
        offset = self.isa.offset(form)
        group_count = BLOCK // form.group
        self._has_corrections = form.has_min or offset != 0
        self._vector_bytes = 4 * self.rows
        # Both have two int16 for each row: a group's scale twice, or the corrections of two neighbouring groups.
        self._scales = self.code.stack(self._vector_bytes * group_count)
        self._corrections = self.code.stack(self._vector_bytes * group_count // 2)
        with self.code.range(BLOCK // STRIP) as strip:
            self.prefetch_weights(strip)
            for column in range(0, STRIP, 4):
                self.quad_at(strip * STRIP + column).store(record.quad(strip, column // 4))
            for group in self.groups:
                number = strip * len(self.groups) + group
                scale = record.group_code("scales", strip, group)
                (self._scales + number * self._vector_bytes).store(_in_both_halves(scale))
                if self._has_corrections:
                    correction = -record.group_code("mins", strip, group) if form.has_min else scale * -offset
                    # Each group enters its pair from the top, and the second pushes the first down.
                    pair = self._corrections + number // 2 * self._vector_bytes
                    pair.store(pair.load(I32, self.rows) >> 16 | correction << 16)
        self._block_scale = record.block_factor("scales")
        self._block_minimum = record.block_factor("mins") if form.has_min else None

    def accumulate(self, span: Value, inputs: list[Address], totals: list[Address]) -> None:
        sums = self._scaled_dots(span, inputs)
        for x, total, target in zip(inputs, sums, totals, strict=True):
            correction = self._correction(span, x)
            if self._block_minimum is None:
                span_sum = (total.value + correction).to(F32) * self._block_scale
            else:
                span_sum = total.value.to(F32) * self._block_scale
                span_sum = correction.to(F32).fma(self._block_minimum, span_sum)
            target.store(span_sum.fma((x + self.encoding.scale_at).load(F32), target.load(F32, self.rows)))

    def _scaled_dots(self, span: Value, inputs: list[Address]) -> list[Variable]:
        """For each token, the sum over a span of its inputs times the codes and their groups' scales."""
        assert isinstance(self.isa, Avx2)
        form = self.form
        sums = [self.code.zeros(self.rows, I32) for _ in inputs]
        with self.code.range(SPAN, step=STRIP) as column:
            self.prefetch_inputs(inputs, column)
            for group in self.groups:
                first = column + group * form.group
                number = (span * SPAN + first) // form.group
                scale = (self._scales + number * self._vector_bytes).load(I16, 2 * self.rows)
                quads = self.quads(span * SPAN + first, form.group)
                so_far = [total.value for total in sums]
                _assign(sums, self.isa.dots(so_far, quads, [x + first for x in inputs], form, times=scale))
        return sums

    def _correction(self, span: Value, x: Address) -> Value:
        """The sum over a span's groups of each one's correction times the sum of its inputs."""
        assert isinstance(self.isa, Avx2)
        total = self.code.constant(0, I32, self.rows)
        if not self._has_corrections:
            return total
        pairs = SPAN // self.form.group // 2
        for pair in range(pairs):
            corrections = (self._corrections + (span * pairs + pair) * self._vector_bytes).load(I16, 2 * self.rows)
            input_sums = (x + (self.encoding.sums_at + 4 * pair)).load(I32).broadcast(self.rows).view(I16)
            total += self.isa.pair_sums(corrections, input_sums)
        return total
