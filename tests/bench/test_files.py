"""Choosing a file: several in one run, their quality, and what the report says of them."""

import csv
import gc
import json
import math
import tracemalloc
import weakref
from xml.etree import ElementTree

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.bench.contenders import models
from kopitiam_mlx.bench.contenders.our_model import OurModel
from kopitiam_mlx.bench.contenders.stock_model import stock_model
from kopitiam_mlx.bench.measure import footprint, quality
from kopitiam_mlx.bench.measure.model_run import RowSizes, work_of
from kopitiam_mlx.bench.render import prose
from kopitiam_mlx.bench.report import files
from kopitiam_mlx.bench.report.records import Row, read_report
from kopitiam_mlx.bench.workloads.tasks import quality_text
from kopitiam_mlx.files import library
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.running.runtime import runner_for

from ..helpers.oracle import oracle
from ..helpers.reports import as_whole_model, make_report
from ..helpers.scripted_models import write_scripted
from ..helpers.tiny_models import HIDDEN, write_tiny

pytestmark = pytest.mark.usefixtures("no_waiting")
QUICK = ("--whole-model", "--seq=8", "--gen=2", "--budget=0.01", "--contenders=cpu")
TEXT = quality_text()[:2000]


def tiny(folder, quant, variant="llama", **options):
    return write_tiny(folder, variant, quant, **options).rename(folder / f"tiny-{quant}.gguf")


