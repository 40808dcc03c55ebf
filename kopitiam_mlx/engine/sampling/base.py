"""What the two samplers share: the meaning of the options, and the chances."""

import abc
import math
import random
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ..options import Options

BANNED = -1e30  # Finite, so that a grammar which allows nothing else still has a choice.
NEGLIGIBLE = 80.0  # A weight of exp(-80) is never drawn, and smaller ones would be slow subnormal numbers.
_LEAST_TEMPERATURE = 1e-5


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any option has changed it."""

    chosen: Any
    tokens: Any  # the likeliest
    values: Any


class Draw(NamedTuple):
    token: Any
    check: Any  # It is finite if the logits can be trusted.
    logprobs: Logprobs | None


class Penalty(NamedTuple):
    """A token in the window has its logit scaled down, and then lowered once and for each time that it is there."""

    window: int
    scale: float = 1.0
    once: float = 0.0
    each: float = 0.0


class Sampler(abc.ABC):
    def __init__(self, options: Options, vocabulary: int, endings: Collection[int], choice: int) -> None:
        """Each `choice` of one request has its own chances."""
        if not all(0 <= token < vocabulary for token in options.logit_bias):
            raise InputError(f"logit_bias: the vocabulary has only {vocabulary:,} tokens")
        biases = {token: BANNED if bias is False else bias for token, bias in options.logit_bias.items()}
        biases |= dict.fromkeys(endings if options.ignore_eos else (), BANNED)
        self._biased, self._biases = np.array(list(biases), np.int32), np.array(list(biases.values()), np.float32)
        penalties = (
            Penalty(options.repetition_context_size, scale=options.repetition_penalty or 1),
            Penalty(options.presence_context_size, once=options.presence_penalty),
            Penalty(options.frequency_context_size, each=options.frequency_penalty),
        )
        self.penalties = [p._replace(window=p.window % 2**31) for p in penalties if p.window and p != Penalty(p.window)]
        self._options, self._vocabulary = options, vocabulary
        self._is_greedy = options.temperature < _LEAST_TEMPERATURE or options.top_k == 1 or not options.top_p
        self._count = options.top_k if 0 < options.top_k < vocabulary else vocabulary
        # How far under the greatest logit one may lie.
        self._floor = max(math.log(options.min_p) if options.min_p else -math.inf, -NEGLIGIBLE * options.temperature)
        self._random = random.Random(None if options.seed in (None, -1) else (options.seed or 0) + (choice << 64))
        self._chances: list[tuple[bool, float, float]] = []

    def chances(self, position: int) -> tuple[bool, float, float]:
        """Whether XTC applies, and shares for a draw and for one under a mask. Only the seed decides them."""
        while len(self._chances) <= position:
            draw = self._random.random
            self._chances.append((draw() < self._options.xtc_probability, draw(), draw()))
        return self._chances[position]

    @abc.abstractmethod
    def choose(self, logits: Any, history: Sequence[int], position: int, allowed: Any = None) -> tuple[Any, Any]:
        """The token at this position of the reply, and its check."""

    @abc.abstractmethod
    def logprobs(self, logits: Any, token: Any) -> Logprobs: ...

    def draw(self, logits: Any, history: Sequence[int], position: int, allowed: np.ndarray | None = None) -> Draw:
        token, check = self.choose(logits, history, position, allowed)
        return Draw(token, check, None if self._options.top_logprobs is None else self.logprobs(logits, token))
