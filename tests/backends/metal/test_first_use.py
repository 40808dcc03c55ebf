import json
import threading
import warnings

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import MetalBackend, candidates, checks, choice, stage_contest, timing, variants
from kopitiam_mlx.backends.mlx.packed import PackedMatrix
from kopitiam_mlx.backends.mlx.stage import Stage
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.support import capacity, host

from ...helpers import macs
from ...helpers import metal_graphs as graphs
from ...helpers.builders import assert_right, expected, normal, random_block, worst_error
from ...helpers.macs import forget_metal as new_process
from ...helpers.tiny_models import write_tiny


def run_block(types="Q8_0", tokens=1, dtype=mx.float32):
    block = km.GatedMLP(random_block(types), "metal")
    assert_right(block, normal(tokens, 64, dtype=dtype))
    return block


def chosen():
    return set(choice.chooser.choices.values())


def time_as(monkeypatch, **seconds):
    monkeypatch.setattr(timing.Trial, "seconds", lambda trial, name: seconds[name])


@pytest.mark.parametrize("types", ["Q8_0", "IQ4_NL"])
@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("const uint strips", "const nonsense strips", "unknown type name"),
        ("* km_strip + from;", "* km_strip + from + 100000;", "out of bounds"),
        ("one = first_sum", "one = 2 * first_sum", "relative error"),
    ],
    ids=["compile error", "launch error", "wrong value"],
)
def test_a_faulty_kernel_falls_back_to_stock_with_one_warning(simulator, monkeypatch, types, right, wrong, reason):
    source = variants.source
    monkeypatch.setattr(variants, "source", lambda name: source(name).replace(right, wrong))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        for _ in range(2):
            run_block(types)
    assert chosen() == {"stock"}
    assert len(caught) == len(checks.results) == 2  # the gated variant and the plain one


def test_a_failed_lookup_falls_back(simulator, monkeypatch):
    source = variants.source
    monkeypatch.setattr(variants, "source", lambda name: source(name).replace("ids[output]", "output"))
    linear = km.GatedMLP(random_block(), "metal").gate_proj
    with pytest.warns(RuntimeWarning, match="lookup"):
        rows = linear.lookup(mx.array([5]), mx.float32)
    assert worst_error(rows, km.reference.dequantize(linear.source)[5:6]) < 1e-6


def test_real_timing_chooses_stock_over_a_simulated_kernel(simulator):
    run_block()
    assert chosen() == {"stock"}
    assert list(checks.results.values()) == [None, None]


@pytest.mark.parametrize("winner", ["matvec", "tile", "stock"])
def test_the_fastest_wins_and_only_stock_keeps_expanded_scales(gpu, monkeypatch, winner):
    time_as(monkeypatch, **{"matvec": 2, "tile": 2, "stock": 2, winner: 1})
    block = run_block(tokens=3)
    assert chosen() == {winner}
    assert bool(block.gate_proj.packed.kept_affine) == (winner == "stock")


def test_choices_are_remembered_but_checks_are_not(gpu, monkeypatch):
    time_as(monkeypatch, matvec=1, stock=2)
    run_block()
    new_process(monkeypatch)
    time_as(monkeypatch)  # Any timing would raise.
    run_block()
    assert chosen() == {"matvec"}
    assert len(checks.results) == 2


@pytest.mark.parametrize("change", ["chip", "mlx", "source"])
def test_another_chip_version_or_source_has_its_own_choices(gpu, monkeypatch, change):
    before = choice.Chooser().remembered.path
    target = {
        "chip": (host, "current", macs.M5()),
        "mlx": (mx, "__version__", "9"),
        "source": (variants, "source_digest", str),
    }
    monkeypatch.setattr(*target[change])
    assert choice.Chooser().remembered.path != before


@pytest.mark.parametrize("damage", [b"\xff{", b"[1]", b"null", "wrong names", "unwritable"])
def test_a_bad_cache_does_no_harm(gpu, monkeypatch, damage):
    time_as(monkeypatch, matvec=1, stock=2)
    run_block()
    path = choice.chooser.remembered.path
    if damage == "unwritable":
        path.unlink()
        path.mkdir()
    elif damage == "wrong names":
        path.write_text(json.dumps({key: {"names": ["tile"]} for key in choice.chooser.choices}))
    else:
        path.write_bytes(damage)
    new_process(monkeypatch)
    with warnings.catch_warnings(action="error"):
        run_block()
    assert chosen() == {"matvec"}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("types", "dtype", "tokens", "gated", "down"),
    [
        ("Q8_0", mx.bfloat16, 1, "stock16", "stock16"),
        ("Q4_1", mx.float16, 1, "stock16", "matvec"),  # The guard would cost down four more dispatches.
        ("Q4_1", mx.float16, 40, "stock16", "stock16"),
        ("F16", mx.float16, 1, "stock16", "matvec"),
        ("BF16", mx.float16, 1, "matvec", "matvec"),
        ("Q8_0", mx.float32, 1, "matvec", "matvec"),
        ("IQ4_NL", mx.float16, 8, "tile", "tile"),
        ("IQ4_NL", mx.float16, 40, "gemm", "gemm"),
    ],
    ids=str,
)
def test_until_it_is_ranked_a_stage_takes_the_best_default(gpu, monkeypatch, types, dtype, tokens, gated, down):
    monkeypatch.setattr(MetalBackend, "waits_for_timing", False)
    time_as(monkeypatch)
    block = run_block(types, tokens, dtype)
    assert list(choice.chooser.choices.values()) == [gated, down]
    assert not any(mx.float32 in linear.packed.kept_affine for linear in (block.gate_proj, block.down_proj))
    assert not choice.chooser.remembered.path.exists()


