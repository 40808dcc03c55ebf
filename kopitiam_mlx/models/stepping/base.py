"""What the engine needs of a backend."""

import abc
from collections.abc import Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

Output = Literal["logits", "hidden"]


class TokenSequence(Protocol):
    """What a model remembers of some tokens. Windowed and recurrent layers go back only to marks."""

    length: int
    marks: dict[int, Any]  # by length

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
    def advance(self, pieces: Sequence[tuple[S, Any]], spare_bytes: int = 0) -> list[Any]:
        """Take in a token each, as a list or a lazy array. Gives each piece's float32 logits, `[1, vocabulary]`."""

    def extend(self, sequence: S, ids: Sequence[int]) -> Any:
        """The logits after the last of these ids, computed as they are for a prompt."""
        for start in range(0, len(ids) - 1, self.chunk):
            self.read([(sequence, ids[:-1][start : start + self.chunk])])
        return self.advance([(sequence, ids[-1:])])[0][0]
