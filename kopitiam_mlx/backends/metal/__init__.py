"""The `metal` backend: our kernels where they are right and fastest on this GPU, and MLX's own operations elsewhere."""

import functools
from collections.abc import Iterator, Sequence

import mlx.core as mx

from ...errors import UnsupportedError
from ...formats.form import Coded
from ...formats.matrix import QuantizedMatrix
from ...graph.nodes import Node
from ...runner.drawing import DrawnRow, RowToDraw
from ...runner.layout import CacheNodes
from ..base import Operation
from ..mlx import MlxBackend, MlxLinear, slabs, tails
from ..mlx.attention_layer import HeadLayout
from ..mlx.lowering import StepProgram
from ..mlx.packed import PackedMatrix
from ..mlx.recurrence import RecurrenceInputs, RecurrenceResult
from ..mlx.stage import CallShape, PlanBuilder, Stage, StagePlan
from ..plans import PLANS_KEPT, plan_cache
from . import checks, choice, drawing_check, kernels
from .agenda import Agenda
from .attention import AttentionKernel, has_kernel
from .attention_contest import AttentionContest
from .candidates import CANDIDATES, Candidate
from .contest import PLAIN, Contest
from .drawing import VOCABULARIES, DrawingKernels
from .fusing.program import FusingProgram
from .gradients import with_stock_gradient
from .recurrence_contest import WAYS, RecurrenceContest, RecurrenceSizes
from .stage_contest import StageContest, band


class MetalLinear(MlxLinear):
    """An `MlxLinear` that looks its rows up with our kernel, if that passes its check."""

    def __init__(self, matrix: QuantizedMatrix, backend: MlxBackend) -> None:
        super().__init__(matrix, backend)
        self._lookup_plan = functools.lru_cache(PLANS_KEPT)(functools.partial(_checked_lookup, self.packed))

    def rows_at(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        kernel = self._lookup_plan(ids.size, dtype)
        return kernel(ids) if kernel else super().rows_at(ids, dtype)


def _checked_lookup(matrix: PackedMatrix, count: int, dtype: mx.Dtype) -> Operation | None:
    if count and checks.lookup_passes(matrix, count, dtype):
        return kernels.plan_lookup(matrix, count, dtype)
    return None


class MetalBackend(MlxBackend):
    """Gives each stage to the fastest correct candidate.

    `only` names one candidate to use everywhere, unchecked, so that the harness can check and time it.
    """

    name = "metal"
    linear_type = MetalLinear

    def __init__(self, only: str | None = None) -> None:
        super().__init__()
        self.only = only
        self._agenda = Agenda()
        self._recurrence_plan = plan_cache(lambda sizes: WAYS[self.choose(RecurrenceContest(sizes))])

    def choose(self, contest: Contest) -> str:
        """Name the candidate to plan with. Keep the plan in a `plan_cache`, so that a later winner replaces it."""
        if self.waits_for_timing or choice.chooser.always_waits:
            choice.chooser.rank_now(contest)
        else:
            self._agenda.add(contest)
        return choice.chooser.choose(contest)

    def idle_work(self) -> Iterator[None]:
        return self._agenda.work()

    def linear(self, matrix: QuantizedMatrix) -> MetalLinear:
        return MetalLinear(matrix, self)

    def plan_stage(self, stage: Stage, call: CallShape) -> StagePlan:
        return self._prepared_candidate(stage, call).plan(stage, call)

    def program(self, inputs: Sequence[Node], outputs: Sequence[Node], caches: CacheNodes | None) -> StepProgram:
        if self.only:
            return super().program(inputs, outputs, caches)
        return FusingProgram(self, inputs, outputs, caches)

    def differentiable_plan(self, build: PlanBuilder) -> StagePlan:
        stages_are_differentiable = []

        def plan_stage(stage: Stage, call: CallShape) -> StagePlan:
            candidate = self._prepared_candidate(stage, call)
            stages_are_differentiable.append(candidate.is_differentiable(stage))
            return candidate.plan(stage, call)

        plan = build(plan_stage)
        return plan if all(stages_are_differentiable) else with_stock_gradient(plan, build)

    def _prepared_candidate(self, stage: Stage, call: CallShape) -> Candidate:
        if not self.only:
            return CANDIDATES[self.choose(StageContest(stage, call.tokens))]
        candidate = CANDIDATES[self.only]
        if not candidate.applies(stage, band(stage, call.tokens)):
            raise UnsupportedError("not for this length, type or dtype")
        candidate.prepare(stage)
        return candidate

    def hidden_dtype(self, dtype: mx.Dtype) -> mx.Dtype:
        return mx.bfloat16 if dtype == mx.bfloat16 else mx.float32  # bfloat16 has float32's range.

    def half_dtype(self, matrices: Sequence[PackedMatrix], dtype: mx.Dtype, in_block: bool) -> mx.Dtype | None:
        if dtype == mx.float32:
            return None
        # Minimums in bfloat16 add an error of 5e-3 to a product, and three such would take a block past its limit.
        has_minimums = any(isinstance(matrix.form, Coded) and matrix.form.has_min for matrix in matrices)
        bfloat16_is_too_coarse = in_block and has_minimums
        is_readable = all(matrix.is_readable(dtype) for matrix in matrices)
        if dtype == mx.bfloat16 and is_readable and not bfloat16_is_too_coarse:
            return mx.bfloat16
        return mx.float16

    def recurrence(self, inputs: RecurrenceInputs, state: mx.array) -> RecurrenceResult:
        return self._recurrence_plan(RecurrenceSizes.of(inputs, state))(inputs, state)

    def shared_attention(self, heads: HeadLayout, sequences: int) -> AttentionKernel | None:
        is_one_dispatch_already = sequences == 1 and not (heads.is_quantized or heads.is_capped)
        if is_one_dispatch_already or not has_kernel(heads):
            return None
        return None if self.choose(AttentionContest(heads, sequences)) == PLAIN else AttentionKernel(heads)

    def draw_rows(self, rows: Sequence[RowToDraw]) -> list[DrawnRow] | None:
        if rows[0].logits.shape[1] in VOCABULARIES and drawing_check.passes(self._drawing_kernels):
            return self._drawing_kernels(rows)
        return None

    @functools.cached_property
    def _drawing_kernels(self) -> DrawingKernels:
        return DrawingKernels()

    def tail_rows(self, sequences: int) -> int:
        return tails.most_slots(sequences) * tails.TAIL_ROWS

    def held_bytes(self, matrix: QuantizedMatrix) -> int:
        return matrix.loaded_bytes  # A candidate that needs more is chosen only if the GPU can spare the memory.

    def optional_bytes(self) -> int:
        return sum(matrix.kept_bytes for matrix in self._matrices)

    def scratch_bytes(self, matrices: Sequence[QuantizedMatrix], is_long: bool) -> int:
        """Only the `dequant` candidates use slabs, and only for long calls."""
        return slabs.live_bytes([matrix.shape for matrix in matrices]) if is_long else 0
