"""Images in `generate` and `chat`."""

import shlex

import pytest

from kopitiam_mlx.cli import chat, streaming
from kopitiam_mlx.cli.images import with_dropped_files

from ..helpers.seeing import picture
from ..helpers.vision_oracle import vision_oracle

MODEL = vision_oracle("qwen3vl").path
ROW_ID = 318
ROWS = 18


@pytest.fixture
def shot(tmp_path):
    path = tmp_path / "Bob's shot (2) at 9.41\N{NARROW NO-BREAK SPACE}AM.png"
    path.write_bytes(picture(0))
    return path


@pytest.fixture
def rows_in_prompts(monkeypatch):
    counts = []
    stream = streaming.stream

    def counting(reply, context):
        counts.append(reply.prompt.count(ROW_ID))
        stream(reply, context)

    monkeypatch.setattr(streaming, "stream", counting)
    return counts


def test_generate_takes_several_images(cli, shot, rows_in_prompts):
    assert cli("generate", MODEL, "WHY?", "--image", shot, "--image", shot, "-n", "1")[0] == 0
    assert rows_in_prompts == [2 * ROWS]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--no-mmproj"], "takes only text"),
        (["--raw"], "--image needs the chat template"),
        (["--image", "gone.png"], "gone.png can't be read"),
        (["--image", MODEL], "qwen3vl.gguf: "),
        (["--mmproj", vision_oracle("gemma3").mmproj], "mmproj-gemma3.gguf"),
    ],
)
def test_generate_says_what_is_wrong(cli, shot, words, cause):
    status, _, err = cli("generate", MODEL, "WHY?", "--image", shot, *words)
    assert status == 2
    assert cause in err


def test_chat_sends_an_image_with_the_next_message_and_opens_no_other_piped_path(cli, shot, rows_in_prompts):
    lines = f"/image {shot}\nWHY?\nAND?\n/reset\n{shlex.quote(str(shot).replace(chr(39), ''))} NOW?\n"
    shot.with_name(shot.name.replace("'", "")).write_bytes(picture(1))
    assert cli("chat", MODEL, "-n", "1", piped=lines.encode())[0] == 0
    assert rows_in_prompts == [ROWS, ROWS, 0]


def test_a_file_dropped_into_chat_is_sent(cli, shot, rows_in_prompts, monkeypatch):
    monkeypatch.setattr(chat, "_is_typed", lambda: True)
    monkeypatch.setattr(chat, "_typed", lambda _: [f'"{shot}" ', f"AND {shot.as_uri()} ?"])
    cli("chat", MODEL, "-n", "1")
    assert rows_in_prompts == [2 * ROWS]


def as_terminal_app(path):
    return "".join(f"\\{character}" if character in " '()" else character for character in str(path))


def as_gnome_terminal(path):
    return "'" + str(path).replace("'", "'\\''") + "'"


@pytest.mark.parametrize("written", [as_terminal_app, as_gnome_terminal])
def test_each_terminals_way_to_write_a_path_is_read(shot, written):
    assert with_dropped_files(f"what's in {written(shot)} here?") == ("what's in here?", [shot])


def test_a_path_that_is_not_an_image_on_disk_stays_text(tmp_path):
    (tmp_path / "notes.txt").touch()
    text = f"is {tmp_path}/notes.txt like {tmp_path}/gone.png or /{'x' * 5000}.png"
    assert with_dropped_files(text) == (text, [])
