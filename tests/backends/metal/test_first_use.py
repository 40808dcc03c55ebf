import json
import warnings

import mlx.core as mx
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.backends.metal import checks, choice, kernels
from kopitiam_mlx.bench.sampling import Sampler
from kopitiam_mlx.formats.synthetic import random_matrix

from ... import metal_simulator
from ...builders import assert_right, expected, normal, random_block, worst_error, write_block

NO_WORK = {"Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze"}


def run_block(types="Q8_0", tokens=1):
    block = km.GatedMLP(random_block(types), "metal")
    assert_right(block, normal(tokens, 64))
    return block


def new_process(monkeypatch, budget=600):
    monkeypatch.setattr(checks, "results", {})
    monkeypatch.setattr(choice, "chooser", choice.Chooser(budget))


def chosen():
    return set(choice.chooser.choices.values())


def time_as(monkeypatch, **seconds):
    monkeypatch.setattr(choice, "seconds_per_call", lambda candidate, *_: seconds[candidate.name])


@pytest.mark.parametrize("types", ["Q8_0", "IQ4_NL"])
@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("const uint columns", "const nonsense columns", "unknown type name"),
        ("+ i]);", "+ i + 100000]);", "out of bounds"),
        ("simd_sum(first_sums[r])", "2 * simd_sum(first_sums[r])", "relative error"),
    ],
    ids=["compile error", "launch error", "wrong value"],
)
def test_a_faulty_kernel_falls_back_to_stock_with_one_warning(simulator, monkeypatch, types, right, wrong, reason):
    source = kernels.source
    monkeypatch.setattr(kernels, "source", lambda name: source(name).replace(right, wrong))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        for _ in range(2):
            run_block(types)
    assert chosen() == {"stock"}
    assert len(caught) == len(checks.results) == 2  # the gated variant and the plain one


def test_a_failed_lookup_falls_back(simulator, monkeypatch):
    source = kernels.source
    monkeypatch.setattr(kernels, "source", lambda name: source(name).replace("ids[output]", "output"))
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
    assert (chosen(), len(checks.results)) == ({"matvec"}, 2)


@pytest.mark.parametrize("change", ["chip", "mlx", "source"])
def test_another_chip_version_or_source_has_its_own_choices(gpu, monkeypatch, change):
    before = choice.Chooser().path
    target = {
        "chip": (mx, "device_info", lambda: {"device_name": "M9"}),
        "mlx": (mx, "__version__", "9"),
        "source": (kernels, "source_digest", str),
    }
    monkeypatch.setattr(*target[change])
    assert choice.Chooser().path != before


@pytest.mark.parametrize("damage", [b"\xff{", b"[1]", b"null", "wrong names", "unwritable"])
def test_a_bad_cache_does_no_harm(gpu, monkeypatch, damage):
    time_as(monkeypatch, matvec=1, stock=2)
    run_block()
    path = choice.chooser.path
    if damage == "unwritable":
        path.unlink()
        path.mkdir()
    else:
        path.write_bytes(
            damage if isinstance(damage, bytes) else json.dumps(dict.fromkeys(choice.chooser.choices, "tile")).encode()
        )
    new_process(monkeypatch)
    with warnings.catch_warnings(action="error"):
        run_block()
    assert chosen() == {"matvec"}
    assert list(path.parent.iterdir()) == [path]


def test_past_the_budget_nothing_is_timed_or_remembered(gpu, monkeypatch):
    new_process(monkeypatch, budget=-1)
    time_as(monkeypatch)
    run_block("Q8_0")
    assert chosen() == {"stock"}
    run_block("IQ4_NL")
    assert chosen() == {"stock", "matvec"}
    assert not choice.chooser.path.exists()


def graph(function, *arguments):
    """The primitives of a warm call, with MLX's real launch. Any eval or host copy would raise."""
    mx.eval(function(*arguments))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.fast, "metal_kernel", metal_simulator._metal_kernel)
        kernels._kernel.cache_clear()
        records = metal_simulator.exported(function, *arguments)
    kernels._kernel.cache_clear()
    return [record["name"] for record in records if record["name"] not in NO_WORK]


@pytest.mark.parametrize("tokens", [1, 8, 32])
def test_a_short_call_is_lazy_and_two_dispatches(kernels_win, tokens):
    block = km.GatedMLP(random_block(), "metal")
    assert graph(block, normal(1, tokens, 64, dtype=mx.float16)) == ["CustomKernel"] * 2


