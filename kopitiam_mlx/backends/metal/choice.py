"""Choosing each contest's candidate: by its ranking if it has one, and by its default order until then."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Sequence

import mlx.core as mx
import msgspec

from ...support import host
from ...support.storage import Remembered
from ..plans import forget_plans
from . import timing, variants
from .contest import Contest

WINNING_MARGIN = 1.03  # A candidate that is later in the order of preference must be faster by this factor.
CLEAR_MARGIN = 1.1  # A smaller lead may be noise.
CLOSE_RESULT_SECONDS = 24 * 3600  # A close result is timed again after this long.


class Ranking(msgspec.Struct, frozen=True):
    """A contest's correct candidates, with the fastest first."""

    names: list[str]
    expires_at: float | None = None  # in seconds since the epoch, if the result was close or a candidate failed

    @classmethod
    def of(cls, seconds: dict[str, float]) -> "Ranking":
        """Rank candidates by their times, which are given in order of preference."""
        fastest = min(seconds.values(), default=0)
        # All that are within the margin of the fastest tie, and the stable sort leaves those in order of preference.
        names = sorted(seconds, key=lambda name: max(seconds[name], WINNING_MARGIN * fastest))
        is_close = sum(taken < CLEAR_MARGIN * fastest for taken in seconds.values()) > 1
        return cls(names, time.time() + CLOSE_RESULT_SECONDS if is_close else None)


class Chooser:
    """Keeps the rankings of this process, and saves them for later ones."""

    def __init__(self) -> None:
        self.choices: dict[str, str] = {}  # the name of the latest choice for each contest's key
        self.always_waits = False  # whether even a model waits for a timing
        self._rankings: dict[str, Ranking | None] = {}
        self._timing_lock = threading.RLock()

    @functools.cached_property
    def remembered(self) -> Remembered:
        """The rankings on disk. Each chip, version of MLX and version of our kernels has its own."""
        mlx_version = mx.__version__  # type: ignore[attr-defined]
        return Remembered("choices", f"{host.current.metal} {mlx_version} {variants.source_digest()}")

    def choose(self, contest: Contest) -> str:
        """Name the best candidate that is right and fits in memory, and prepare it. This times nothing."""
        chosen = contest.fallback
        for name in self.order(contest):
            if contest.fits(name) and contest.passes(name):
                contest.prepare(name)
                chosen = name
                break
        self.choices[contest.key] = chosen
        return chosen

    def order(self, contest: Contest) -> Sequence[str]:
        """The candidates, with the best first as far as is known. A result that has expired still beats a guess."""
        ranking = self._ranking(contest)
        return ranking.names if ranking else contest.default_order()

    def is_ranked(self, contest: Contest) -> bool:
        """Whether the contest has a ranking that hasn't expired."""
        ranking = self._ranking(contest)
        return ranking is not None and (ranking.expires_at is None or time.time() < ranking.expires_at)

    def rank_now(self, contest: Contest) -> None:
        """Do all of `rank` at once."""
        with self._timing_lock:  # Two threads' timings would disturb each other.
            for _ in self.rank(contest):
                pass

    def rank(self, contest: Contest) -> Iterator[None]:
        """Rank a contest that needs it, if there is memory for that. It yields before each check and each turn."""
        if self.is_ranked(contest) or not contest.can_be_timed():
            return
        correct = []
        for name in contest.names:
            yield
            if contest.passes(name):
                correct.append(name)
        if len(correct) < 2:
            self._record(contest.key, _for_saving(Ranking(correct), contest))
            return
        try:
            seconds = yield from timing.take_turns(contest, correct)
        finally:
            mx.clear_cache()  # Otherwise MLX would keep the memory of the trial's copies.
        self._record(contest.key, _for_saving(Ranking.of(seconds), contest))

    def _record(self, key: str, ranking: Ranking) -> None:
        self._rankings[key] = ranking
        self.remembered.add(key, msgspec.to_builtins(ranking))
        if key in self.choices and ranking.names[:1] != [self.choices[key]]:
            forget_plans()

    def _ranking(self, contest: Contest) -> Ranking | None:
        if contest.key not in self._rankings:
            self._rankings[contest.key] = self._saved_ranking(contest)
        return self._rankings[contest.key]

    def _saved_ranking(self, contest: Contest) -> Ranking | None:
        """The file may be damaged, so an entry is ignored unless it ranks this contest's own candidates."""
        try:
            ranking = msgspec.convert(self.remembered.read().get(contest.key), Ranking)
        except msgspec.ValidationError:
            return None
        return ranking if ranking.names and set(ranking.names) <= set(contest.names) else None


def _for_saving(ranking: Ranking, contest: Contest) -> Ranking:
    """A failure may have been the GPU's, as when another program resets it. So none rules a candidate out for good."""
    if len(ranking.names) == len(contest.names):
        return ranking
    return Ranking(ranking.names, expires_at=time.time() + CLOSE_RESULT_SECONDS)


chooser = Chooser()


@contextlib.contextmanager
def ranked_at_first_use() -> Iterator[None]:
    """Within this, models too wait for each timing, and so run what an engine ends up with once it has been idle."""
    earlier = chooser.always_waits
    chooser.always_waits = True
    try:
        yield
    finally:
        chooser.always_waits = earlier
