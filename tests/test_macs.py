"""Each command from end to end, as a Mac with the simulator for its GPU."""

import json
import re
import sys

import mlx.core as mx
import pytest

from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.backends.metal import candidates, checks, choice, stage_contest, timing
from kopitiam_mlx.backends.metal.contest import PLAIN
from kopitiam_mlx.bench import contenders
from kopitiam_mlx.bench.contenders import ggml
from kopitiam_mlx.bench.hardware import machine
from kopitiam_mlx.bench.measure import fitting
from kopitiam_mlx.bench.report.records import read_report
from kopitiam_mlx.bench.workloads.presets import DEFAULT_PRESET, PRESETS
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.running.footprint import Footprint
from kopitiam_mlx.reference import accuracy
from kopitiam_mlx.support import capacity, host, threads

from .helpers import macs
from .helpers.builders import random_block, write_block
from .helpers.tiny_models import write_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator runs on Linux")
SMALL = ("--shape=64x96", "--budget=0.01", "--no-rotate")


def is_kernel(name):
    return candidates.CANDIDATES[name].is_kernel if name in candidates.CANDIDATES else name != PLAIN


@pytest.fixture(params=[macs.M1, macs.M5], ids=["M1", "M5"])
def mac(request, monkeypatch):
    """Timing is real, but the M1 finds our kernels fastest, and the M5 MLX's."""
    mac = request.param()
    macs.become(monkeypatch, mac)
    real_seconds = timing.Trial.seconds

    def handicapped_seconds(trial, name):
        should_lose = is_kernel(name) == mac.tf32
        return real_seconds(trial, name) + (1e3 if should_lose else 0)

    monkeypatch.setattr(stage_contest, "MOST_CALLS", 1)
    monkeypatch.setattr("kopitiam_mlx.backends.metal.fusing.contest.MOST_CALLS", 1)
    monkeypatch.setattr(timing, "MOST_ROUNDS", 1)
    monkeypatch.setattr(choice.chooser, "always_waits", True)
    monkeypatch.setattr(timing.Trial, "seconds", handicapped_seconds)
    yield mac
    assert not any(checks.results.values())
    assert any(is_kernel(name) != mac.tf32 for name in choice.chooser.choices.values())


def expected_notes(mac):
    return [accuracy.TF32_NOTE] if mac.tf32 else []


def test_the_harness(mac, no_waiting, cli, tmp_path):
    status, out, _ = cli("bench", *SMALL, "--report", tmp_path / "out")
    report = read_report(str(tmp_path / "out"))
    (workload,) = report.workloads
    timed = [{result.contender for result in row.results if result.samples} for row in workload.rows]
    assert status == 0
    assert workload.dtype == "float16"
    assert "Our metal backend, against" in out
    assert report.machine | {"instructions": ""} == {
        "cpu": mac.chip,
        "gpu": mac.chip,
        "cores": "10" if mac.tf32 else "8",
        "memory": "17.2 GB" if mac.tf32 else "8.6 GB",
        "system": "macOS 26.1 arm64",
        "instructions": "",
    }
    assert report.settings["threads"] == "4"
    assert report.notes == expected_notes(mac)
    always = {"metal", "metal:stock", "metal:stock16", "cpu", "mlx", "stock", "dense", "numpy"}
    own = [{"metal:matvec"}, {"metal:tile"}, {"metal:gemm", "metal:dequant", "metal:dequant16"}]
    assert [{name for name in names if "llama" not in name} - always for names in timed] == own
    for names in timed:
        assert always <= names
    assert {"gpu_bandwidth", "gpu_float16", "cpu_float32"} <= workload.rows[0].limits.keys()


def test_the_harness_on_a_whole_model(mac, no_waiting, cli, tmp_path):
    words = ("--whole-model", "--seq=5", "--gen=2", "--budget=0.01", "--contenders=auto,mlx-lm", "--no-quality")
    status, out, _ = cli("bench", write_tiny(tmp_path, "qwen2", "Q8_0"), *words)
    assert status == 0
    assert "our metal backend" in out
    assert "generation after 5" in out
    assert len(re.findall(r"\nmlx-lm .* best peer", out)) == 2


def test_doctor(mac, cli, tmp_path):
    status, out, _ = cli("doctor", write_block(tmp_path / "m.gguf"))
    assert status == 0
    assert (accuracy.TF32_NOTE in out) == mac.tf32
    assert f"gpu: {mac.chip}" in out
    assert "matvec x1 Q8_0+Q8_0 silu float16>float32: ok" in out
    assert f"band 8: {'stock' if mac.tf32 else 'tile'}" in out
    assert str(tmp_path) not in out


def test_verify(mac, cli, tmp_path):
    status, out, _ = cli("verify", write_block(tmp_path / "m.gguf", random_block("F32")), "--json")
    found = json.loads(out)
    assert status == 0
    assert found["backend"] == "metal"
    assert found["notes"] == expected_notes(mac)
    assert (found["blocks"][0]["error"] > accuracy.FLOAT32_LIMIT) == mac.tf32


