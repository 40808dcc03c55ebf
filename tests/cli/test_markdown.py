"""Markdown as it streams, read back from an emulated terminal."""

import io
import re

import pyte
import pytest
from rich.console import Console
from rich.live import Live

from kopitiam_mlx.cli.terminal import markdown
from kopitiam_mlx.cli.terminal.display import ReplyDisplay
from kopitiam_mlx.engine.reply import Piece

WIDTH = 30
HEIGHT = 6


def written(text, step=3, reasoning=""):
    """All that goes to the terminal, if there is a frame for every `step` characters."""
    file = io.StringIO()
    console = Console(
        file=file, force_terminal=True, color_system="standard", width=WIDTH, height=HEIGHT, _environ={"TERM": "xterm"}
    )
    with Live(console=console, auto_refresh=False, transient=True) as live:
        display = ReplyDisplay(live)
        display.add([Piece(0, "", reasoning, [], "", None)])
        for start in range(0, len(text), step):
            display.add([Piece(0, text[start : start + step], "", [], "", None)])
        display.finish()
    return file.getvalue()


def cells_of(text, **options):
    """The rows that have scrolled away, and then those above the cursor."""
    screen = pyte.HistoryScreen(WIDTH, HEIGHT, history=1000)
    pyte.Stream(screen).feed(written(text, **options).replace("\n", "\r\n"))
    rows = [*screen.history.top, *(screen.buffer[row] for row in range(screen.cursor.y))]
    return [[row[column] for column in range(WIDTH)] for row in rows]


def rows_of(text, **options):
    return ["".join(cell.data for cell in row).rstrip() for row in cells_of(text, **options)]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("## A **bold** `x*y*z`\n\nB\nC", ["A bold x*y*z", "", "B", "C"]),
        ("- one two three four five six seven\n  12. x", ["• one two three four five six", "  seven", "  12. x"]),
        ("> one two three four five six seven", ["▌ one two three four five six", "▌ seven"]),
        ("```py\n# *a*\n\t- b\n```\n# c", ["```py", "# *a*", "    - b", "```", "c"]),
        ("````\n```\n*a*\n````", ["````", "```", "*a*", "````"]),
        ("|a|b|\n|-|-:|\n|**xx**|100|\nend", ["a      b", "────────", "xx   100", "end"]),
        ("|a|\n|-|\n|1|2|", ["|a|", "|-|", "|1|2|"]),
        ("***", ["─" * WIDTH]),
        ("\\*a\\*", ["*a*"]),
    ],
)
@pytest.mark.parametrize("step", [1, 1000])
def test_markdown_is_laid_out(text, rows, step):
    assert rows_of(text, step=step) == rows


@pytest.mark.parametrize(
    "text",
    [
        "List<T> <!-- a --> &#x202e;",
        "2*3*4 __init__ a_b_c",
        r"\(x\) C:\.a",
        "[a](http://b/_c_) ![d](e)",
        "[a]: b",
        "[red]:x:",
    ],
)
def test_what_markdown_would_hide_is_shown(text):
    assert rows_of(text) == [text]


@pytest.mark.parametrize("form", ["{}", "```raw\n{}\nText\t'\\x1b[2J'", "|{}|\n|-|", "**{}** [a](http://b)"])
def test_no_escape_sequence_of_a_models_reaches_the_terminal(form):
    ours = r"\x1b\[([\d;]*m|2K|1A|\?25[lh])"
    rest = re.sub(ours, "", written(form.format("\x1b]8;;x\x07\x9b2J\u202e")))
    assert not set(rest) & set("\x1b\x07\x9b\u202e")


def test_emphasis_and_code_have_their_styles():
    (prose,) = cells_of("a **b** *c*")
    assert [(cell.bold, cell.italics) for cell in prose[:5:2]] == [(False, False), (True, False), (False, True)]
    code = cells_of('```python\nif x: """\n\nif\n"""')
    assert code[1][0].fg != "default"
    assert code[3][0].fg == code[1][6].fg != code[1][0].fg  # The second `if` is inside the string.


def test_reasoning_is_dim_and_a_blank_line_follows_it():
    assert rows_of("Yes", reasoning="Hm.") == ["Hm.", "", "Yes"]
    assert "\x1b[2mHm." in written("Yes", reasoning="Hm.")


@pytest.mark.parametrize("separator", [" ", "\n", "\n- "])
def test_a_reply_taller_than_the_screen_has_each_word_once(separator):
    words = [f"w{number}" for number in range(200)]
    rows = rows_of(separator.join(f"**{word}**" for word in words), step=23)
    assert " ".join(rows).replace("•", "").split() == words


def test_a_long_line_wraps_as_if_it_had_come_at_once():
    line = "- " + "some **bold words** and " * 70
    assert rows_of(line, step=31) == rows_of(line + "\n", step=10_000)


def test_a_frames_work_does_not_grow_with_the_reply(monkeypatch):
    lengths = []
    styled = markdown.styled
    monkeypatch.setattr(markdown, "styled", lambda source: lengths.append(len(source)) or styled(source))
    written("word " * 1000 + "x" * 3000, step=100)
    assert max(lengths) < 1000
