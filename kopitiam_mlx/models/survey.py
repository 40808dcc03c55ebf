"""What a model will take, as far as its header tells, so that room can be made before it loads."""

import bisect
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..backends import get_backend
from ..files.model import open_model
from ..runner.cache_types import CacheType
from .describing.description import describe
from .projectors import chosen_projector
from .running.footprint import Footprint
from .text.vocabulary import checked_tokenizer_model

FIRST_CONTEXT = 4096  # A model isn't loaded beside others unless a request of this length would fit too.


class LoadingOptions(NamedTuple):
    """The options that a survey depends on. `memory` is the whole budget."""

    memory: int
    backend: str = "auto"
    dtype: str | None = None
    context: int | None = None
    cache_type: CacheType = CacheType.F16
    mmproj: str | bool = True


class Survey(NamedTuple):
    """A model's estimated sizes, and whether it has a projector."""

    context: int  # that fits when it has the whole budget
    weight_bytes: int
    loading_bytes: int  # what must be free for it to be loaded
    has_vision: bool


def survey(path: Path, options: LoadingOptions, drafters: Sequence[Path] = ()) -> Survey:
    """Read a model's header, and raise if it can't run in the budget. Any of `drafters` may be loaded with it."""
    file = open_model(path)
    with file.held_open():
        description = describe(file, options.dtype, options.context)
    checked_tokenizer_model(file)
    backend = get_backend(options.backend)
    has_vision = chosen_projector(file, backend, options.mmproj, image_tokens=None).projector is not None
    footprint = Footprint(description, backend, options.cache_type)
    footprint.require_fit(options.memory)
    weight_bytes = footprint.weight_bytes + max((drafter.stat().st_size for drafter in drafters), default=0)

    def bytes_for(context: int) -> int:
        running = footprint.least_step_bytes(context) + footprint.cache_layout.cache_bytes(context)
        return weight_bytes + footprint.pool_bytes(options.memory) + running

    context = bisect.bisect_right(range(1, description.context + 1), options.memory, key=bytes_for)
    return Survey(context, weight_bytes, bytes_for(min(max(context, 1), FIRST_CONTEXT)), has_vision)
