"""The definition of sampling, which the CPU's kernel, MLX's operations and a backend's kernel all follow.

1. The logits get their biases and penalties, and a grammar's mask.
2. Top-k, top-p, min-p and XTC keep some candidates, in that order. Ties with the last one kept are kept too.
3. The temperature is applied, and the candidates race: each one's probability is divided by its own sample of the
   exponential distribution, and the greatest quotient wins. This is the Gumbel-max trick. Of equals, the first wins.

A token's sample is a hash of its id and of two keys, which depend only on the seed and on the position in the reply.
So a drafter can run the same race, and it mostly has the same winner even where its probabilities differ. The
hash's constants are in `runner/drawing.py`, where a backend can read them.
"""

import abc
import math
import random
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError, NonFiniteError
from ...runner.drawing import NEGLIGIBLE
from ..options import Options
from ..reply import Likelihood

BANNED = -1e30  # Finite, so that a grammar which allows nothing else still has a choice.
_LEAST_TEMPERATURE = 1e-5
_WHOLE_CONTEXT = 2**31 - 1


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any option has changed it. On a GPU these are lazy arrays."""

    chosen: Any
    top_tokens: Any
    top_values: Any


class Draw(NamedTuple):
    """A token that has been drawn, and may not be accepted. On a GPU its fields are lazy arrays."""

    token: Any
    check: Any  # It is finite if the logits can be trusted.
    logprobs: Logprobs | None


class DrawSource(NamedTuple):
    """What one token is drawn from."""

    logits: Any  # `[rows, vocabulary]`
    row: int
    history: Sequence[int]
    position: int  # in the reply
    allowed: np.ndarray | None = None  # a grammar's mask


class Guess(NamedTuple):
    """A token that was drawn from a drafter's logits."""

    token: Any
    confidence: float | None  # from 0 to 1: how clearly it won. On a GPU it is unknown, because reading it is a wait.


class Penalty(NamedTuple):
    """A token in the window has its logit scaled down, and then lowered once and for each time that it is there."""

    window: int
    scale: float = 1.0
    once: float = 0.0
    each: float = 0.0


class Noise(NamedTuple):
    """All the randomness of one position in a reply."""

    applies_xtc: bool
    first_key: int  # Each key has 32 bits.
    second_key: int


class Sampler(abc.ABC):
    """Draws one reply's tokens. Each `choice` of a request has its own noise, and no bias lifts a `banned` token."""

    def __init__(
        self, options: Options, vocabulary: int, endings: Collection[int], choice: int, banned: Collection[int] = ()
    ) -> None:
        if not all(0 <= token < vocabulary for token in options.logit_bias):
            raise InputError(f"logit_bias: the vocabulary has only {vocabulary:,} tokens")
        biases = {token: BANNED if bias is False else bias for token, bias in options.logit_bias.items()}
        biases |= dict.fromkeys(banned, BANNED)
        if options.ignore_eos:
            biases |= dict.fromkeys(endings, BANNED)
        self._biased_tokens = np.array(list(biases), np.int32)
        self._biases = np.array(list(biases.values()), np.float32)
        self.penalties = _penalties(options)
        self.wants_logprobs = options.top_logprobs is not None
        self._options = options
        self._vocabulary = vocabulary
        self._is_greedy = options.temperature < _LEAST_TEMPERATURE or options.top_k == 1 or not options.top_p
        self._top_k = options.top_k if 0 < options.top_k < vocabulary else vocabulary
        # How far under the greatest logit a candidate may lie.
        self._floor = max(math.log(options.min_p) if options.min_p else -math.inf, -NEGLIGIBLE * options.temperature)
        seed = None if options.seed is None or options.seed == -1 else options.seed + (choice << 64)
        self._random = random.Random(seed)
        self._noise: list[Noise] = []

    def noise(self, position: int) -> Noise:
        """The randomness for this position of the reply, which is the same however often it is asked for."""
        while len(self._noise) <= position:
            applies_xtc = self._random.random() < self._options.xtc_probability
            self._noise.append(Noise(applies_xtc, self._random.getrandbits(32), self._random.getrandbits(32)))
        return self._noise[position]

    def draw(self, logits: Any, history: Sequence[int], position: int, allowed: np.ndarray | None = None) -> Draw:
        """The token at this position of the reply. `allowed` is a grammar's mask."""
        token, check = self.choose(logits, history, position, allowed)
        return Draw(token, check, self.logprobs(logits, token) if self.wants_logprobs else None)

    def guess(self, logits: Any, history: Sequence[int], position: int) -> Guess:
        """The token that a drafter's logits give, with the noise that the real token will be drawn with."""
        token, _ = self.choose(logits, history, position)
        return Guess(token, None)

    @abc.abstractmethod
    def choose(self, logits: Any, history: Sequence[int], position: int, allowed: Any = None) -> tuple[Any, Any]:
        """A draw's token and its check."""

    @abc.abstractmethod
    def logprobs(self, logits: Any, token: Any) -> Logprobs:
        """The log-probabilities of this token and of the most probable ones."""

    def wait_for(self, results: Sequence[Logprobs]) -> None:  # noqa: B027
        """Compute lazy results together, so that reading each isn't a wait of its own."""


def _penalties(options: Options) -> list[Penalty]:
    """Those that have any effect."""
    penalties = (
        Penalty(options.repetition_context_size, scale=options.repetition_penalty or 1),
        Penalty(options.presence_context_size, once=options.presence_penalty),
        Penalty(options.frequency_context_size, each=options.frequency_penalty),
    )
    return [
        penalty._replace(window=_WHOLE_CONTEXT) if penalty.window < 0 else penalty
        for penalty in penalties
        if penalty.window and penalty != Penalty(penalty.window)
    ]


def likelihood_of(token: int, logprobs: Logprobs) -> Likelihood:
    """The log-probabilities as Python's own numbers."""
    if not math.isfinite(logprobs.chosen):
        raise NonFiniteError
    tokens, values = (part if isinstance(part, list) else part.tolist() for part in logprobs[1:])
    return Likelihood(token, float(logprobs.chosen), list(zip(tokens, values, strict=True)))
