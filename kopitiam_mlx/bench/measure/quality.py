"""Perplexity, and distance from a baseline, on a text that is cut and scored as `llama-perplexity` does it."""

import contextlib
import gc
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...errors import InputError, NonFiniteError
from ...files.model import ModelFile
from ...models.describing.description import describe
from ...models.loading import build_model
from ...models.text.tokenizer import build_tokenizer
from ...runner.interface import Array, OutputLayer
from ...support.progress import Reporter
from ..contenders.lone_sequence import LoneSequence
from ..report import statistics
from ..report.records import Interval, Quality
from ..workloads.tasks import quality_text
from .planning import require_temporary_disk

WINDOW = 512
FIRST_SCORED = WINDOW // 2  # the position whose logits are the first that count
SCORED_PER_WINDOW = WINDOW - FIRST_SCORED - 1  # The last position has no next token to be scored on.
LEAST_WINDOWS = 2
MOST_TEXT_CHARACTERS = 4 << 20
# Logits are computed for a chunk of this many tokens at a time. A chunk is also one observation for the intervals,
# since neighbouring tokens aren't independent.
CHUNK_TOKENS = 32
CHUNKS = [slice(start, start + CHUNK_TOKENS) for start in range(0, SCORED_PER_WINDOW, CHUNK_TOKENS)]
_LOWEST_LOGIT = -80  # relative to the highest. The exponential of a lower one would be a slow subnormal number.
# These keep the figures of a broken file within what a report can hold.
_LARGEST_LOSS = 40
_LARGEST_DIVERGENCE = 1e9


def read_text(path: Path | None) -> str:
    """The text to measure quality on: a user's file, or else the bundled one."""
    if path is None:
        return quality_text()
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(MOST_TEXT_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} can't be read as UTF-8 text: {getattr(error, 'strerror', error)}") from None
    if len(text) > MOST_TEXT_CHARACTERS:
        raise InputError(f"{path} is over the limit of {MOST_TEXT_CHARACTERS:,} characters")
    return text


def windows_of(text: str, files: Sequence[ModelFile]) -> np.ndarray:
    """Cut a text into token ids, `[windows, WINDOW]`. The first file is the baseline, whose tokenizer is used."""
    baseline = files[0]
    _check_comparable(baseline, files)
    tokenizer = build_tokenizer(baseline).backend_tokenizer
    tokenizer.encode_special_tokens = True  # With this, their names are encoded as plain text.
    encoded = tokenizer.encode(text.removesuffix("\n"))
    count = len(encoded.ids) // WINDOW
    if count < LEAST_WINDOWS:
        raise InputError(f"the text has {len(encoded.ids):,} tokens, and quality needs {LEAST_WINDOWS * WINDOW:,}")
    windows = np.array(encoded.ids[: count * WINDOW]).reshape(count, WINDOW)
    starts_with_bos = encoded.special_tokens_mask[0]
    if starts_with_bos:
        windows[:, 0] = encoded.ids[0]
    return windows


def _check_comparable(baseline: ModelFile, files: Sequence[ModelFile]) -> None:
    vocabulary = baseline.get("tokenizer.ggml.tokens", list)
    for file in files:
        if file.get("tokenizer.ggml.tokens", list) != vocabulary:
            raise InputError(
                f"{file.name} has another vocabulary than the baseline {baseline.name}, so their quality can't be "
                "compared; --no-quality compares speed and memory alone"
            )
        context = describe(file).context
        if context < WINDOW:
            raise InputError(f"quality needs a context of {WINDOW}, and {file.name} has {context}; see --no-quality")


class ChunkScore(NamedTuple):
    """Means over the tokens of one chunk. The last two are against the baseline."""

    tokens: int
    loss: float
    divergence: float = 0.0
    agreement: float = 1.0


