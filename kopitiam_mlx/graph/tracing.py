"""Turning one call of a model into a graph, through MLX's export API."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from . import markers
from .nodes import Attention, Graph, Node, Shape, UnlowerableError
from .primitives import IDENTITIES, RESHAPES, ExportRecord, translated

Forward = Callable[[mx.array, list[Any]], mx.array]  # from ids and a cache for each layer to logits

_patching = threading.Lock()


def trace(forward: Forward, is_recurrent: Sequence[bool], is_modified: bool = False) -> Graph:
    """Trace a model's call on one token. `is_recurrent` has an entry for each of the model's caches.

    A model that a user has modified may mix tokens in some way of its own, so it is also traced on several.
    """
    export = _exported(forward, is_recurrent, (1, 1))
    arguments = [Node("token", (), (1, 1), dtype="uint32"), Node("position", (), (), dtype="int32")]
    translation = translated(export.records, export.recording, arguments)
    if is_modified:
        for_one = _arithmetic_of(export)
        for_several = _arithmetic_of(_exported(forward, is_recurrent, (2, 3)))
        if for_one != for_several:
            differing = (several for one, several in zip(for_one, for_several, strict=False) if one != several)
            raise UnlowerableError(f"{next(differing, 'a step')} across tokens")
    return Graph(translation.outputs[0], translation.layer_outputs)


@contextlib.contextmanager
def replaced(owner: Any, name: str, while_tracing: Callable[..., Any]) -> Iterator[None]:
    """Patch a function for the thread that traces. Other threads still reach the original."""
    original = getattr(owner, name)

    def patched(*arguments: Any, **options: Any) -> Any:
        function = while_tracing if markers.is_tracing() else original
        return function(*arguments, **options)

    setattr(owner, name, patched)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Export(NamedTuple):
    """MLX's primitives for one call, and the markers among them."""

    records: list[ExportRecord]
    recording: markers.Recording


def exported_call(function: Callable[..., Any], arguments: Sequence[mx.array]) -> Export:
    """Export a call in which modules leave markers."""
    records: list[ExportRecord] = []
    with (
        _patching,
        replaced(mx.fast, "scaled_dot_product_attention", _attention),
        replaced(mx.fast, "rms_norm", _rms_norm),
        markers.recording() as recording,
    ):
        mx.export_function(records.append, function, *arguments)
    return Export(records, recording)


def _exported(forward: Forward, is_recurrent: Sequence[bool], ids_shape: Shape) -> Export:
    def call(ids: mx.array, position: mx.array) -> mx.array:
        caches = [
            _TracedStates(layer, markers.current_recording()) if has_states else _TracedKvCache(layer, position)
            for layer, has_states in enumerate(is_recurrent)
        ]
        return forward(ids, caches)

    try:
        export = exported_call(call, [mx.zeros(ids_shape, mx.uint32), mx.array(0)])
    except UnlowerableError:
        raise
    except Exception as error:  # A user's module may do anything, such as look at its input's values.
        raise UnlowerableError(f"a step that can't be traced ({type(error).__name__}: {error})") from error
    if export.recording.unexplained_state_writes:  # It would trace cleanly, and then treat every token as the first.
        raise UnlowerableError("a recurrent layer of an unknown kind")
    return export


def _arithmetic_of(export: Export) -> list[str]:
    ignored = (*RESHAPES, *IDENTITIES, "AsType", "Broadcast", "Transpose")
    names = (record["name"] for record in export.records if record["type"] == "primitive")
    return [name for name in names if name not in ignored]


class _CausalMask(NamedTuple):
    window: int | None


class _TracedKvCache:
    """As much of mlx-lm's KV cache as a model uses. The offset is traced, since a number would become a constant."""

    def __init__(self, layer: int, position: mx.array) -> None:
        self.layer = layer
        self.offset = position

    def make_mask(self, length: int, window_size: int | None = None, return_array: bool = False) -> _CausalMask:
        return _CausalMask(window_size)

    def update_and_fetch(self, *keys_and_values: mx.array) -> list[mx.array]:
        return [
            markers.mark("kv_append", [rows], rows.shape, (self.layer, part), rows.dtype)
            for part, rows in enumerate(keys_and_values)
        ]


class _TracedStates:
    """Stands in for a recurrent layer's cache. It looks empty, and markers stand for what it would hold."""

    lengths = None

    def __init__(self, layer: int, recording: markers.Recording) -> None:
        self._layer = layer
        self._recording = recording

    def __getitem__(self, slot: int) -> None:
        self._recording.layer_last_read = self._layer
        self._recording.slot_last_read = slot

    def __setitem__(self, slot: int, value: Any) -> None:
        self._recording.unexplained_state_writes += 1

    def make_mask(self, length: int) -> None: ...

    def advance(self, length: int) -> None: ...


def _attention(q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: Any = None) -> mx.array:
    if not isinstance(mask, _CausalMask):
        raise UnlowerableError("attention with a mask of its own")
    sinks = None if sinks is None else np.array(sinks.astype(mx.float32))
    return markers.attention(q, k, v, Attention(scale, mask.window, sinks=sinks))


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    """A marker keeps it one node. MLX would export one primitive on a GPU, and a dozen on a CPU."""
    if weight is None:
        return markers.mark("rms_norm", [x], x.shape, eps, x.dtype)
    return markers.mark("rms_norm", [x, weight], x.shape, eps, mx.result_type(x, weight))
