"""The few primitives that differ between CPUs.

A *quad* is a vector with one int32 lane for each row of a panel, holding four consecutive weights as bytes.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...errors import UnsupportedError
from ...formats.form import Coded
from ...jit.compiler import cpu_features
from ...jit.vectors import F16, F32, I8, I16, I32, I64, VOID, Address, Code, Value, concatenated, vector_type


@dataclass(frozen=True)
class InstructionSet:
    """The portable set, which uses only LLVM's generic vector operations. The others override parts of it."""

    name: str = "portable"
    features: tuple[str, ...] = ()
    lanes: int = 4  # float32 values in a register
    registers: int = 16
    tile: int = 3  # the most tokens that one pass over coded weights serves

    has_dot: ClassVar[bool] = False  # whether one instruction multiplies any bytes and adds them to an int32

    @property
    def panel_rows(self) -> int:
        return 2 * self.lanes

    @property
    def float_tile(self) -> int:
        """The most rows of a float product whose sums, two registers each, leave room for the operands."""
        return self.registers * 3 // 8

    def offset(self, form: Coded) -> int:
        """What is added to a weight's value to make the byte that `dots` multiplies."""
        return form.zero if form.bits < 8 else 0

    def dots(self, sums: list[Value], quads: Sequence[Value], inputs: Sequence[Address], form: Coded) -> list[Value]:
        """For each token, its sum plus the products of the quads with the int8 values at its address."""
        for index, quad in enumerate(quads):
            sums = [self.dot(total, quad, self.four_inputs(x, index)) for total, x in zip(sums, inputs, strict=True)]
        return sums

    def four_inputs(self, x: Address, index: int) -> Value:
        return (x + 4 * index).load(I32).broadcast(self.panel_rows)

    def dot(self, total: Value, quad: Value, x: Value) -> Value:
        (quad_even, quad_odd), (x_even, x_odd) = _halves(quad.view(I16), 8), _halves(x.view(I16), 8)
        first, second = _halves((quad_even * x_even + quad_odd * x_odd).view(I32), 16)
        return total + first + second

    def with_field(self, codes: Value | None, word: Value, start: int, width: int, low: int) -> Value:
        """Each byte's bits from `low` up become a field of the word's byte, and those below come from `codes`."""
        right = start - low
        field = (word >> right if right >= 0 else word << -right) & ((2**width - 1) << low) * 0x01010101
        return field if codes is None else codes | field

    def widen_bytes(self, values: Value) -> Value:
        return values.to(I32)

    def lookup(self, table: Sequence[int], quad: Value) -> Value:
        """Replace each byte by its entry in a table of at most 16."""
        codes = quad.view(I8)
        choices = [quad.code.constant(entry, I8, codes.lanes) for entry in table]
        bit = 1
        while len(choices) > 1:
            clear = (codes & bit).equals(0)
            choices = [clear.where(even, odd) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
            bit *= 2
        return choices[0].view(I32)

    def gather(self, table: Address, indices: Value) -> Value:
        """An int32 from the table for each lane."""
        return concatenated([(table + 4 * indices.lane(lane).to(I64)).load(I32, 1) for lane in range(indices.lanes)])

    def widen_half(self, bits: Value) -> Value:
        """float16, given as int16, to float32. Without an instruction for it LLVM would call a library."""
        wide = bits.to(I32)
        magnitude = (wide & 0x7FFF) << 13
        finite = (magnitude.view(F32) * 2.0**112).view(I32)
        return ((magnitude < 0x0F800000).where(finite, magnitude | 0x7F800000) | wide & -(2**31)).view(F32)

    def narrow_to_half(self, values: Value) -> Value:
        """float32 to the nearest float16, as int16."""
        bits = values.view(I32)
        magnitude = bits & 0x7FFFFFFF
        normal = (magnitude - 0x37FFF001 + (magnitude >> 13 & 1)) >> 13
        subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
        finite = (magnitude < 0x38800000).where(subnormal, normal.at_most(0x7C00))
        return ((magnitude <= 0x7F800000).where(finite, 0x7E00) | bits >> 16 & 0x8000).to(I16)

    def load_floats(self, at: Address, dtype: str, lanes: int) -> Value:
        if dtype == "float32":
            return at.load(F32, lanes)
        bits = at.load(I16, lanes)
        return self.widen_half(bits) if dtype == "float16" else (bits.to(I32, signed=False) << 16).view(F32)

    def store_floats(self, at: Address, dtype: str, values: Value) -> None:
        if dtype == "bfloat16":
            bits = values.view(I32)
            values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
        at.store(self.narrow_to_half(values) if dtype == "float16" else values)

    def pinned(self, value: Value) -> Value:
        """See `Code.pinned`."""
        return value

    def pause(self, code: Code) -> None:
        """Tell the core that this is a spin loop."""

    def native(self, intrinsic: str, result: object, *operands: Value) -> Value:
        """Apply an intrinsic to operands that are two registers wide."""
        halves = zip(*(operand.split(2) for operand in operands), strict=True)
        kind = vector_type(result, self.lanes * 32 // result.width)  # type: ignore[attr-defined]
        return concatenated([operands[0].code.call(intrinsic, kind, *(part.raw for part in half)) for half in halves])


def _halves(words: Value, bits: int) -> tuple[Value, Value]:
    return (words << bits).shift_signed(bits), words.shift_signed(bits)


@dataclass(frozen=True)
class _Native(InstructionSet):
    shuffle: str = ""
    register_class: str = ""

    def pinned(self, value: Value) -> Value:
        return concatenated([value.code.pinned(half, self.register_class) for half in value.split(2)])

    def lookup(self, table: Sequence[int], quad: Value) -> Value:
        sixteen = [*table, *[0] * (16 - len(table))]
        entries = quad.code.constant(sixteen * (quad.lanes // 4), I8)
        return self.native(self.shuffle, I8, entries, quad.view(I8)).view(I32)

    def widen_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def narrow_to_half(self, values: Value) -> Value:
        return values.to(F16).view(I16)


@dataclass(frozen=True)
class _X86(_Native):
    """x86 multiplies unsigned weights by signed inputs."""

    def offset(self, form: Coded) -> int:
        return -min(form.values)

    def pause(self, code: Code) -> None:
        code.call("llvm.x86.sse2.pause", VOID)


@dataclass(frozen=True)
class _Avx512Vnni(_X86):
    has_dot = True

    def dot(self, total: Value, quad: Value, x: Value) -> Value:
        return self.native("llvm.x86.avx512.vpdpbusd.512", I32, total, quad.view(I8), x.view(I8))

    def gather(self, table: Address, indices: Value) -> Value:
        code, name = table.code, "llvm.x86.avx512.mask.gather.dpi.512"
        zeros = code.constant(0, I32, self.lanes)
        halves = ((zeros.raw, table.raw, half.raw, zeros.equals(0).raw, I32(4)) for half in indices.split(2))
        return concatenated([code.call(name, zeros.raw.type, *operands) for operands in halves])


@dataclass(frozen=True)
class Avx2(_X86):
    """Pairs of products are summed in int16 for as long as that can't saturate. Widening them multiplies for free."""

    def pair_sums(self, first: Value, second: Value) -> Value:
        return self.native("llvm.x86.avx2.pmadd.wd", I32, first, second)

    @staticmethod
    def _quads_in_int16(form: Coded) -> int:
        return 32767 // (2 * 127 * (max(form.values) - min(form.values)))

    def offset(self, form: Coded) -> int:
        return super().offset(form) if self._quads_in_int16(form) else 0

    def dots(
        self,
        sums: list[Value],
        quads: Sequence[Value],
        inputs: Sequence[Address],
        form: Coded,
        times: Value | None = None,
    ) -> list[Value]:
        code, run = quads[0].code, self._quads_in_int16(form)
        times = code.constant(1, I16, 2 * self.panel_rows) if times is None else times
        sums, pending = list(sums), dict[int, Value]()
        for index, quad in enumerate(quads):
            weights = quad.view(I8)
            for token, address in enumerate(inputs):
                x, unsigned = self.four_inputs(address, index).view(I8), weights
                if not run:  # The weights are signed: move their signs to the inputs.
                    x = self.native("llvm.x86.avx2.psign.b", I8, x, weights)
                    unsigned = (weights < 0).where(0 - weights, weights)
                pairs = self.native("llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, x)
                if token in pending:
                    pairs = self.pinned(pairs + pending.pop(token))
                if run and (index + 1) % run and index + 1 < len(quads):
                    pending[token] = pairs
                else:
                    sums[token] = self.pinned(sums[token] + self.pair_sums(pairs, times))
        return sums


@dataclass(frozen=True)
class _ArmDot(_Native):
    has_dot = True

    def four_inputs(self, x: Address, index: int) -> Value:
        # sdot can take its inputs from one lane of a register.
        return (x + 16 * (index // 4)).load(I32, 4).pick([index % 4] * self.panel_rows)

    def dot(self, total: Value, quad: Value, x: Value) -> Value:
        return self.native("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, quad.view(I8), x.view(I8))

    def with_field(self, codes: Value | None, word: Value, start: int, width: int, low: int) -> Value:
        # Arm shifts bytes, and can shift one into another.
        field = word.view(I8) >> start & 2**width - 1
        if codes is None:
            return field.view(I32)
        halves = zip(codes.view(I8).split(2), field.split(2), strict=True)
        name, kind = "llvm.aarch64.neon.vsli.v16i8", vector_type(I8, 16)
        return concatenated([word.code.call(name, kind, a.raw, b.raw, I32(low)) for a, b in halves]).view(I32)

    def widen_bytes(self, values: Value) -> Value:
        return values.code.pinned(values.to(I16), "w").to(I32)  # In one step, LLVM takes twice the instructions.

    def pause(self, code: Code) -> None:
        code.call("llvm.aarch64.isb", VOID, I32(15))


_AVX2_FEATURES = ("avx2", "fma", "f16c")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512vl", "avx512vnni")
INSTRUCTION_SETS = {  # fastest first
    entry.name: entry
    for entry in (
        _Avx512Vnni("avx512-vnni", _AVX512_FEATURES, 16, 32, 6, "llvm.x86.avx512.pshuf.b.512", "v"),
        Avx2("avx2", _AVX2_FEATURES, 8, 16, 4, "llvm.x86.avx2.pshuf.b", "x"),
        _ArmDot("arm-dot", ("neon", "dotprod"), 4, 32, 6, "llvm.aarch64.neon.tbl1.v16i8", "w"),
        InstructionSet(),
    )
}


def available() -> list[InstructionSet]:
    return [entry for entry in INSTRUCTION_SETS.values() if cpu_features().issuperset(entry.features)]


def chosen() -> InstructionSet:
    """The fastest set that this CPU has, or the one that KOPITIAM_ISA names."""
    usable = {entry.name: entry for entry in available()}
    name = os.environ.get("KOPITIAM_ISA") or next(iter(usable))
    if name not in usable:
        raise UnsupportedError(f"KOPITIAM_ISA is {name!r}, but this CPU has only {', '.join(usable)}")
    return usable[name]
