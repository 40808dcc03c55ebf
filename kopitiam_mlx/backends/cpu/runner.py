"""The CPU's `Runner`: a batch of segments as calls of the lowered model's programs."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from ...runner.interface import OutputLayer, Segment, SegmentOutput
from .linear import MAX_TOKENS
from .lowering import LoweredModel
from .lowering.body import Run
from .lowering.cache import CpuCache
from .lowering.section import Section


class CpuRunner:
    """Runs batches through a lowered model.

    Prefill and decode use different kernels, which round differently. So a token's result depends on its own sequence
    and on whether it is in a prompt, but never on the rest of the batch.
    """

    is_async = False
    can_undo_drafts = True
    prefill_chunk = lone_prefill_chunk = MAX_TOKENS

    def __init__(self, model: LoweredModel) -> None:
        self.model = model
        self.cache_layout = model.body.cache_layout

    def new_cache(self) -> CpuCache:
        return CpuCache(self.model.body)

    def forward(self, batch: Sequence[Segment]) -> list[SegmentOutput]:
        prefills = [segment for segment in batch if segment.is_prompt]
        decodes = [segment for segment in batch if not segment.is_prompt]
        prefill_outputs = iter(self._forward(prefills, in_bulk=True))
        decode_outputs = iter(self._forward(decodes, in_bulk=False))
        return [next(prefill_outputs if segment.is_prompt else decode_outputs) for segment in batch]

    def wait(self) -> None:
        """`forward` has done all its work by the time that it returns."""

    def warm_up(self, with_hidden: bool = False) -> None:
        self.model.compile_all(with_hidden)

    def idle_work(self) -> Iterator[None]:
        return iter(())

    def output_layer(self) -> OutputLayer:
        return self.model.output.apply

    def _forward(self, batch: list[Segment], in_bulk: bool) -> list[SegmentOutput]:
        if not batch:
            return []
        model = self.model
        wants_hidden = any(segment.wants_hidden for segment in batch)
        rows = self._run_body(batch, in_bulk)
        hidden = _applied(model.hidden, rows, in_bulk) if wants_hidden else rows
        layers = _applied(model.layers, rows, in_bulk) if any(segment.wants_layers for segment in batch) else rows
        head = model.output if wants_hidden else model.head  # After the hidden states, only the output layer is left.
        last_rows = [own[len(own) - segment.logits_wanted :] for segment, own in zip(batch, hidden, strict=True)]
        logits = _applied(head, last_rows, in_bulk)
        return [
            SegmentOutput(
                own_logits if segment.logits_wanted else None,
                own_hidden.copy() if segment.wants_hidden else None,
                own_layers.copy() if segment.wants_layers else None,
            )
            for segment, own_logits, own_hidden, own_layers in zip(batch, logits, hidden, layers, strict=True)
        ]

    def _run_body(self, batch: list[Segment], in_bulk: bool) -> list[np.ndarray]:
        runs = []
        for segment in batch:
            cache = cast(CpuCache, segment.cache)
            cache.begin_segment(len(segment.tokens), segment.has_drafts)
            run = Run(
                ids=np.asarray(segment.tokens, np.int64),
                positions=segment.positions,
                past=cache.length,
                table=cache.table,
                long_rope=segment.long_rope,
                hidden_input=cast(np.ndarray | None, segment.hidden_input),
                keeps_recurrent_inputs=cache.undo_log is not None,
                two_way=segment.two_way,
                cells=segment.cells,
            )
            runs.append(self._borrowing(run, cast(CpuCache, segment.lender)) if segment.lender else run)
        rows_wanted = [
            len(segment.tokens) if segment.wants_hidden or segment.wants_layers else segment.logits_wanted
            for segment in batch
        ]
        results = self.model.run_body(runs, rows_wanted, in_bulk)
        for segment, result in zip(batch, results, strict=True):
            segment.cache.advance(len(segment.tokens))
            if segment.cache.undo_log:
                segment.cache.undo_log.inputs += result.recurrent_inputs
        return [result.rows for result in results]

    def _borrowing(self, run: Run, lender: CpuCache) -> Run:
        """The run of a token that stands in the place of the lender's last one."""
        buffers = self.model.body.borrowed_buffers
        last_rows = list(map(lender.last_row, buffers))
        return run._replace(past=lender.length - 1, table=lender.table[buffers], borrowed_rows=last_rows)


def _applied(section: Section, inputs: list[np.ndarray], in_bulk: bool) -> list[np.ndarray]:
    """The section's result for each array of rows. They all share one pass over its weights."""
    if len(inputs) == 1:
        return [section.apply(inputs[0], in_bulk)]
    ends = np.cumsum([len(rows) for rows in inputs[:-1]])
    return np.split(section.apply(np.concatenate(inputs), in_bulk), ends)
