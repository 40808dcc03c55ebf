"""A contest: the ways to run one operation at one size, of which the fastest correct one is to be used."""

import abc
from collections.abc import Callable, Iterable, Sequence

import mlx.core as mx

from . import checks

PLAIN = "plain"  # the usual name of the way that has only MLX's own operations
MOST_CALLS = 16  # in a chain

# It adds the work to be timed to MLX's graph, and returns the arrays that are to be evaluated.
TimedRun = Callable[[], mx.array | Sequence[mx.array]]


class Contest(abc.ABC):
    """One operation at one size, or in one band of sizes. Its candidates are known by their names."""

    key: str  # Contests with the same key share one ranking, which is saved under it.
    names: Sequence[str]  # in order of preference, where timing can't tell them apart
    fallback = PLAIN  # the last resort, which has no kernel of ours and is never checked

    @abc.abstractmethod
    def variant(self, name: str) -> str:
        """Name the code that a candidate runs here. Uses with the same name share one check."""

    @abc.abstractmethod
    def measure(self, name: str) -> checks.Measured:
        """Run a candidate on a small sample, and compare its result with the float64 reference."""

    @abc.abstractmethod
    def timed_runs(self, names: Sequence[str]) -> dict[str, TimedRun]:
        """The same work at the real size, for each of these candidates. It should take milliseconds."""

    def default_order(self) -> Sequence[str]:
        """The ranking that holds until the candidates have been timed."""
        return self.names

    def likely(self) -> Iterable["Contest"]:
        """The contests of the same operation at the other sizes that an engine may soon need."""
        return ()

    def is_kernel(self, name: str) -> bool:
        """Whether a kernel of ours does the candidate's work."""
        return name != self.fallback

    def fits(self, name: str) -> bool:
        """Whether there is memory for using the candidate."""
        return True

    def prepare(self, name: str) -> None:  # noqa: B027 (Most candidates keep nothing.)
        """Take any memory that the candidate keeps, now that it has been chosen."""

    def can_be_timed(self) -> bool:
        """Whether there is memory for `timed_runs`."""
        return True

    def passes(self, name: str) -> bool:
        """Whether the candidate is right. Its first check in a process also compiles it."""
        return name == self.fallback or checks.checked(self.variant(name), lambda: self.measure(name))


def chain(calls: Iterable[Callable[[mx.array], mx.array]], x: mx.array) -> mx.array:
    """Call each function on x, so that each waits for the one before, as the layers of a model do.

    Metal orders two dispatches only if one reads what the other wrote, so each x depends on the last result.
    """
    always = mx.array(True)
    latest = x
    for call in calls:
        latest = mx.where(always, x, call(latest).flatten()[:1].astype(x.dtype))
    return latest
