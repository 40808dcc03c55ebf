"""Short sequences that decode together share their cache updates and an attention kernel."""

import weakref

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import attention_contest, variants
from kopitiam_mlx.backends.metal.attention_contest import KERNEL, AttentionContest
from kopitiam_mlx.backends.mlx import shared_step
from kopitiam_mlx.backends.mlx.attention_layer import HeadLayout
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.cache_types import CacheType
from kopitiam_mlx.runner.layout import MAX_DRAFT
from kopitiam_mlx.support import host

from ...helpers import macs
from ...helpers import metal_graphs as graphs
from ...helpers.builders import worst_error
from ...helpers.oracle import ORACLE_LOGITS, oracle
from ...helpers.runners import QUANTIZED_LOGITS, logits_after, logits_alone, new_cache, segment, some_ids
from ...helpers.tiny_models import write_tiny

HEADS = HeadLayout(4, 2, 64, 64, 64, mx.float32)


@pytest.fixture
def only_attention(gpu):
    """Attention takes our kernel, and all else takes MLX's operations, which are quicker than the simulator."""
    with macs.ordered_by(lambda contest: contest.names if isinstance(contest, AttentionContest) else ()):
        yield gpu


class Sequences:
    """Caches that all follow an oracle's ids. Each step compares their logits with transformers'."""

    def __init__(self, name, lengths, cache_type=CacheType.F16):
        path, ids, wanted = oracle(name)
        self.model = km.load(path, dtype="float32", backend="metal")[0]
        self.runner = runner_for(self.model, cache_type=cache_type)
        self.ids = ids[0].tolist()
        self.wanted = wanted["logits"]
        self._limit = ORACLE_LOGITS if cache_type is CacheType.F16 else QUANTIZED_LOGITS
        self.caches = [new_cache(self.runner, len(self.ids)) for _ in lengths]
        for cache, length in zip(self.caches, lengths, strict=True):
            self.runner.forward([segment(cache, self.ids[:length], logits_wanted=0)])

    def step(self, *counts):
        """Each cache takes this many tokens. With none, it is left out."""
        batch = [
            segment(cache, self.ids[cache.length : cache.length + count], has_drafts=count > 1)
            for cache, count in zip(self.caches, counts, strict=True)
            if count
        ]
        for each, output in zip(batch, self.runner.forward(batch), strict=True):
            assert worst_error(output.logits, self.wanted[each.positions]) < self._limit


@pytest.mark.parametrize(
    "heads",
    [
        HeadLayout(4, 2, 128, 128, 128, mx.bfloat16),
        HeadLayout(4, 2, 256, 256, 256, mx.float16, is_capped=True),
        HeadLayout(4, 1, 576, 576, 512, mx.float32, is_quantized=True),
    ],
    ids=["plain", "capped", "8-bit latent"],
)
def test_the_kernel_passes_its_check_at_real_head_sizes(gpu, heads):
    assert AttentionContest(heads, 8).passes(KERNEL)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("total * kept + weight", "total + weight"),
        ("first_tail + key - own_count", "first_tail"),
        ("float overall_total = metal::exp(sink - overall_greatest)", "float overall_total = 0.0f"),
        ("1 + entry[3]", "1 + entry[3] % 11"),
    ],
)
def test_a_fault_in_the_kernel_is_found_on_first_use(simulator, monkeypatch, right, wrong):
    source = variants.source
    monkeypatch.setattr(variants, "source", lambda name: source(name).replace(right, wrong))
    with pytest.warns(RuntimeWarning, match="attention.*failed its check"):
        assert not AttentionContest(HEADS, 8).passes(KERNEL)


def test_after_a_fault_the_sequences_go_one_by_one(simulator, only_attention, monkeypatch):
    source = variants.source
    monkeypatch.setattr(variants, "source", lambda name: source(name).replace("score += query", "score -= query"))
    sequences = Sequences("llama", [3, 9])
    with pytest.warns(RuntimeWarning, match="relative error"):
        sequences.step(1, 1)
    assert not any(cache.tail for cache in sequences.caches)


# These have capped scores, shared keys and values, chunks, sinks, a latent, and recurrent layers. Most have windows.
@pytest.mark.parametrize("name", ["gemma2", "gemma4", "llama4", "gpt-oss", "deepseek2", "qwen35"])
def test_tokens_drafts_and_a_chunk_in_one_step_give_transformers_logits(only_attention, name):
    sequences = Sequences(name, [14, 2, 7])
    sequences.step(1, 10, 4)
    assert [bool(cache.tail) for cache in sequences.caches] == [True, False, True]
    sequences.step(3, 1, 1)


def test_an_8_bit_cache_shares_the_kernel_even_for_one_sequence(only_attention):
    sequences = Sequences("gpt-oss", [14, 2, 7, 1], CacheType.Q8_0)
    sequences.step(1, 2, 1, 1)
    sequences.step(0, 1, 0, 0)
    assert sequences.caches[1].tail


