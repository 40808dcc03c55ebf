"""Checking the ways to take a recurrent layer through a sequence's tokens, and timing them against each other."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ... import reference
from ...graph.interpreter import OPERATIONS
from ...graph.nodes import Shape
from ...reference import accuracy
from ..base import dtype_name
from ..mlx.packed import MIN_BUFFER_ELEMENTS
from ..mlx.recurrence import RecurrenceFunction, RecurrenceInputs, by_operations
from . import checks, kernels
from .contest import PLAIN, Contest, TimedRun

KERNEL = "kernel"
CHUNKED = "chunked"  # MLX's delta rule, which takes 8 or 16 tokens at a time in matrix products
WAYS: dict[str, RecurrenceFunction] = {KERNEL: kernels.recurrence, CHUNKED: by_operations, PLAIN: by_operations}

# MLX 0.32.5 has a chunked kernel only for these sizes. For others, it would take several dispatches for each token.
_CHUNKED_HEAD_SIZE = 128
_CHUNKED_HEADS = {(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)}  # key heads, and value heads
_LEAST_CHUNKED_TOKENS = 17  # For fewer, its kernel is a loop like ours.
_CHUNKED_SAMPLE_TOKENS = 37  # They fill more than one chunk, and end part way through another.
_LONG_BANDS = (64, 512)  # The last also stands for any more tokens.


class RecurrenceSizes(NamedTuple):
    """All that a choice depends on."""

    tokens: int
    key_heads: int
    state_shape: Shape  # `[heads, value size, key size]`
    dtypes: tuple[mx.Dtype, ...]  # of the inputs. The delta rule has one more than a scan.

    @classmethod
    def of(cls, inputs: RecurrenceInputs, state: mx.array) -> "RecurrenceSizes":
        """The sizes of one call."""
        tokens, key_heads, _ = inputs.keys.shape
        return cls(tokens, key_heads, state.shape, tuple(array.dtype for array in inputs if array is not None))

    @property
    def is_delta(self) -> bool:
        return len(self.dtypes) == len(RecurrenceInputs._fields)


class RecurrenceContest(Contest):
    """The delta rule or a state-space scan, for a band of lengths."""

    def __init__(self, sizes: RecurrenceSizes) -> None:
        self._sizes = sizes
        heads, value_size, key_size = sizes.state_shape
        has_chunked_sizes = value_size == key_size == _CHUNKED_HEAD_SIZE and (sizes.key_heads, heads) in _CHUNKED_HEADS
        self._can_be_chunked = sizes.is_delta and has_chunked_sizes
        self._has_few_decays = sizes.tokens * heads < MIN_BUFFER_ELEMENTS  # They arrive in constant memory.
        self._band = next((most for most in _LONG_BANDS if sizes.tokens <= most), _LONG_BANDS[-1])
        if self._can_be_chunked and sizes.tokens >= _LEAST_CHUNKED_TOKENS:
            self.names = (CHUNKED, KERNEL)
            self.key = f"{self.variant(KERNEL)}, band {self._band}"
        else:
            self.names = (KERNEL,)
            self.key = self.variant(KERNEL)

    def variant(self, name: str) -> str:
        sizes = self._sizes
        kind = "delta rule" if sizes.is_delta else "scan"
        if name == CHUNKED:
            kind += " (chunked)"
        elif self._has_few_decays:
            kind += " (few)"
        shape = "x".join(map(str, (sizes.key_heads, *sizes.state_shape)))
        return f"{kind} {shape} {'+'.join(map(dtype_name, sizes.dtypes))}"

    def is_kernel(self, name: str) -> bool:
        return name == KERNEL

    def likely(self) -> Iterable[Contest]:
        bands = _LONG_BANDS if self._can_be_chunked else ()
        return [RecurrenceContest(self._sizes._replace(tokens=tokens)) for tokens in bands]

    def measure(self, name: str) -> checks.Measured:
        tokens = self._sizes.tokens if self._has_few_decays else MIN_BUFFER_ELEMENTS
        if name == CHUNKED:
            tokens = _CHUNKED_SAMPLE_TOKENS
        sample, state = self._sample(tokens)
        result = WAYS[name](sample, state)

        # The interpreter takes one token at a time, with a batch and a length of one, and updates the state in place.
        expected_state = reference.as_float64(state)
        inputs = [reference.as_float64(array)[:, None, None] for array in sample if array is not None]
        expected = [OPERATIONS["recurrence"](None, expected_state, *token) for token in zip(*inputs, strict=True)]

        output_errors = accuracy.row_errors(result.output.reshape(tokens, -1), np.reshape(expected, (tokens, -1)))
        state_errors = accuracy.row_errors(result.state.reshape(1, -1), expected_state.reshape(1, -1))
        uses_tf32 = name == CHUNKED and accuracy.uses_tf32()
        limit = accuracy.TF32_LIMIT if uses_tf32 else checks.limit(sample.values.dtype)
        return checks.Measured(max(output_errors.max(), state_errors.max()), limit)

    def timed_runs(self, names: Sequence[str]) -> dict[str, TimedRun]:
        sample, state = self._sample(self._band)
        return {name: functools.partial(WAYS[name], sample, state) for name in names}

    def _sample(self, tokens: int) -> tuple[RecurrenceInputs, mx.array]:
        """Random inputs, and a random state."""
        sizes = self._sizes
        heads, value_size, key_size = sizes.state_shape
        random = np.random.default_rng(0)
        key_bound = key_size**-0.5  # Keys no longer than 1 keep the delta rule stable.
        values = (
            random.uniform(-1, 1, (tokens, sizes.key_heads, key_size)),
            random.uniform(-key_bound, key_bound, (tokens, sizes.key_heads, key_size)),
            random.uniform(-1, 1, (tokens, heads, value_size)),
            random.uniform(0, 1, (tokens, heads)),
            random.uniform(0, 1, (tokens, heads)),
        )
        inputs = RecurrenceInputs(*map(mx.array, values, sizes.dtypes))
        return inputs, mx.array(random.uniform(-1, 1, sizes.state_shape), mx.float32)
