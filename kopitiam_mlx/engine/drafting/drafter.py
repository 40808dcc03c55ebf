"""What the engine asks of any model that drafts, and what it keeps for one."""

import abc
import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ...runner.cache import SequenceCache
from ...runner.interface import Array, Runner, SegmentOutput, Tokens
from ...runner.layout import MAX_DRAFT
from ..sampling.in_graph import PendingDraw, choose_together

MAX_LAG = 64  # tokens that a drafter may fall behind while it isn't asked for drafts
IMPOSSIBLE = -1e30  # the logit of a token that can't be guessed
_MOST_HIDDEN_ROWS = MAX_LAG + 2 * MAX_DRAFT  # that wait between steps


class Intake(enum.Enum):
    """Which of the target model's hidden states a drafter takes in."""

    NOTHING = enum.auto()
    FINAL_STATES = enum.auto()  # of every token
    LAST_STATE = enum.auto()  # the final state of only the token before its guesses, so it needs none from a prompt
    LAYERS = enum.auto()  # every token's states after some of the layers


def waiting_hidden_bytes(width: int) -> int:
    """The most that a sequence's hidden states take while they wait for a drafter."""
    return np.float32().nbytes * width * _MOST_HIDDEN_ROWS


@dataclass
class HiddenStates:
    """The target model's hidden states that a drafter has still to take in. They start at position `start`."""

    start: int = 0
    parts: list[Any] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + sum(map(len, self.parts))

    def add(self, position: int, rows: Array) -> None:
        """Keep the rows for the tokens from this position on. After a gap, the earlier rows are dropped."""
        if position != self.end:
            self.start = position
            self.parts = []
        self.parts = [*self.parts, rows]

    def before(self, position: int) -> "HiddenStates":
        """The same states, up to this position."""
        parts = []
        wanted = position - self.start
        for part in self.parts:
            if wanted > 0:
                parts.append(part if wanted >= len(part) else part[:wanted])
            wanted -= len(part)
        return HiddenStates(self.start, parts)

    def take(self, start: int, stop: int, zeros: Any, library: Any) -> Array:
        """The rows from `start` to `stop`, which are then dropped. One that is missing only makes a guess poorer."""
        missing = min(max(self.start - start, 0), stop - start)
        held = library.concatenate([zeros[:0], *self.parts])
        found = held[max(start - self.start, 0) : max(stop - self.start, 0)]
        padding = (library.repeat(zeros, count, 0) for count in (missing, stop - start - missing - len(found)))
        rows = library.concatenate([next(padding), found, next(padding)])
        if stop > self.start:  # Joining makes a copy, where a slice would keep a whole chunk alive.
            self.parts = [library.concatenate([zeros[:0], held[stop - self.start :]])]
            self.start = stop
        return rows


@dataclass(eq=False)
class DraftCache:
    """A drafter's memory of one sequence. It holds only real tokens between steps, and never its own guesses."""

    cache: SequenceCache
    intake: Intake
    scratch_bytes: int  # for hidden states that wait, and for undoing guesses
    hidden: HiddenStates = field(default_factory=HiddenStates)
    long_rope: bool = False

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + self.scratch_bytes

    @property
    def takes_hidden(self) -> bool:
        return self.intake is not Intake.NOTHING

    def take_in(self, position: int, output: SegmentOutput) -> None:
        """Keep what the drafter needs of the target's output for the tokens from this position on."""
        rows = output.layers if self.intake is Intake.LAYERS else output.hidden
        if self.takes_hidden and rows is not None:
            self.hidden.add(position, rows)

    def can_guess_after(self, length: int) -> bool:
        """Whether it has what guessing needs, once the target has run this many tokens."""
        return self.intake is not Intake.LAST_STATE or self.hidden.start < length <= self.hidden.end

    def truncate(self, length: int) -> None:
        """Go back to this length, or to the nearest earlier one that can be restored."""
        self.cache.truncate(self.cache.restorable_length(length))
        self.hidden = self.hidden.before(length)

    def fork(self, length: int, capacity: int) -> "DraftCache":
        """A copy that has been truncated in the same way."""
        cache = self.cache.fork(self.cache.restorable_length(length), capacity)
        return replace(self, cache=cache, hidden=self.hidden.before(length))


