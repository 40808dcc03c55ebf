"""Sampling on the CPU, in one call of a compiled kernel for each token.

A pass over the weights leaves nothing in the CPU's caches, so the many small calls that NumPy needs would be slow.
"""

import array
import ctypes
import functools
import math
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...jit.compiler import Float, KernelEntry, compiled, float_word, parameters
from . import kernel
from .base import Guess, Logprobs, Noise, Sampler

# The kernel's first arguments, a 64-bit word each: logits, allowed, history, history_length, two keys, xtc_threshold.
_PER_TOKEN_ARGUMENTS = struct.Struct("<qqqqqqf4x")
_RESULTS = struct.Struct("<iifff")
# The token, the number of candidates, the check, the vocabulary's total weight, and the winner's share of the race's
# quotients. The kernel runs for every token, so this is the plain tuple that `struct` makes.
_Results = tuple[int, int, float, float, float]
_NO_NOISE = Noise(applies_xtc=False, first_key=0, second_key=0)
_NULL = 0
_XTC_OFF = 2.0  # No probability reaches this threshold.
_PENALTY_DTYPE = np.dtype([("window", np.int32), ("scale", np.float32), ("once", np.float32), ("each", np.float32)])


class HostSampler(Sampler):
    """The sampler for logits that are NumPy arrays, float32 `[vocabulary]`."""

    @functools.cached_property
    def _drawing(self) -> "_BoundKernel":
        """The kernel, set up to draw this request's tokens."""
        return self._with_options(wants_total_weight=False)

    @functools.cached_property
    def _guessing(self) -> "_BoundKernel":
        """The same for a drafter. A greedy guess has no race to win, so its confidence is its probability."""
        return self._with_options(wants_total_weight=self._is_greedy)

    def _with_options(self, wants_total_weight: bool) -> "_BoundKernel":
        bind = functools.partial(
            _BoundKernel,
            self._vocabulary,
            biased_tokens=self._biased_tokens,
            biases=self._biases,
            bias_count=len(self._biased_tokens),
            penalties=np.array(self.penalties, _PENALTY_DTYPE),
            penalty_count=len(self.penalties),
            wants_total_weight=wants_total_weight,
        )
        if self._is_greedy:
            return bind(top_k=1, min_score=0, top_p=1, inverse_temperature=0)
        return bind(
            top_k=self._top_k,
            min_score=self._floor,
            top_p=self._options.top_p,
            inverse_temperature=1 / self._options.temperature,
        )

    @functools.cached_property
    def _ranking(self) -> "_BoundKernel":
        """The kernel, set up to find the likeliest tokens of the model's own distribution."""
        top_k = min(max(self._options.top_logprobs or 0, 1), self._vocabulary)
        return _BoundKernel(self._vocabulary, top_k=top_k, min_score=-math.inf, top_p=1, wants_total_weight=1)

    @functools.cached_property
    def _history(self) -> "array.array[int]":
        """A copy of the history that the kernel can read."""
        return array.array("i")

    def choose(
        self, logits: np.ndarray, history: Sequence[int], position: int, allowed: np.ndarray | None = None
    ) -> tuple[int, float]:
        token, _, check, _, _ = self._run(self._drawing, logits, history, position, allowed)
        return token, check

    def guess(self, logits: np.ndarray, history: Sequence[int], position: int) -> Guess:
        token, _, check, total_weight, winners_share = self._run(self._guessing, logits, history, position, None)
        if not math.isfinite(check):
            return Guess(token, 0.0)
        return Guess(token, 1 / total_weight if self._is_greedy else winners_share)

    def _run(
        self,
        bound: "_BoundKernel",
        logits: np.ndarray,
        history: Sequence[int],
        position: int,
        allowed: np.ndarray | None,
    ) -> _Results:
        noise = _NO_NOISE if self._is_greedy else self.noise(position)
        history_address = _NULL
        history_length = 0
        if self.penalties:
            self._history.extend(history[len(self._history) :])
            history_address, history_length = self._history.buffer_info()
        xtc_threshold = self._options.xtc_threshold if noise.applies_xtc else _XTC_OFF
        mask = _NULL if allowed is None else allowed.ctypes.data
        return bound(logits, mask, history_address, history_length, noise, xtc_threshold)

    def logprobs(self, logits: np.ndarray, token: int) -> Logprobs:
        _, candidate_count, _, total_weight, _ = self._ranking(logits)
        scores = self._ranking.candidate_scores[:candidate_count].tolist()
        tokens = self._ranking.candidate_tokens[:candidate_count].tolist()
        ranked = sorted(zip(scores, tokens, strict=True), key=lambda pair: -pair[0])
        if not (ranked and total_weight > 0):
            return Logprobs(math.nan, [], [])

        log_total = math.log(total_weight)
        _, likeliest_token = ranked[0]
        chosen_score = logits.item(token) - logits.item(likeliest_token)
        top = ranked[: self._options.top_logprobs]
        top_tokens = [top_token for _, top_token in top]
        top_values = [score - log_total for score, _ in top]
        return Logprobs(chosen_score - log_total, top_tokens, top_values)


