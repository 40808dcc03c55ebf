"""The `Runner` of the `mlx` and `metal` backends: a batch of segments as one ragged step of MLX's lazy graph."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from ...graph.fusing import fused
from ...graph.nodes import QUANTIZED, Graph, Node, UnlowerableError
from ...graph.rewriting import body_outputs, rewritten
from ...runner.interface import OutputLayer, Segment, SegmentOutput
from ...runner.layout import MAX_DRAFT, cache_nodes
from ...support import host
from ..base import dtype_name
from . import quantized
from .cache import MlxCache, RecurrentLayer, own_copy
from .lowering import MlxProgram, ProgramMaker, StepProgram, cast_as_map
from .overlap import Milestones, milestone_after, start_after
from .recurrence import RecurrenceFunction, RecurrenceInputs, convolve
from .shared_step import SharedAttentionPlanner, StepMaker
from .step import Step

PREFILL_CHUNK = 512
LONE_PREFILL_CHUNK = 2048  # On a GPU, larger products read the weights less often, which matters most for experts.


class MlxRunner:
    """Runs a model's graph on MLX. `forward` builds a step's graph and starts it, and doesn't wait for its end."""

    is_async = True
    can_undo_drafts = True
    prefill_chunk = PREFILL_CHUNK

    def __init__(
        self,
        graph: Graph,
        cache_dtype: mx.Dtype,
        hidden_layers: Sequence[int],
        recurrence: RecurrenceFunction,
        idle_work: Callable[[], Iterator[None]],
        shared_attention: SharedAttentionPlanner,
        make_program: ProgramMaker,
    ) -> None:
        self._make_program = make_program
        self._idle_work = idle_work
        self.lone_prefill_chunk = LONE_PREFILL_CHUNK if host.current.gpu_is_default() else PREFILL_CHUNK
        outputs = [graph.logits, *(graph.layer_outputs[layer] for layer in hidden_layers)]
        outputs = fused(rewritten(outputs, cast_as_map))
        self._logits, *self._chosen_layers = outputs
        self._body_outputs = body_outputs(outputs)
        caches = cache_nodes(outputs, cache_dtype.size, quantized.head_bytes)
        if any(node.dtype not in (dtype_name(cache_dtype), QUANTIZED) for node in caches.kv_nodes):
            raise UnlowerableError("keys or values in another dtype than the model's")
        self.cache_layout = caches.layout
        self._body = make_program([], self._body_outputs, caches)
        self._head = make_program(self._body_outputs, [self._logits], None)
        self._buffer_forms = [form for node in caches.kv_nodes for form in _buffer_forms(node)]
        self._steps = StepMaker(outputs, shared_attention)
        self._recurrent_layers = [recurrent_layer(node, recurrence) for node in caches.recurrent]
        self._latest_step = mx.array(0)

    @functools.cached_property
    def _hidden(self) -> StepProgram:
        return self._make_program(self._body_outputs, [Graph(self._logits).final_hidden], None)

    @functools.cached_property
    def _layers(self) -> MlxProgram:
        return MlxProgram(self._body_outputs, self._chosen_layers)

    @functools.cached_property
    def _output(self) -> MlxProgram:
        return MlxProgram([Graph(self._logits).final_hidden], [self._logits])

    def new_cache(self) -> MlxCache:
        heads = [shape.heads for shape in self.cache_layout.kv_shapes]
        empty_buffers = list(map(quantized.BufferForm.empty, self._buffer_forms, heads))
        return MlxCache(self.cache_layout, empty_buffers, self._recurrent_layers)

    def forward(self, batch: Sequence[Segment]) -> list[SegmentOutput]:
        step = self._steps.step_for(batch)
        outputs = self.build(step)
        results = [array for output in outputs for array in output if isinstance(array, mx.array)]
        self._start(step, results)
        return outputs

    def _start(self, step: Step, results: list[mx.array]) -> None:
        """Queue a step behind those that last used its caches, and note in each cache what its next must wait for."""
        have_decoded = [segment.logits_wanted > 0 and len(segment.tokens) <= MAX_DRAFT for segment in step.batch]
        changed = itertools.chain.from_iterable(map(MlxCache.arrays, step.caches, have_decoded))
        end = milestone_after([*results, *changed])
        self._latest_step = end
        earlier_steps = [cache.latest_step for cache in step.caches if cache.latest_step]
        start_after(earlier_steps, step.midpoint, end)

        midpoint = end if step.midpoint is None else step.midpoint
        for cache, has_decoded in zip(step.caches, have_decoded, strict=True):
            if cache.buffers:  # Only KV buffers are updated in place.
                # A prefill holds all of its cache's buffers until the step's end.
                cache.latest_step = Milestones(midpoint if has_decoded else end, end)

    def build(self, step: Step) -> list[SegmentOutput]:
        """Add a step to MLX's graph, and start nothing."""
        for segment, length in zip(step.batch, step.lengths, strict=True):
            segment.cache.begin_segment(length, segment.has_drafts)
        rows = self._body(step)
        step.advance()

        head = self._head
        hidden: list[mx.array | None] = [None] * len(step.batch)
        layers = hidden
        if any(segment.wants_layers for segment in step.batch):
            layers = _by_segment(step, self._layers(None, *rows), [segment.wants_layers for segment in step.batch])
        if any(segment.wants_hidden for segment in step.batch):
            rows = self._hidden(None, *rows)
            hidden = _by_segment(step, rows, [segment.wants_hidden for segment in step.batch])
            head = self._output  # With the final hidden states at hand, only the output layer is left to run.
        return list(map(SegmentOutput, _wanted_logits(step, head, rows), hidden, layers))

    def wait(self) -> None:
        latest = self._latest_step
        self._latest_step = mx.array(0)
        mx.eval(latest)

    def warm_up(self, with_hidden: bool = False) -> None:
        """Prepare for steps of one token. What other lengths need is left for when the engine is idle."""
        self._body.warm_up()
        (self._hidden if with_hidden else self._head).warm_up()

    def idle_work(self) -> Iterator[None]:
        return self._idle_work()

    def output_layer(self) -> OutputLayer:
        program = self._output
        dtype = getattr(mx, Graph(self._logits).final_hidden.dtype)

        def logits(hidden: np.ndarray) -> mx.array:
            return program(None, mx.array(hidden, dtype))[0].astype(mx.float32)

        return logits


