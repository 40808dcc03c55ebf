"""What a type of KV cache costs in quality: how far it moves a program's predictions from those with `f16`."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...errors import UnsupportedError
from ...models.describing.description import Description
from ...models.interface import Model
from ...models.loading import build_model
from ...runner.cache_types import CacheType
from ...support.progress import Reporter
from ..contenders.llama_model import LlamaModel
from ..contenders.llama_peer import LLAMA_SETUPS, LlamaSetup
from ..contenders.lone_sequence import LoneSequence
from ..contenders.models import OUR_BACKENDS
from ..report.records import CacheCost, Workload
from .quality import CHUNKS, FIRST_SCORED, WINDOW, ChunkScore, chunk_score, quality_of

_LLAMA_NAMES = ("llama.cpp", "llama.cpp:gpu")  # Its other set-ups differ only in speed, or can't quantize values.
# The scored tokens go in steps this short so that both programs use the kernels of generation, and not a prompt's.
_DECODED_TOGETHER = 16


class _Predictor(NamedTuple):
    """One program with one type of cache."""

    logits_of: Callable[[list[int]], np.ndarray]  # from a window's ids to `[SCORED_PER_WINDOW, vocabulary]`
    bytes_per_token: int | None = None


def measure_cache_costs(
    workload: Workload,
    path: Path,
    description: Description,
    cache_types: Sequence[CacheType],
    windows: np.ndarray,
    progress: Reporter,
) -> None:
    """Add each type's cost to the workload, for each of our backends that ran and for llama.cpp. `f16` comes first."""
    for name in [entrant.name for entrant in workload.entrants if not entrant.unavailable]:
        if name not in (*OUR_BACKENDS, *_LLAMA_NAMES):
            continue
        try:
            workload.cache_costs += cache_costs(name, path, description, cache_types, windows, progress)
        except UnsupportedError as error:
            workload.cache_costs += [CacheCost(name, kind.value, unavailable=str(error)) for kind in cache_types[1:]]
        gc.collect()  # The model must be freed before the next is loaded.
        mx.clear_cache()


def cache_costs(
    name: str,
    path: Path,
    description: Description,
    cache_types: Sequence[CacheType],
    windows: np.ndarray,
    progress: Reporter,
) -> list[CacheCost]:
    """Score one contender with each type of cache, on token ids that are `[windows, WINDOW]`."""
    predictors = _predictors(name, path, description, cache_types)
    scores: dict[CacheType, list[ChunkScore]] = {cache_type: [] for cache_type in predictors}
    for index, window in enumerate(windows.tolist()):
        progress(f"scoring the caches of {name}", index / len(windows))
        next_tokens = window[FIRST_SCORED + 1 :]
        logits = {cache_type: predictor.logits_of(window) for cache_type, predictor in predictors.items()}
        for cache_type, own_logits in logits.items():
            for chunk in CHUNKS:
                scores[cache_type].append(
                    chunk_score(own_logits[chunk], logits[CacheType.F16][chunk], next_tokens[chunk])
                )
    costs = []
    for cache_type, predictor in predictors.items():
        quality = quality_of(scores[cache_type], scores[CacheType.F16], CacheType.F16.value)
        costs.append(CacheCost(name, cache_type.value, predictor.bytes_per_token, quality))
    return costs


def _predictors(
    name: str, path: Path, description: Description, cache_types: Sequence[CacheType]
) -> dict[CacheType, _Predictor]:
    if name in LLAMA_SETUPS:
        return {cache_type: _llama_predictor(path, LLAMA_SETUPS[name], cache_type) for cache_type in cache_types}
    model = build_model(description, name)
    return {cache_type: _our_predictor(model, cache_type) for cache_type in cache_types}


def _scored_steps(window: list[int]) -> list[list[int]]:
    scored = window[FIRST_SCORED:-1]
    return [scored[start : start + _DECODED_TOGETHER] for start in range(0, len(scored), _DECODED_TOGETHER)]


def _our_predictor(model: Model, cache_type: CacheType) -> _Predictor:
    sequence = LoneSequence(model, cache_type)

    def logits_of(window: list[int]) -> np.ndarray:
        sequence.clear()
        sequence.prefill(window[:FIRST_SCORED])
        return np.concatenate([sequence.decode(ids) for ids in _scored_steps(window)])

    return _Predictor(logits_of, sequence.runner.cache_layout.bytes_per_token)


def _llama_predictor(path: Path, setup: LlamaSetup, cache_type: CacheType) -> _Predictor:
    model = LlamaModel(path, WINDOW, gpu=setup.gpu, cache_type=cache_type)

    def logits_of(window: list[int]) -> np.ndarray:
        model.truncate(0, 0)
        model.decode({0: window[:FIRST_SCORED]})
        parts = []
        for ids in _scored_steps(window):
            model.decode({0: ids}, logits_wanted=len(ids))
            parts.append(model.logits(len(ids)))
        return np.concatenate(parts)

    return _Predictor(logits_of)
