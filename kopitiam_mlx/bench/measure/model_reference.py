"""Checking a whole model's logits against mlx-lm's own layers with float64 products.

How far rounding moves logits depends on the model: from 2% in a shallow one to 40% in a deep one of random weights. So
the reference is run twice, the second time with activations rounded to int8, and that difference sets the limit.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ... import reference
from ...backends.base import Backend, Linear, Planner, RoutedOperation, always
from ...formats.matrix import QuantizedMatrix
from ...models.describing.description import Description
from ...models.loading import build_model
from ...reference import accuracy
from ..contenders.lone_sequence import LoneSequence
from ..contenders.model_base import Extend
from . import sampled_products

PROMPT_LENGTH = 4  # A wrong RoPE shows from the third token on.
SPAN_LENGTH = 20  # positions that are compared, one decode step apart
ROUNDING_BLOCK = 256  # activations that share an int8 scale, as they do for llama.cpp's K types
MOST_ROUNDING_ERROR = 0.15  # Where rounding alone moves the logits further, a fault can't be told from it.
LEAST_POSITIONS = 7  # Their median is judged, since at any one a nearly tied router may choose another expert.
MARGIN = 3.0  # The limit is this many times the error that rounding causes.
LONGEST_WINDOW = 2048  # The reference would take too long to pass a longer sliding window.
MOST_SECONDS = 60  # A span whose reference isn't ready by then is left out.

Product = Callable[[np.ndarray, QuantizedMatrix], np.ndarray]


class _OutOfTimeError(Exception):
    pass


class _TimedProducts:
    """The reference's products, which report their progress and stop at a deadline."""

    def __init__(self, description: Description, passes: int, on_progress: Callable[[float], None]) -> None:
        self._on_progress = on_progress
        self._deadline = time.monotonic() + MOST_SECONDS
        self._all_weights = passes * sum(math.prod(matrix.shape) for matrix in description.matrices)
        self._weights_done = 0

    def __call__(self, x: np.ndarray, matrix: QuantizedMatrix) -> np.ndarray:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError
        self._on_progress(self._weights_done / self._all_weights)
        self._weights_done = min(self._weights_done + math.prod(matrix.shape), self._all_weights)
        return sampled_products.product(x, matrix)


class LogitsCheck:
    """Compares a contender's logits with the reference's, on random tokens.

    They are compared over a span of decode steps after a short prompt, and over another past any sliding window.
    The reference has a time limit, so the check may be incomplete, or not possible at all.
    """

    def __init__(self, description: Description, on_progress: Callable[[float], None] = lambda done: None) -> None:
        wanted = _spans_to_compare(description)
        self.length = wanted[-1][-1]  # of the whole sequence
        self._ids = np.random.default_rng(0).integers(description.vocabulary, size=self.length).tolist()
        logits = self._reference_logits(description, wanted, on_progress)
        self._spans = wanted[: len(logits)]
        self.is_possible = bool(logits)
        self.is_complete = self._spans == wanted
        if not logits:
            return
        self._exact, rounded = np.stack(logits, axis=1)  # Each is [spans, positions, vocabulary].
        self._rounding_errors = accuracy.row_errors(rounded, self._exact)  # [spans, positions]
        # However much rounding moves them, each span keeps the positions that it moves least.
        least_moved = np.sort(self._rounding_errors)[:, :LEAST_POSITIONS]
        self._is_judged = self._rounding_errors <= np.maximum(MOST_ROUNDING_ERROR, least_moved[:, -1:])

    def _reference_logits(
        self, description: Description, spans: list[range], on_progress: Callable[[float], None]
    ) -> list[np.ndarray]:
        """For each span that there was time for, its exact and its rounded logits: `[2, positions, vocabulary]`."""
        in_float32 = replace(description, dtype=mx.float32)
        steps = 2 * len(spans) - 1  # There is also one to cross the gap between two spans.
        product = _TimedProducts(description, 2 * steps, on_progress)
        sequences = [
            LoneSequence(build_model(in_float32, ReferenceBackend(rounds, product))) for rounds in (False, True)
        ]
        logits = []
        with contextlib.suppress(_OutOfTimeError):
            for span in spans:
                logits.append(_centred([self._span_logits(sequence, span) for sequence in sequences]))
        return logits

    def _span_logits(self, sequence: LoneSequence, span: range) -> object:
        """Each step reads all the weights, so a span is one step, along with a short prompt before it."""
        first = span[0] - 1
        if first - sequence.length > PROMPT_LENGTH:
            sequence.prefill(self._ids[sequence.length : first])
        logits = sequence.prefill(self._ids[sequence.length : span[-1]], wants_logits=True).logits
        return np.asarray(logits)[-len(span) :]

    def error_and_limit(self, extend: Extend) -> tuple[float, float]:
        """Run a new sequence through `extend`. The result is the median error and its limit, in the worst span."""
        lengths = [0, *itertools.chain(*self._spans)]
        logits = [extend(self._ids[start:stop]) for start, stop in itertools.pairwise(lengths)]
        found = _centred(logits).reshape(self._exact.shape)
        if not np.isfinite(found).all():
            return np.inf, MARGIN * MOST_ROUNDING_ERROR
        errors = self._median_of_each_span(accuracy.row_errors(found, self._exact))
        limits = self._median_of_each_span(MARGIN * self._rounding_errors)
        worst = np.argmax(errors - limits)
        return float(errors[worst]), float(limits[worst])

    def _median_of_each_span(self, values: np.ndarray) -> np.ndarray:
        return np.nanmedian(np.where(self._is_judged, values, np.nan), axis=1)


