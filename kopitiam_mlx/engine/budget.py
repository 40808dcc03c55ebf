"""The engine's one memory budget, which the weights, a step's activations and all the caches share."""

import bisect
from collections.abc import Sequence

import mlx.core as mx

from ..errors import InputError, UnsupportedError
from ..models.running.footprint import LEAST_CONTEXT, Footprint, StepSize, remedies
from ..runner.cache_types import CacheType
from ..support import host
from ..support.text import byte_size
from .sequence import SequenceFactory

FREE_FRACTION = 0.75  # of the memory that is available once the weights are loaded
IMAGE_ROWS_FRACTION = 1 / 16  # of the caches' share, for the rows of the latest images
MOST_IMAGE_ROWS_BYTES = 512 << 20


class Budget:
    """Says how much memory is left for caches, and how long a context fits.

    `footprints` has the model's, and then any drafter's. `total` and `prefix_limit` are the user's, if given.
    """

    def __init__(
        self,
        footprints: Sequence[Footprint],
        sequences: SequenceFactory,
        model_context: int,
        total: int | None = None,
        prefix_limit: int | None = None,
    ) -> None:
        self._footprints = footprints
        self._model = footprints[0]
        self._sequences = sequences
        self._model_context = model_context
        self._held_by_others = 0
        self.image_bytes = 0  # It grows with the first image, and with any larger one.
        self.total = self._default_total() if total is None else total
        self.pool_bytes = self._model.pool_bytes(self.total)
        self.context = self.context_with(self._model.cache_layout.cache_type)
        if self.context < min(LEAST_CONTEXT, model_context):
            raise UnsupportedError(
                f"the weights take {byte_size(self.weight_bytes)} of a budget of {byte_size(self.total)}, which leaves "
                f"no room for a cache; {remedies(has_budget=total is not None)}"
            )
        self._least_step_bytes = self._model.least_step_bytes(self.context)
        self.prefix_limit = self.cache_bytes if prefix_limit is None else min(prefix_limit, self.cache_bytes)
        self.image_rows_limit = min(int(IMAGE_ROWS_FRACTION * self.cache_bytes), MOST_IMAGE_ROWS_BYTES)

    def set_aside_for_images(self, encoding_bytes: int, two_way_tokens: int, prompt_length: int) -> None:
        """Keep memory for encoding, for rows and for the step of a two-way image. That may shorten the context.

        It is refused, and nothing changes, if this prompt would then no longer fit.
        """
        step_bytes = self.extra_step_bytes(StepSize(two_way_tokens, 0, self.context)) if two_way_tokens else 0
        earlier_bytes = self.image_bytes
        wanted_bytes = encoding_bytes + self.image_rows_limit + step_bytes
        if wanted_bytes <= earlier_bytes:
            return
        self.image_bytes = wanted_bytes
        context = min(self.context_with(self._model.cache_layout.cache_type), self.context)
        if context <= prompt_length or context < min(LEAST_CONTEXT, self.context):
            self.image_bytes = earlier_bytes
            raise InputError(
                f"seeing this prompt's images takes {byte_size(wanted_bytes)} of a budget of {byte_size(self.total)}, "
                f"which leaves room for only {context:,} tokens; lower --image-tokens, or raise --memory"
            )
        self.context = context
        self._least_step_bytes = self._model.least_step_bytes(context)

    def context_with(self, cache_type: CacheType) -> int:
        """The longest context that would fit in this budget if the KV caches were of this type."""
        footprints = [footprint.with_cache_type(cache_type) for footprint in self._footprints]

        def bytes_for_lone_request(context: int) -> int:
            change = _cache_bytes(footprints, context) - _cache_bytes(self._footprints, context)
            return self._sequences.bytes_for(context) + change + footprints[0].least_step_bytes(context)

        return bisect.bisect_right(range(1, self._model_context + 1), self._beside_weights, key=bytes_for_lone_request)

    def _default_total(self) -> int:
        metal = host.current.metal
        if not (metal and metal.working_set):
            _, available = host.current.memory()
            return self.weight_bytes + int(FREE_FRACTION * available)
        if self._model.is_on_metal:  # The program may hold other arrays on the GPU, such as another model.
            self._held_by_others = max(mx.get_active_memory() - self.weight_bytes, 0)
        return metal.working_set + sum(footprint.off_gpu_bytes for footprint in self._footprints)

    @property
    def weight_bytes(self) -> int:
        """It grows when a kernel that needs expanded scales is chosen."""
        return sum(footprint.weight_bytes for footprint in self._footprints)

    @property
    def _beside_weights(self) -> int:
        return self.total - self.weight_bytes - self._held_by_others - self.pool_bytes - self.image_bytes

    @property
    def cache_bytes(self) -> int:
        """What running requests and the prefix cache may take together. The smallest step is always set aside."""
        return self._beside_weights - self._least_step_bytes

    @property
    def resident_bytes(self) -> int:
        """What the model keeps even while it is idle. MLX's pool isn't counted, because a process has only one."""
        return self.weight_bytes + self.image_bytes + self._least_step_bytes

    def tail_bytes(self, sequences: int) -> int:
        """What decoding this many sequences together needs from the caches' share, between steps too."""
        if sequences <= 1:  # It is less than the smallest step's allowance, which one decoded token leaves unused.
            return 0
        return sum(footprint.tail_bytes(sequences) for footprint in self._footprints)

    def extra_step_bytes(self, size: StepSize) -> int:
        """What a step of this size needs from the caches' share."""
        for_drafter = sum(footprint.hidden_input_bytes(size) for footprint in self._footprints[1:])
        return max(self._model.step_bytes(size) - self._least_step_bytes, 0) + for_drafter


def default_shared_total() -> int:
    """The budget for several models, none of which has been loaded yet."""
    metal = host.current.metal
    return (metal and metal.working_set) or int(FREE_FRACTION * host.current.memory()[1])


def _cache_bytes(footprints: Sequence[Footprint], capacity: int) -> int:
    return sum(footprint.cache_layout.cache_bytes(capacity) for footprint in footprints)
