"""The agent's session, and the figures that a replay works out from what a server sends."""

import contextlib
import itertools
import json

import pytest

from kopitiam_mlx.bench.contenders.client import ApiClient, ServerAddress, StreamedReply
from kopitiam_mlx.bench.contenders.servers import ServerContender
from kopitiam_mlx.bench.measure import replaying
from kopitiam_mlx.bench.measure.replaying import Replay
from kopitiam_mlx.bench.measure.serving_scripts import CacheUse, ScriptWriter, alone, requests_in
from kopitiam_mlx.bench.report.records import Entrant
from kopitiam_mlx.bench.workloads import agent

from ..helpers.mock_peers import MockPeer, write_counting_model
from ..helpers.servers import HELLO

pytestmark = pytest.mark.usefixtures("no_waiting")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_counting_model(tmp_path_factory.mktemp("agent"), context=16384)


@pytest.fixture(scope="module")
def writer(model):
    return ScriptWriter(model)


def contender(url):
    return ServerContender(
        Entrant("peer", ours=False, description="", external=True), ApiClient(ServerAddress(url)), {}
    )


def replayed(peer, writer):
    with contextlib.ExitStack() as stack:
        replay = Replay(contender(peer.start(stack).url), writer, writer.session)
        replay.run()
    replay.keep()
    return replay.result


def test_the_session_has_a_dozen_turns_and_three_subagents_at_once():
    assert [len(stage) for stage in agent.session("1")] == [1] * 5 + [3] + [1] * 7


def test_each_turn_goes_on_from_the_recorded_reply_to_the_one_before():
    turns = [stage[0][0] for stage in agent.session("1") if len(stage) == 1]
    for earlier, later in itertools.pairwise(turns):
        assert later.messages[:-1] == [*earlier.messages, {"role": "assistant", "content": earlier.reply}]


def test_no_two_sessions_start_alike(writer):
    first, second = (requests_in(writer.session())[0].prompt_ids[:24] for _ in range(2))
    assert first != second


def test_a_server_that_keeps_every_prompt_prefills_nothing_again(writer):
    assert replayed(MockPeer(), writer).prefilled_again == 0


def test_a_server_with_no_cache_prefills_all_but_the_distinct_tokens_again(writer):
    peer = MockPeer(has_cache=False)
    again = replayed(peer, writer).prefilled_again
    tree = {}
    repeated = 0
    for prompt in peer.prompts:
        node = tree
        for token in prompt:
            repeated += token in node
            node = node.setdefault(token, {})
    assert again == repeated


def test_a_server_that_does_not_tell_gets_no_count(writer):
    assert replayed(MockPeer(claimed={"prompt_tokens_details": None}), writer).prefilled_again is None


@pytest.mark.parametrize(
    ("text", "claimed"), [("012", 3), ("012", 11), ("012", None), ("0123456789" * 2, 20), ("01234567890", 11)]
)
def test_a_replys_time_is_scaled_by_our_count_and_its_wait_is_not(writer, monkeypatch, text, claimed):
    """The server waits 5 s, and then takes a second for each token."""
    seconds = 5 + len(text) - 1
    server = contender("")
    reply = StreamedReply(list(text), first_token_seconds=5, seconds=seconds, tokens=claimed)
    monkeypatch.setattr(server, "chat", lambda body: reply)
    monkeypatch.setattr(replaying, "perf_counter", iter([0, seconds]).__next__)
    request = writer.request(HELLO, 11, {}, CacheUse.EARLIER_TURNS)
    assert Replay(server, writer, lambda: alone(request)).run() == pytest.approx(15)


def test_the_report_gives_the_total_each_wait_and_the_tokens_prefilled_again(cli, model, tmp_path, monkeypatch):
    whole = agent.session

    def shortened(nonce):
        """The subagents and one turn on each side, with only the end of each message."""

        def brief(turn):
            messages = [message | {"content": nonce + message["content"][-20:]} for message in turn.messages]
            return turn._replace(messages=messages, reply=turn.reply[:8])

        return [[list(map(brief, turns)) for turns in stage] for stage in whole(nonce)[4:7]]

    monkeypatch.setattr(agent, "session", shortened)
    with contextlib.ExitStack() as stack:
        peer = f"--peer=forgetful={MockPeer(has_cache=False).start(stack).url}"
        options = "--serving", "--tasks=agent", "--contenders=cpu", "--budget=0.01", "--json", tmp_path / "report.json"
        status, out, _ = cli("bench", model, peer, *options)
    plain_row, drafting_row = json.loads((tmp_path / "report.json").read_text())["workloads"][0]["rows"]
    ours, theirs = plain_row["results"]
    assert status == 0
    assert (plain_row["drafts"], drafting_row["drafts"]) == ("none", "ours")
    assert [len(turn["samples"]) for turn in theirs["turns"]] == [len(theirs["samples"])] * 8
    assert ours["prefilled_again"] < theirs["prefilled_again"] / 4
    for words in ("total, s", "prefilled again", "subagent 3, turn 2", "an agent's session, ours drafting"):
        assert words in out
