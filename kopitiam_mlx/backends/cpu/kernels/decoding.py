"""Reading weights back out of a panel's records, in registers."""

from ....formats.form import Coded, Dense
from ....jit.vectors import F32, I8, I16, I32, Address, Value
from ..panels import STEP, Layout


def dense_column(layout: Layout, record: Address, column: Value | int) -> Value:
    assert isinstance(layout.form, Dense)
    rows = layout.isa.panel_rows
    return layout.isa.load_floats(record + column * (rows * layout.form.bits // 8), layout.form.dtype, rows)


class CodedRecord:
    def __init__(self, layout: Layout, start: Address) -> None:
        assert isinstance(layout.form, Coded)
        self.layout, self.form, self.start = layout, layout.form, start
        self.rows = layout.isa.panel_rows

    def quad(self, step: Value, index: int) -> Value:
        """Columns `4 * index` and on of one step: each weight's value plus the instruction set's offset."""
        form, isa = self.form, self.layout.isa
        words = self.start + self.layout.offset("codes") + step * (form.bits * 4 * self.rows)
        codes = None
        for low, width in self.layout.planes:
            word, place = divmod(index, 8 // width)
            plane = (words + (low + word) * 4 * self.rows).load(I32, self.rows)
            if width < 8:
                right = place * width - low
                plane = (plane >> right if right >= 0 else plane << -right) & ((2**width - 1) << low) * 0x01010101
            codes = plane if codes is None else codes | plane
        assert codes is not None
        offset = isa.offset(form)
        if form.codebook:
            return isa.lookup([value + offset for value in form.codebook], codes)
        return (codes.view(I8) + (offset - form.zero)).view(I32)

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
        if not form.grouped:
            return factor
        at = self.start + self.layout.offset(f"group_{field}") + (step * (STEP // form.group) + group) * self.rows
        return factor * at.load(I8, self.rows).to(I32).to(F32)