def qualities(paths, backend):
    """Each file's quality against the first."""
    opened = list(map(open_model, paths))
    scorer = quality.QualityScorer(opened[0], "base", quality.windows_of(TEXT, opened), backend, "float32")
    with scorer.opened():
        return [scorer.quality(file, lambda *_: None) for file in opened]


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize(("variant", "bos"), [("llama", True), ("gemma3", False)])
def test_quality_is_what_the_logits_of_each_windows_second_half_say(tmp_path, variant, bos, backend_name):
    metadata = {"tokenizer.ggml.add_bos_token": bos}
    changed = np.linspace(0.2, 2, HIDDEN, dtype=np.float32)
    paths = [
        tiny(tmp_path, "F32", variant, metadata=metadata),
        tiny(tmp_path, "F16", variant, metadata=metadata, tensors={"output_norm.weight": changed}),
    ]
    loaded = [km.load(path, dtype="float32", backend="mlx") for path in paths]
    _, tokenizer = loaded[0]
    ids = tokenizer.encode(TEXT)
    losses = []
    baseline_losses = []
    divergences = []
    agreements = []
    for start in range(0, len(ids) - 511, 512):
        window = [299 if bos else ids[start], *ids[start + 1 : start + 512]]
        probabilities = [np.array(mx.softmax(model(mx.array([window]))[0], axis=-1), np.float64) for model, _ in loaded]
        for position in range(256, 511):
            truth, found = (each[position] for each in probabilities)
            losses.append(-math.log(found[window[position + 1]]))
            baseline_losses.append(-math.log(truth[window[position + 1]]))
            divergences.append((truth * np.log(truth / found)).sum())
            agreements.append(truth.argmax() == found.argmax())
    base, other = qualities(paths, backend=backend_name)
    assert base.divergence is None
    assert other.tokens == len(losses)
    wanted = math.exp(np.mean(losses)), np.mean(divergences), np.mean(agreements)
    wanted += (wanted[0] / math.exp(np.mean(baseline_losses)),)
    intervals = other.perplexity, other.divergence, other.agreement, other.perplexity_ratio
    for interval, value in zip(intervals, wanted, strict=True):
        assert interval.value == pytest.approx(value, rel=1e-3)
        assert interval.low <= value <= interval.high


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_one_model_is_held_at_a_time_and_memory_does_not_grow_with_the_text(tmp_path, monkeypatch, backend_name):
    paths = [tiny(tmp_path, "F32"), tiny(tmp_path, "Q8_0")]
    build = quality.build_model
    layers = []

    def watched(*arguments):
        gc.collect()
        assert not any(layer() for layer in layers)
        model = build(*arguments)
        block = model.layers[0].mlp
        layers.append(weakref.ref(block.up_proj.panels if backend_name == "cpu" else block))
        return model

    monkeypatch.setattr(quality, "build_model", watched)
    peaks = []
    longest = 8 if backend_name == "cpu" else 1
    for copies in (1, 1, longest):  # The first run only warms up.
        opened = list(map(open_model, paths))
        scorer = quality.QualityScorer(opened[0], "base", quality.windows_of(TEXT * copies, opened), backend_name, None)
        tracemalloc.start()
        with scorer.opened():
            scorer.quality(opened[1], lambda *_: None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_several_files_give_one_table_a_plot_and_a_verdict(cli, tmp_path):
    paths = [tiny(tmp_path, quant) for quant in ("Q4_0", "F16", "Q8_0")]
    out_folder = tmp_path / "out"
    text = tmp_path / "private" / "text.txt"
    text.parent.mkdir()
    text.write_text(TEXT)
    status, out, _ = cli("bench", *paths, *QUICK, f"--text={text}", "--report", out_folder)
    report = read_report(str(out_folder))
    words = " ".join(out.split())
    assert status == 0
    assert max(map(len, out.splitlines()[1:])) <= 80  # The first line has a path.
    for workload, path in zip(report.workloads, paths, strict=True):
        assert workload.quality.baseline == "tiny-F16.gguf"
        assert (workload.quality.divergence is None) == (path.name == "tiny-F16.gguf")
        assert workload.file_bytes == path.stat().st_size
        assert workload.rows[1].limits["cpu_bandwidth"]
    for part in ("KL", "perpl.", "Smallest with a negligible loss", "Q4_0", "with a context of 2,048"):
        assert part in words
    assert "private" not in report.command
    assert all(row["perplexity"] for row in csv.DictReader((out_folder / "report.csv").open()))
    assert any("Q8_0" in words for words in ElementTree.parse(out_folder / "files.svg").getroot().itertext())
    assert cli("show", out_folder)[1].endswith(out.partition("\n")[2])
    against = json.loads(cli("bench", paths[0], *QUICK, "--text", text, "--baseline", paths[2], "--json=-")[1])
    assert against["workloads"][0]["quality"]["baseline"] == "tiny-Q8_0.gguf"


def test_several_files_work_for_the_block_too_even_with_one_name(cli, tmp_path):
    (tmp_path / "other").mkdir()
    paths = write_tiny(tmp_path, "llama", "Q8_0"), write_tiny(tmp_path / "other", "llama", "Q4_0")
    out = cli("bench", *paths, "--seq=1", "--budget=0.01", "--contenders=cpu", "--json=-")[1]
    assert [w["name"] for w in json.loads(out)["workloads"]] == [f"llama.gguf ({n}), layer 0" for n in (1, 2)]


def test_a_model_given_as_a_folder_is_named_by_its_file(cli, tmp_path):
    (tmp_path / "private").mkdir()
    tiny(tmp_path / "private", "Q8_0")
    out = cli("bench", tmp_path / "private", "--seq=1", "--budget=0.01", "--contenders=cpu", "--json=-")[1]
    assert json.loads(out)["workloads"][0]["name"] == "tiny-Q8_0.gguf, layer 0"
    assert json.loads(out)["command"].startswith("kopitiam-mlx bench tiny-Q8_0.gguf ")
    assert "private" not in out


def test_a_model_given_by_a_part_of_its_name_is_named_in_full(cli, tmp_path, monkeypatch):
    listed = library.LocalModel("someone/tiny:q8_0", tiny(tmp_path, "Q8_0"), next(iter(library.Origin)))
    monkeypatch.setattr(library, "local_models", lambda: [listed])
    _, out, err = cli("bench", "q8", *QUICK, "--no-quality", "--json=-")
    assert json.loads(out)["workloads"][0]["name"] == "tiny:q8_0"
    assert json.loads(out)["command"].startswith("kopitiam-mlx bench tiny:q8_0 ")
    assert err.count("is taken to mean") == 1


def test_a_ratio_of_perplexities_is_paired():
    losses = np.random.default_rng(0).normal(3, 1, 32)
    baseline, other = ([quality.ChunkScore(32, loss + extra) for loss in losses] for extra in (0, 0.05))
    ratio = quality.quality_of(other, baseline, "base").perplexity_ratio
    assert [ratio.low, ratio.high] == pytest.approx([math.exp(0.05)] * 2)


def test_a_text_as_people_save_it_gives_the_same_tokens(tmp_path):
    files_ = [open_model(tiny(tmp_path, "F32"))]
    wanted = quality.windows_of(TEXT, files_)
    for data in (TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode(), f"{TEXT}\n".encode()):
        (tmp_path / "text").write_bytes(data)
        assert np.array_equal(quality.windows_of(quality.read_text(tmp_path / "text"), files_), wanted)


def test_what_cannot_be_compared_is_refused_before_anything_is_timed(cli, tmp_path, monkeypatch):
    path = tiny(tmp_path, "F32")
    other = write_scripted(tmp_path, ["ok"])
    (tmp_path / "short").write_text("?" * 700)
    (tmp_path / "utf16").write_text(TEXT, "utf-16")
    assert cli("bench", path, other, *QUICK, "--no-quality")[0] == 0
    monkeypatch.setattr(models, "load", None)
    for words, cause in (
        (["--text", tmp_path / "short"], "has 700 tokens, and quality needs 1,024"),
        (["--text", tmp_path / "utf16"], "UTF-8"),
        (["--text", tmp_path / "absent"], "No such file"),
        (["--baseline", other], f"another vocabulary than the baseline {other}"),
        (["--depth=2048"], "needs a context of 2,057"),
        (["--tasks=edit"], "--tasks needs --serving"),
    ):
        status, _, err = cli("bench", path, *QUICK, *words)
        assert status == 2
        assert cause in err
    assert "--gen needs --whole-model" in cli("bench", path, "--gen=4")[2]


@pytest.mark.parametrize(("second", "is_told"), [(44e9, False), (80e9, True)])
def test_a_machine_that_changed_between_files_is_pointed_out(second, is_told):
    report = make_report()
    report.workloads = [make_report(name=name).workloads[0] for name in "ab"]
    for workload, rate in zip(report.workloads, (40e9, second), strict=True):
        prompt, generation = as_whole_model(workload, file_bytes=9).rows
        prompt.limits = {}
        generation.limits = {"cpu_bandwidth": [rate] * 6}
    text = " ".join(prose.about_choices(files.files(report)))
    assert ("40 GB/s for one file and 80 for another" in text) == is_told


def test_depth_parallel_and_gen_choose_the_rows():
    rows = RowSizes(lengths=[16, 64], generated=5, depths=[0, 100], parallel=[1, 3]).rows()
    assert [(row.phase[0], row.length, row.depth, row.tokens) for row in rows if row.parallel == 3] == [
        *(("p", 16, 0, 48), ("p", 64, 0, 192), ("g", 0, 0, 15)),
        *(("p", 16, 100, 48), ("p", 64, 100, 192), ("g", 100, 0, 15)),
    ]


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35"])
def test_every_timed_call_runs_the_tokens_that_its_row_says(name, backend_name, monkeypatch):
    path, _, _ = oracle(name)
    contender = OurModel(describe(open_model(path)), backend_name)
    runner = runner_for(contender.model)
    forward = runner.forward
    counted = []

    def counting_forward(batch):
        counted.extend(len(segment.tokens) for segment in batch)
        return forward(batch)

    monkeypatch.setattr(runner, "forward", counting_forward)
    for row in RowSizes(lengths=[40], generated=3, depths=[0, 70], parallel=[1, 2]).rows():
        run = contender.timed(work_of(row, 300))
        for _ in range(2):
            counted.clear()
            run()
            assert sum(counted) == row.tokens


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3moe", "gpt-oss", "gemma4.experts", "qwen35", "deepseek2", "nemotron_h_moe"]
)
def test_mlx_lm_on_its_own_bits_runs_the_same_model(name, monkeypatch):
    monkeypatch.setattr("kopitiam_mlx.bench.contenders.stock_model.BITS", 8)  # Random weights need more than 4.
    path, ids, wanted = oracle(name)
    logits = stock_model(describe(open_model(path), "float32"))(ids[:, :12])[0]
    assert np.corrcoef(np.ravel(logits), wanted["logits"][:12].ravel())[0, 1] > 0.98


