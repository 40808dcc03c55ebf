"""Keeping plans until the choices that they were built from change."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

PLANS_KEPT = 64  # The steps of a busy engine have about this many different lengths.

Plan = TypeVar("Plan")

_caches: weakref.WeakSet[Any] = weakref.WeakSet()
_caches_lock = threading.Lock()


def plan_cache(planner: Callable[..., Plan]) -> Callable[..., Plan]:
    """Keep the planner's latest results, until `forget_plans` is called."""
    cached = functools.lru_cache(PLANS_KEPT)(planner)
    with _caches_lock:
        _caches.add(cached)
    return cached


def forget_plans() -> None:
    """Have every plan built again at its next use. That way a call spends no time on asking whether it is stale."""
    with _caches_lock:
        caches = list(_caches)
    for cache in caches:
        cache.cache_clear()
