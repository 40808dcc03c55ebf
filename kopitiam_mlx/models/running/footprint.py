"""The memory that a model takes on a backend, besides its caches. It is known before any weight is read."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...backends.base import Backend
from ...errors import UnsupportedError
from ...runner.cache_types import CacheType
from ...support import capacity, host
from ...support.text import byte_size
from ..describing.description import Description
from ..describing.parts import Experts, matrices_of

MIN_PREFILL_CHUNK = 32  # Memory for a step of this many tokens is always set aside.
LEAST_CONTEXT = 2  # A prompt of one token, and a reply of one.
_FLOAT_BYTES = 4
_LAYERS_AT_ONCE = 2  # A layer's activations are freed only some time after the next one has started.
_COPIES_OF_LOGITS = 4  # Sampling makes temporaries of their size.
_COPIES_OF_HIDDEN_INPUT = 3  # The target gives them out, and a drafter joins them and takes them in.
_COPIES_OF_SCORES = 2  # Attention's scores exist both before and after the softmax.


class StepSize(NamedTuple):
    """What decides the memory that one step takes."""

    tokens: int
    logit_rows: int
    context: int  # the length of its longest sequence


class Footprint:
    """Estimates of the memory that a model's weights and steps take on one backend."""

    def __init__(self, description: Description, backend: Backend[Any], cache_type: CacheType = CacheType.F16) -> None:
        self._description = description
        self._backend = backend
        self.cache_layout = description.cache_layout
        if cache_type is CacheType.Q8_0:
            self.cache_layout = self.cache_layout.quantized(backend.quantized_head_bytes)
        tables = description.lookup_only_tables
        matrices = [matrix for matrix in description.matrices if matrix not in tables]
        self._matrix_bytes = sum(map(backend.held_bytes, matrices))
        self._table_bytes = sum(table.loaded_bytes for table in tables)
        self._short_step_scratch_bytes = backend.scratch_bytes(matrices, False)
        self._long_step_scratch_bytes = backend.scratch_bytes(matrices, True)
        numbers_per_layer = sum(_activation_numbers(description)) // description.depth
        self._bytes_per_token = _LAYERS_AT_ONCE * _FLOAT_BYTES * numbers_per_layer
        self._bytes_per_score = _bytes_per_score(description, backend, cache_type)

    def with_cache_type(self, cache_type: CacheType) -> "Footprint":
        """The same model's footprint when its KV cache is of this type."""
        if cache_type is self.cache_layout.cache_type:
            return self
        return Footprint(self._description, self._backend, cache_type)

    @property
    def is_on_metal(self) -> bool:
        return self._backend.is_lazy and host.current.metal is not None

    @property
    def weight_bytes(self) -> int:
        """All its weights, with whatever the backend has added to them so far for speed."""
        return self._matrix_bytes + self._table_bytes + self._backend.optional_bytes()

    @property
    def off_gpu_bytes(self) -> int:
        """The part of the weights that a Mac's GPU never reads."""
        return self._table_bytes if self.is_on_metal else 0

    def pool_bytes(self, budget: int) -> int:
        """The freed buffers that MLX may keep for reuse, within a budget of this size."""
        return min(budget // 32, 1 << 30) if self._backend.is_lazy else 0

    def step_bytes(self, size: StepSize) -> int:
        """An estimate of the most that a step's activations take at once."""
        activations = size.tokens * (self._bytes_per_token + size.context * self._bytes_per_score)
        logits = size.logit_rows * self._description.vocabulary * _FLOAT_BYTES * _COPIES_OF_LOGITS
        scratch = self._long_step_scratch_bytes if size.tokens > MIN_PREFILL_CHUNK else self._short_step_scratch_bytes
        return activations + logits + scratch

    def tail_bytes(self, sequences: int) -> int:
        """The latest keys and values that this many sequences keep outside their caches while they decode together."""
        layout = self.cache_layout
        row_bytes = sum(shape.width for shape in layout.kv_shapes) * layout.kv_number_bytes
        return self._backend.tail_rows(sequences) * row_bytes

    def hidden_input_bytes(self, size: StepSize) -> int:
        """What a drafter's hidden states add to its target's step. Each sequence reserves those of a short one."""
        tokens = max(size.tokens - MIN_PREFILL_CHUNK, 0)
        return tokens * self._description.hidden_input_width * _FLOAT_BYTES * _COPIES_OF_HIDDEN_INPUT

    def least_step_bytes(self, context: int) -> int:
        """The memory of the step that must always fit: the shortest prefill chunk or longest draft, with all logits."""
        return self.step_bytes(StepSize(MIN_PREFILL_CHUNK, MIN_PREFILL_CHUNK, context))

    def least_bytes(self, budget: int) -> int:
        """The least memory in which the model can generate one token, given a budget of this size."""
        running = self.least_step_bytes(LEAST_CONTEXT) + self.cache_layout.cache_bytes(LEAST_CONTEXT)
        return self.weight_bytes + self.pool_bytes(budget) + running

    def require_fit(self, memory: int | None = None) -> None:
        """Refuse a model that couldn't run at all in this budget, or in what the machine has."""
        usable = capacity.usable_memory() + self.off_gpu_bytes if memory is None else memory
        needed = self.least_bytes(usable)
        if needed > usable:
            raise UnsupportedError(
                f"{self._description.name} needs about {byte_size(needed)} of memory and {byte_size(usable)} is "
                f"usable, which leaves no room for a cache; {remedies(has_budget=memory is not None)}"
            )


def remedies(has_budget: bool) -> str:
    """What a user can do about a model that doesn't fit."""
    if has_budget:
        return "raise --memory, or use a smaller quantization"
    if not host.current.metal:
        return "use a smaller quantization or model, or free some memory"
    total, _ = host.current.memory()
    left_for_macos = min(total // 5, 6 << 30)
    megabytes = (total - left_for_macos) >> 20
    return (
        "use a smaller quantization or model, or let the GPU have more of this Mac's memory with "
        f"`sudo sysctl iogpu.wired_limit_mb={megabytes}`, which lasts until the next restart"
    )


def _bytes_per_score(description: Description, backend: Backend[Any], cache_type: CacheType) -> int:
    """The memory for each pair of a query and a key. It is zero if attention never holds all its scores at once."""
    heads = description.heads
    if backend.is_lazy and cache_type is CacheType.Q8_0:  # MLX's fused attention takes no quantized cache.
        return _COPIES_OF_SCORES * heads.query_heads * _FLOAT_BYTES
    has_unfused_cap = backend.is_lazy and heads.is_capped  # MLX's fused attention can't cap scores.
    if backend.holds_scores(heads.key_size, heads.value_size) or has_unfused_cap:
        return _COPIES_OF_SCORES * heads.query_heads * description.dtype.size
    return 0


def _activation_numbers(description: Description) -> Iterator[int]:
    """For one token, the size of each product's input and result. The logits are counted separately."""
    for part in description.parts.values():
        for matrix in matrices_of(part):
            rows, columns = matrix.shape
            if isinstance(part, Experts):
                chosen_experts = description.definition.config["num_experts_per_tok"]
                yield chosen_experts * (rows // part.count + columns)
            elif rows != description.vocabulary:
                yield rows + columns
