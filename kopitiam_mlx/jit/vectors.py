"""The language that kernels are written in: arithmetic on scalars and vectors, which emits LLVM IR as it runs.

Python's own `for` and `if` happen at compile time. `code.range` and `code.when` happen at run time.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
VOID = ir.VoidType()
_BITS = {F16: 16, F32: 32} | {ir.IntType(bits): bits for bits in (1, 8, 16, 32, 64)}


def vector_type(element: ir.Type, lanes: int | None) -> ir.Type:
    """LLVM's type for a vector of this many lanes, or for a scalar if there are none."""
    return ir.VectorType(element, lanes) if lanes else element


@functools.lru_cache(maxsize=1024)
def _shuffle_mask(lanes: tuple[int, ...]) -> ir.Constant:
    """Unrolled kernels use a few masks many times, and making each anew would take most of the time of emitting."""
    return vector_type(I32, len(lanes))(list(lanes))


def _arithmetic(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        left, right = self.paired_with(other)
        emit = getattr(self.code.builder, on_floats if self.element == F32 else on_integers)
        return Value(self.code, emit(right, left) if reflected else emit(left, right))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.element == F32 else builder.icmp_signed
        return Value(self.code, compare(symbol, *self.paired_with(other)))

    return operator


class Value:
    """A scalar or a vector in the code that is being emitted. A scalar operand is broadcast to a vector's lanes.

    Integers are signed, except that `>>` shifts in zeros, and that `//` and `%` need operands that aren't negative.
    """

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code = code
        self.raw = raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element: ir.Type = raw.type.element if self.lanes else raw.type

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", reflected=True)
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", reflected=True)
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rlshift__ = _arithmetic("shl", reflected=True)
    __rshift__ = _arithmetic("lshr")
    shift_signed = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        """The opposite of a condition."""
        assert _BITS[self.element] == 1
        return self ^ 1

    def __abs__(self) -> Value:
        return self.generic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value isn't known at compile time: use code.when")

    def paired_with(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        """The LLVM operands for an operation on this value and another, with the same number of lanes."""
        other = other if isinstance(other, Value) else self.code.constant(other, self.element, self.lanes)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes).raw, other.broadcast(lanes).raw

    def broadcast(self, lanes: int) -> Value:
        """A vector with this scalar in each lane."""
        if self.lanes == lanes:
            return self
        single = self.code.builder.insert_element(vector_type(self.element, 1)(None), self.raw, I32(0))
        return Value(self.code, single).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Shuffle: a vector of the given lanes. Indices past this vector's end select from `second`."""
        mask = _shuffle_mask(tuple(lanes))
        other = self if second is None else second
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, mask))

    def lane(self, index: Operand) -> Value:
        """One lane, as a scalar."""
        return Value(self.code, self.code.builder.extract_element(self.raw, self.code.integer(index).raw))

    def repeated(self, times: int) -> Value:
        """Each lane several times in a row, as in `numpy.repeat`."""
        return self.pick([lane for lane in range(self.lanes) for _ in range(times)])

    def split(self, count: int) -> list[Value]:
        """This vector cut into `count` equal parts."""
        size = self.lanes // count
        return [self.pick(range(start, start + size)) for start in range(0, self.lanes, size)]

    def view(self, element: ir.Type) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * _BITS[self.element] // _BITS[element]
        return Value(self.code, self.code.builder.bitcast(self.raw, vector_type(element, lanes)))

    def to(self, element: ir.Type, signed: bool = True) -> Value:
        """The same number as another type. Floats don't become integers this way: see `rounded`."""
        builder = self.code.builder
        widens = _BITS[element] > _BITS[self.element]
        if element == self.element:
            return self
        if self.element in (F16, F32):
            convert = builder.fpext if widens else builder.fptrunc
        elif element == F32:
            convert = builder.sitofp
        elif widens:
            convert = builder.sext if signed else builder.zext
        else:
            convert = builder.trunc
        return Value(self.code, convert(self.raw, vector_type(element, self.lanes)))

    def where(self, chosen: Value, otherwise: Operand) -> Value:
        """For a condition: `chosen` in the lanes where it holds, and `otherwise` in the rest."""
        return Value(self.code, self.code.builder.select(self.raw, *chosen.paired_with(otherwise)))

    def at_least(self, bound: Operand) -> Value:
        """The greater of this value and the bound. NaN becomes the bound."""
        return (self > bound).where(self, bound)

    def at_most(self, bound: Operand) -> Value:
        """The lesser of this value and the bound. NaN becomes the bound."""
        return (self < bound).where(self, bound)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, fused where the CPU can."""
        left, right = self.paired_with(factor)
        return Value(self.code, left).generic("fmuladd", Value(self.code, right), addend)

    def sqrt(self) -> Value:
        """The square root of each lane."""
        return self.generic("sqrt")

    def count_ones(self) -> Value:
        """The number of set bits in each lane."""
        return self.generic("ctpop")

    def generic(self, name: str, *others: Operand) -> Value:
        """Call one of LLVM's own functions, whose arguments and result all have this value's type."""
        suffix = self.element.intrinsic_name
        if self.lanes:
            suffix = f"v{self.lanes}{suffix}"
        arguments = [self.raw, *(self.paired_with(other)[1] for other in others)]
        return self.code.call(f"llvm.{name}.{suffix}", self.raw.type, *arguments)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar, by halves. Their number must be a power of two."""
        value = self
        while value.lanes > 1:
            value = combine(*value.split(2))
        return value.lane(0)

    def sum(self) -> Value:
        """The sum of the lanes."""
        return self.reduce(Value.__add__)

    def max(self) -> Value:
        """The greatest lane."""
        return self.reduce(Value.at_least)


