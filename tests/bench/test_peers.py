"""`--peer`: other servers in the same rounds as ours, whatever they do, and nothing private in the report."""

import contextlib
import io
import os
import socket
from types import SimpleNamespace

import pytest

from kopitiam_mlx.bench.contenders.client import ApiClient, HungError, ServerAddress
from kopitiam_mlx.bench.contenders.model_base import CallError
from kopitiam_mlx.bench.measure.time_limit import TimeLimit
from kopitiam_mlx.bench.report.records import read_report
from kopitiam_mlx.cli import main

from ..helpers.mock_peers import DIGITS, MockPeer, write_counting_model
from ..helpers.servers import HELLO
from ..helpers.waiting import skip_waiting

KEY = "sk-not-for-sharing"
WRONG_KEY = "sk-mistyped"
AFTER_CHECKS = 6  # requests. The first few are those by which a peer is checked.


def mock_peers():
    return {
        "good": MockPeer(key=KEY),
        "several": MockPeer(models=("a", "b")),
        "chosen": MockPeer(models=("a", "private/b")),
        "locked": MockPeer(key=KEY),
        "other": MockPeer(text="abcdefghij"),
        "strict": MockPeer(refused=("top_k", "cache_prompt")),
        "brief": MockPeer(ignored=("ignore_eos",)),
        "boaster": MockPeer(claimed={"completion_tokens": 1000}),
        "whole": MockPeer(ignored=("stream",)),
        "endless": MockPeer(ignored=("max_tokens",)),
        "cutter": MockPeer(claimed={"prompt_tokens": 100}),
        "hoarder": MockPeer(claimed={"prompt_tokens_details": {"cached_tokens": 500}}),
        "crashing": MockPeer(key=KEY, fault="crash", fault_after=AFTER_CHECKS),
        "hanging": MockPeer(fault="hang", fault_after=AFTER_CHECKS),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run of the harness against every mock at once."""
    folder = tmp_path_factory.mktemp("peers")
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        skip_waiting(patch)
        patch.setenv("KOPITIAM_PEER_KEY_GOOD", KEY)
        peers = {name: peer.start(stack) for name, peer in mock_peers().items()}
        unheard = stack.enter_context(socket.socket())  # It holds a port, on which it doesn't listen.
        unheard.bind(("127.0.0.1", 0))
        words = ["bench", str(write_counting_model(folder)), "--serving", "--tasks=prompt,deep,edit", "--budget=0.01"]
        words += ["--contenders=cpu", "--peer-timeout=3", "--report", str(folder / "out")]
        words += [f"--peer={name}={peer.url}" for name, peer in peers.items()]
        words += ["--peer", f"absent=http://127.0.0.1:{unheard.getsockname()[1]}/v1/chat/completions"]
        words += ["--peer-key", f"locked={WRONG_KEY}", f"--peer-key=crashing={KEY}", "--peer-model=chosen=private/b"]
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        status = main(words)
    (workload,) = read_report(str(folder / "out")).workloads
    return SimpleNamespace(
        status=status,
        out=" ".join(out.getvalue().split()),
        err=err.getvalue(),
        folder=folder / "out",
        peers=peers,
        entrants={entrant.name: entrant for entrant in workload.entrants},
        results={(row.task, result.contender): result for row in workload.rows for result in row.results},
    )


def test_no_peers_fault_ends_the_run_or_changes_its_status(run):
    assert run.status == 0
    assert all(run.results[task, "cpu"].status == "ok" for task in ("prompt", "deep", "edit"))


@pytest.mark.parametrize("name", ["cpu", "good"])
def test_each_sample_has_its_first_token_and_its_rate_of_decoding(run, name):
    result = run.results["edit", name]
    assert len(result.samples) == len(result.first_token_samples) == len(result.decoding_samples) >= 6


def test_a_peer_that_does_as_it_is_asked_gets_no_remark(run):
    assert run.entrants["good"].caveats == []


def test_no_file_of_the_report_has_an_address_a_key_or_a_models_name(run):
    saved = "".join(path.read_text() for path in run.folder.iterdir())
    ports = [":" + peer.url.rpartition(":")[2] for peer in run.peers.values()]
    assert "good=URL" in saved
    assert [secret for secret in ("127.0.0.1", KEY, WRONG_KEY, "private/b", *ports) if secret in saved] == []


def test_a_peers_own_words_go_to_standard_error_without_its_key(run):
    assert "Bearer KEY is no good" in run.err
    assert KEY not in run.err
    assert WRONG_KEY not in run.err


def test_a_peer_is_asked_for_the_model_that_it_lists_or_that_was_named(run):
    assert {body["model"] for body in run.peers["good"].bodies} == {"counting"}
    assert {body["model"] for body in run.peers["chosen"].bodies} == {"private/b"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "nothing is listening"),
        ("locked", "it answered HTTP 401 Unauthorized: check its key"),
        ("several", "it lists 2 models, so choose one with --peer-model"),
    ],
)
def test_the_answer_says_why_a_peer_was_not_timed(run, name, cause):
    assert f"{name} wasn't timed, because {cause}" in run.out


def test_only_the_peer_with_another_model_is_pointed_out(run):
    assert [name for name, entrant in run.entrants.items() if entrant.other_model] == ["other"]
    assert "other seems to serve ANOTHER MODEL" in run.out


@pytest.mark.parametrize(
    ("name", "caveat"),
    [
        ("strict", "refused these options, which were left out: cache_prompt, top_k"),
        ("brief", "ignored ignore_eos"),
        ("boaster", "counted a reply's tokens otherwise than our tokenizer"),
        ("whole", "didn't stream"),
        ("endless", "ignored max_tokens"),
    ],
)
def test_a_peer_that_departs_from_a_request_is_timed_with_one_remark(run, name, caveat):
    (found,) = run.entrants[name].caveats
    assert found.startswith(caveat)
    assert run.results["deep", name].status == "ok"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cutter", "it counted 100 of a prompt's"),
        ("hoarder", "it took 500 tokens of a new prompt from its cache"),
        ("crashing", "it answered HTTP 500"),
        ("hanging", "it didn't finish an answer in 3 s"),
    ],
)
def test_a_peer_that_fails_or_does_less_work_gets_no_time(run, name, cause):
    assert run.results["prompt", name].status == "failed"
    assert f"{name} failed, first because {cause}" in run.out


def test_a_peer_that_hung_is_sent_nothing_more(run):
    assert len(run.peers["hanging"].bodies) == AFTER_CHECKS + 1
    assert run.results["edit", "hanging"].status == "skipped"


def test_prompts_that_are_timed_share_next_to_nothing(run):
    prompts = sorted(prompt for prompt in run.peers["good"].prompts if len(prompt) in range(505, 520))
    shared = [os.path.commonprefix(prompts[index : index + 2]) for index in range(len(prompts) - 1)]  # noqa: RUF071
    assert len(prompts) > 6
    assert max(map(len, shared)) < 20


def test_the_saved_report_shows_in_80_columns_and_compares(run, cli):
    shown = cli("show", run.folder)[1]
    assert "first token" in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert cli("compare", run.folder, run.folder)[0] == 0


def chat_with(peer, timeout=60):
    with contextlib.ExitStack() as stack:
        client = ApiClient(ServerAddress(peer.start(stack).url, timeout=timeout))
        return client.chat({"messages": HELLO, "max_tokens": 4, "stream": True, "ignore_eos": True})


def test_the_client_gathers_a_streams_text_and_claims():
    reply = chat_with(MockPeer())
    assert (reply.text, reply.tokens, reply.cached_tokens) == (DIGITS[:4], 4, 0)
    assert 0 < reply.first_token_seconds < reply.seconds


def test_a_reply_that_runs_on_is_cut_off():
    assert len(chat_with(MockPeer(ignored=("max_tokens",))).text) < 20


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("error_event", "sent an error"),
        ("break_off", "broke off"),
        ("garble", "isn't that of an OpenAI-compatible server"),
        ("redirect", "HTTP 307"),
    ],
)
def test_a_bad_answer_is_described_in_our_own_words(fault, cause):
    with pytest.raises(CallError, match=cause) as raised:
        chat_with(MockPeer(fault=fault))
    assert "127.0.0.1" not in str(raised.value)


def test_a_trickle_of_bytes_does_not_put_off_the_timeout():
    with pytest.raises(HungError):
        chat_with(MockPeer(fault="trickle"), timeout=0.2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--peer=http://secret/v1"], "give NAME=VALUE"),
        (["--peer=a=secret:80"], "needs a URL such as"),
        (["--peer=a=http://127.0.0.1:secret"], "needs a URL such as"),
        (["--peer=a=http://me:secret@127.0.0.1:0"], "needs a URL such as"),
        (["--peer=a={url}?key=secret"], "no user, password or query"),
        (["--peer=a={url}", "--peer=a={url}"], "given twice"),
        (["--peer=cpu={url}"], "needs another name"),
        (["--peer=a={url}", "--peer-key=secret=1"], "with the name of a --peer"),
        (["--peer=a={url}", "--peer-key=a=secret\nline"], "only visible ASCII"),
        (["--peer-timeout=5"], "needs --peer"),
    ],
)
def test_a_bad_peer_is_refused_without_repeating_it(cli, tmp_path, words, cause):
    with contextlib.ExitStack() as stack:
        url = MockPeer().start(stack).url
        given = [word.format(url=url) for word in words]
        status, _, err = cli("bench", write_counting_model(tmp_path), "--serving", *given)
    assert status == 2
    assert cause in err
    assert "secret" not in err


def test_a_time_limit_admits_the_first_task_and_then_those_that_fit():
    limit = TimeLimit(1000)
    forecasts = {"prompt": 5000, "agent": 2000, "edit": 10, "deep": 4000}
    assert [task for task, seconds in forecasts.items() if limit.admits(task, seconds)] == ["prompt", "edit"]
    assert limit.notes()[0].endswith("in about 100 min, pass --tasks agent,deep.")


def test_the_answer_names_the_tasks_that_a_time_limit_left_out(cli, tmp_path, no_waiting, monkeypatch):
    monkeypatch.setattr("kopitiam_mlx.cli.bench.DEFAULT_TIME_LIMIT", 0.001)
    out = " ".join(cli("bench", write_counting_model(tmp_path), "--serving", "--contenders=cpu")[1].split())
    assert "pass --tasks prose,clients,agent,edit,deep,quote,json,long-prompt" in out
    assert "The time limit left under 6 samples" in out
