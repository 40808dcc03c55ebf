import argparse
import functools
import getpass
import json
import re
import socket
import sys
import time

import pytest

from kopitiam_mlx.bench import contenders
from kopitiam_mlx.bench.contenders import ggml, ggml_library
from kopitiam_mlx.bench.hardware import load
from kopitiam_mlx.bench.measure import block_run
from kopitiam_mlx.bench.render.saving import REPORT_FILES
from kopitiam_mlx.bench.report.records import read_report
from kopitiam_mlx.bench.workloads.synthetic import block_tensors
from kopitiam_mlx.cli.bench import lengths
from kopitiam_mlx.support import capacity, host

from ..helpers.builders import REAL_LAYER
from ..helpers.tiny_models import write_tiny

SMALL = ("bench", "--shape=64x128", "--quant=Q4_0", "--seq=1,3", "--budget=0.01")
TWO = "--contenders=cpu,numpy"


pytestmark = pytest.mark.usefixtures("no_waiting")


def results(out):
    rows = json.loads(out)["workloads"][0]["rows"]
    return {(row["length"], result["contender"]): result for row in rows for result in row["results"]}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_contender_is_checked_and_timed_or_says_why_not(cli, dtype):
    status, out, _ = cli(*SMALL, "--json", "-", "--dtype", dtype)
    workload = json.loads(out)["workloads"][0]
    ran = {entrant["name"] for entrant in workload["entrants"] if not entrant["unavailable"]}
    assert status == 0
    assert {"cpu", "mlx", "stock", "dense", "numpy"} <= ran
    listed = {entrant["name"] for entrant in workload["entrants"]}
    assert "llama.cpp" in listed
    assert ("metal" in listed) == bool(host.current.metal)
    for entrant in workload["entrants"]:
        if entrant["name"] in ran:
            assert entrant["copies"] > 1
            assert entrant["peak_load_bytes"]
    for name in ran:
        if name.startswith("metal:"):  # A candidate may not apply at this length.
            continue
        result = results(out)[3, name]
        assert result["error"] <= result["error_limit"]
        assert len(result["samples"]) >= 6


def test_a_report_is_complete_private_and_shown_again_as_it_was(cli, tmp_path):
    folder = tmp_path / "new" / "folder"
    status, out, _ = cli("bench", REAL_LAYER, "--seq=1", "--budget=0.01", TWO, "--threads=1", "--report", folder)
    assert status == 0
    assert sorted(path.name for path in folder.iterdir()) == sorted({*REPORT_FILES} - {"files.svg"})
    assert cli("show", folder)[1].endswith(out.partition("\n")[2])
    assert read_report(str(folder)).settings["threads"] == "1"
    for path in folder.iterdir():
        words = set(path.read_text().replace('"', " ").replace("/", " ").split())
        assert not words & {getpass.getuser(), socket.gethostname(), tmp_path.name, "tests"}


def test_a_synthetic_file_says_so_and_several_workloads_run(cli):
    status, out, _ = cli(*SMALL, TWO, "--quant=q8_0,F16")
    assert status == 0
    assert out.count("synthetic file") == 2


def test_the_mixes_follow_llama_cpps_fallbacks():
    for shape, types in (((2048, 8192), ["Q4_K", "Q4_K", "Q6_K"]), ((576, 1536), ["Q5_0", "Q5_0", "Q6_K"])):
        assert [tensor.type_name for tensor in block_tensors(*shape, "Q4_K_M").values()] == types


def test_a_wrong_contender_gets_no_time_and_fails_the_run(cli, monkeypatch):
    loaded = contenders.Numpy.load
    monkeypatch.setattr(contenders.Numpy, "load", lambda self: [matrix * 1.01 for matrix in loaded(self)])
    status, out, _ = cli(*SMALL, TWO)
    assert status == 1
    assert out.count("WRONG") == 2
    assert "best peer" not in out


def test_a_failure_is_reported_without_its_paths(cli, monkeypatch):
    def fail(*_):
        raise RuntimeError("can't open /home/someone/kernel")

    monkeypatch.setattr(contenders.Numpy, "calls", fail)
    status, out, _ = cli(*SMALL, TWO, "--json=-")
    assert status == 1
    assert results(out)[1, "numpy"]["note"] == "can't open <path>"


def test_lazy_contenders_are_also_timed_queued(cli, monkeypatch):
    monkeypatch.setattr(block_run, "SHORT_SECONDS", 1e9)
    found = results(cli(*SMALL, "--contenders=cpu,dense", "--json=-")[1])
    assert found[1, "dense"]["queued_samples"]
    assert found[1, "cpu"]["queued_samples"] == []


def test_a_far_slower_contender_is_skipped_visibly(cli, monkeypatch):
    numpy_calls = contenders.Numpy.calls

    def slowly(call):
        time.sleep(0.2)
        return call()

    def slow_calls(self, copies, x):
        return [functools.partial(slowly, call) for call in numpy_calls(self, copies, x)]

    monkeypatch.setattr(contenders.Numpy, "calls", slow_calls)
    monkeypatch.setattr(block_run, "SKIP_ABOVE_SECONDS", 0.5)
    found = results(cli(*SMALL, TWO, "--json=-")[1])
    assert found[1, "numpy"]["status"] == "ok"
    assert found[3, "numpy"]["status"] == "skipped"
    assert "too slow" in found[3, "numpy"]["note"]


