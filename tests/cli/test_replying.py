"""`generate` and `chat`, through pipes and on a terminal."""

import os
import re
import sys

import pexpect
import pytest

from kopitiam_mlx.cli import chat, streaming

from ..helpers.chatting import prompt_of, recorded_replies
from ..helpers.scripted_models import write_scripted
from ..helpers.tiny_models import write_tiny


@pytest.fixture
def tiny(tmp_path):
    return write_tiny(tmp_path, "llama")


def test_a_prompt_is_the_same_however_it_is_given(cli, tiny):
    status, out, err = cli("generate", tiny, "-p", "one\n\ntwo", "-n", "8")
    assert status == 0
    assert "reply: 8 tokens" in err
    assert "tokens/s" in err
    for words, piped in (
        (["one\n\ntwo"], b""),
        ([], b"\xef\xbb\xbfone\r\n\r\ntwo\r\n"),
        (["-p", "two"], b"one\n"),
        (["two"], b"one"),
    ):
        assert cli("generate", tiny, "-n", "8", *words, piped=piped)[1] == out
    assert cli("generate", tiny, "two", "-n", "8")[1] != out
    assert "prompt: 3 tokens" in cli("generate", tiny, "123", "--raw", "-n", "1")[2]
    assert "UTF-8" in cli("generate", tiny, piped=b"caf\xe9")[2]
    assert "give the prompt once" in cli("generate", tiny, "a", "-p", "b")[2]


def test_a_seed_repeats_a_sample(cli, tiny):
    options = ("--temp=1", "--top-k=50", "--top-p=0.9", "--min-p=0.01", "--repetition-penalty=1.1", "-n", "12")
    first, again, other = (cli("generate", tiny, "-p", "hi", *options, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_generate_is_greedy_and_chat_samples_as_the_file_says(cli, tmp_path):
    path = write_tiny(tmp_path, "llama", metadata={"general.sampling.temp": 5.0})
    greedy = cli("generate", path, "hi", "-n", "12")[1]
    assert greedy == cli("chat", path, "-n", "12", "--temp=0", piped=b"hi\n")[1]
    assert greedy != cli("chat", path, "-n", "12", "--seed=1", piped=b"hi\n")[1]


def test_a_pipe_gets_reasoning_as_the_model_wrote_it(cli, tmp_path):
    path = write_scripted(tmp_path, ["<think>", "Hm.", "</think>", "Yes"], control=["<think>", "</think>"])
    assert cli("generate", path, "hi")[1] == "<think>Hm.</think>Yes\n"


def test_a_prompt_past_the_context_is_refused(cli, tiny):
    status, out, err = cli("generate", tiny, "-p", "?" * 50, "--context=32")
    assert status == 2
    assert out == ""
    assert "no room in the context of 32" in err


def test_chat_remembers_until_it_is_reset(cli, tiny):
    status, _, err = cli(
        "chat", tiny, "-n", "4", "--temp=0", piped=b"hi\nhi\n" + b"?" * 3000 + b"\n/help\nhi\n/quit\nunread\n"
    )
    assert status == 2
    assert err.count("reply: 4 tokens") == 3
    assert err.count("no room") == 1
    assert "/reset" in err
    out = cli("chat", tiny, "-n", "4", "--temp=0", piped=b"hi\n/reset\nhi\n")[1]
    assert out == cli("generate", tiny, "-p", "hi", "-n", "4")[1] * 2


def test_at_a_full_context_chat_drops_the_oldest_turns_and_keeps_the_system_prompt(cli, tmp_path, monkeypatch):
    path = write_scripted(tmp_path, ["ok"])
    replies = recorded_replies(monkeypatch)
    lines = b"".join(letter * 40 + b"\n" for letter in (b"A", b"B", b"C", b"D"))
    status, out, err = cli("chat", path, "--context=200", "--system=RULES", piped=lines)
    assert status == 0
    assert out == "ok\n" * 4
    assert err.count("dropped the oldest 1 turn") == 2
    assert [word in prompt_of(replies[-1]) for word in ("RULES", "AAA", "BBB", "CCC", "DDD")] == [
        True,
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
def test_after_ctrl_c_and_undo_replies_are_what_they_would_have_been(cli, tmp_path, monkeypatch, variant):
    path = write_tiny(tmp_path, variant)
    replies = []
    stream = streaming.stream

    def interrupted(reply, context):
        if reply.prompt.count(ord("!") - 33) > 9:
            next(piece for piece in reply if piece.text)
            raise KeyboardInterrupt
        stream(reply, context)
        replies.append(reply.tokens)

    monkeypatch.setattr(streaming, "stream", interrupted)
    monkeypatch.setattr(chat, "_is_typed", lambda: True)
    for lines in (["one", "two", "three"], ["one", "!" * 50, "/undo", "two", "three"]):
        monkeypatch.setattr(chat, "_typed", lambda _, lines=lines: lines)
        assert cli("chat", path, "-n", "30", "--seed=3")[2].count("[stopped") == lines.count("/undo")
    assert len(replies) == 6
    assert replies[:3] == replies[3:]


def test_a_broken_template_is_explained_and_a_missing_one_is_chatml(cli, tmp_path):
    for template, wanted, cause in (
        ("{% if %}", 2, "template failed"),
        ("{{ 1 // 0 }}", 2, "template failed"),
        ("", 0, "ChatML"),
    ):
        path = write_tiny(tmp_path, "llama", metadata={"tokenizer.chat_template": template})
        status, _, err = cli("chat", path, "-n", "1", piped=b"hi\n")
        assert status == wanted
        assert cause in err


@pytest.mark.parametrize("terminal", ["xterm", "dumb"])
def test_typing_in_a_terminal(tmp_path, terminal):
    """The template shows only the last message, so the count of a prompt's tokens tells what was sent."""
    path = write_scripted(tmp_path, ["Reply\x1b[2J"], "{{ messages[-1].content }}")
    words = ["-m", "kopitiam_mlx", "chat", str(path), "--backend=mlx"]
    with pexpect.spawn(
        sys.executable,
        words,
        env=os.environ | {"TERM": terminal, "PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": str(tmp_path)},
        timeout=120,
        encoding="utf-8",
    ) as child:

        def sent(*keys):
            for key, prompt in zip(
                keys, [">>>", *(r"\.\.\." if k.endswith("\\\r") else ">>>" for k in keys)], strict=False
            ):
                child.expect(prompt)
                child.send(key)
            child.expect(re.escape("Reply\\x1b[2J"))
            child.expect(r"prompt: (\d+) tokens?,")
            return int(child.match[1])

        assert sent("abc\r") == 3
        assert sent("defg\n") == 4
        assert sent("unwanted\x03", "hi\r") == 2
        assert sent("jk\\\r", "lm\r") == 5
        assert sent("no\x1b\rpqr\r") == 6
        assert sent("stX\x7fu\r") == 3
        assert sent("\x1b[A\x1b[A\r") == 1  # It is in the prefix cache.
        child.expect(">>>")
        child.sendeof()
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0