Operand = Value | int | float
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.
_ROUNDER_BITS = 0x4B400000
_LOG2_E = 1.4426950408889634
# ln 2 is the sum of these. The first has so few bits that its product with an exponent is exact.
_LN_2_HIGH = 0.693359375
_LN_2_LOW = -2.12194440e-4
_EXP_TAYLOR = (1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


def rounded(value: Value, scale: Operand) -> Value:
    """`value * scale` as the nearest int32, for results below 2**22. Harmless on NaN."""
    return value.fma(scale, _ROUNDER).view(I32) - _ROUNDER_BITS


def exp(value: Value) -> Value:
    """The exponential, to float32's accuracy. The argument is clamped so that the result is a normal number."""
    value = value.at_least(-87.0).at_most(88.0)
    # exp(value) = 2**exponent * exp(rest), where the rest is small enough for a short series.
    exponent = rounded(value, _LOG2_E)
    whole = exponent.to(F32)
    rest = whole.fma(-_LN_2_LOW, whole.fma(-_LN_2_HIGH, value))
    series = rest.fma(_EXP_TAYLOR[0], _EXP_TAYLOR[1])
    for coefficient in _EXP_TAYLOR[2:]:
        series = series.fma(rest, coefficient)
    power_of_two = ((exponent + 127) << 23).view(F32)
    return series * power_of_two


def concatenated(parts: Sequence[Value]) -> Value:
    """The lanes of all the parts, end to end."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first = concatenated(parts[:half])
    second = concatenated(parts[half:])
    size = max(first.lanes, second.lanes)  # LLVM shuffles only vectors of one length.
    lanes = [*range(first.lanes), *range(size, size + second.lanes)]
    first, second = (part.pick([lane % part.lanes for lane in range(size)]) for part in (first, second))
    return first.pick(lanes, second)


def folded(parts: Sequence[Value], run: int, left: int) -> Value:
    """Concatenate the parts, and sum each `run` neighbouring lanes down to `left` lanes.

    Reducing several vectors together takes far fewer shuffles than reducing each by itself.
    """
    whole = concatenated(parts)
    while run > left:
        run //= 2
        low = [lane for lane in range(whole.lanes) if lane // run % 2 == 0]
        whole = whole.pick(low) + whole.pick([lane + run for lane in low])
    return whole


def interleaved(parts: Sequence[Value], run: int = 1) -> Value:
    """A vector that takes `run` lanes from each part in turn."""
    size = parts[0].lanes
    starts = (part * size + start for start in range(0, size, run) for part in range(len(parts)))
    return concatenated(parts).pick([start + lane for start in starts for lane in range(run)])


class Address:
    """A pointer. Adding to it moves it by bytes."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code = code
        self.raw = raw

    def __add__(self, offset: Value | int) -> Address:
        return Address(self.code, self.code.builder.gep(self.raw, [self.code.integer(offset).raw]))

    def as_word(self) -> Value:
        """The address as an int64."""
        return Value(self.code, self.code.builder.ptrtoint(self.raw, I64))

    def _typed(self, kind: ir.Type) -> ir.Value:
        return self.code.builder.bitcast(self.raw, kind.as_pointer())

    def load(self, element: ir.Type, lanes: int | None = None) -> Value:
        """Load a scalar, or a vector of `lanes`. No alignment is needed."""
        return Value(self.code, self.code.builder.load(self._typed(vector_type(element, lanes)), align=1))

    def store(self, value: Value) -> None:
        """Store a scalar or a vector. No alignment is needed."""
        self.code.builder.store(value.raw, self._typed(value.raw.type), align=1)

    def load_at(self, index: Value | int, element: ir.Type, lanes: int | None = None) -> Value:
        """Load from an array of `element` that starts here. The index counts elements, not bytes."""
        return (self + _BITS[element] // 8 * index).load(element, lanes)

    def store_at(self, index: Value | int, value: Value) -> None:
        """Store into an array of the value's element type that starts here. The index counts elements."""
        (self + _BITS[value.element] // 8 * index).store(value)

    def store_compressed(self, values: Value, is_chosen: Value) -> None:
        """Store only the chosen lanes, side by side."""
        name = f"llvm.masked.compressstore.v{values.lanes}{values.element.intrinsic_name}"
        self.code.call(name, VOID, values.raw, self.raw, is_chosen.raw)

    def word_address(self, index: Value | int) -> Address:
        """The address of an entry in a table of 64-bit words that starts here."""
        return self + 8 * index

    def word(self, index: Value | int) -> Value:
        """Load an entry of a table of 64-bit words."""
        return self.word_address(index).load(I64)

    def set_word(self, index: Value | int, value: Value) -> None:
        """Store an entry of a table of 64-bit words."""
        self.word_address(index).store(value)

    def prefetch(self, level: int = 1) -> None:
        """Start to fetch this address's line into the given level of the CPU's cache."""
        for_reading = I32(0)
        locality = I32(4 - level)
        data_cache = I32(1)
        self.code.call("llvm.prefetch.p0", VOID, self.raw, for_reading, locality, data_cache)

    def acquire(self) -> Value:
        """Load a word atomically, and see all that was written before its `release`."""
        return Value(self.code, self.code.builder.load_atomic(self._typed(I64), "acquire", 8))

    def release(self, value: Value) -> None:
        """Store a word atomically, after all of this thread's earlier writes."""
        self.code.builder.store_atomic(value.raw, self._typed(I64), "release", 8)

    def atomic_add(self, amount: Value) -> None:
        """Add to a word atomically."""
        self.code.builder.atomic_rmw("add", self._typed(I64), amount.raw, "acq_rel")

    def compare_and_swap(self, expected: Value, new: Value) -> Value:
        """Replace a word atomically if it is as expected. Returns whether it was."""
        result = self.code.builder.cmpxchg(self._typed(I64), expected.raw, new.raw, "acq_rel", "acquire")
        return Value(self.code, self.code.builder.extract_value(result, 1))


class Variable:
    """A value that run-time loops update. It lives in a register if one is free."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._slot = code.stack(max(initial.lanes, 1) * _BITS[initial.element] // 8)
        self._element = initial.element
        self._lanes = initial.lanes
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._element, self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


class Code:
    """The function that is being emitted: its constants, its stack and its control flow."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, number: float | Sequence[float], element: ir.Type, lanes: int | None = None) -> Value:
        """A constant scalar, or a vector from a sequence or from one number repeated in `lanes`."""
        repeats = lanes or 1
        numbers = list(number) if isinstance(number, Sequence) else [number] * repeats
        items = [element(float(item) if element == F32 else int(item)) for item in numbers]
        if lanes or len(items) > 1:
            return Value(self, vector_type(element, len(items))(items))
        return Value(self, items[0])

    def integer(self, number: Operand) -> Value:
        """A Python number as an int64 constant. A `Value` is returned as it is."""
        return number if isinstance(number, Value) else self.constant(number, I64)

    def address(self, word: Value) -> Address:
        """An int64 as a pointer."""
        return Address(self, self.builder.inttoptr(word.raw, I8.as_pointer()))

    def stack(self, size: int) -> Address:
        """Reserve `size` bytes of the stack, aligned to a cache line, until the kernel returns."""
        with self.builder.goto_block(self.builder.function.entry_basic_block):
            self.builder.position_at_start(self.builder.function.entry_basic_block)
            slot = self.builder.alloca(ir.ArrayType(I8, size))
            slot.align = 64
        return Address(self, self.builder.bitcast(slot, I8.as_pointer()))

    def table(self, data: bytes) -> Address:
        """Embed read-only bytes in the compiled code."""
        module = self.builder.module
        kind = ir.ArrayType(I8, len(data))
        table = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
        table.initializer = kind(bytearray(data))
        table.global_constant = True
        table.linkage = "private"
        return Address(self, self.builder.bitcast(table, I8.as_pointer()))

    def variable(self, initial: Value | int) -> Variable:
        """A new variable. A Python integer makes it an int64."""
        return Variable(self, self.integer(initial))

    def zeros(self, lanes: int, element: ir.Type = F32) -> Variable:
        """A new vector variable that starts at zero, such as an accumulator."""
        return Variable(self, self.constant(0, element, lanes))

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        """A run-time loop. It yields `leave_if(condition)`, which is the only way out."""
        builder = self.builder
        top = builder.append_basic_block()
        after = builder.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = builder.append_basic_block()
            builder.cbranch(condition.raw, after, rest)
            builder.position_at_end(rest)

        builder.branch(top)
        builder.position_at_end(top)
        yield leave_if
        # Kernels are unrolled by hand, to fit the registers.
        builder.branch(top).set_metadata("llvm.loop", self._never_unroll())
        builder.position_at_end(after)

    def _never_unroll(self) -> ir.MDValue:
        module = self.builder.module
        rule = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, rule)  # LLVM identifies a loop by a node that refers to itself.
        return node

    @contextlib.contextmanager
    def range(self, stop: Operand, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        """A run-time loop that yields its int64 counter. Unlike in Python's `range`, `stop` always comes first."""
        counter = Variable(self, self.integer(start))
        with self.loop() as leave_if:
            index = counter.value
            leave_if(index >= stop)
            yield index
            counter.value = index + step

    def when(self, condition: Value) -> contextlib.AbstractContextManager[object]:
        """A run-time `if`."""
        return self.builder.if_then(condition.raw)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        """Call an LLVM intrinsic or a function of the C library."""
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(function, arguments))

    def call_kernel(self, entry: Value, *words: Value) -> None:
        """Call the compiled kernel whose address is `entry`."""
        signature = ir.FunctionType(VOID, [I64] * len(words))
        self.builder.call(self.builder.inttoptr(entry.raw, signature.as_pointer()), [word.raw for word in words])

    def pinned(self, value: Value, register_class: str) -> Value:
        """The same value, which must be computed and in a register at this point.

        The optimiser would otherwise put the work off until so much is pending that registers spill.
        """
        signature = ir.FunctionType(value.raw.type, [value.raw.type])
        constraint = f"={register_class},0"  # The result is in the same register as the operand.
        return Value(self, self.builder.asm(signature, "", constraint, [value.raw], side_effect=True))
