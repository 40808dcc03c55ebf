"""The checking, compiling and ranking that a model leaves for when its engine is idle."""

from collections.abc import Iterator

from . import choice
from .contest import Contest


class Agenda:
    """The contests that one backend has met, and those that it is likely to."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._met: dict[str, Contest] = {}  # those that `work` hasn't looked at yet
        self._unfinished: dict[str, Contest] = {}

    def add(self, contest: Contest) -> None:
        """Note a contest that a plan has used."""
        if contest.key not in self._seen:
            self._seen.add(contest.key)
            self._met[contest.key] = contest

    def work(self) -> Iterator[None]:
        """Do what is left, as `Runner.idle_work` describes. A slice is one check, or one timed turn.

        Checks come first, since they save a later reply from waiting for the compiler. A contest that is cut short
        starts again next time, and so does one that there was no memory to time.
        """
        yield from self._one_pass()
        while self._met:  # Timing a fused kernel plans the stages that it replaces, which have contests of their own.
            yield from self._one_pass()

    def _one_pass(self) -> Iterator[None]:
        self._take_up_new_contests()
        contests = list(self._unfinished.values())
        for contest in contests:
            for name in choice.chooser.order(contest):
                yield
                if contest.fits(name) and contest.passes(name):
                    break
        for contest in contests:
            try:
                yield from choice.chooser.rank(contest)
            except Exception:
                self._unfinished.pop(contest.key, None)  # It keeps its default, and doesn't hold up the others again.
                raise
            if choice.chooser.is_ranked(contest):
                self._unfinished.pop(contest.key, None)

    def _take_up_new_contests(self) -> None:
        """Those that were used go before those that are only likely."""
        met = self._met
        self._met = {}
        self._unfinished = met | self._unfinished
        for contest in list(met.values()):
            for likely in contest.likely():
                if likely.key not in self._seen:
                    self._seen.add(likely.key)
                    self._unfinished[likely.key] = likely
