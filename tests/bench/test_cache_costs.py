"""`bench --whole-model --cache-type`."""

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.bench.measure import quality
from kopitiam_mlx.bench.measure.cache_costs import cache_costs
from kopitiam_mlx.bench.report.records import read_report
from kopitiam_mlx.bench.workloads.tasks import quality_text
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.cache_types import CacheType

from ..helpers.real_models import smollm2
from ..helpers.runners import logits_alone, some_ids
from ..helpers.tiny_models import write_tiny

pytestmark = pytest.mark.usefixtures("no_waiting")


def divergence_of(name, path, windows):
    costs = cache_costs(name, path, describe(open_model(path)), list(CacheType), windows, lambda *_: None)
    return costs[1].quality.divergence.value


def test_the_cost_is_the_divergence_from_the_same_backend_with_f16(tmp_path):
    path = write_tiny(tmp_path, "llama")
    ids = some_ids(quality.WINDOW)
    model, _ = km.load(path, backend="cpu")
    logits = [logits_alone(runner_for(model, cache_type=kind), ids)[256:511] for kind in CacheType]
    plain, quantized = (np.array(mx.softmax(mx.array(each), axis=-1), np.float64) for each in logits)
    wanted = (plain * np.log(plain / quantized)).sum(axis=1).mean()
    assert divergence_of("cpu", path, np.array([ids])) == pytest.approx(wanted, rel=0.1)


def test_each_type_is_timed_scored_and_shown(cli, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(quality_text()[:1500])
    quick = ("--whole-model", "--seq=8", "--gen=2", "--budget=0.01", "--contenders=cpu", "--text", text)
    status, _, _ = cli("bench", write_tiny(tmp_path, "llama"), *quick, "--cache-type=q8_0", "--report", tmp_path / "r")
    assert status == 0
    (workload,) = read_report(str(tmp_path / "r")).workloads
    assert [result.contender for result in workload.rows[0].results if result.samples] == ["cpu", "cpu:q8_0"]
    plain, quantized = workload.cache_costs
    assert plain.quality.divergence is None
    assert quantized.quality.divergence.value > 0
    assert quantized.bytes_per_token < plain.bytes_per_token
    assert "with its f16 cache" in cli("show", tmp_path / "r")[1]
    assert "| cpu | q8_0 |" in (tmp_path / "r/report.md").read_text()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [(["--cache-type=q8_0"], "needs --whole-model"), (["--whole-model", "--cache-type=q4_0"], "not one of f16, q8_0")],
)
def test_a_misuse_is_refused(cli, words, complaint):
    status, _, err = cli("bench", *words)
    assert status == 2
    assert complaint in err


@pytest.mark.peer
def test_our_cost_is_within_a_tenth_of_llama_cpps():
    path = smollm2("Q4_K_M")
    windows = quality.windows_of(quality_text(), [open_model(path)])[:3]
    assert divergence_of("cpu", path, windows) < 1.1 * divergence_of("llama.cpp", path, windows)
