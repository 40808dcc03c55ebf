"""Taking a GGUF block apart, on vectors of bytes."""

from ..jit.vectors import I8, I16, Address, Value, concatenated, interleaved


def span(block: Address, start: int, size: int) -> Value:
    return (block + start).load(I8, size)


def fields(packed: Value, width: int, run: int = 1) -> Value:
    """Split bytes into fields of `width` bits. Each `run` bytes give their lowest fields, then their next."""
    return interleaved([packed >> shift & 2**width - 1 for shift in range(0, 8, width)], run)


def word_fields(words: Value, width: int) -> Value:
    """The four lowest fields of `width` bits from each word, as bytes."""
    return interleaved([(words >> index * width & 2**width - 1).to(I8) for index in range(4)])


def parity_signs(stored: Value) -> Value:
    """Eight sign bits from each byte: it stores seven, and the eighth makes their count even."""
    return fields(stored | stored.generic("ctpop") << 7, 1)


def trits(fractions: Value, digits: int) -> Value:
    """Each byte is a fraction of 256 in base 3. All the first digits come first."""
    return concatenated([((fractions * 3**digit).to(I16, signed=False) * 3 >> 8).to(I8) for digit in range(digits)])
