"""llama-server's `return_progress`: reports in a stream of how far each prompt's prefill has come."""

from collections.abc import Iterator, Sequence

from ..engine.reply import Reply
from .answers import JsonObject


class ProgressReports:
    """Follows some replies until their prompts are whole in the cache."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        self._replies = replies
        self._reported = dict.fromkeys(range(len(replies)), -1)  # the tokens done, for each prefill that isn't over

    def due(self) -> Iterator[tuple[int, JsonObject]]:
        """The index of each reply that has come further since the last call, and the field that reports it."""
        for index, reported in list(self._reported.items()):
            progress = self._replies[index].progress
            if progress is None or progress.done == reported:
                continue
            self._reported[index] = progress.done
            if progress.done == progress.total:
                del self._reported[index]
            counts = {"total": progress.total, "cache": progress.cached, "processed": progress.done}
            yield index, {"prompt_progress": counts | {"time_ms": round(1000 * progress.seconds)}}
