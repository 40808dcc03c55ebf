"""What only a terminal gets: progress, Ctrl-C and a history."""

import json
import os
import sys

import pexpect
import pytest

from kopitiam_mlx.cli import streaming
from kopitiam_mlx.cli.terminal import keyboard, progress
from kopitiam_mlx.engine.reply import PrefillProgress, Reply

from ..helpers.tiny_models import write_tiny


@pytest.mark.parametrize(
    ("state", "line"),
    [
        (PrefillProgress(5000, 1000, 1000, 0), "prefill: 0 of 4,000 tokens, 6 s"),
        (PrefillProgress(5000, 1000, 2000, 5), "prefill: 1,000 of 4,000 tokens, 6 s, about 14 s left"),
        (PrefillProgress(500, 0, 0, 0, is_encoding_image=True), "encoding an image, 6 s"),
    ],
)
def test_progress_is_described(state, line):
    assert progress.described(state, 6) == line


def test_the_time_left_leaves_out_an_images_encoding():
    encoded = PrefillProgress(1000, 0, 0, 50)
    assert progress.described(PrefillProgress(1000, 0, 250, 51), 51, encoded).endswith("about 3 s left")


@pytest.mark.parametrize(("quiet_seconds", "is_shown"), [(0, True), (1000, False)])
def test_only_a_long_prefill_is_shown(monkeypatch, capsys, quiet_seconds, is_shown):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    reply = Reply([1, 2, 3])
    reply.note_progress(PrefillProgress(3, 0, 2, 0.1))
    watch = reply.watch_prefill

    def ending_after_one_update(every):
        for update in watch(every):
            yield update
            reply.add(4, None)

    monkeypatch.setattr(reply, "watch_prefill", ending_after_one_update)
    progress.show_prefill(reply)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("prefill: 2 of 3 tokens" in err) == is_shown


def test_the_line_after_a_reply_gives_the_context_and_the_drafts():
    reply = Reply([1] * 1000)
    reply.usage.tokens = 30
    reply.usage.drafted = 20
    reply.usage.accepted = 12
    assert streaming.summary(reply, 8192)[2:] == ["context: 1,030 of 8,192", "drafts accepted: 12 of 20"]


def test_a_history_that_others_could_read_is_made_private(tmp_path):
    path = tmp_path / "history"
    path.touch(0o644)
    keyboard.PrivateHistory(path).store_string("one\ntwo")
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(keyboard.PrivateHistory(path).load_history_strings()) == ["one\ntwo"]


def test_ctrl_c_in_a_terminal_keeps_the_reply_and_the_line_is_remembered(tmp_path):
    path = write_tiny(tmp_path, "llama", metadata={"llama.context_length": 100_000})
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": str(tmp_path)}
    words = ["-m", "kopitiam_mlx", "chat", str(path), "--backend=mlx", "--seed=1"]
    with pexpect.spawn(sys.executable, words, env=environment, timeout=120, encoding="utf-8") as child:
        child.expect(">>>")
        child.send("/set ignore_eos on\r")
        child.expect("(?s)ignore_eos true.*>>>")
        child.send("hello\r")
        child.expect(r"\x1b\[2K[^\x1b\r]{30}")  # The open row has been redrawn.
        child.sendintr()
        child.expect("(?s)stopped; /undo drops this turn.*>>>")
        child.send(f"/save {tmp_path}/chat.json\r/bye\r")
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0
    question, answer = json.loads((tmp_path / "chat.json").read_bytes())["messages"]
    assert question["content"] == "hello"
    assert answer["content"]
    assert "+hello\n" in (tmp_path / "kopitiam-mlx" / "history").read_text()
