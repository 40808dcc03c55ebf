"""One sequence on its way through the engine. A request has a job for each of its choices."""

import enum
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import ContextError, InputError
from ..graph.nodes import needs_long_factors
from ..vision.interface import CheckedImage
from .decoding import Decoder
from .drafting.lookup import DraftHistory
from .images.prompt import PromptImages
from .observers import PromptObserver
from .reply import Finish, PrefillProgress, Reply
from .sequence import SequenceState


class Status(enum.Enum):
    """Where a job is in its life."""

    WAITING = enum.auto()  # It has no cache: it is new, or has been preempted.
    RUNNING = enum.auto()
    FINISHED = enum.auto()  # Its reply is closed. It keeps its cache until no step that uses that is in flight.


@dataclass(frozen=True)
class Sharing:
    """How a job's prompt may share prefill with others."""

    scope: Hashable = ""  # Jobs share prefixes only within one scope.
    is_stored: bool = True  # whether its cache goes to the prefix cache when it ends
    boundaries: Sequence[int] = ()  # the lengths that later prompts are likely to share

    @property
    def salt(self) -> str | None:
        """The scope, if it is a `cache_salt`. Any other belongs to one request, and never goes to disk."""
        return self.scope if isinstance(self.scope, str) else None


@dataclass
class Reservation:
    """What a running job has been granted from the budget."""

    capacity: int  # in tokens
    checkpoints: list[int]  # the lengths at which it has one, or will take one
    nbytes: int


class Job:
    """One sequence to run. With no `decoder` it only prefills. Negative `max_tokens` is no limit but the context."""

    def __init__(
        self,
        reply: Reply,
        decoder: Decoder | None,
        *,
        context: int,
        max_tokens: int = -1,
        sharing: Sharing = Sharing(),
        observer: PromptObserver | None = None,
        speculates: bool = False,
        short_range: int | None = None,
        images: PromptImages | None = None,
    ) -> None:
        if not reply.prompt:
            raise InputError("the prompt is empty")
        if len(reply.prompt) >= context:
            if decoder is None:  # Its `context` has one place more than the model's, for the reply that it lacks.
                raise ContextError(len(reply.prompt), context - 1, needs_reply=False)
            raise ContextError(len(reply.prompt), context)
        self.reply = reply
        self.decoder = decoder
        self.observer = observer
        self.sharing = sharing
        self.short_range = short_range  # LongRoPE's
        self.prompt = np.array(reply.prompt, np.int64)  # as the prefix cache knows it
        self.images = images
        self.image_rows: np.ndarray | None = None  # of its `next_image`, once that has been encoded
        if images:
            images.write_keys(self.prompt)
        self.tokens = list(reply.prompt)  # and then the reply's
        self.max_length = context if max_tokens < 0 else min(len(self.prompt) + max_tokens, context)
        self.draft_history = DraftHistory() if speculates else None
        self.status = Status.WAITING
        self.runs_alone = False  # It was in a step that failed, and may be to blame.
        self._state: SequenceState | None = None
        self._reservation: Reservation | None = None
        self._start_time: float | None = None
        self._first_token_time: float | None = None

    @property
    def state(self) -> SequenceState:
        assert self._state, "only a job that has been started has a cache"
        return self._state

    @property
    def reservation(self) -> Reservation:
        assert self._reservation, "only a job that has been started has a reservation"
        return self._reservation

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)

    @property
    def prefill_left(self) -> int:
        """The tokens to add to its cache before it can decode. The last one is left for the step that samples."""
        prefill_end = len(self.tokens) - 1 if self.decoder else len(self.tokens)
        return max(prefill_end - self.state.cache.length, 0)

    @property
    def next_image(self) -> CheckedImage | None:
        """The first image that isn't yet whole in its cache."""
        return self.images.next_image(self.state.length) if self.images else None

    @property
    def awaits_image(self) -> bool:
        """Whether its prefill has to wait until an image has been encoded."""
        return self.images is not None and self.image_rows is None and self.next_image is not None

    @property
    def needs_long_rope(self) -> bool:
        return needs_long_factors(self.short_range, len(self.tokens))

    @property
    def has_generated(self) -> bool:
        return len(self.tokens) > len(self.prompt)

    def keys(self) -> np.ndarray:
        """All its tokens, as the prefix cache knows them."""
        return np.concatenate([self.prompt, np.array(self.tokens[self.prompt_length :], np.int64)])

    def limit_to(self, context: int) -> None:
        """End within a context that has shrunk since the job was made, or else with its next token."""
        self.max_length = min(self.max_length, max(context, len(self.tokens) + 1))

    def add_token(self, token: int) -> None:
        """Add a generated token to the sequence, and note the time."""
        now = time.perf_counter()
        self._first_token_time = self._first_token_time or now
        self.reply.usage.prompt_seconds = self._first_token_time - (self._start_time or now)
        self.reply.usage.seconds = now - self._first_token_time
        self.tokens.append(token)
        if self.draft_history:
            self.draft_history.follow(token)

    def note_progress(self, done: int) -> None:
        """Tell the reply that this much of its prompt is in the cache, if that or the wait for an image is news."""
        known = self.reply.progress
        is_encoding_image = self.awaits_image
        if self.has_generated or (known and known.done == done and known.is_encoding_image == is_encoding_image):
            return
        assert self._start_time is not None
        seconds = time.perf_counter() - self._start_time
        cached = min(self.reply.usage.cached_tokens, done)  # After a preemption, it may start from less.
        self.reply.note_progress(PrefillProgress(self.prompt_length, cached, done, seconds, is_encoding_image))

    # Only these change its status.

    def start(self, state: SequenceState, reservation: Reservation) -> None:
        """Run, or go on running, with this cache and this part of the budget."""
        self.status = Status.RUNNING
        self._state = state
        self._reservation = reservation
        if self._start_time is None:
            self._start_time = time.perf_counter()
            self.reply.usage.cached_tokens = state.length
            self.note_progress(state.length)

    def finish(self, finish: Finish) -> None:
        """End the reply for this reason."""
        self.status = Status.FINISHED
        self.reply.close(finish)

    def fail(self, error: BaseException) -> None:
        """End the reply with an error, unless it has ended already."""
        if self.status is not Status.FINISHED:
            self.status = Status.FINISHED
            self.reply.close(None, error)

    def release(self) -> None:
        """Give up its cache. If it hasn't finished, it will prefill its tokens again and go on as before."""
        self._state = self._reservation = self.image_rows = None
        if self.status is Status.RUNNING:
            self.status = Status.WAITING