def test_full_tails_move_to_their_own_buffers_and_drafts_there_can_be_undone(only_attention):
    sequences = Sequences("llama", [1, 5])
    for _ in range(4):
        sequences.step(8, 1)
    cache = sequences.caches[0]
    assert cache.tail.start == cache.length
    cache.truncate(cache.length - 5)
    sequences.step(2, 1)


@pytest.mark.parametrize("name", ["gemma3", "llama4"])
def test_a_tail_that_overflows_a_windows_buffer_leaves_enough_to_undo_drafts(only_attention, name):
    sequences = Sequences(name, [])
    sequences.ids = some_ids(120)
    reference = runner_for(km.load(oracle(name).path, dtype="float32", backend="mlx")[0])
    sequences.wanted = logits_alone(reference, sequences.ids)
    sequences.caches = [new_cache(sequences.runner) for _ in range(2)]
    for cache in sequences.caches:
        logits_after(sequences.runner, cache, sequences.ids[:60])
    moved, released = sequences.caches
    for _ in range(4):
        sequences.step(8, 6)
    moved.truncate(moved.length - MAX_DRAFT)
    sequences.step(1, 9)
    assert max(map(moved.first_position, moved.layout.windowed_buffers)) > 0
    assert max(map(released.first_position, released.layout.windowed_buffers)) > 0
    sequences.step(2, 1)


def test_a_cache_with_a_tail_can_be_forked_restored_and_grown(only_attention):
    sequences = Sequences("gemma3", [12, 12, 12])
    sequences.step(3, 3, 3)
    forked, restored, grown = sequences.caches
    sequences.caches[0] = forked.fork(14, 40)
    restored.checkpoint()
    grown.reserve(300)
    sequences.step(1, 2, 1)
    restored.truncate(15)
    sequences.step(1, 1, 1)


def test_exported_keys_include_the_tail(only_attention):
    sequences = Sequences("llama", [4, 4, 6])
    sequences.step(2, 1, 0)
    shared, _, prefilled = sequences.caches
    for found, wanted in zip(shared.export_full_kv(), prefilled.export_full_kv(), strict=True):
        assert np.allclose(found.view(np.float32), wanted.view(np.float32), atol=1e-4)


def test_a_step_that_writes_garbage_cant_spoil_a_sequence_that_was_not_in_it(only_attention):
    sequences = Sequences("llama", [4, 4, 4, 4])
    sequences.step(1, 1, 1, 1)
    shared = sequences.caches[0].tail.shared
    sequences.caches.append(new_cache(sequences.runner))
    sequences.step(0, 1, 1, 1, 1)
    assert sequences.caches[-1].tail.shared is shared
    for buffer in shared.buffers:
        buffer[:] = np.nan
    sequences.step(1, 0, 0, 0, 0)


def test_a_long_sequence_keeps_mlxs_attention(only_attention, monkeypatch):
    monkeypatch.setattr(shared_step, "MOST_KEYS", 10)
    sequences = Sequences("llama", [3, 9, 3])
    sequences.step(1, 1, 1)
    sequences.step(1, 1, 1)
    assert [bool(cache.tail) for cache in sequences.caches] == [True, False, True]


def test_the_budget_counts_the_tails_and_they_are_freed_with_their_holders(only_attention):
    sequences = Sequences("llama", [1] * 4)
    sequences.step(1, 1, 1, 1)
    shared = weakref.ref(sequences.caches[0].tail.shared)
    held = sum(buffer.nbytes for buffer in shared().buffers)
    assert held <= sequences.model.runtime.footprint.tail_bytes(4) < 1.5 * held
    sequences.caches[0].settle()
    del sequences.caches[1:]
    assert shared() is None


def test_both_ways_can_be_timed(gpu, monkeypatch):
    monkeypatch.setattr(attention_contest, "_TIMED_KEYS", 5)
    contest = AttentionContest(HEADS, 2)
    results = [run() for run in contest.timed_runs(contest.names).values()]
    assert [result.shape for result in results] == [(3, 4, 1, 64)] * 2


@pytest.mark.parametrize(("cache_type", "most_for_each_layer"), [(CacheType.F16, 0), (CacheType.Q8_0, 8)])
def test_twelve_sequences_take_about_the_dispatches_of_one(tmp_path, monkeypatch, cache_type, most_for_each_layer):
    monkeypatch.setattr(host, "current", host.current if host.current.metal else macs.M1())

    def counts():
        model, _ = graphs.ours_and_mlx_lms(write_tiny(tmp_path, "llama", "Q4_1"))
        one, twelve = (graphs.our_decode_step(model, count, cache_type).gpu_dispatches() for count in (1, 12))
        return (twelve - one) / model.description.depth

    with macs.ordered_by(lambda contest: contest.names if isinstance(contest, AttentionContest) else ()):
        assert graphs.with_real_launches(counts) <= most_for_each_layer
