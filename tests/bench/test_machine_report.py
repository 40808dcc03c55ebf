"""`report`: every part in a process of its own, and one page at the end."""

import os
import re
import sys

import psutil
import pytest

from kopitiam_mlx.bench.measure import parts_run
from kopitiam_mlx.bench.report.privacy import without_paths
from kopitiam_mlx.bench.report.records import Entrant, Result, to_json
from kopitiam_mlx.bench.workloads.parts import PART_NAMES, report_parts
from kopitiam_mlx.bench.workloads.presets import PRESETS
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from kopitiam_mlx.support import host

from ..helpers import macs
from ..helpers.reports import make_report

# It stands in for the program. As doctor or the block it does what the file `behaviour` says, and otherwise it passes.
PROGRAM = """
import os, pathlib, shutil, signal, subprocess, sys, time
here = pathlib.Path(__file__).parent
options = dict(word[2:].split("=", 1) for word in sys.argv[2:] if "=" in word)
def save():
    os.makedirs(options["report"], exist_ok=True)
    shutil.copy(here / "report.json", options["report"])
exec((here / "behaviour").read_text() if "doctor" in sys.argv or "--seq=1,8,33" in sys.argv else "save()")
"""


@pytest.fixture
def report_with(cli, tmp_path, monkeypatch):
    """Runs `report` with one part, by default the block, doing what some Python says. The dense part follows it."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "report.json").write_text(to_json(make_report(noise=0)))
    monkeypatch.setattr(parts_run, "PROGRAM", (sys.executable, "-S", str(tmp_path / "program.py")))

    def run(behaviour, *words, part="block"):
        (tmp_path / "behaviour").write_text(behaviour)
        return cli("report", tmp_path / "out", "--tiny", "--only", part, "--only=dense", *words)

    return run


def test_the_page_is_printed_and_saved(report_with, tmp_path):
    status, out, _ = report_with("save()")
    assert status == 0
    assert out == (tmp_path / "out/page.md").read_text()
    assert "| 8 tokens | 4000 | 1333 | 3.00x±0% |" in out
    assert "2 of 2 parts passed" in out
    assert "these times mean nothing" in out


@pytest.mark.parametrize(
    ("behaviour", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "block crashed (Killed"),
        ("raise OSError('/Users/someone/x is bad')", "block failed: OSError: \\<path> is bad"),
        ("print('kopitiam-mlx: no room', file=sys.stderr); sys.exit(2)", "block failed: no room"),
    ],
)
def test_a_failure_is_recorded_and_the_next_part_runs(report_with, tmp_path, behaviour, words):
    status, out, _ = report_with(behaviour)
    assert status == 1
    assert words in out
    assert "dense passed" in out
    assert "someone" not in (tmp_path / "out/block.txt").read_text()


def test_a_part_that_hangs_is_killed_with_its_children(report_with, tmp_path, monkeypatch):
    monkeypatch.setattr(parts_run, "GRACE_SECONDS", 0.1)
    hanging = (
        "signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "(here / 'child').write_text(str(subprocess.Popen(['sleep', '600']).pid))\n"
        "time.sleep(600)"
    )
    _, out, _ = report_with(hanging, "--timeout=2")
    assert "block was stopped after 2 s" in out
    assert "dense passed" in out
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_being_told_to_stop_keeps_the_finished_rows_and_runs_no_more(report_with):
    stopping = (
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: time.sleep(0.2); os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)\n"
        "finally: save()"
    )
    status, out, _ = report_with(stopping)
    assert status == 130
    assert "| 8 tokens |" in out
    assert "NOT FINISHED: dense." in out


def test_a_wrong_result_is_named(report_with, tmp_path):
    report = make_report()
    report.workloads[0].rows[1].results[0] = Result("cpu", "wrong", error=1.0, error_limit=0.06)
    (tmp_path / "report.json").write_text(to_json(report))
    _, out, _ = report_with("save(); sys.exit(1)")
    assert "block failed a check" in out
    assert "block: cpu at 8 tokens, WRONG" in out


def test_doctors_failed_checks_are_quoted(report_with):
    _, out, _ = report_with("print('  gemm: ok\\n  tile: FAILED: error 1'); sys.exit(1)", part="doctor")
    assert "doctor: tile: FAILED: error 1" in out
    assert "gemm" not in out


def test_a_kernel_that_was_replaced_in_a_part_that_passed_is_named(report_with):
    _, out, _ = report_with("import warnings; warnings.warn('gemm failed its check', RuntimeWarning); save()")
    assert "block: gemm failed its check" in out


def test_the_fastest_metal_candidate_is_named_beside_the_default(report_with, tmp_path):
    report = make_report(noise=0)
    (workload,) = report.workloads
    for name, seconds in (("metal:tile", 4e-3), ("metal:gemm", 1e-3)):
        workload.entrants.append(Entrant(name, ours=True, description=""))
        workload.rows[1].results.append(Result(name, "ok", samples=[seconds] * 6))
    (tmp_path / "report.json").write_text(to_json(report))
    assert "| 8 tokens | 4000 | 1333 | 3.00x±0% | gemm 8000 |" in report_with("save()")[1]


def test_an_earlier_report_is_replaced_only_by_force_and_never_shown_as_new(report_with):
    report_with("save()")
    assert report_with("save()")[0] == 2
    assert "One block" not in report_with("sys.exit(2)", "--force")[1]


def test_a_users_tuning_does_not_reach_the_parts(report_with, monkeypatch):
    monkeypatch.setitem(os.environ, "KOPITIAM_THREADS", "1")
    assert report_with("assert 'KOPITIAM_THREADS' not in os.environ")[0] == 0


@pytest.mark.parametrize("name", ["dense", "experts", "recurrent", "clients"])
def test_each_model_fits_an_8_gb_mac_with_all_its_peers(name):
    (part,) = [part for part in report_parts(is_mac=True, is_tiny=False) if part.name == name]
    preset = PRESETS[re.search(r"--preset=(\S+)", " ".join(part.words))[1]]
    _, tensors = model_contents(preset, "Q4_K_M")
    assert 3 * sum(tensor.nbytes for tensor in tensors.values()) < 0.6 * macs.M1().gpu().working_set


def test_the_parts_have_their_listed_names():
    assert tuple(part.name for part in report_parts(host.current.is_mac, is_tiny=False)) == PART_NAMES


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('File "/Users/A Name/env/site-packages/mlx/x.py", line 3', 'File "site-packages/mlx/x.py", line 3'),
        ("can't read /Users/A Name/x.gguf now", "can't read <path> now"),
        ("in '/Users/A Name'", "in '<path>'"),
        ("Q4_K/Q6_K at 3 tok/s", "Q4_K/Q6_K at 3 tok/s"),
    ],
)
def test_paths_are_taken_out_of_what_is_shared(text, wanted):
    assert without_paths(text) == wanted