def test_a_long_call_is_lazy_and_takes_one_matrix_at_a_time(kernels_win):
    names = graph(km.GatedMLP(random_block(), "metal"), normal(33, 64))
    assert [name for name in names if name in ("CustomKernel", "Matmul")] == ["CustomKernel", "Matmul"] * 3


def test_routed_experts_are_lazy(kernels_win):
    stacks = [random_matrix("Q4_0", (128, 64), seed) for seed in range(3)]
    experts = get_backend("metal").experts(stacks, 2, "silu")
    assert graph(experts, normal(3, 64), mx.array([[0], [1], [0]])).count("CustomKernel") == 2


def test_one_token_is_handed_each_weight_byte_once(simulator, kernels_win):
    block = km.GatedMLP(random_block(("Q4_K", "Q4_K", "Q6_K"), 256, 512), "metal")
    block(normal(1, 256))
    simulator.launches.clear()
    block(normal(1, 256))
    weights = [
        {id(a): a.nbytes for a in launch.inputs if a.dtype in (mx.uint32, mx.uint8)} for launch in simulator.launches
    ]
    assert sum(size for launch in weights for size in launch.values()) == block.weights.loaded_bytes


def test_the_first_use_may_be_inside_compile(gpu, monkeypatch):
    # The simulator can't run on a compiled graph's placeholders, so there stock has to win.
    time_as(monkeypatch, matvec=2 if gpu else 0.5, stock=1)
    block, x = km.GatedMLP(random_block(), "metal"), normal(1, 64)
    assert worst_error(mx.compile(block)(x), expected(x, block.weights)) < 1e-5
    assert list(checks.results.values()) == [None, None]


@pytest.mark.parametrize(
    "transform", [mx.compile, lambda block: mx.grad(lambda x: block(x).sum())], ids=["compile", "grad"]
)
def test_compile_keeps_the_kernels_and_a_gradient_through_them_raises(kernels_win, transform):
    block, x = km.GatedMLP(random_block(), "metal"), normal(1, 64)
    mx.eval(block(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.fast, "metal_kernel", metal_simulator._metal_kernel)
        kernels._kernel.cache_clear()
        if transform is mx.compile:
            assert [record["name"] for record in metal_simulator.exported(transform(block), x)].count(
                "CustomKernel"
            ) == 2
        else:
            with pytest.raises(ValueError, match="Not implemented for CustomKernel"):
                metal_simulator.exported(transform(block), x)


def test_a_long_call_has_the_right_gradient(kernels_win):
    weights, x = random_block(), normal(33, 64)
    blocks = [km.GatedMLP(weights, name) for name in ("metal", "mlx")]
    found, wanted = (mx.grad(lambda x, block=block: block(x).sum()) for block in blocks)
    assert worst_error(found(x), wanted(x)) < 1e-4
    assert graph(found, x).count("CustomKernel") == 3


def test_checks_leave_the_users_random_state_alone(kernels_win):
    mx.random.seed(1)
    wanted = mx.random.normal((3,))
    mx.random.seed(1)
    run_block()
    assert mx.array_equal(mx.random.normal((3,)), wanted)


def test_doctor_lists_each_check_and_choice(kernels_win, cli, tmp_path):
    status, out, _ = cli("doctor", write_block(tmp_path / "m.gguf"))
    assert status == 0
    assert "matvec Q8_0+Q8_0 silu float16>float32: ok" in out
    assert "band 8: tile" in out
    assert str(tmp_path) not in out


def test_the_harness_shows_each_candidate(kernels_win, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Sampler, "sample", lambda self, subjects, _: [subject.samples.extend([1.0] * 6) for subject in subjects]
    )
    status, out, _ = cli(
        "bench", write_block(tmp_path / "m.gguf"), "--seq=1,8", "--contenders=metal", "--no-rotate", "--json=-"
    )
    rows = json.loads(out)["workloads"][0]["rows"]
    timed = [{result["contender"] for result in row["results"] if result["status"] == "ok"} for row in rows]
    assert status == 0
    assert {"metal", "metal:matvec", "metal:stock"} <= timed[0] - {"metal:tile"} == timed[0]
    assert {"metal", "metal:tile", "metal:stock"} <= timed[1]
