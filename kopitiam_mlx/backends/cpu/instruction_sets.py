"""The few primitives that differ between CPUs.

A *quad* is a vector with one int32 lane for each row of a panel, holding four consecutive weights as bytes.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import ir

from ...errors import UnsupportedError
from ...formats.form import Coded
from ...jit.compiler import cpu_features
from ...jit.vectors import F16, F32, I8, I16, I32, I64, VOID, Address, Code, Value, concatenated, folded, vector_type

# The bit patterns of some float32 and float16 numbers.
_FLOAT_INFINITY = 0x7F800000
_FLOAT_ONE_HALF = 0x3F000000
_SMALLEST_NORMAL_HALF = 0x38800000  # as a float32
_HALF_INFINITY = 0x7C00
_HALF_NAN = 0x7E00
# By the number of int32 lanes in the result.
_X86_PAIR_DOTS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class InstructionSet:
    """The portable set, which uses only LLVM's generic vector operations. The others override parts of it."""

    name: str = "portable"
    features: tuple[str, ...] = ()
    lanes: int = 4  # float32 values in a register
    registers: int = 16
    tile: int = 3  # the most tokens that one pass over coded weights serves

    has_dot: ClassVar[bool] = False  # whether one instruction multiplies any bytes and adds them to an int32
    has_signed_dot: ClassVar[bool] = False  # whether it takes signed bytes on both sides

    @property
    def panel_rows(self) -> int:
        """The rows in a panel. A vector with a lane for each fills two registers."""
        return 2 * self.lanes

    @property
    def accumulators(self) -> int:
        """The registers that can hold sums, with a quarter left for the operands."""
        return self.registers * 3 // 4

    @property
    def float_tile(self) -> int:
        """The most tokens that one pass over dense weights serves. Each has two accumulators."""
        return self.accumulators // 2

    def tokens_at_once(self, form: Coded) -> int:
        """How many of a tile's tokens a group of weights multiplies together. The rest wait for their turn."""
        return self.tile

    def offset(self, form: Coded) -> int:
        """What is added to a weight's value to make the byte that `dots` multiplies."""
        return form.zero if form.bits < 8 else 0

    def dots(self, sums: list[Value], quads: Sequence[Value], inputs: Sequence[Address], form: Coded) -> list[Value]:
        """For each token, its sum plus the products of the quads with the int8 values at its address."""
        for index, quad in enumerate(quads):
            sums = [self.dot(total, quad, self.four_inputs(x, index)) for total, x in zip(sums, inputs, strict=True)]
        return sums

    def four_inputs(self, x: Address, index: int) -> Value:
        """The four int8 inputs that quad number `index` multiplies, in every lane."""
        return (x + 4 * index).load(I32).broadcast(self.panel_rows)

    def dot(self, total: Value, quad: Value, x: Value) -> Value:
        """Add to each int32 lane the dot product of its four bytes in `quad` and in `x`."""
        quad_even, quad_odd = _halves(quad.view(I16), 8)
        x_even, x_odd = _halves(x.view(I16), 8)
        first, second = _halves((quad_even * x_even + quad_odd * x_odd).view(I32), 16)
        return total + first + second

    def pair_dots(self, total: Value, left: Value, right: Value) -> Value:
        """Add to each int32 lane the dot product of its two int16 numbers in `left` and in `right`."""
        products = left.to(I32) * right.to(I32)
        return total + folded([products], run=2, left=1)

    def with_field(self, codes: Value | None, word: Value, start: int, width: int, low: int) -> Value:
        """Add one plane to a quad's codes.

        In each byte, the `width` bits of `word` from bit `start` go to bit `low`, above those that `codes` has.
        """
        distance = start - low
        moved = word >> distance if distance >= 0 else word << -distance
        byte_mask = (2**width - 1) << low
        field = moved & byte_mask * 0x01010101
        return field if codes is None else codes | field

    def widen_bytes(self, values: Value) -> Value:
        """Sign-extend int8 to int32."""
        return values.to(I32)

    def lookup(self, table: Sequence[int], quad: Value) -> Value:
        """Replace each byte by its entry in a table of at most 16."""
        codes = quad.view(I8)
        choices = [quad.code.constant(entry, I8, codes.lanes) for entry in table]
        bit = 1  # Each bit of the code, from the lowest up, halves the choices.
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
        finite = (magnitude.view(F32) * 2.0**112).view(I32)  # The exponents' biases differ by 112.
        is_finite = magnitude < _HALF_INFINITY << 13
        unsigned = is_finite.where(finite, magnitude | _FLOAT_INFINITY)
        sign = wide & -(2**31)
        return (unsigned | sign).view(F32)

    def narrow_to_half(self, values: Value) -> Value:
        """float32 to the nearest float16, as int16."""
        bits = values.view(I32)
        magnitude = bits & 0x7FFFFFFF
        # This changes the exponent's bias by 112, and rounds the 13 dropped bits to nearest, with ties to even.
        normal = (magnitude - ((112 << 23) - 0xFFF) + (magnitude >> 13 & 1)) >> 13
        # Adding 0.5 leaves a subnormal float16's bits, rounded, at the bottom of the float32.
        subnormal = (magnitude.view(F32) + 0.5).view(I32) - _FLOAT_ONE_HALF
        number = (magnitude < _SMALLEST_NORMAL_HALF).where(subnormal, normal.at_most(_HALF_INFINITY))
        unsigned = (magnitude <= _FLOAT_INFINITY).where(number, _HALF_NAN)
        sign = bits >> 16 & 0x8000
        return (unsigned | sign).to(I16)

    def load_floats(self, at: Address, dtype: str, lanes: int) -> Value:
        """Load numbers of a float dtype, as float32."""
        if dtype == "float32":
            return at.load(F32, lanes)
        bits = at.load(I16, lanes)
        if dtype == "float16":
            return self.widen_half(bits)
        return (bits.to(I32, signed=False) << 16).view(F32)

    def store_floats(self, at: Address, dtype: str, values: Value) -> None:
        """Store float32 values in a float dtype, rounded to nearest with ties to even."""
        if dtype == "bfloat16":
            bits = values.view(I32)
            values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
        elif dtype == "float16":
            values = self.narrow_to_half(values)
        at.store(values)

    def pinned(self, value: Value) -> Value:
        """See `Code.pinned`."""
        return value

    def pause(self, code: Code) -> None:
        """Tell the core that this is a spin loop."""

    def native(self, intrinsic: str, result: ir.IntType, *operands: Value) -> Value:
        """Apply an intrinsic to operands that are one or more registers wide."""
        count = operands[0].view(I32).lanes // self.lanes
        registers = zip(*(operand.split(count) for operand in operands), strict=True)
        kind = vector_type(result, self.lanes * 32 // result.width)
        return concatenated(
            [operands[0].code.call(intrinsic, kind, *(part.raw for part in parts)) for parts in registers]
        )


def _halves(words: Value, bits: int) -> tuple[Value, Value]:
    """The low and the high half of each lane, sign-extended."""
    return (words << bits).shift_signed(bits), words.shift_signed(bits)


@dataclass(frozen=True)
class _Native(InstructionSet):
    """A set with instructions for float16 and for shuffling bytes."""

    shuffle: str = ""  # the intrinsic that looks bytes up in a table of 16
    register_class: str = ""  # the letter for a vector register in inline assembly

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

    def pair_dots(self, total: Value, left: Value, right: Value) -> Value:
        lanes = math.gcd(total.lanes, self.lanes)
        registers = total.lanes // lanes
        operands = zip(left.split(registers), right.split(registers), strict=True)
        kind = vector_type(I32, lanes)
        return total + concatenated([total.code.call(_X86_PAIR_DOTS[lanes], kind, a.raw, b.raw) for a, b in operands])

    def pause(self, code: Code) -> None:
        code.call("llvm.x86.sse2.pause", VOID)


@dataclass(frozen=True)
class _Avx512Vnni(_X86):
    has_dot = True

    def dot(self, total: Value, quad: Value, x: Value) -> Value:
        return self.native("llvm.x86.avx512.vpdpbusd.512", I32, total, quad.view(I8), x.view(I8))

    def gather(self, table: Address, indices: Value) -> Value:
        code = table.code
        zeros = code.constant(0, I32, self.lanes)
        halves = []
        for half in indices.split(2):
            every_lane = zeros.equals(0)
            operands = zeros.raw, table.raw, half.raw, every_lane.raw, I32(4)
            halves.append(code.call("llvm.x86.avx512.mask.gather.dpi.512", zeros.raw.type, *operands))
        return concatenated(halves)


@dataclass(frozen=True)
class Avx2(_X86):
    """AVX2, which has no int8 dot product.

    Pairs of products are summed in int16 for as long as that can't saturate. The instruction that then widens them also
    multiplies, so it can apply a scale for free.
    """

    def pair_sums(self, first: Value, second: Value) -> Value:
        """Multiply int16 lanes, and add each neighbouring pair of products into an int32."""
        return self.native("llvm.x86.avx2.pmadd.wd", I32, first, second)

    @staticmethod
    def _quads_in_int16(form: Coded) -> int:
        """How many quads' products an int16 can sum. It is zero if even one could saturate, as with 8-bit codes."""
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
        """`times` multiplies each row's products. It has two equal int16 lanes for each row."""
        if times is None:
            times = quads[0].code.constant(1, I16, 2 * self.panel_rows)
        quads_in_int16 = self._quads_in_int16(form)
        weights_are_signed = quads_in_int16 == 0
        sums = list(sums)
        pending: dict[int, Value] = {}  # each token's int16 sums that haven't been widened yet
        for index, quad in enumerate(quads):
            weights = quad.view(I8)
            must_widen = weights_are_signed or (index + 1) % quads_in_int16 == 0 or index + 1 == len(quads)
            for token, address in enumerate(inputs):
                x = self.four_inputs(address, index).view(I8)
                unsigned = weights
                if weights_are_signed:  # The instruction needs them unsigned, so their signs move to the inputs.
                    x = self.native("llvm.x86.avx2.psign.b", I8, x, weights)
                    unsigned = (weights < 0).where(0 - weights, weights)
                pairs = self.native("llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, x)
                if token in pending:
                    pairs = self.pinned(pairs + pending.pop(token))
                if must_widen:
                    sums[token] = self.pinned(sums[token] + self.pair_sums(pairs, times))
                else:
                    pending[token] = pairs
        return sums


@dataclass(frozen=True)
class _ArmDot(_Native):
    has_dot = True
    has_signed_dot = True

    def tokens_at_once(self, form: Coded) -> int:
        # A whole tile's integer sums and inputs would spill its totals. A group of 16 is small enough to stay in
        # registers for a second turn. With AVX-512, turns were slower than the spills.
        return self.tile // 2 if form.group == 16 else self.tile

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
        name = "llvm.aarch64.neon.vsli.v16i8"
        kind = vector_type(I8, 16)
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
        _Avx512Vnni(
            "avx512-vnni",
            _AVX512_FEATURES,
            lanes=16,
            registers=32,
            tile=6,
            shuffle="llvm.x86.avx512.pshuf.b.512",
            register_class="v",
        ),
        Avx2(
            "avx2", _AVX2_FEATURES, lanes=8, registers=16, tile=4, shuffle="llvm.x86.avx2.pshuf.b", register_class="x"
        ),
        _ArmDot(
            "arm-dot",
            ("neon", "dotprod"),
            lanes=4,
            registers=32,
            tile=6,
            shuffle="llvm.aarch64.neon.tbl1.v16i8",
            register_class="w",
        ),
        InstructionSet(),
    )
}


def available() -> list[InstructionSet]:
    """The sets that this CPU has, fastest first."""
    return [entry for entry in INSTRUCTION_SETS.values() if cpu_features().issuperset(entry.features)]


def chosen() -> InstructionSet:
    """The fastest set that this CPU has, or the one that KOPITIAM_ISA names."""
    usable = {entry.name: entry for entry in available()}
    name = os.environ.get("KOPITIAM_ISA") or next(iter(usable))
    if name not in usable:
        raise UnsupportedError(f"KOPITIAM_ISA is {name!r}, but this CPU has only {', '.join(usable)}")
    return usable[name]