def test_peak_memory_is_measured_in_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.undo()
    held = np.ones(1 << 30, np.uint8)
    work = work_of(Row("prompt", length=8, tokens=8, results=[]), vocabulary=300)
    peak = footprint.peak_bytes(tiny(tmp_path, "F32"), "mlx", None, work)
    assert 50e6 < peak < held.nbytes


def test_serving_reports_speculation_apart(cli, tmp_path):
    path = write_scripted(tmp_path, list("0123456789"), metadata={"llama.context_length": 1400})
    status, out, _ = cli("bench", path, "--serving", "--budget=0.01", "--contenders=cpu", "--json=-")
    rows = json.loads(out)["workloads"][0]["rows"]
    (too_long,) = rows.pop(5)["results"]
    assert "the model has 1,400" in too_long["note"]
    assert [(row["task"], row["drafts"], row["parallel"]) for row in rows] == [
        *(("prompt", "none", 1), ("prose", "none", 1), ("prose", "ours", 1)),
        *(("clients", "none", 4), ("clients", "none", 16)),
        *(("edit", "none", 1), ("edit", "ours", 1), ("deep", "none", 1)),
        *((task, drafts, 1) for task in ("quote", "json") for drafts in ("none", "ours")),
        ("long-prompt", "none", 1),
    ]
    assert status == 0
    for row in rows:
        ours = row["results"][0]
        assert len(ours["samples"]) >= 6
        assert (ours["drafted"] is None) == (row["drafts"] == "none")
