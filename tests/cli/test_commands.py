import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.mlx import operations
from kopitiam_mlx.bench.workloads.synthetic import write_gguf

from ..helpers.builders import EXPERT_FILES, REAL_LAYER, ROOT, block_tensors, python, random_block, write_block
from ..helpers.oracle import oracle
from ..helpers.tiny_models import write_tiny


@pytest.fixture
def tiny(tmp_path):
    return write_tiny(tmp_path, "llama")


@pytest.mark.parametrize(
    "words", [["kopitiam_mlx", "--help"], ["kopitiam_mlx", "--version"], ["kopitiam_mlx.bench", "--help"]]
)
def test_help_and_version_import_nothing_heavy(words):
    finished = python("-X", "importtime", "-m", *words)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert finished.returncode == 0
    assert "kopitiam-mlx" in finished.stdout
    assert not imported & {"mlx", "numpy", "llvmlite", "gguf", "rich"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["bench", "missing.gguf"], "missing.gguf: can't be read"),
        (["bench", __file__], "not a GGUF file"),
        (["bench", REAL_LAYER, "--layer", "3"], "the layers are 0"),
        (["bench", REAL_LAYER, "--quant", "Q4_0"], "can't go with MODEL"),
        (["bench", "--seq", "many"], "not a length"),
        (["bench", "--quant", "Q9"], "not a weight type"),
        (["bench", "--shape", "100x100"], "multiples of 32"),
        (["bench", "--shape", "100"], "HIDDENxFFN"),
        (["bench", "--preset", "gpt"], "not one of"),
        (["bench", "--contenders", "torch"], "not a contender"),
        (["bench", "--budget", "nan"], "not a number"),
        (["bench", "--layer", "2"], "needs a MODEL"),
        (["bench", "--nonsense"], "unrecognized"),
        (["inspect", "\x1b[2J\n"], "\\x1b[2J\\n"),
        (["verify", REAL_LAYER, "--threads", "0"], "from 1 to 256"),
        (["generate", REAL_LAYER, "-p", "hi"], "the metadata has no"),
        (["generate", REAL_LAYER, "-p", ""], "prompt is empty"),
        (["show", "missing"], "can't be read"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(cli, words, cause):
    status, out, err = cli(*words)
    assert status == 2
    assert out == ""
    assert err.count("\n") == 1
    assert cause in err


def test_inspect_folds_equal_layers_and_prints_the_name_as_typed(cli, tmp_path):
    tensors = {}
    for layer, types in enumerate(["Q8_0", "Q8_0", ("Q4_0", "Q4_0", "F16"), "Q8_0"]):
        tensors |= block_tensors(random_block(types), layer)
    path = write_gguf(tmp_path / "[red]é.gguf", "gemma3", tensors)
    found = json.loads(cli("inspect", path, "--json")[1])
    assert [group["layers"] for group in found["groups"]] == [[0, 1, 3], [2]]
    assert found["activation"] == "gelu"
    assert found["file_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    out = cli("inspect", path)[1]
    assert str(path) in out
    assert "0-1, 3" in out


def test_inspect_says_whether_the_whole_model_runs_without_importing_mlx_lm(cli):
    path = oracle("qwen3next").path
    whole = json.loads(cli("inspect", path, "--json")[1])["whole_model"]
    assert whole["runs"]
    assert whole["context"] == 2048
    assert whole["cache_bytes_per_token"] == 2 * 2 * 32 * 2
    assert whole["weight_bytes"] == pytest.approx(2 * whole["parameters"], rel=0.05)  # F16
    blocked = "import sys; sys.modules['mlx_lm'] = None; from kopitiam_mlx.cli import main; sys.exit(main())"
    assert "It runs as a whole model" in python("-c", blocked, "inspect", path).stdout
    assert "can't run as a whole model: the metadata has no" in " ".join(cli("inspect", REAL_LAYER)[1].split())


def test_inspect_gives_the_engines_own_figure_for_a_cache_with_windows(cli):
    path = oracle("gemma3").path
    whole = json.loads(cli("inspect", path, "--json")[1])["whole_model"]
    with km.Engine(*km.load(path)) as engine:
        reserved = engine.loop.scheduler.sequences.bytes_for
    assert whole["cache_bytes_at_full_context"] == reserved(whole["context"])
    assert 1000 * whole["cache_bytes_per_token"] == reserved(2000) - reserved(1000)


def test_inspect_lists_what_is_unsupported_and_still_shows_shapes(cli, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "novel", EXPERT_FILES["fused"] | {"ids": np.zeros(8, np.int32)})
    found = json.loads(cli("inspect", path, "--json")[1])
    assert found["activation"] is None
    assert found["groups"][0]["experts"] == 3
    assert "unknown" in found["unsupported"][0]
    assert "I32" in found["unsupported"][1]


def test_verify_checks_every_expert_and_writes_json(cli, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "llama", EXPERT_FILES["stacked"] | block_tensors(random_block(), 1))
    status, out, _ = cli("verify", path, "--json", tmp_path / "v.json")
    blocks = json.loads((tmp_path / "v.json").read_text())["blocks"]
    assert status == 0
    assert "All 4 blocks" in out
    assert [(block["layer"], block["expert"]) for block in blocks] == [(0, 0), (0, 1), (0, 2), (1, None)]
    assert cli("verify", path, "--json", path)[0] == 2


def test_verify_names_the_tensor_with_non_finite_scales(cli, tmp_path):
    raw = random_block().up.raw().copy()
    raw[7, :2] = np.float16([np.inf]).view(np.uint8)
    path = write_block(
        tmp_path / "m.gguf", extra={"blk.0.ffn_up.weight": km.QuantizedMatrix.from_bytes("w", "Q8_0", raw)}
    )
    status, out, _ = cli("verify", path, "--json")
    assert status == 1
    assert json.loads(out)["blocks"][0]["problems"] == [
        "blk.0.ffn_up.weight has non-finite scales in 1 of its rows, from row 7"
    ]
    assert "MISS" in cli("verify", path)[1]


def test_verify_fails_on_a_wrong_backend(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(operations, "activate", lambda gate, up, activation: gate * up)
    status, out, _ = cli("verify", write_block(tmp_path / "m.gguf"), "--backend=mlx")
    assert status == 1
    assert "over the limit" in out


def test_doctor_reports_the_machine(cli, tmp_path):
    status, out, _ = cli("doctor", write_block(tmp_path / "m.gguf"))
    assert status == 0
    assert out.splitlines()[-1] == "Every check passed."
    assert f"kopitiam-mlx: {km.__version__}" in out


@pytest.mark.parametrize("command", ["--help", "inspect", "inspect --json", "verify", "show", "generate"])
@pytest.mark.parametrize("kind", ["pipe", "disk"])
def test_output_that_cannot_be_written_is_exit_2_and_at_most_one_line(tiny, command, kind):
    if kind == "disk" and not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    name, *more = command.split()
    given = {"--help": [], "show": [ROOT / "tests/data/report-version-1.json"], "generate": [tiny, "hi", "-n3"]}
    reading, out = (
        os.pipe() if kind == "pipe" else (os.open(os.devnull, os.O_RDONLY), os.open("/dev/full", os.O_WRONLY))
    )
    os.close(reading)
    words = [sys.executable, "-m", "kopitiam_mlx", name, *given.get(name, [tiny]), *more]
    finished = subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=out, stderr=subprocess.PIPE, text=True, check=False
    )
    os.close(out)
    lines = [line for line in finished.stderr.splitlines() if "compiling kernels" not in line]
    assert finished.returncode == 2
    assert [("No space" in line) for line in lines] == [True] * (kind == "disk")
