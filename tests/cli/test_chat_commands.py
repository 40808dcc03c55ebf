"""The commands of `chat`."""

import pytest

from kopitiam_mlx.cli import chat, streaming
from kopitiam_mlx.engine.requests import Preparer

from ..helpers.chatting import prompt_of, recorded_replies
from ..helpers.scripted_models import write_scripted
from ..helpers.seeing import counted_calls

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("model"), ["ok", "yes"], TEMPLATE)


@pytest.fixture
def talk(cli, model, monkeypatch):
    """Runs a chat of these lines, and returns the prompts that the model got and standard error."""
    replies = recorded_replies(monkeypatch)

    def run(*lines, words=()):
        replies.clear()
        _, _, err = cli("chat", model, "--backend=mlx", *words, piped="\n".join(lines).encode())
        return list(map(prompt_of, replies)), err

    return run


@pytest.mark.parametrize(
    ("lines", "last_prompt"),
    [
        (["A", "B", "/undo", "C"], "u:A;a:okyes;u:C;"),
        (["A", "B", "/retry"], "u:A;a:okyes;u:B;"),
        (["A", "/regen", "B"], "u:A;a:okyes;u:B;"),
        (["A", "/system S", "B"], "s:S;u:A;a:okyes;u:B;"),
        (["/system S", "A", "/clear", "B"], "s:S;u:B;"),
        (["/system S", "/system none", "A"], "u:A;"),
        (["A", "/bye", "B"], "u:A;"),
        (["/usr/bin is?"], "u:/usr/binis?;"),
        ([" /bye"], "u:/bye;"),
    ],
)
def test_a_command_changes_what_the_model_gets(talk, lines, last_prompt):
    assert talk(*lines)[0][-1] == last_prompt


def test_a_wrong_command_is_refused_and_never_sent(talk):
    causes = {
        "/retyr": "did you mean /retry?",
        "/zzz now": "/help lists them",
        "/undo": "nothing to undo",
        "/undo 2": "write /undo alone",
        "/retry": "no message to answer again",
        "/read": "write /read FILE",
        "/read gone.txt": "gone.txt can't be read",
        "/save x.json": "nothing to save",
        "/set temprature 1": "did you mean temperature?",
        "/set top_p 2": "top_p: Expected",
        "/set think maybe": "think: Expected",
        "/set seed": "write /set seed VALUE",
    }
    prompts, err = talk(*causes)
    assert prompts == []
    for line, cause in zip(err.splitlines(), causes.values(), strict=True):
        assert cause in line


def test_settings_overlay_the_defaults_until_they_are_put_back(talk, monkeypatch):
    calls = counted_calls(monkeypatch, Preparer, "jobs")
    talk("/set parameter temp .25", "/set top-k=3", "/set think off", "A", "/set top_k default", "/set top_p 7", "B")
    first, second = (request for _, request in calls)
    assert (first.options.temperature, first.options.top_k, first.prompt.think) == (0.25, 3, False)
    assert (second.options.temperature, second.options.top_k, second.options.top_p) == (0.25, 40, 0.95)


def test_a_retry_has_another_seed(talk, monkeypatch):
    calls = counted_calls(monkeypatch, Preparer, "jobs")
    talk("A", "/retry", words=["--seed=5"])
    assert [request.options.seed for _, request in calls] == [5, 6]


def test_a_file_goes_with_the_next_message_only(talk, tmp_path):
    (tmp_path / "my notes").write_bytes(b"\xef\xbb\xbfNOTE\r\n")
    (tmp_path / "binary").write_bytes(b"a\0b")
    read = f"/read '{tmp_path}/my notes'"
    prompts, err = talk(read, "/undo", f"/read {tmp_path}/binary", read, "A", "B")
    assert prompts[-1] == "u:---mynotes---NOTE---endofmynotes---A;a:okyes;u:B;"
    assert "binary isn't text" in err


def test_turns_that_left_the_context_are_still_saved(talk, tmp_path):
    path = tmp_path / "chat.json"
    prompts, _ = talk(*(letter * 40 for letter in "ABCD"), f"/save {path}", words=["--context=150"])
    assert "AAA" not in prompts[-1]
    assert talk(f"/load {path}", "/retry", words=["--context=150"])[0] == prompts[-1:]
    assert "AAA" in talk(f"/load {path}", "E")[0][0]


@pytest.mark.parametrize(("pieces_said", "next_prompt"), [(1, "u:A;a:ok;u:B;"), (0, "u:B;")])
def test_ctrl_c_keeps_a_reply_that_has_said_something(talk, monkeypatch, pieces_said, next_prompt):
    stream = streaming.stream

    def interrupted_once(reply, _):
        monkeypatch.setattr(streaming, "stream", stream)
        del reply.wait().pieces[pieces_said:]
        raise KeyboardInterrupt

    monkeypatch.setattr(streaming, "stream", interrupted_once)
    monkeypatch.setattr(chat, "_is_typed", lambda: True)
    monkeypatch.setattr(chat, "_typed", lambda _: ["A", "B"])
    assert talk()[0] == [next_prompt]
