"""Which `Drafter` runs each kind of loaded model."""

from ...models.drafters.dflash import DFlash
from ...models.drafters.gemma4 import Gemma4Assistant
from ...models.interface import Model
from ...models.running.runtime import runner_for
from ...runner.cache_types import CacheType
from .autoregressive import AutoregressiveDrafter
from .blocks import BlockDrafter
from .borrowing import BorrowingDrafter
from .drafter import Drafter


def drafter_for(draft_model: Model, target: Model, cache_type: CacheType) -> Drafter:
    """A drafter whose caches are of this type, which must be that of the target's."""
    if isinstance(draft_model, DFlash):
        return BlockDrafter(draft_model, cache_type)
    if isinstance(draft_model, Gemma4Assistant):
        return BorrowingDrafter(draft_model, cache_type)
    description = draft_model.description
    return AutoregressiveDrafter(
        runner_for(draft_model, cache_type=cache_type),
        description.vocabulary,
        target.description.vocabulary,
        description.hidden_input_width,
        description.short_range,
    )
