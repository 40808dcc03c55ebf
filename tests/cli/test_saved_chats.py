"""Chats in files, which every release must open."""

import json
from pathlib import Path

import pytest

from kopitiam_mlx.cli.saved_chats import load_chat, save_chat
from kopitiam_mlx.errors import InputError, ReportError

from ..helpers.chatting import recorded_replies
from ..helpers.scripted_models import write_scripted
from ..helpers.seeing import data_url, picture
from ..helpers.vision_oracle import vision_oracle

SAVED = Path(__file__).parents[1] / "data" / "saved-chat.json"
SEEING = vision_oracle("qwen3vl").path
HELLO = [{"role": "user", "content": "Héllo"}]


def test_the_first_releases_chat_opens_and_is_saved_again_whole(cli, tmp_path):
    status, _, err = cli("chat", SEEING, piped=f"/load {SAVED}\n/save {tmp_path}/again.json".encode())
    assert status == 0
    assert "loaded 2 turns and a system prompt" in err
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(SAVED.read_bytes())


def test_an_image_is_saved_inside_the_file_and_sent_again(cli, tmp_path, monkeypatch):
    replies = recorded_replies(monkeypatch)
    (tmp_path / "a.png").write_bytes(picture(0))
    lines = f"/image {tmp_path}/a.png\nWHY?\n/save {tmp_path}/c.json\n/reset\n/load {tmp_path}/c.json\n/retry"
    assert cli("chat", SEEING, "-n", "1", piped=lines.encode())[0] == 0
    assert replies[0].prompt == replies[1].prompt
    assert json.loads((tmp_path / "c.json").read_bytes())["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": data_url(picture(0))}},
        {"type": "text", "text": "WHY?"},
    ]


def test_reasoning_is_saved_and_a_chat_that_the_model_cannot_take_changes_nothing(cli, tmp_path):
    model = write_scripted(tmp_path, ["<think>", "Hm.", "</think>", "Yes"], control=["<think>", "</think>"])
    _, _, err = cli("chat", model, piped=f"Héllo\n/load {SAVED}\n/save {tmp_path}/c.json".encode())
    assert "saved-chat.json: this model takes only text" in err
    answer = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    assert json.loads((tmp_path / "c.json").read_bytes()) == {"messages": [*HELLO, answer]}


def test_a_saved_chat_can_name_no_file_for_an_image(cli, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    part = {"type": "image_url", "image_url": {"url": (tmp_path / "a.png").as_uri()}}
    (tmp_path / "c.json").write_text(json.dumps([{"role": "user", "content": [part]}]))
    assert "c.json: an image must be inline" in cli("chat", SEEING, piped=f"/load {tmp_path}/c.json".encode())[2]


def test_a_file_is_private_and_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "c.json"
    path.write_text("mine")
    with pytest.raises(ReportError, match="/save --force"):
        save_chat(path, HELLO, replace=False)
    assert path.read_text() == "mine"
    save_chat(path, HELLO, replace=True)
    assert load_chat(path).messages == HELLO
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("document", [HELLO, {"messages": HELLO}])
def test_other_programs_files_open(tmp_path, document, encoding):
    path = tmp_path / "c.json"
    path.write_text(json.dumps(document, ensure_ascii=False), encoding)
    assert load_chat(path).messages == HELLO


def test_fields_that_the_model_will_not_see_are_named(tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps({"system": "S", "messages": [HELLO[0] | {"images": ["AA=="], "refusal": None}]}))
    assert load_chat(path).unused_fields == ["images", "system"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "isn't JSON"),
        ("{}\n{}", "line 2"),
        pytest.param("[" * 100_000, "isn't JSON", id="deep"),
        ("{}", "missing required field `messages`"),
        ("[]", "length >= 1"),
        ('[{"role": "user", "content": 3}]', r"messages\[0\].content"),
        ('[{"role": "human", "content": "a"}]', "the role 'human'"),
        ('[{"role": "user", "content": "\\ud800"}]', "valid UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, text, cause):
    path = tmp_path / "c.json"
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        load_chat(path)
