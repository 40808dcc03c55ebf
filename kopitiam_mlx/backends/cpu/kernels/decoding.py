"""Reading weights back out of a panel's records, in registers."""

import functools
import operator

from ....formats.form import Coded, Dense
from ....jit.vectors import F32, I8, I16, I32, Address, Value
from ..panels import NIBBLE_COLUMNS, STEP, Layout


def dense_column(layout: Layout, record: Address, column: Value | int) -> Value:
    assert isinstance(layout.form, Dense)
    rows = layout.isa.panel_rows
    return layout.isa.load_floats(record + column * (rows * layout.form.bits // 8), layout.form.dtype, rows)


class CodedRecord:
    def __init__(self, layout: Layout, start: Address) -> None:
        assert isinstance(layout.form, Coded)
        self.layout, self.form, self.start = layout, layout.form, start
        self.rows = layout.isa.panel_rows
        self._decoded: dict[int, Value] = {}

    def _place(self, step: Value, word: int) -> Address:
        return self.start + self.layout.offset("codes") + (step * self.form.words + word) * (4 * self.rows)

    def word(self, step: Value, index: int) -> Value:
        """One word of a step's planes. A record is only ever asked about one `step`, which a loop counts."""
        lattice, isa = self.form.lattice, self.layout.isa
        if not lattice:
            return self._place(step, index).load(I32, self.rows)
        if index not in self._decoded:
            stored = [self._place(step, word).load(I32, self.rows) for word in range(lattice.words)]
            look_up = functools.partial(isa.gather, self._points)
            self._decoded[index] = lattice.codes(index, stored, self._rest(step), look_up, 4)
        return self._decoded[index]

    @functools.cached_property
    def _points(self) -> Address:
        assert self.form.lattice
        return self.start.code.table(self.form.lattice.table(NIBBLE_COLUMNS).tobytes())

    def _rest(self, step: Value) -> Value:
        size = self.form.side_fields["group_scales"][0].itemsize
        first = self.start + self.layout.offset("group_scales") + step * (size * self.rows)
        parts = ((first + byte * self.rows).load(I8, self.rows).to(I32, False) << 8 * byte for byte in range(size))
        return functools.reduce(operator.or_, parts)

    def expand(self, target: "CodedRecord") -> None:
        """Decode a lattice's record."""
        assert self.form.lattice
        target.start.store(self.start.load(I16, self.rows))  # the block's scales
        with self.start.code.range(self.layout.steps) as step:
            for word in range(4):
                target._place(step, word).store(self.word(step, word))
            for group in range(self.form.lattice.groups):
                target._group("scales", step, group).store(self.form.lattice.scale(self._rest(step), group).to(I8))

    def _group(self, field: str, step: Value, group: int) -> Address:
        return (
            self.start + self.layout.offset(f"group_{field}") + (step * (STEP // self.form.group) + group) * self.rows
        )

    def quad(self, step: Value, index: int) -> Value:
        """Columns `4 * index` and on of one step: each weight's value plus the instruction set's offset."""
        form, isa = self.form, self.layout.isa
        codes = None
        for low, width in self.layout.planes:
            word, place = divmod(index, 8 // width)
            plane = self.word(step, low + word)
            codes = plane if width == 8 else isa.with_field(codes, plane, place * width, width, low)
        assert codes is not None
        offset = isa.offset(form)
        if form.codebook:
            return isa.lookup([value + offset for value in form.codebook], codes)
        return codes if form.bits == 8 else (codes.view(I8) + (offset - form.zero)).view(I32)

    def block_factor(self, field: str, index: int = 0) -> Value:
        """A block's scale or minimum. The form's constant factor is left for the end of the sum."""
        at = self.start + (self.layout.offset(field) + index * self.rows * self.form.scale_dtype.itemsize)
        if self.form.encoding == "f16":
            return self.layout.isa.widen_half(at.load(I16, self.rows))
        byte = at.load(I8, self.rows)
        if self.form.encoding == "ue4m3":
            return self.layout.isa.widen_half(byte.to(I16, False) << 7) * 128.0
        exponent = byte.to(I32, False)
        return (exponent < 2).where(0x200000 << (exponent & 1), (exponent - 1) << 23).view(F32)

    def group_factor(self, field: str, step: Value, group: int) -> Value:
        """The whole scale or minimum of one group of one step."""
        form = self.form
        factor = self.block_factor(field, group if form.block < STEP else 0)
        return factor * self.group_code(field, step, group).to(F32) if form.grouped else factor

    def group_code(self, field: str, step: Value, group: int) -> Value:
        """What a group multiplies its block's scale or minimum by, as int32."""
        if not self.form.grouped:
            return self.start.code.constant(1, I32, self.rows)
        if self.form.lattice:
            return self.form.lattice.scale(self._rest(step), group)
        return self.layout.isa.widen_bytes(self._group(field, step, group).load(I8, self.rows))
