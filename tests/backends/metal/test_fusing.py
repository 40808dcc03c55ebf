"""Fused kernels: their logits, their checks, and their contests with the plain operations."""

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import checks, choice, timing
from kopitiam_mlx.backends.metal.fusing import checking
from kopitiam_mlx.backends.metal.fusing import contest as fusion_contest
from kopitiam_mlx.backends.metal.fusing.contest import FUSED, FusionContest
from kopitiam_mlx.backends.metal.fusing.patterns import find_regions
from kopitiam_mlx.backends.metal.fusing.sources import write_kernel
from kopitiam_mlx.backends.metal.fusing.stages import with_stage_nodes
from kopitiam_mlx.backends.mlx.lowering import cast_as_map
from kopitiam_mlx.backends.mlx.packed import PackedMatrix
from kopitiam_mlx.backends.mlx.stage import Stage
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.graph.fusing import fused
from kopitiam_mlx.graph.interpreter import FUNCTIONS
from kopitiam_mlx.graph.nodes import Node
from kopitiam_mlx.graph.rewriting import elementwise, reduced, rewritten
from kopitiam_mlx.models.running.runtime import runner_for, traced

from ...helpers import macs
from ...helpers.builders import worst_error
from ...helpers.oracle import ORACLE_LOGITS, oracle
from ...helpers.runners import logits_after, new_cache, segment

PROMPT = 33
ROUNDED_LOGITS = 0.08  # the median error that the plain operations are held to in bfloat16


@pytest.fixture
def only_fused(gpu):
    """Every fused kernel that passes is used. All else is MLX's, which saves the simulator's time."""
    with macs.ordered_by(lambda contest: [FUSED] if isinstance(contest, FusionContest) else []):
        yield


class Oracle:
    """An oracle's model on the metal backend."""

    def __init__(self, name, dtype="float32"):
        path, ids, wanted = oracle(name)
        self.model = km.load(path, dtype=dtype, backend="metal")[0]
        self.runner = runner_for(self.model)
        self.ids = ids[0].tolist()
        self.logits = wanted["logits"]

    def prefilled(self, length=PROMPT):
        cache = new_cache(self.runner)
        logits_after(self.runner, cache, self.ids[:length])
        return cache

    def next_error(self, cache, tokens=1):
        span = slice(cache.length, cache.length + tokens)
        return worst_error(logits_after(self.runner, cache, self.ids[span]), self.logits[span])


def fused_checks():
    return {name: fault for name, fault in checks.results.items() if name.startswith("fused")}


def assert_all_fused_kernels_passed():
    assert set(fused_checks().values()) == {None}


@pytest.mark.parametrize("name", ["llama", "gemma4.experts", "gpt-oss", "qwen35moe", "deepseek2", "nemotron_h"])
def test_decoded_logits_are_transformers(only_fused, name):
    model = Oracle(name)
    cache = model.prefilled()
    assert max(model.next_error(cache), model.next_error(cache)) < ORACLE_LOGITS
    assert_all_fused_kernels_passed()


def test_two_sequences_share_a_step_and_one_takes_back_a_draft(only_fused):
    model = Oracle("qwen35moe")
    drafting = model.prefilled()
    other = model.prefilled(20)
    wrong_draft = model.ids[PROMPT + 1] ^ 1
    batch = [segment(drafting, [model.ids[PROMPT], wrong_draft], has_drafts=True), segment(other, model.ids[20:21])]
    first, second = (np.array(output.logits)[0] for output in model.runner.forward(batch))
    assert worst_error(np.stack([first, second]), model.logits[[PROMPT, 20]]) < ORACLE_LOGITS
    drafting.truncate(PROMPT + 1)
    assert model.next_error(drafting, tokens=9) < ORACLE_LOGITS  # So long a step is plain.
    assert_all_fused_kernels_passed()


def test_a_step_that_is_too_long_for_fused_products_fuses_the_rest(only_fused):
    model = Oracle("gpt-oss")
    assert model.next_error(model.prefilled(), tokens=5) < ORACLE_LOGITS
    assert any("rope" in name for name in fused_checks())


def test_the_kernels_pass_in_bfloat16(only_fused):
    model = Oracle("qwen35", "bfloat16")
    cache = model.prefilled()
    assert np.median([model.next_error(cache) for _ in range(3)]) < ROUNDED_LOGITS
    assert_all_fused_kernels_passed()


# Seeded faults.


