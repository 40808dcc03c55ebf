"""The runner of a model that sees images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...graph.images import hidden_input_for
from ...runner.cache import SequenceCache
from ...runner.interface import OutputLayer, Runner, Segment, SegmentOutput

_PADDING_TOKEN = 0  # An image row has this token's per-layer embedding, in the models that have those.


class ImageRunner:
    """Gives segments with image rows to a runner of `graph/images.py`'s graph, and the rest to the model's own.

    The two share their weights and their caches. The first segment with image rows calls `lower_for_images`.
    """

    def __init__(self, text_runner: Runner, lower_for_images: Callable[[], Runner]) -> None:
        self.is_async = text_runner.is_async
        self.can_undo_drafts = text_runner.can_undo_drafts
        self.prefill_chunk = text_runner.prefill_chunk
        self.lone_prefill_chunk = text_runner.lone_prefill_chunk
        self.cache_layout = text_runner.cache_layout
        self._for_text = text_runner
        self._for_images: Runner | None = None
        self._lower_for_images = lower_for_images

    def new_cache(self) -> SequenceCache:
        return self._for_text.new_cache()

    def forward(self, batch: Sequence[Segment]) -> list[SegmentOutput]:
        texts = [segment for segment in batch if segment.image_rows is None]
        if len(texts) == len(batch):
            return self._for_text.forward(batch)
        self._for_images = self._for_images or self._lower_for_images()
        images = [_with_hidden_input(segment) for segment in batch if segment.image_rows is not None]
        text_outputs = iter(self._for_text.forward(texts) if texts else ())
        image_outputs = iter(self._for_images.forward(images))
        return [next(text_outputs if segment.image_rows is None else image_outputs) for segment in batch]

    def wait(self) -> None:
        try:
            self._for_text.wait()
        finally:  # An error of this step mustn't be left for a later one to find.
            if self._for_images:
                self._for_images.wait()

    def warm_up(self, with_hidden: bool = False) -> None:
        self._for_text.warm_up(with_hidden)

    def idle_work(self) -> Iterator[None]:
        return self._for_text.idle_work()

    def output_layer(self) -> OutputLayer:
        return self._for_text.output_layer()


def _with_hidden_input(segment: Segment) -> Segment:
    assert segment.image_rows is not None
    ids = np.array(segment.tokens)
    is_image = ids < 0
    ids[is_image] = _PADDING_TOKEN
    return replace(segment, tokens=ids.tolist(), hidden_input=hidden_input_for(is_image, segment.image_rows))