def prepared() -> KernelEntry:
    """The sampling kernel, which the first call compiles or loads from the cache."""
    return compiled(kernel.sample, None).ctypes


class _SamplerScratch(NamedTuple):
    """The kernel's scratch arrays, under the names of its arguments."""

    work: np.ndarray
    candidate_scores: np.ndarray
    candidate_tokens: np.ndarray
    occurrences: np.ndarray
    spare: np.ndarray

    @classmethod
    def allocate(cls, vocabulary: int) -> "_SamplerScratch":
        rows = np.zeros((6, vocabulary + kernel.GROUPS), np.float32)
        return cls(rows[0], rows[1], rows[2].view(np.int32), rows[3], spare=rows[4:])


class _ThreadScratch(threading.local):
    """A thread's samplers run one at a time, so those for one size of vocabulary share their scratch arrays."""

    def __init__(self) -> None:
        self.for_vocabulary = functools.cache(_SamplerScratch.allocate)


_thread_scratch = _ThreadScratch()


class _BoundKernel:
    """The kernel with the arguments that are fixed for a request. Any that aren't given are zero."""

    def __init__(self, vocabulary: int, **fixed: np.ndarray | float) -> None:
        scratch = _thread_scratch.for_vocabulary(vocabulary)
        self.candidate_scores = scratch.candidate_scores
        self.candidate_tokens = scratch.candidate_tokens
        results = np.zeros(_RESULTS.size, np.uint8)
        # The words hold only addresses, so this keeps the arrays alive.
        self._arguments = {**fixed, **scratch._asdict(), "vocabulary": vocabulary, "results": results}

        kinds = parameters(kernel.sample)
        names = list(kinds)
        words = np.zeros(len(names), np.int64)
        for name, value in self._arguments.items():
            if isinstance(value, np.ndarray):
                words[names.index(name)] = value.ctypes.data
            else:
                words[names.index(name)] = float_word(value) if kinds[name] is Float else value
        self._run = functools.partial(prepared(), words.ctypes.data, 0, 0)
        self._words = words.data
        self._results = results.data

    def __call__(
        self,
        logits: np.ndarray,
        allowed: int = _NULL,
        history: int = _NULL,
        history_length: int = 0,
        noise: Noise = _NO_NOISE,
        xtc_threshold: float = _XTC_OFF,
    ) -> _Results:
        address = ctypes.addressof(ctypes.c_char.from_buffer(logits))  # type: ignore[arg-type]
        _PER_TOKEN_ARGUMENTS.pack_into(
            self._words, 0, address, allowed, history, history_length, noise.first_key, noise.second_key, xtc_threshold
        )
        self._run()
        return _RESULTS.unpack(self._results)