class DraftRequest(NamedTuple):
    """One sequence's request for guesses."""

    draft: DraftCache
    tokens: Sequence[int]  # the whole sequence so far
    guesses: int  # the most that are wanted
    sample: Callable[[Array, int], Any]  # from a row of logits, and how many guesses came before, to a token
    wants_more: Callable[[], bool] = lambda: True  # whether another guess would pay, after those sampled so far
    targets_cache: SequenceCache | None = None  # It holds all but the last of the tokens.

    def wants_another(self, guesses: Sequence[Any]) -> bool:
        """Whether to make one more guess after these."""
        return not guesses or (len(guesses) < self.guesses and self.wants_more())


class LazyGuesser(abc.ABC):
    """A request's `sample` on a GPU. Its guesses can also be drawn together with others."""

    @abc.abstractmethod
    def pending(self, logits: Array, row: int, guesses_before: int) -> PendingDraw:
        """The draw of a guess from one row of these logits."""

    def __call__(self, logits: Array, guesses_before: int) -> Any:
        ((token, _),) = choose_together([self.pending(logits[None], 0, guesses_before)])
        return token


class GuessSource(NamedTuple):
    """What one guess is drawn from."""

    request: DraftRequest
    logits: Array  # `[rows, vocabulary]`
    row: int
    guesses_before: int


def guess_together(sources: Sequence[GuessSource]) -> list[Any]:
    """A guess from each source. On a GPU they share their dispatches."""
    pending = [
        request.sample.pending(logits, row, before)
        for request, logits, row, before in sources
        if isinstance(request.sample, LazyGuesser)
    ]
    if len(pending) == len(sources):
        return [token for token, _ in choose_together(pending)]
    return [request.sample(logits[row], before) for request, logits, row, before in sources]


class Drafter(abc.ABC):
    """Guesses the target model's next tokens. `hidden_width` is that of what it takes in for each token."""

    max_guesses: int  # for one sequence in one step
    target_layers: Sequence[int] = ()  # those whose hidden states `Intake.LAYERS` means

    def __init__(self, runner: Runner, intake: Intake, hidden_width: int, undo_bytes: int = 0) -> None:
        self.runner = runner  # the one that makes its caches and its guesses
        self.runners = [runner]
        self.intake = intake
        self._hidden_width = hidden_width
        self._library: Any = mx if runner.is_async else np
        self._scratch_bytes = waiting_hidden_bytes(hidden_width) + undo_bytes

    def new_cache(self) -> DraftCache:
        """An empty cache for one sequence."""
        return DraftCache(self.runner.new_cache(), self.intake, self._scratch_bytes)

    def cache_bytes(self, capacity: int) -> int:
        """What it holds for a sequence of this capacity, without checkpoints."""
        return self.runner.cache_layout.cache_bytes(capacity) + self._scratch_bytes

    def warm_up(self) -> None:
        """Do now whatever would otherwise hold up a later step."""
        for runner in self.runners:
            runner.warm_up(with_hidden=self.intake is Intake.FINAL_STATES)

    def wait(self) -> None:
        """Wait for all its work so far. It raises any error that the device met."""
        for runner in self.runners:
            runner.wait()

    def follow(
        self, draft: DraftCache, tokens: Sequence[int], end: int, most: int, checkpoints: Collection[int]
    ) -> None:
        """Prefill up to `most` more of the tokens before `end`, and take a checkpoint at any of those lengths."""
        end = min(end, draft.cache.length + most)
        stops = sorted({end, *(length for length in checkpoints if length < end)})
        for stop in stops:
            if stop > draft.cache.length:
                self._prefill(draft, tokens, stop)
                if stop in checkpoints:
                    draft.cache.checkpoint()
        self.wait()
        if self.runner.is_async:
            mx.eval(draft.hidden.parts)

    @abc.abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        """Each request's guesses, of which there is at least one. An asynchronous runner may still be at work."""

    @abc.abstractmethod
    def _prefill(self, draft: DraftCache, tokens: Sequence[int], stop: int) -> None:
        """Bring its cache up to this length."""

    def _take_hidden(self, draft: DraftCache, start: int, stop: int) -> Array:
        zeros = self._library.zeros((1, self._hidden_width), self._library.float32)
        return draft.hidden.take(start, stop, zeros, self._library)

    def _as_tokens(self, guesses: list[Any]) -> Tokens:
        return mx.stack(guesses) if self.runner.is_async else guesses
