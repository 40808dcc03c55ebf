"""Keeping a serving run within a time limit."""

import math
import time
from collections.abc import Sequence

from ..report.records import LEFT_OUT


class TimeLimit:
    """Admits tasks while their forecasts fit in what is left of `seconds`. The first is always admitted."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self.deadline = time.perf_counter() + self._seconds
        self._has_admitted = False
        self._left_out: dict[str, float] = {}

    @property
    def is_set(self) -> bool:
        return self._seconds < math.inf

    def admits(self, task: str, forecast_seconds: float) -> bool:
        """Whether to run this task."""
        if self._has_admitted and time.perf_counter() + forecast_seconds > self.deadline:
            self._left_out[task] = forecast_seconds
            return False
        self._has_admitted = True
        return True

    def notes(self) -> Sequence[str]:
        """A sentence for the report, if any task was left out."""
        if not self._left_out:
            return []
        minutes = math.ceil(sum(self._left_out.values()) / 60)
        return [
            f"{LEFT_OUT} to keep within {self._seconds:g} s. "
            f"To time them, in about {minutes:,} min, pass --tasks {','.join(self._left_out)}."
        ]