def test_ctrl_c_keeps_the_finished_rows(cli, tmp_path, monkeypatch):
    numpy_calls = contenders.Numpy.calls

    def interrupted_at_three_tokens(self, copies, x):
        if len(x) == 3:
            raise KeyboardInterrupt
        return numpy_calls(self, copies, x)

    monkeypatch.setattr(contenders.Numpy, "calls", interrupted_at_three_tokens)
    status, out, _ = cli(*SMALL, TWO, "--json", tmp_path / "r.json")
    report = read_report(str(tmp_path / "r.json"))
    assert status == 130
    assert "PARTIAL" in out
    assert report.partial
    assert len(report.workloads[0].rows) == 1
    before = (tmp_path / "r.json").read_bytes()
    assert cli(*SMALL, TWO, "--seq=3", "--json", tmp_path / "r.json", "--force")[0] == 130
    assert (tmp_path / "r.json").read_bytes() == before


def test_bad_destinations_and_sizes_are_refused_before_measuring(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(block_run, "BlockRun", None)
    (tmp_path / "report.md").write_text("mine")
    for words, cause in (
        (["--report", tmp_path], "--force"),
        (["--json", tmp_path / "report.md"], "--force"),
        (["--report", tmp_path / "report.md" / "below"], "can't be written"),
        (["--json", tmp_path, "--force"], "isn't a file"),
        (["--shape=1048576x1048576"], "of memory"),
    ):
        status, _, err = cli(*SMALL, *words)
        assert status == 2
        assert cause in err
    assert (tmp_path / "report.md").read_text() == "mine"
    monkeypatch.setattr(capacity, "usable_memory", lambda: 1000)
    assert "of memory" in cli("bench", "--whole-model", "--preset=smollm2-135m")[2]


@pytest.mark.parametrize("variant", ["qwen3moe", "gemma3"])
def test_a_whole_model_is_timed_in_the_same_format(cli, tmp_path, variant):
    words = ("--whole-model", "--seq=20", "--budget=0.01", "--no-quality", "--json", tmp_path / "report.json")
    status, out, _ = cli("bench", write_tiny(tmp_path, variant, "Q8_0"), *words)
    rows = read_report(str(tmp_path)).workloads[0].rows
    assert status == 0
    assert "prompt of 20" in out
    assert "generation after 20" in out
    assert [(row.phase, row.tokens, row.results[0].status) for row in rows] == [
        ("prompt", 20, "ok"),
        ("generation", 32, "ok"),
    ]


@pytest.mark.parametrize(
    ("text", "wanted"), [("8, 1,8", [1, 8]), ("1-3,33", [1, 2, 3, 33]), ("8-30:8", [8, 16, 24]), ("1-9:x3", [1, 3, 9])]
)
def test_lengths_are_lists_and_ranges(text, wanted):
    assert lengths(text) == wanted


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "9-1", "1-9:0", "1-9:x1", "1-1000", "99999999", "9" * 5000])
def test_bad_lengths_are_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        lengths(text)


@pytest.fixture
def without_plots(monkeypatch):
    """Drawing them takes most of the time of a small run."""
    monkeypatch.setattr("kopitiam_mlx.bench.render.plots.plots", lambda report: {})


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.setattr(ggml, "device", lambda *_: ggml_library.library.__wrapped__())


@pytest.mark.usefixtures("without_plots")
def test_a_saved_report_says_once_how_to_get_llama_cpp(cli, without_llama_cpp, tmp_path):
    cli(*SMALL, "--quant=Q8_0,F16", "--seq=1", "--contenders=cpu,llama.cpp", "--report", tmp_path)
    assert "".join(path.read_text() for path in tmp_path.glob("report.*")).count("pip install") == 1


def test_the_last_lines_say_what_ran_and_how_to_get_llama_cpp(cli, without_llama_cpp):
    last = " ".join(cli(*SMALL, "--contenders=cpu,numpy,llama.cpp")[1].rpartition("\n\n")[2].split())
    assert re.fullmatch(
        r"Timed one feed-forward block of 64x128 Q4_0 .* Our cpu backend, against .* 1 token: \S+ tokens/s, .*numpy.* "
        r"3 tokens: .* Every check .* passed. To compare with llama.cpp, run pip install .*",
        last,
    )


@pytest.mark.usefixtures("without_plots")
def test_on_a_busy_machine_no_speed_up_is_given(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(load, "watch", lambda helpers: lambda: True)
    status, out, _ = cli(*SMALL, TWO, "--report", tmp_path)
    for text in (out, (tmp_path / "report.md").read_text()):
        assert status == 0
        assert "machine was busy" in text
        assert re.search(r"\d\.\d+x", text) is None
