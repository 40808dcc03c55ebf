"""One memory budget for several engines. Each may use whatever the others don't hold."""

import threading
from dataclasses import dataclass

from .prefix_cache import PrefixCache, evict_together


@dataclass(eq=False)
class MemoryShare:
    """One model's part of a shared budget, from before it loads until its memory has been freed."""

    memory: "SharedMemory"
    held_bytes: int  # all that it has but its prefix cache, which gives way
    wanted_bytes: int = 0  # what it must hold for its next job to start or to grow, if it has such a job
    must_give_up: bool = False  # whether that job is to fail, if it still can't have that
    is_busy: bool = False  # whether it has running jobs
    prefix_cache: PrefixCache | None = None

    @property
    def lacking_bytes(self) -> int:
        """What the others must give up before it can go on."""
        return self.memory.lacking_bytes(self.wanted_bytes, self) if self.wanted_bytes else 0


class SharedMemory:
    """The shares of a budget of `total` bytes. Their prefix caches may take `prefix_limit` together, if it is given.

    Whoever takes more memory, or touches any of the prefix caches, holds `lock`. The counts may be read without it.
    """

    def __init__(self, total: int, prefix_limit: int | None = None) -> None:
        self.total = total
        self.prefix_limit = prefix_limit
        self.lock = threading.RLock()
        self.shares: tuple[MemoryShare, ...] = ()

    @property
    def prefix_caches(self) -> list[PrefixCache]:
        return [share.prefix_cache for share in self.shares if share.prefix_cache]

    def held_bytes(self, apart_from: MemoryShare | None = None) -> int:
        """What the shares hold, without their prefix caches."""
        return sum(share.held_bytes for share in self.shares if share is not apart_from)

    def lacking_bytes(self, nbytes: int, share: MemoryShare | None = None) -> int:
        """What the others must give up for a share, or a new one, to hold this much. It is at most what they hold."""
        others = self.held_bytes(apart_from=share)
        if share is None:  # A new model mustn't take the room that has just been made for a job.
            others = sum(max(other.held_bytes, other.wanted_bytes) for other in self.shares)
        return max(min(nbytes + others - self.total, others), 0)

    def claim(self, nbytes: int) -> MemoryShare | None:
        """A share for a model that is about to load, to which the prefix caches give way. None if there is no room."""
        with self.lock:
            if self.lacking_bytes(nbytes):
                return None
            share = MemoryShare(self, nbytes)
            self.shares += (share,)
            evict_together(self.prefix_caches, self.total - self.held_bytes())
            return share

    def release(self, share: MemoryShare) -> None:
        """End a share whose memory has been freed."""
        with self.lock:
            self.shares = tuple(other for other in self.shares if other is not share)
