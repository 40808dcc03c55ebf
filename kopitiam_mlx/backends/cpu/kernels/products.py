"""`x @ W.T` for a tile of tokens and 32 rows of W at a time, and the lookup of single rows."""

from ....formats.form import Coded, Dense
from ....jit.compiler import Float
from ....jit.vectors import F32, I8, I32, Address, Code, Value, Variable
from ..panels import STEP, Layout
from ..runtime.memory import CACHE_LINE
from .decoding import CodedRecord, dense_column
from .inputs import Encoding

LEVEL, AHEAD = range(2)  # the words of `streaming`
DENSE_UNROLL = 2


def product(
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
    spare: Address,
    spare_stride: Value,
    streaming: Address,
) -> None:
    """x is in the layout's `Encoding`. Strides say where, in bytes, the float32 results go.

    `spare` has room for each thread to decode one panel of a lattice, which pays if several tiles then read it.
    """
    stored, tile = spec
    rows, step_bytes = stored.isa.panel_rows, Encoding.of(stored).step_bytes
    add_record = _add_dense_record if isinstance(stored.form, Dense) else _add_coded_record

    def multiply(layout: Layout, panel: Address, row: Value, prefetcher: _Prefetcher) -> None:
        with code.range(tiles * tile, step=tile) as first_token:
            totals = [code.zeros(rows) for _ in range(tile)]
            with code.range(records) as record:
                first = x + (first_token * records + record * tile) * (layout.steps * step_bytes)
                inputs = [first + token * step_bytes for token in range(tile)]
                add_record(code, layout, panel + record * layout.record.itemsize, inputs, totals, prefetcher)
            row_bias = (bias + (task * task_rows + row) * 4).load(F32, rows)
            results = out + task * task_stride + thread * thread_stride + row * 4
            for token, total in enumerate(totals):
                (results + (first_token + token) * token_stride).store(total.value.fma(scale, row_bias))

    with code.range(task_rows, step=rows) as row:
        panel_bytes = records * stored.record.itemsize
        panel = weights + (task * task_rows + row) // rows * panel_bytes
        prefetcher = _Prefetcher(streaming, panel, panel_bytes, tiles)
        if not (expanded := stored.expanded):
            multiply(stored, panel, row, prefetcher)
        else:
            with code.when(tiles.equals(1)):
                multiply(stored, panel, row, prefetcher)
            with code.when(tiles > 1):
                own = spare + thread * spare_stride
                with code.range(records) as record:
                    target = CodedRecord(expanded, own + record * expanded.record.itemsize)
                    CodedRecord(stored, panel + record * stored.record.itemsize).expand(target)
                multiply(expanded, own, row, prefetcher)


class _Prefetcher:
    """One tile streams its panel from memory. Several fetch the next panel, spread evenly over all their passes."""

    def __init__(self, streaming: Address, panel: Address, panel_bytes: Value, tiles: Value) -> None:
        code, self.level = panel.code, streaming.word(LEVEL)
        self.start = panel + tiles.equals(1).where(streaming.word(AHEAD), panel_bytes)
        self.pace = code.integer(256) // tiles + (tiles > 1).to(tiles.element, False)  # in 256ths
        self.fetched = Variable(code, code.integer(0))

    def advance(self, size: int) -> None:
        at = self.start + (self.fetched.value >> 8)
        for level, is_chosen in ((1, self.level < 2), (2, self.level >= 2)):
            with at.code.when(is_chosen):
                for offset in range(0, size, CACHE_LINE):
                    (at + offset).prefetch(level)
        self.fetched.value += self.pace * size


def _add_dense_record(
    code: Code, layout: Layout, record: Address, inputs: list[Address], totals: list[Variable], prefetcher: _Prefetcher
) -> None:
    with code.range(STEP, step=DENSE_UNROLL) as first:
        prefetcher.advance(layout.record.itemsize * DENSE_UNROLL // STEP)
        for column in (first + offset for offset in range(DENSE_UNROLL)):
            weights = dense_column(layout, record, column)
            for x, total in zip(inputs, totals, strict=True):
                total.value = weights.fma((x + column * 4).load(F32), total.value)


def _add_coded_record(
    code: Code, layout: Layout, start: Address, inputs: list[Address], totals: list[Variable], prefetcher: _Prefetcher
) -> None:
    record, encoding = CodedRecord(layout, start), Encoding.of(layout)
    form, rows = record.form, record.rows
    with code.range(layout.steps) as step:
        prefetcher.advance(layout.record.itemsize // layout.steps)
        xs = [x + step * (len(inputs) * encoding.step_bytes) for x in inputs]
        for group in range(STEP // form.group):
            first = group * form.group
            sums = [x + (encoding.sums_at + 4 * group) for x in xs]
            quads = [record.quad(step, column // 4) for column in range(first, first + form.group, 4)]
            starts = [at.load(I32).broadcast(rows) if encoding.offset else code.constant(0, I32, rows) for at in sums]
            dots = layout.isa.dots(starts, quads, [x + first for x in xs], form)
            scale = record.group_factor("scales", step, group)
            for x, dot, total in zip(xs, dots, totals, strict=True):
                total.value = (dot.to(F32) * scale).fma((x + encoding.scale_at).load(F32), total.value)
            if form.has_min:
                minimum = record.group_factor("mins", step, group)
                for at, total in zip(sums, totals, strict=True):
                    total.value = minimum.fma(at.load(F32), total.value)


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
    """One task for each int64 id. out: float32 `[tokens, steps * 32]`."""
    form, rows = layout.form, layout.isa.panel_rows
    panel, lane = ids.word(token) // rows, ids.word(token) % rows
    with code.range(records) as index, code.range(layout.steps) as step:
        start = weights + (panel * records + index) * layout.record.itemsize
        target = out + ((token * records + index) * layout.steps + step) * (4 * STEP)
        if isinstance(form, Coded):
            _store_coded_step(CodedRecord(layout, start), step, lane, scale, target)
        else:
            with code.range(STEP) as column:
                (target + column * 4).store(dense_column(layout, start, column).lane(lane) * scale)


def _store_coded_step(record: CodedRecord, step: Value, lane: Value, scale: Value, target: Address) -> None:
    form = record.form
    for column in range(0, STEP, 4):
        group = column // form.group
        operands = record.quad(step, column // 4).lane(lane).broadcast(1).view(I8)
        values = (operands - record.layout.isa.offset(form)).to(I32).to(F32)
        values *= record.group_factor("scales", step, group).lane(lane)
        if form.has_min:
            values -= record.group_factor("mins", step, group).lane(lane)
        (target + column * 4).store(values * scale)