def kernels_of(outputs, inputs=()):
    new = with_stage_nodes(inputs, outputs)
    return list(map(write_kernel, find_regions(inputs, [new[output] for output in outputs])))


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# The file, what is right, what is wrong, and a word from the name of a kernel that it breaks.
FAULTS = {
    "the norm's factor": ("sums", "first_sum * factor", "first_sum", "rms_norm, F16 "),
    "the norm's weights": ("sums", "input * float(weights[0][at % PART])", "input", "rms_norm, F16 "),
    "the norm's column guard": ("sums", "NORMED && strip < strips", "NORMED", "rms_norm, F16 "),
    "the gate's expert": ("fusing/product", "size_t(experts[first_token]) * rows", "0", "silu routed"),
    "the down's expert": ("fusing/experts", "experts[token * CHOICES + choice]", "experts[choice]", "F16 routed"),
    "the weighted sum's barrier": ("fusing/experts", BARRIER, "", "F16 routed"),
    "the router's order": ("fusing/elements", "keys[other] < key", "keys[other] > key", "argsort"),
    "RoPE's direction": ("fusing/elements", "is_first ? -partner : partner", "is_first ? partner : -partner", "rope"),
    "the convolution's history": ("fusing/elements", "history[row * CHANNELS", "history[0 * CHANNELS", "recurrence"),
    "the state's decay": ("fusing/head", "held[r][i] *= decays[token]", "held[r][i] *= decays[0]", "recurrence"),
    "the new state": ("fusing/head", "column] = held[r][at % PER_LANE]", "column] = held[0][0]", "recurrence"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_use_check_catches_a_seeded_fault(simulator, only_fused, monkeypatch, fault):
    *change, word = FAULTS[fault]
    macs.break_source(monkeypatch, *change)
    model = km.load(oracle("qwen35moe").path, dtype="float32", backend="metal")[0]
    outputs = fused(rewritten([traced(model).logits], cast_as_map))
    contests = (FusionContest([kernel], 2, model.runtime.backend) for kernel in kernels_of(outputs))
    contest = next(contest for contest in contests if word in contest.key)
    with pytest.warns(RuntimeWarning, match="relative error|order of the threads"):
        assert not contest.passes(FUSED)


def test_plain_operations_replace_a_faulty_kernel_among_sound_ones(simulator, only_fused, monkeypatch):
    macs.break_source(monkeypatch, *FAULTS["the weighted sum's barrier"][:3])
    model = Oracle("gpt-oss")
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert model.next_error(model.prefilled()) < ORACLE_LOGITS
    assert None in fused_checks().values()


# Timing.


def test_plain_operations_take_over_once_they_are_timed_faster(simulator, only_fused, monkeypatch):
    monkeypatch.setattr(fusion_contest, "MOST_CALLS", 2)
    model = Oracle("qwen35")
    cache = model.prefilled()
    contests = []
    choose = model.model.runtime.backend.choose
    monkeypatch.setattr(model.model.runtime.backend, "choose", lambda each: contests.append(each) or choose(each))
    model.next_error(cache)
    fusions = [contest for contest in contests if isinstance(contest, FusionContest)]
    with macs.ordered_by(lambda contest: []):
        for contest in fusions:
            assert min(map(timing.Trial(contest, contest.names).seconds, contest.names)) > 0
            choice.chooser._record(contest.key, choice.Ranking(["plain", FUSED]))
        simulator.launches.clear()
        assert model.next_error(cache) < ORACLE_LOGITS
    assert not [launch for launch in simulator.launches if "fused" in launch.name]


# Sizes and values that the oracles don't have.


def given(*shape, dtype="float32"):
    return Node("given", (), shape, dtype=dtype)


def assert_passes(kernel, tokens):
    error, limit = checking.measure(kernel, tokens)
    assert error <= limit


def router(scores, chosen=8):
    order = Node("argsort", (Node("softmax", (scores,), scores.shape),), scores.shape, dtype="uint32")
    return Node("slice", (order,), (1, chosen), (slice(None), slice(-chosen, None)), "uint32")


def test_a_router_of_more_experts_than_threads_breaks_ties_as_a_stable_sort_does(gpu):
    scores = given(1, 300, dtype="bfloat16")
    (kernel,) = kernels_of([router(scores)], [scores])
    values = np.random.default_rng(0).integers(-40, 0, (1, 300))
    (chosen,) = kernel.plan(1)(mx.array(values, mx.bfloat16))
    assert chosen.tolist() == np.argsort(values, kind="stable")[:, -8:].tolist()


def test_a_router_names_real_experts_even_for_nan(gpu):
    scores = given(1, 300, dtype="bfloat16")
    (kernel,) = kernels_of([router(scores)], [scores])
    (chosen,) = kernel.plan(1)(mx.full((1, 300), np.nan, mx.bfloat16))
    assert len(set(chosen[0].tolist()).intersection(range(300))) == 8


def test_the_elementwise_functions_are_the_interpreters(gpu):
    x = given(1, 70)
    y = given(1, 70)
    positive = elementwise("Abs", x)
    outputs = [
        elementwise(name, *([x, y] if getattr(function, "nin", 1) == 2 else [positive if "qrt" in name else x]))
        for name, function in FUNCTIONS.items()
    ]
    (kernel,) = kernels_of(outputs, [x, y])
    assert len(kernel.region.outputs) == len(FUNCTIONS) - 1  # Erf stays plain.
    assert_passes(kernel, tokens=2)


def sum_of_ten_experts():
    stage = Stage((PackedMatrix(random_matrix("Q4_K", (12 * 37, 768))),), None, mx.float32, mx.float32, None, 12)
    x = given(10, 768)
    chosen = given(10, dtype="uint32")
    weights = given(10, 1)
    results = Node("stage", (x, chosen), (10, 37), stage)
    weighted = elementwise("Multiply", results, Node("broadcast", (weights,), results.shape, results.shape))
    (kernel,) = kernels_of(fused([reduced("sum", weighted, 0)]))
    return kernel


def test_more_experts_than_simdgroups_are_summed_for_rows_that_no_band_divides(gpu):
    assert_passes(sum_of_ten_experts(), tokens=2)


def test_no_contest_is_for_so_many_choices_that_they_would_be_sorted():
    assert sum_of_ten_experts().code.most_tokens == 6
