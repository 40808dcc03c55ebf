"""`x @ W.T` for a few tokens, and the lookup of single rows.

A vector has one lane for each row of a panel, so a product needs no sums across lanes. Tokens go in *tiles*: one pass
over a panel decodes its weights in registers, and adds to an accumulator for each token of a tile.
"""

import functools
from typing import NamedTuple

from ....formats.form import Coded, Dense
from ....jit.compiler import Float
from ....jit.vectors import F32, I8, I32, Address, Code, Value, Variable
from ..panels import STRIP, Layout
from ..runtime.memory import CACHE_LINE
from .decoding import CodedRecord, dense_column
from .inputs import Encoding

PREFETCH_LEVEL, PREFETCH_DISTANCE = range(2)  # the words of a product's `prefetch` argument
DENSE_UNROLL = 2
_PACE_BITS = 8  # The prefetcher counts in 256ths of a byte, so that its pace can be a fraction.


class ProductSpec(NamedTuple):
    """What a product is compiled for."""

    layout: Layout
    tile: int  # tokens in a tile


def product(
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
    spare: Address,
    spare_stride: Value,
    prefetch: Address,
) -> None:
    """Multiply all the tokens by one task's `task_rows` rows of the matrix, and apply the scale and the bias.

    weights: `[panels, records]`. x: `[tiles, strips, tile]` in the layout's `Encoding`. Strides in bytes say where
    the float32 results go. The loops go over the task's panels, the tiles, and then a panel's records.

    `spare` has space for each thread to decode one panel of a lattice, which pays if several tiles then read it.
    """
    packed, tile = spec
    rows = packed.isa.panel_rows
    strip_bytes = Encoding.of(packed).strip_bytes
    add_record = _add_dense_record if isinstance(packed.form, Dense) else _add_coded_record

    def multiply(layout: Layout, panel: Address, row: Value, prefetcher: _Prefetcher) -> None:
        with code.range(tiles * tile, step=tile) as first_token:
            totals = [code.zeros(rows) for _ in range(tile)]
            with code.range(records) as record:
                first = x + (first_token * records + record * tile) * (layout.strips * strip_bytes)
                inputs = [first + token * strip_bytes for token in range(tile)]
                add_record(code, layout, panel + record * layout.record.itemsize, inputs, totals, prefetcher)
            row_bias = (bias + (task * task_rows + row) * 4).load(F32, rows)
            results = out + task * task_stride + thread * thread_stride + row * 4
            for token, total in enumerate(totals):
                (results + (first_token + token) * token_stride).store(total.value.fma(scale, row_bias))

    with code.range(task_rows, step=rows) as row:
        panel_bytes = records * packed.record.itemsize
        panel = weights + (task * task_rows + row) // rows * panel_bytes
        prefetcher = _Prefetcher(prefetch, panel, panel_bytes, tiles)
        expanded = packed.expanded
        if expanded is None:
            multiply(packed, panel, row, prefetcher)
        else:
            with code.when(tiles.equals(1)):
                multiply(packed, panel, row, prefetcher)
            with code.when(tiles > 1):
                expanded_panel = spare + thread * spare_stride
                with code.range(records) as record:
                    target = CodedRecord(expanded, expanded_panel + record * expanded.record.itemsize)
                    CodedRecord(packed, panel + record * packed.record.itemsize).expand(target)
                multiply(expanded, expanded_panel, row, prefetcher)


class _Prefetcher:
    """Fetches weights ahead of their use.

    A single tile streams its panel from memory, so this runs a fixed distance ahead. Several tiles reread a panel from
    the CPU's cache, so this fetches the next panel, spread evenly over all their passes.
    """

    def __init__(self, settings: Address, panel: Address, panel_bytes: Value, tiles: Value) -> None:
        code = panel.code
        self._level = settings.word(PREFETCH_LEVEL)
        self._start = panel + tiles.equals(1).where(settings.word(PREFETCH_DISTANCE), panel_bytes)
        # With several tiles the pace is rounded up, so that it covers the whole panel.
        self._pace = code.integer(1 << _PACE_BITS) // tiles + (tiles > 1).to(tiles.element, signed=False)
        self._progress = code.variable(0)

    def advance(self, size: int) -> None:
        """Prefetch in return for `size` bytes that are about to be read."""
        ahead = self._start + (self._progress.value >> _PACE_BITS)
        # The level is a part of the instruction, so the code has both and chooses at run time.
        for level, is_chosen in ((1, self._level < 2), (2, self._level >= 2)):
            with ahead.code.when(is_chosen):
                for offset in range(0, size, CACHE_LINE):
                    (ahead + offset).prefetch(level)
        self._progress.value += self._pace * size