def _by_segment(step: Step, states: list[mx.array], are_wanted: list[bool]) -> list[mx.array | None]:
    """Each segment's own copy of some hidden states, side by side."""
    side_by_side = mx.concatenate(states, axis=-1).astype(mx.float32)
    parts = zip(step.split(side_by_side), are_wanted, strict=True)
    return [own_copy(own) if is_wanted else None for own, is_wanted in parts]


def _wanted_logits(step: Step, head: StepProgram, rows: list[mx.array]) -> list[mx.array | None]:
    """Each segment's logits. The head runs on the wanted tokens alone."""
    counts = [segment.logits_wanted for segment in step.batch]
    wanted = [token for end, count in zip(step.ends, counts, strict=True) for token in range(end - count, end)]
    if not wanted:
        return [None] * len(counts)
    if len(wanted) < step.tokens:
        indices = mx.array(wanted)
        rows = [array[indices] for array in rows]
    logits = head(None, *rows)[0].astype(mx.float32)
    if len(counts) == 1:
        return [logits]
    ends = itertools.accumulate(counts)
    return [logits[end - count : end] if count else None for end, count in zip(ends, counts, strict=True)]


def _buffer_forms(kv_node: Node) -> list[quantized.BufferForm]:
    """The KV buffers that hold a node's rows."""
    dtype = None if kv_node.dtype == QUANTIZED else getattr(mx, kv_node.dtype)
    return quantized.buffer_forms(kv_node.shape[-1], dtype)


def recurrent_layer(node: Node, recurrence: RecurrenceFunction) -> RecurrentLayer:
    """What a cache needs for a convolution's or a recurrence's node."""
    state = node.setting[0]
    if node.operation == "recurrence":
        return RecurrentLayer(state.shape, mx.float32, lambda inputs, old: recurrence(RecurrenceInputs(*inputs), old))
    dtype = getattr(mx, node.dtype)
    taps = np.ascontiguousarray(node.setting[1].T[..., None])
    weight = mx.array(taps, dtype)
    mx.eval(weight)
    return RecurrentLayer(state.shape, dtype, lambda inputs, history: convolve(inputs[0], history, weight))
