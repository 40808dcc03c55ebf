"""`bench --serving --peer` against a real llama-server."""

import contextlib

import pytest

from kopitiam_mlx.bench.report.records import read_report

from ..helpers.real_models import smollm2
from ..helpers.servers import llama_server

pytestmark = [pytest.mark.peer, pytest.mark.usefixtures("no_waiting")]
KEY = "sk-not-for-sharing"


@pytest.fixture
def against(cli, tmp_path, monkeypatch):
    """Times SmolLM2-135M Q4_K_M beside a llama-server of this file, and returns the workload."""

    def run(path, tasks, *server_options):
        monkeypatch.setenv("KOPITIAM_PEER_KEY_LLAMA_SERVER", KEY)
        with contextlib.ExitStack() as stack:
            port = llama_server(stack, path, "--api-key", KEY, "--threads", "1", *server_options).port
            peer = f"--peer=llama-server=http://127.0.0.1:{port}"
            options = "--threads=1", "--budget=0.01", "--peer-timeout=600", "--json", tmp_path / "report.json"
            assert cli("bench", smollm2("Q4_K_M"), "--serving", peer, "--tasks", *tasks.split(), *options)[0] == 0
        (workload,) = read_report(str(tmp_path)).workloads
        return workload

    return run


def test_llama_server_is_timed_on_each_kind_of_request_with_no_remark(against):
    workload = against(smollm2("Q4_K_M"), "prompt,prose,json,clients")
    peer = workload.entrants[1]
    assert (peer.unavailable, peer.other_model, peer.caveats) == (None, False, [])
    for row in workload.rows:
        assert [(result.status, bool(result.first_token_samples)) for result in row.results] == [("ok", True)] * 2


@pytest.mark.parametrize(("quant", "size", "is_other"), [("Q8_0", "135M", False), ("Q4_K_M", "1.7B", True)])
def test_another_model_is_noticed_and_another_quantization_is_not(against, quant, size, is_other):
    workload = against(smollm2(quant, size), "prompt --time-limit=1")
    assert workload.entrants[1].other_model == is_other


def test_one_slot_and_no_saved_prompts_make_llama_server_prefill_the_session_again(against):
    workload = against(smollm2("Q4_K_M"), "agent --time-limit=1", "--parallel", "1", "--cache-ram", "0")
    ours, theirs = workload.rows[0].results
    turn_before_subagents = theirs.turns[4]
    assert ours.prefilled_again == 0
    assert theirs.prefilled_again > 0.9 * turn_before_subagents.prompt_tokens