def _spans_to_compare(description: Description) -> list[range]:
    """The lengths of the sequence at which its logits are compared."""
    starts = [PROMPT_LENGTH]
    if 0 < description.window <= LONGEST_WINDOW:
        starts.append(max(description.window, PROMPT_LENGTH + SPAN_LENGTH) + SPAN_LENGTH)
    spans = [range(start, start + SPAN_LENGTH) for start in starts if start + SPAN_LENGTH <= description.context]
    return spans or [range(1, description.context + 1)]


def _centred(logits: Sequence[object]) -> np.ndarray:
    """Adding a constant to a position's logits changes no probability, so their mean is taken out."""
    values = np.array(list(map(reference.as_float64, logits)))
    return values - values.mean(axis=-1, keepdims=True)


class _ReferenceLinear(Linear):
    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        rows = [reference.dequantize(self.source.rows(row, row + 1)) for row in np.asarray(ids).ravel().tolist()]
        return mx.array(np.concatenate(rows) * self.source.scale, dtype).reshape(*ids.shape, -1)


class ReferenceBackend(Backend[_ReferenceLinear]):
    """A backend whose products are the float64 reference's. With `rounds`, it first rounds activations to int8.

    It holds no weights, and dequantizes them again in every call, so it is slow.
    """

    name = "reference"
    linear_type = _ReferenceLinear

    def __init__(self, rounds: bool = False, product: Product = reference.linear) -> None:
        self._rounds = rounds
        self._unrounded_product = product

    def _product(self, x: mx.array | np.ndarray, matrix: QuantizedMatrix) -> np.ndarray:
        values = reference.as_float64(x)
        if self._rounds:
            values = sampled_products.rounded_to_int8(values, ROUNDING_BLOCK)
        return self._unrounded_product(values, matrix)

    def linear(self, matrix: QuantizedMatrix) -> _ReferenceLinear:
        return _ReferenceLinear(matrix, always(lambda x: mx.array(self._product(x, matrix), x.dtype)))

    def block(self, gate: Linear, up: Linear, down: Linear, activation: str) -> Planner:
        return always(lambda x: self.run_once(x, [gate.source, up.source, down.source], activation))

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        blocks = list(zip(*(stack.split(count) for stack in stacks), strict=True))

        def run(x: mx.array, experts: mx.array) -> mx.array:
            chosen = np.asarray(experts)
            results = np.empty((*experts.shape, x.shape[-1]))
            for expert in np.unique(chosen):
                places = np.nonzero(chosen == expert)
                results[places] = self._block(reference.as_float64(x)[places[:-1]], blocks[expert], activation)
            return mx.array(results, x.dtype)

        return run

    def held_bytes(self, matrix: QuantizedMatrix) -> int:
        return 0

    def run_once(self, x: mx.array, weights: Sequence[Any], activation: str) -> mx.array:
        return mx.array(self._block(x, weights, activation), x.dtype)

    def _block(self, x: mx.array | np.ndarray, weights: Sequence[QuantizedMatrix], activation: str) -> np.ndarray:
        return reference.feed_forward(reference.as_float64(x), weights, activation, self._product)
