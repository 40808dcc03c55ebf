"""Driving a drafter by hand, without the engine's loop."""

import mlx.core as mx
import numpy as np

import kopitiam_mlx as km
from kopitiam_mlx.engine.arguments import LoadedModel
from kopitiam_mlx.engine.assembly import LoopSettings
from kopitiam_mlx.engine.drafting.choosing import draft_model_for
from kopitiam_mlx.engine.drafting.drafter import IMPOSSIBLE, DraftRequest, Intake
from kopitiam_mlx.engine.drafting.kinds import drafter_for
from kopitiam_mlx.engine.sequence import SequenceFactory
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.cache_types import CacheType

from .builders import worst_error
from .drafter_recipes import GUESSES
from .runners import segment


def drafting_pair(target, draft, backend, cache_type=CacheType.F16, dtype="float32"):
    """A `SequenceFactory` for the files at these paths. If `draft` is None, the target's own draft layer drafts."""
    loaded = LoadedModel(*km.load(target, dtype=dtype, backend=backend))
    drafter = drafter_for(draft_model_for(loaded, draft, LoopSettings(parallel=1)), loaded.model, cache_type)
    return SequenceFactory(runner_for(loaded.model, drafter.target_layers, cache_type), drafter)


def guessed_logits(sequences, ids, lengths, followed=None):
    """`[lengths, GUESSES, vocabulary]`, after each number of the ids. A guess is the best of `followed`, or its own."""
    drafter = sequences.drafter
    library = mx if drafter.runner.is_async else np
    state = sequences.new(long_rope=False)
    state.reserve(max(lengths) + GUESSES)
    rows = []

    def sample(logits, guesses_before):
        rows.append(np.array(logits))
        chosen_from = rows[-1] if followed is None else followed[(len(rows) - 1) // GUESSES, guesses_before]
        return library.array(int(chosen_from.argmax()))

    for length in lengths:
        start = state.length
        wanted = {"wants_layers" if drafter.intake is Intake.LAYERS else "wants_hidden": True}
        (output,) = sequences.runner.forward([segment(state.cache, ids[start : length - 1], 0, **wanted)])
        state.draft.take_in(start, output)
        drafter.propose([DraftRequest(state.draft, ids[:length], GUESSES, sample, targets_cache=state.cache)])
    return np.reshape(rows, (len(lengths), GUESSES, -1))


def error_in_guesses(found, wanted):
    """`worst_error`, where a token that can't be guessed counts as a logit of zero."""
    found, wanted = (
        np.where(logits > IMPOSSIBLE, logits, 0).reshape(-1, logits.shape[-1]) for logits in (found, wanted)
    )
    return worst_error(found, wanted)