@pytest.mark.parametrize("variant", ["llama", "qwen3moe"])
def test_generate(mac, cli, tmp_path, variant):
    words = ("generate", write_tiny(tmp_path, variant), "-p", "x" * 40, "--raw", "-n", "4", "--dtype=float32")
    status, out, _ = cli(*words)
    cpu_status, cpu_out, _ = cli(*words, "--backend=cpu")
    assert status == 0
    assert cpu_status == 0
    assert out == cpu_out
    assert len(out) > 4


class Linux(host.Host):
    """Two fast cores with two threads each, and two efficiency cores."""

    def __init__(self, allowed):
        self.allowed = allowed

    def allowed_cpus(self):
        return self.allowed

    def sysfs(self, pattern):
        files = {"cpu_atom/cpus": "4-5"}
        for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5"]):
            files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        return [files[pattern]]


@pytest.mark.parametrize(
    ("machine_", "ours", "llama_cpps"),
    [
        (macs.M1(), 4, 4),
        (macs.RUNNER(), 3, 3),
        (macs.Mac("Apple M5 Max", 64, {"Super": 6, "Performance": 12}), 18, 6),
        (Linux(set(range(6))), 6, 2),
        (Linux({0, 1, 4}), 3, 1),
        (Linux({4, 5}), 2, 2),
    ],
)
def test_threads_leave_out_efficiency_cores_and_llama_cpp_gets_its_own_number(monkeypatch, machine_, ours, llama_cpps):
    monkeypatch.setattr(host, "current", machine_)
    assert threads.thread_count() == ours
    assert ggml.threads() == llama_cpps
    threads.set_threads(7)
    assert threads.thread_count() == 7
    assert ggml.threads() == 7


def test_a_virtual_gpu_is_declared(monkeypatch):
    macs.become(monkeypatch, macs.RUNNER())
    assert machine.notes() == [machine.VIRTUAL_GPU_NOTE]


class AnyGgmlDevice:
    """A device of llama.cpp's that can repack every type."""

    plain = 0

    def buffer_type(self, matrix):
        return 1


def every_contender(monkeypatch, mac, preset):
    macs.become(monkeypatch, mac)
    monkeypatch.setattr(ggml, "device", lambda *_: AnyGgmlDevice())
    hidden = PRESETS[preset].hidden
    ffn = PRESETS[preset].ffn
    weights = random_block(("Q4_K", "Q4_K", "Q6_K") if hidden % 256 == 0 else "Q8_0", hidden, ffn)
    names = contenders.select(None, list(contenders.CONTENDERS))
    assert names == list(contenders.CONTENDERS)
    return weights, {name: contenders.CONTENDERS[name](weights, mx.float16) for name in names}


@pytest.mark.parametrize(
    ("machine_", "preset", "longest"),
    [(macs.M1, DEFAULT_PRESET, 64), (macs.M5, DEFAULT_PRESET, 64), (macs.RUNNER, "qwen2.5-0.5b", 256)],
)
def test_the_default_run_and_the_workflows_fit_in_3_gb_with_every_contender(monkeypatch, machine_, preset, longest):
    weights, found = every_contender(monkeypatch, machine_(), preset)
    monkeypatch.setattr(capacity, "usable_memory", lambda: 3e9)
    assert fitting.fit_block(weights, found, rotate=True, longest=longest).notes("it") == []


def test_a_run_shrinks_its_rotation_then_drops_contenders_and_only_then_is_refused(monkeypatch):
    weights, found = every_contender(monkeypatch, macs.M1(), DEFAULT_PRESET)
    whole = fitting.memory_needed(weights, list(found.values()), machine.rotation_bytes(), 64)

    def fit(usable):
        monkeypatch.setattr(capacity, "usable_memory", lambda: usable)
        result = fitting.fit_block(weights, found, rotate=True, longest=64)
        kept = [contender for name, contender in found.items() if name not in result.dropped]
        assert fitting.memory_needed(weights, kept, result.rotation, 64) <= usable
        return result

    assert fit(whole - 1) == fitting.Fit(rotation=64 << 20, wanted_rotation=128 << 20, dropped=[])
    assert "numpy" in fit(1.8e9).dropped
    assert {"metal", "llama.cpp"}.isdisjoint(fit(1.8e9).dropped)
    assert fit(1.06e9).rotation == 0
    with pytest.raises(capacity.UnsupportedError, match="of memory"):
        fit(0.5e9)


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_report_says_what_was_left_out(no_waiting, cli, tmp_path, monkeypatch, whole_model):
    path = write_tiny(tmp_path, "llama", "Q8_0")
    monkeypatch.setattr(fitting, "PROGRAM_BYTES", 0)
    enough_for_one = Footprint(describe(open_model(path)), get_backend("cpu")).least_bytes(0) + 50_000
    monkeypatch.setattr(capacity, "usable_memory", lambda: enough_for_one if whole_model else 1 << 20)
    words = ["--seq=2", "--budget=0.01", "--contenders=cpu,mlx"]
    if whole_model:
        words += ["--whole-model", "--no-quality"]
    status, out, _ = cli("bench", path, *words)
    assert status == 0
    assert "leaves out mlx" in " ".join(out.split())
    assert "left out" in out
    assert re.search(r"\nmlx \(ours\) +unavailable", out)