class QualityScorer:
    """Scores files on the same windows of text, and compares their predictions with a baseline's.

    Only one model is loaded at a time. The baseline's logits are made again from its output layer and its final hidden
    states. The states are kept on disk, so that memory doesn't grow with the text.
    """

    def __init__(self, baseline: ModelFile, name: str, windows: np.ndarray, backend: str, dtype: str | None) -> None:
        self._baseline = baseline
        self._baseline_name = name
        self.windows = windows
        self._backend = backend
        self._dtype = dtype
        self._baseline_quality: Quality | None = None
        self._baseline_chunks: list[ChunkScore] = []
        self._baseline_output: OutputLayer
        hidden = baseline.get(f"{baseline.architecture}.embedding_length", int)
        require_temporary_disk(len(windows) * SCORED_PER_WINDOW * hidden * mx.float32.size, "this text")

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the temporary file of the baseline's states. `quality` may be called only within this context."""
        with tempfile.TemporaryFile() as self._baseline_states:
            yield

    def quality(self, file: ModelFile, progress: Reporter) -> Quality:
        """Score a file. The first call scores the baseline too."""
        if self._baseline_quality is None:
            self._baseline_quality = self._score(self._baseline, progress)
        return self._baseline_quality if file is self._baseline else self._score(file, progress)

    def _score(self, file: ModelFile, progress: Reporter) -> Quality:
        chunks = self._score_chunks(file, progress)
        gc.collect()  # The model must be freed before the next is loaded.
        mx.clear_cache()
        if file is self._baseline:
            self._baseline_chunks = chunks
        return quality_of(chunks, self._baseline_chunks, self._baseline_name)

    def _score_chunks(self, file: ModelFile, progress: Reporter) -> list[ChunkScore]:
        sequence = LoneSequence(build_model(describe(file, self._dtype), self._backend))
        output = sequence.runner.output_layer()
        self._baseline_states.seek(0)
        chunks: list[ChunkScore] = []
        for index, window in enumerate(self.windows.tolist()):
            progress("scoring the baseline" if file is self._baseline else "scoring quality", index / len(self.windows))
            sequence.clear()
            sequence.prefill(window[:FIRST_SCORED])
            hidden = np.asarray(sequence.prefill(window[FIRST_SCORED:-1], wants_hidden=True).hidden)
            if file is self._baseline:
                np.save(self._baseline_states, hidden)
                baseline_hidden = None
            else:
                baseline_hidden = np.load(self._baseline_states)
            chunks += self._score_window(output, hidden, baseline_hidden, next_tokens=window[FIRST_SCORED + 1 :])
        if file is self._baseline:
            self._baseline_output = output
        return chunks

    def _score_window(
        self, output: OutputLayer, hidden: np.ndarray, baseline_hidden: np.ndarray | None, next_tokens: list[int]
    ) -> Iterator[ChunkScore]:
        """Both kinds of hidden states are `[SCORED_PER_WINDOW, hidden]`."""
        for chunk in CHUNKS:
            baseline_logits = None if baseline_hidden is None else self._baseline_output(baseline_hidden[chunk])
            yield chunk_score(output(hidden[chunk]), baseline_logits, next_tokens[chunk])


def chunk_score(logits: Array, baseline_logits: Array | None, next_tokens: list[int]) -> ChunkScore:
    """Score one chunk's logits, `[tokens, vocabulary]`, on the tokens that followed and against any baseline's."""
    logprobs = _logprobs(logits)
    tokens = len(logprobs)
    losses = -logprobs[range(tokens), next_tokens]
    if baseline_logits is None:
        return ChunkScore(tokens, _mean(losses))
    baseline_logprobs = _logprobs(baseline_logits)
    divergences = (np.exp(baseline_logprobs) * (baseline_logprobs - logprobs)).sum(axis=1)
    agreements = baseline_logprobs.argmax(axis=1) == logprobs.argmax(axis=1)
    return ChunkScore(tokens, _mean(losses), _mean(divergences), _mean(agreements))


def quality_of(chunks: Sequence[ChunkScore], baseline_chunks: Sequence[ChunkScore], baseline_name: str) -> Quality:
    """The means of these chunks' scores, with their intervals. For the baseline, both lists are the same object."""
    tokens, losses, divergences, agreements = np.array(chunks).T
    quality = Quality(int(tokens.sum()), baseline_name, _exponential_of_mean(losses, tokens))
    if chunks is not baseline_chunks:
        # A chunk that is hard is hard for both, so the difference varies far less than either loss.
        extra_losses = losses - [chunk.loss for chunk in baseline_chunks]
        quality.perplexity_ratio = _exponential_of_mean(extra_losses, tokens)
        quality.divergence = _clipped(statistics.mean(divergences, tokens), _LARGEST_DIVERGENCE)
        quality.agreement = _clipped(statistics.mean(agreements, tokens), 1)
    return quality


def _exponential_of_mean(losses: np.ndarray, tokens: np.ndarray) -> Interval:
    return Interval(*np.exp(np.minimum(statistics.mean(losses, tokens), _LARGEST_LOSS)).tolist())


def _logprobs(given: Array) -> np.ndarray:
    """From logits, `[tokens, vocabulary]`, to log-probabilities."""
    logits = np.array(given)
    logits -= logits.max(axis=1, keepdims=True)
    if not np.isfinite(logits).all():
        raise NonFiniteError
    np.maximum(logits, _LOWEST_LOGIT, out=logits)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _mean(values: np.ndarray) -> float:
    return float(np.mean(values, dtype=np.float64))


def _clipped(estimate: statistics.Estimate, largest: float) -> Interval:
    return Interval(*np.clip(estimate, 0, largest).tolist())
