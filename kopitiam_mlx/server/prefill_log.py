"""The progress of long prefills, in the log."""

import asyncio
import time

from ..engine.reply import PrefillProgress, Reply
from .exchange import Exchange
from .failures import log

FIRST_SECONDS = 1.0  # A shorter prefill isn't logged.
REPEAT_SECONDS = 5.0


async def log_prefills(exchange: Exchange, path: str) -> None:
    """Log each of a request's prefills as it goes. This runs as a task beside the handler, until it is cancelled."""
    due: dict[Reply, float] = {}  # when each one's next line is
    while True:
        await asyncio.sleep(FIRST_SECONDS / 2)
        now = time.monotonic()
        for reply in exchange.replies:
            progress = reply.progress
            is_prefilling = progress and progress.done < progress.total and not reply.is_done
            if progress and is_prefilling and now >= due.setdefault(reply, now + FIRST_SECONDS - progress.seconds):
                due[reply] = now + REPEAT_SECONDS
                log.info("%s%s: %s", path, exchange.model_in_log, _described(progress))


def _described(progress: PrefillProgress) -> str:
    text = f"prefilled {progress.done:,} of {progress.total:,} tokens ({progress.done * 100 // progress.total}%)"
    if progress.is_encoding_image:
        return f"{text}, encoding an image"
    if progress.done > progress.cached and progress.seconds:
        return f"{text}, {(progress.done - progress.cached) / progress.seconds:,.0f} tokens/s"
    return text