def test_an_engine_chooses_its_one_token_stages_before_any_prompt(kernels_win, tmp_path):
    with km.Engine(write_tiny(tmp_path, "qwen3moe", "Q8_0")):
        first = list(choice.chooser.choices)
    assert first
    assert all(key.startswith("fused x1 ") or key.endswith(("band 1", "band 7")) for key in first)  # 7 is for experts.


def test_scales_are_kept_only_while_there_is_memory_for_them(gpu, monkeypatch):
    time_as(monkeypatch, matvec=2, stock=1)
    blocks = [km.GatedMLP(random_block(), "metal") for _ in range(2)]
    x = normal(1, 64)
    assert_right(blocks[0], x)
    monkeypatch.setattr(capacity, "usable_memory", lambda: mx.get_active_memory() / capacity.OPTIONAL_SHARE)
    assert_right(blocks[1], x)
    assert [bool(block.gate_proj.packed.kept_affine) for block in blocks] == [True, False]
    assert chosen() == {"matvec"}


def test_with_no_spare_memory_and_no_kernel_nothing_is_kept(gpu, monkeypatch):
    block = km.GatedMLP(random_block("Q4_1", 1024, 1024), "metal")
    x = normal(1, 1024)
    monkeypatch.setattr(checks, "checked", lambda *_: False)
    monkeypatch.setattr(capacity, "usable_memory", lambda: 0)
    before = mx.get_active_memory()
    assert_right(block, x)
    mx.synchronize()
    assert mx.get_active_memory() - before < block.gate_proj.packed.unkept_bytes(mx.float32) / 4


def test_the_mlx_backend_counts_its_scales_before_it_loads(monkeypatch):
    weights = random_block("Q4_K", 256, 256)
    block = km.GatedMLP(weights, "mlx")
    block(normal(1, 256))
    packed = [linear.packed for linear in (block.gate_proj, block.up_proj, block.down_proj)]
    held = sum(m.nbytes + sum(array.nbytes for array in m.kept_affine[mx.float32]) for m in packed)
    monkeypatch.setattr(capacity, "usable_memory", lambda: held)
    km.GatedMLP(weights, "mlx")
    monkeypatch.setattr(capacity, "usable_memory", lambda: held - 1)
    with pytest.raises(km.UnsupportedError, match="of memory"):
        km.GatedMLP(weights, "mlx")


@pytest.mark.parametrize("experts", [None, 64])
def test_timed_calls_wait_for_each_other_and_read_no_weight_twice(gpu, monkeypatch, experts):
    matrix = PackedMatrix(random_matrix("Q4_0", (128, 64)))
    trial = stage_contest.StageTrial(Stage((matrix,), None, mx.float32, mx.float32, expert_count=experts), tokens=8)
    calls = []

    def plan(stage, call):
        def run(x, *routing):
            address = np.asarray(stage.matrices[0].codes).ctypes.data
            experts_read = routing[0].tolist() if routing else [0]
            calls.append((len(graphs.dispatches(x)), {(address, expert) for expert in experts_read}))
            return -x

        return run

    trial.run_of(candidates.Candidate("spy", None, plan))()
    waiting_for, read = zip(*calls, strict=True)
    assert list(waiting_for) == [2 * index for index in range(stage_contest.MOST_CALLS)]
    assert len(set().union(*read)) == sum(map(len, read))


def test_a_check_leaves_other_threads_on_their_device(kernels_win, monkeypatch):
    for switch in ("stream", "set_default_device", "set_default_stream"):
        monkeypatch.setattr(mx, switch, None)  # Each changes the device of the whole process.
    block = run_block(tokens=3)
    block.gate_proj.lookup(mx.array([5]), mx.float32)
    assert len(checks.results) == 3


def test_a_plan_made_in_one_thread_serves_another(gpu):
    blocks = [km.GatedMLP(random_block(types), MetalBackend("stock16")) for types in ("Q4_0", "F16")]
    x = normal(2, 64, dtype=mx.float16)
    results = []
    for block in blocks:
        block(x)  # Planned here, and never evaluated.
    thread = threading.Thread(target=lambda: results.extend(block(x).tolist() for block in blocks))
    thread.start()
    thread.join()
    assert results == [block(x).tolist() for block in blocks]


def test_one_token_is_handed_each_weight_byte_once(simulator, kernels_win):
    block = km.GatedMLP(random_block(("Q4_K", "Q4_K", "Q6_K"), 256, 512), "metal")
    block(normal(1, 256))
    simulator.launches.clear()
    block(normal(1, 256))
    arrays = (array for launch in simulator.launches for array in launch.inputs if array.ndim == 2)
    assert sum(array.nbytes for array in arrays if array.dtype != mx.float32) == block.weights.loaded_bytes


def test_the_first_use_may_be_inside_compile(gpu, monkeypatch):
    # The simulator can't run on a compiled graph's placeholders, so there stock has to win.
    time_as(monkeypatch, matvec=2 if gpu else 0.5, stock=1)
    block = km.GatedMLP(random_block(), "metal")
    x = normal(1, 64)
    assert worst_error(mx.compile(block)(x), expected(x, block.weights)) < 1e-5
    assert list(checks.results.values()) == [None, None]


def test_checks_leave_the_users_random_state_alone(kernels_win):
    mx.random.seed(1)
    wanted = mx.random.normal((3,))
    mx.random.seed(1)
    run_block()
    assert mx.array_equal(mx.random.normal((3,)), wanted)
