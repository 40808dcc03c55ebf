"""The language that kernels are written in: arithmetic on scalars and vectors, which emits LLVM IR as it runs.

Python's own `for` and `if` happen at compile time. `code.range` and `code.when` happen at run time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
_BITS = {F16: 16, F32: 32} | {ir.IntType(bits): bits for bits in (1, 8, 16, 32, 64)}


def vector_type(element: ir.Type, lanes: int | None) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(on_integers: str, on_floats: str = "", reflected: bool = False) -> Any:
    def operator(self: Value, other: Operand) -> Value:
        left, right = self.paired_with(other)
        emit = getattr(self.code.builder, on_floats if self.element == F32 else on_integers)
        return Value(self.code, emit(right, left) if reflected else emit(left, right))

    return operator


def _comparison(symbol: str) -> Any:
    def operator(self: Value, other: Operand) -> Value:
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.element == F32 else builder.icmp_signed
        return Value(self.code, compare(symbol, *self.paired_with(other)))

    return operator


class Value:
    """A scalar or a vector. Integers are signed, except that `>>` shifts in zeros. Scalars broadcast."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code = code
        self.raw = raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element: ir.Type = raw.type.element if self.lanes else raw.type

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("shl"), _arithmetic("shl", reflected=True)
    __rshift__, shift_signed = _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> Value:
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value isn't known at compile time: use code.when")

    def paired_with(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        other = other if isinstance(other, Value) else self.code.constant(other, self.element, self.lanes)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes).raw, other.broadcast(lanes).raw

    def broadcast(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        single = self.code.builder.insert_element(vector_type(self.element, 1)(None), self.raw, I32(0))
        return Value(self.code, single).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The given lanes of this vector followed by `second`."""
        mask = vector_type(I32, len(lanes))(list(lanes))
        return Value(
            self.code, self.code.builder.shuffle_vector(self.raw, (self if second is None else second).raw, mask)
        )

    def lane(self, index: Operand) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.raw, self.code.integer(index).raw))

    def repeated(self, times: int) -> Value:
        return self.pick([lane for lane in range(self.lanes) for _ in range(times)])

    def split(self, count: int) -> list[Value]:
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
        else:
            convert = (builder.sext if signed else builder.zext) if widens else builder.trunc
        return Value(self.code, convert(self.raw, vector_type(element, self.lanes)))

    def where(self, chosen: Value, otherwise: Operand) -> Value:
        return Value(self.code, self.code.builder.select(self.raw, *chosen.paired_with(otherwise)))

    def at_least(self, bound: Operand) -> Value:
        """NaN becomes the bound, here and in `at_most`."""
        return (self > bound).where(self, bound)

    def at_most(self, bound: Operand) -> Value:
        return (self < bound).where(self, bound)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, fused where the CPU can."""
        left, right = self.paired_with(factor)
        return Value(self.code, left).generic("fmuladd", Value(self.code, right), addend)

    def generic(self, name: str, *others: Operand) -> Value:
        """One of LLVM's own functions whose arguments and result all have this value's type."""
        suffix = f"v{self.lanes}" * bool(self.lanes) + self.element.intrinsic_name
        arguments = [self.raw, *(self.paired_with(other)[1] for other in others)]
        return self.code.call(f"llvm.{name}.{suffix}", self.raw.type, *arguments)

    def reduce(self, combine: Any) -> Value:
        value = self
        while value.lanes > 1:
            value = combine(*value.split(2))
        return value.lane(0)

    def sum(self) -> Value:
        return self.reduce(Value.__add__)

    def max(self) -> Value:
        return self.reduce(Value.at_least)


Operand = Value | int | float
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.
_ROUNDER_BITS = 0x4B400000
_EXP_TAYLOR = (1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


def rounded(value: Value, scale: Operand) -> Value:
    """`value * scale` as the nearest int32, for results below 2**22. Harmless on NaN."""
    return value.fma(scale, _ROUNDER).view(I32) - _ROUNDER_BITS


def exp(value: Value) -> Value:
    """Accurate to float32's rounding, with the argument held to the range where the result is a normal number."""
    value = value.at_least(-87.0).at_most(88.0)
    twos = rounded(value, 1.4426950408889634)
    whole = twos.to(F32)
    rest = whole.fma(2.12194440e-4, whole.fma(-0.693359375, value))  # ln 2, in two parts
    series = rest.fma(_EXP_TAYLOR[0], _EXP_TAYLOR[1])
    for coefficient in _EXP_TAYLOR[2:]:
        series = series.fma(rest, coefficient)
    return series * ((twos + 127) << 23).view(F32)


def concatenated(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first, second = concatenated(parts[: len(parts) // 2]), concatenated(parts[len(parts) // 2 :])
    size = max(first.lanes, second.lanes)  # LLVM shuffles only vectors of one length.
    lanes = [*range(first.lanes), *range(size, size + second.lanes)]
    first, second = (part.pick([lane % part.lanes for lane in range(size)]) for part in (first, second))
    return first.pick(lanes, second)


def folded(parts: Sequence[Value], run: int, left: int) -> Value:
    """Each `run` lanes are summed down to `left`. Folding vectors together takes far fewer shuffles than one by one."""
    whole = concatenated(parts)
    while run > left:
        run //= 2
        low = [lane for lane in range(whole.lanes) if lane // run % 2 == 0]
        whole = whole.pick(low) + whole.pick([lane + run for lane in low])
    return whole


def interleaved(parts: Sequence[Value], run: int = 1) -> Value:
    """`run` lanes from each part in turn."""
    size = parts[0].lanes
    starts = (part * size + start for start in range(0, size, run) for part in range(len(parts)))
    return concatenated(parts).pick([start + lane for start in starts for lane in range(run)])


class Address:
    """A pointer that moves in bytes."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code = code
        self.raw = raw

    def __add__(self, offset: Value | int) -> Address:
        return Address(self.code, self.code.builder.gep(self.raw, [self.code.integer(offset).raw]))

    def as_word(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, I64))

    def _typed(self, kind: ir.Type) -> ir.Value:
        return self.code.builder.bitcast(self.raw, kind.as_pointer())

    def load(self, element: ir.Type, lanes: int | None = None) -> Value:
        return Value(self.code, self.code.builder.load(self._typed(vector_type(element, lanes)), align=1))

    def store(self, value: Value) -> None:
        self.code.builder.store(value.raw, self._typed(value.raw.type), align=1)

    def word(self, index: Value | int) -> Value:
        return (self + 8 * index).load(I64)

    def prefetch(self, level: int = 1) -> None:
        """Into that level of cache."""
        read, locality, data = I32(0), I32(4 - level), I32(1)
        self.code.call("llvm.prefetch.p0", VOID, self.raw, read, locality, data)

    def acquire(self) -> Value:
        return Value(self.code, self.code.builder.load_atomic(self._typed(I64), "acquire", 8))

    def release(self, value: Value) -> None:
        self.code.builder.store_atomic(value.raw, self._typed(I64), "release", 8)

    def atomic_add(self, amount: Value) -> None:
        self.code.builder.atomic_rmw("add", self._typed(I64), amount.raw, "acq_rel")

    def replace_if(self, expected: Value, new: Value) -> Value:
        """Compare and swap; true if it took place."""
        result = self.code.builder.cmpxchg(self._typed(I64), expected.raw, new.raw, "acq_rel", "acquire")
        return Value(self.code, self.code.builder.extract_value(result, 1))


class Variable:
    """A value that run-time loops update. It lives in a register if one is free."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._slot = code.stack(max(initial.lanes, 1) * _BITS[initial.element] // 8)
        self._type = initial.element, initial.lanes
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(*self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


class Code:
    """The function being written."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, number: float | Sequence[float], element: ir.Type, lanes: int | None = None) -> Value:
        numbers = list(number) if isinstance(number, Sequence) else [number] * (lanes or 1)
        items = [element(float(item) if element == F32 else int(item)) for item in numbers]
        return Value(self, vector_type(element, len(items))(items) if lanes or len(items) > 1 else items[0])

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.constant(number, I64)

    def address(self, word: Value) -> Address:
        return Address(self, self.builder.inttoptr(word.raw, I8.as_pointer()))

    def stack(self, size: int) -> Address:
        with self.builder.goto_block(self.builder.function.entry_basic_block):
            self.builder.position_at_start(self.builder.function.entry_basic_block)
            slot = self.builder.alloca(ir.ArrayType(I8, size))
            slot.align = 64
        return Address(self, self.builder.bitcast(slot, I8.as_pointer()))

    def table(self, data: bytes) -> Address:
        module, kind = self.builder.module, ir.ArrayType(I8, len(data))
        table = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = kind(bytearray(data)), True, "private"
        return Address(self, self.builder.bitcast(table, I8.as_pointer()))

    def zeros(self, lanes: int, element: ir.Type = F32) -> Variable:
        return Variable(self, self.constant(0, element, lanes))

    @contextlib.contextmanager
    def loop(self) -> Iterator[Any]:
        """Repeat for ever. Yields `leave_if(condition)`."""
        builder = self.builder
        top, after = builder.append_basic_block(), builder.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = builder.append_basic_block()
            builder.cbranch(condition.raw, after, rest)
            builder.position_at_end(rest)

        builder.branch(top)
        builder.position_at_end(top)
        yield leave_if
        # Kernels are unrolled by hand, to fit the registers.
        builder.branch(top).set_metadata("llvm.loop", self._as_written())
        builder.position_at_end(after)

    def _as_written(self) -> ir.MDValue:
        module = self.builder.module
        rule = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, rule)  # LLVM identifies a loop by a node that refers to itself.
        return node

    @contextlib.contextmanager
    def range(self, stop: Operand, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        counter = Variable(self, self.integer(start))
        with self.loop() as leave_if:
            index = counter.value
            leave_if(index >= stop)
            yield index
            counter.value = index + step

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        """Call an LLVM intrinsic or a function of the C library."""
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(function, arguments))

    def call_kernel(self, entry: Value, *words: Value) -> None:
        signature = ir.FunctionType(VOID, [I64] * len(words))
        self.builder.call(self.builder.inttoptr(entry.raw, signature.as_pointer()), [word.raw for word in words])

    def pinned(self, value: Value, register_class: str) -> Value:
        """The same value, finished at this point. The optimiser would otherwise put work off until registers spill."""
        signature = ir.FunctionType(value.raw.type, [value.raw.type])
        return Value(self, self.builder.asm(signature, "", f"={register_class},0", [value.raw], True))
