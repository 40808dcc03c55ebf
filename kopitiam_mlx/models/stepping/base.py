"""What the engine needs of a backend."""

import abc
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

LONGEST_DRAFT = 32
Output = Literal["logits", "hidden"]


class TokenSequence(Protocol):
    """What a model remembers of some tokens. Windowed and recurrent layers go back only to marks."""

    carried: Any  # for a draft layer: a hidden state for each of the tokens that it takes next

    @property
    def length(self) -> int: ...

    @property
    def marks(self) -> Collection[int]: ...

    def keep_marks(self, lengths: Collection[int]) -> None: ...

    def mark(self) -> None:
        """Be able to go back to this length, whatever follows."""

    def nearest(self, length: int) -> int:
        """The greatest length that it can go back to, up to this one."""

    def go_back_to(self, length: int) -> None: ...

    def saved(self, length: int, room: int) -> "TokenSequence":
        """A copy as it was at this length, with room for that many tokens."""

    def make_room(self, room: int, prompt_length: int) -> None:
        """Say how long it may get for now, and how long it is sure to."""

    def rest(self) -> None:
        """It won't be advanced for a while."""


S = TypeVar("S", bound=TokenSequence)


class Stepper(abc.ABC, Generic[S]):
    is_lazy = False  # whether results are MLX arrays that may not have been computed yet, or else NumPy's
    chunk: int  # the most tokens of prompts to read at a time
    rewinds_drafts: bool  # whether a sequence can go back by `LONGEST_DRAFT` without a mark

    def __init__(self, model: Any) -> None:
        self.vocabulary: int = model.description.vocabulary
        self.short_range: int | None = model.runner.short_range
        self.weight_bytes: int = model.runner.weight_bytes
        self.carried_width: int = model.description.carried_width

    def prepare(self, with_hidden: bool = False) -> None:
        """Do now whatever would otherwise hold up some later step."""

    def steps_left(self, length: int) -> int:
        """The tokens that may follow this many before LongRoPE's factors change, and with them every key."""
        return self.short_range - length if self.short_range and length <= self.short_range else sys.maxsize

    @abc.abstractmethod
    def new_sequence(self) -> S: ...

    @abc.abstractmethod
    def sequence_bytes(self, room: int) -> int: ...

    @abc.abstractmethod
    def mark_bytes(self, length: int) -> int:
        """Zero if sequences can go back to any length."""

    @abc.abstractmethod
    def read(self, pieces: Sequence[tuple[S, Sequence[int]]], output: Output | None = None) -> list[Any]:
        """Take in parts of prompts. If asked, gives each piece's `[tokens, width]` in float32."""

    @abc.abstractmethod
    def advance(self, pieces: Sequence[tuple[S, Any, int]], spare_bytes: int = 0, hidden: Any = None) -> list[Any]:
        """Take in a few ids each, as a list or a lazy array. Gives the float32 logits after the last ones wanted.

        These tokens are rounded as they would be one at a time. `hidden` is a list that gets their final states.
        """

    def output(self, alone: bool = False) -> Callable[[Any], Any]:
        """From final hidden states to logits. `alone` gives up the rest of the model, so that it can be freed."""
        raise NotImplementedError

    def extend(self, sequence: S, ids: Sequence[int]) -> Any:
        """The logits after the last of these ids, computed as they are for a prompt."""
        for start in range(0, len(ids) - 1, self.chunk):
            self.read([(sequence, ids[:-1][start : start + self.chunk])])
        return self.advance([(sequence, ids[-1:], 1)])[0][0]