def _add_dense_record(
    code: Code, layout: Layout, record: Address, inputs: list[Address], totals: list[Variable], prefetcher: _Prefetcher
) -> None:
    """Add one record's products to each token's accumulator, a column at a time."""
    with code.range(STRIP, step=DENSE_UNROLL) as first:
        prefetcher.advance(layout.record.itemsize * DENSE_UNROLL // STRIP)
        for offset in range(DENSE_UNROLL):
            column = first + offset
            weights = dense_column(layout, record, column)
            for x, total in zip(inputs, totals, strict=True):
                total.value = weights.fma((x + column * 4).load(F32), total.value)


def _add_coded_record(
    code: Code, layout: Layout, start: Address, inputs: list[Address], totals: list[Variable], prefetcher: _Prefetcher
) -> None:
    """Add one record's products to each token's accumulator."""
    record = CodedRecord(layout, start)
    strip_bytes = Encoding.of(layout).strip_bytes
    at_once = layout.isa.tokens_at_once(record.form)
    with code.range(layout.strips) as strip:
        prefetcher.advance(layout.record.itemsize // layout.strips)
        strip_inputs = [x + strip * (len(inputs) * strip_bytes) for x in inputs]
        for number in range(STRIP // record.form.group):
            group = _WeightGroup(record, strip, number)
            for first in range(0, len(inputs), at_once):
                turn = slice(first, first + at_once)
                group.add_products(strip_inputs[turn], totals[turn])


class _WeightGroup:
    """The weights of a strip that share a scale, decoded in registers."""

    def __init__(self, record: CodedRecord, strip: Value, number: int) -> None:
        self._record = record
        self._number = number
        self._first = number * record.form.group
        columns = range(self._first, self._first + record.form.group, 4)
        self._quads = [record.quad(strip, column // 4) for column in columns]
        # A factor is decoded when it is first needed, so that it takes no registers before then.
        self._factor = functools.cache(lambda field: record.group_factor(field, strip, number))

    def add_products(self, inputs: list[Address], totals: list[Variable]) -> None:
        """For each token, add the scaled integer dot product with its encoded strip to its total."""
        record = self._record
        encoding = Encoding.of(record.layout)
        input_sums = [x + (encoding.sums_at + 4 * self._number) for x in inputs]
        if encoding.offset:  # Each sum starts from the number that cancels the weights' offset.
            starts = [input_sum.load(I32).broadcast(record.rows) for input_sum in input_sums]
        else:
            starts = [record.start.code.constant(0, I32, record.rows) for _ in inputs]
        dots = record.layout.isa.dots(starts, self._quads, [x + self._first for x in inputs], record.form)

        for x, dot, total in zip(inputs, dots, totals, strict=True):
            total.value = (dot.to(F32) * self._factor("scales")).fma((x + encoding.scale_at).load(F32), total.value)
        if record.form.has_min:
            for input_sum, total in zip(input_sums, totals, strict=True):
                total.value = self._factor("mins").fma(input_sum.load(F32), total.value)


def lookup(
    code: Code,
    layout: Layout,
    token: Value,
    thread: Value,
    *,
    weights: Address,
    records: Value,
    scale: Float,
    ids: Address,
    out: Address,
) -> None:
    """Dequantize the row that one token's id names. ids: int64 `[tokens]`. out: float32 `[tokens, padded columns]`."""
    panel = ids.word(token) // layout.isa.panel_rows
    lane = ids.word(token) % layout.isa.panel_rows
    with code.range(records) as index, code.range(layout.strips) as strip:
        start = weights + (panel * records + index) * layout.record.itemsize
        target = out + ((token * records + index) * layout.strips + strip) * (4 * STRIP)
        if isinstance(layout.form, Coded):
            _store_coded_strip(CodedRecord(layout, start), strip, lane, scale, target)
        else:
            with code.range(STRIP) as column:
                (target + column * 4).store(dense_column(layout, start, column).lane(lane) * scale)


def _store_coded_strip(record: CodedRecord, strip: Value, lane: Value, scale: Value, target: Address) -> None:
    """Decode one strip for all of a panel's rows, and store the lane that is wanted."""
    form = record.form
    for column in range(0, STRIP, 4):
        group = column // form.group
        operands = record.quad(strip, column // 4).lane(lane).broadcast(1).view(I8)
        values = (operands - record.layout.isa.offset(form)).to(I32).to(F32)
        values *= record.group_factor("scales", strip, group).lane(lane)
        if form.has_min:
            values -= record.group_factor("mins", strip, group).lane(lane)
        (target + column * 4).store(values * scale)
