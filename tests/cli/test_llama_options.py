"""The options that people bring from llama.cpp."""

import pytest

from kopitiam_mlx.cli import _parser
from kopitiam_mlx.cli.options import settle_model
from kopitiam_mlx.engine.requests import Preparer

from ..helpers.seeing import counted_calls
from ..helpers.tiny_models import write_tiny


def parsed(line):
    arguments = _parser().parse_args(line.split())
    settle_model(arguments)
    return vars(arguments)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("generate -m a.gguf -c 64 -n 5 hi", "generate a.gguf hi --context 64 --max-tokens 5"),
        ("generate hi -hf o/r:Q8_0 -s 3 -t 2", "generate hf:o/r:Q8_0 hi --seed 3 --threads 2"),
        ("chat -m a -c 0 -n -1 -s -1", "chat a"),
        (
            "chat -m a -sys S -md d -mm p --repeat-penalty 2",
            "chat a --system S --draft d --mmproj p --repetition-penalty 2",
        ),
        ("serve -m a -hf o/r -np 4 -a x=a", "serve a hf:o/r --parallel 4 --alias x=a"),
        ("serve a -m b", "serve a b"),
        ("inspect -m a", "inspect a"),
    ],
)
def test_an_option_means_what_it_does_in_llama_cpp(theirs, ours):
    assert parsed(theirs) | {"named_models": None} == parsed(ours) | {"named_models": None}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate a hi -m 100", "to limit a reply to 100 tokens, write -n 100"),
        ("chat a -m b", "takes one MODEL, and got 2"),
        ("chat", "takes one MODEL, and got none"),
        ("generate -m a -fa on", "-fa isn't one of its options"),
        ("serve -m a -ngl 99", "-ngl isn't one of its options"),
        ("generate -m a -f gone.txt", "gone.txt can't be read"),
    ],
)
def test_a_wrong_command_line_says_what_to_write(cli, line, cause):
    status, _, err = cli(*line.split())
    assert status == 2
    assert cause in err


def test_a_prompt_may_come_from_a_file(cli, tmp_path):
    path = write_tiny(tmp_path, "llama")
    (tmp_path / "prompt.txt").write_bytes(b"one\r\n")
    from_file = cli("generate", "-m", path, "-f", tmp_path / "prompt.txt", "two", "-n", "8")
    assert from_file[:2] == cli("generate", path, "one\n\ntwo", "-n", "8")[:2]


@pytest.mark.parametrize(
    ("words", "wanted"), [([], (0, 0, 1)), (["--temp=0.8"], (0.8, 7, 1.5)), (["--temp=1", "--top-k=3"], (1, 3, 1.5))]
)
def test_with_a_temperature_generate_overlays_the_files_defaults(cli, tmp_path, monkeypatch, words, wanted):
    path = write_tiny(tmp_path, "llama", metadata={"general.sampling.top_k": 7, "general.sampling.penalty_repeat": 1.5})
    calls = counted_calls(monkeypatch, Preparer, "jobs")
    cli("generate", path, "hi", "-n", "1", *words)
    options = calls[0][1].options
    assert (options.temperature, options.top_k, options.repetition_penalty) == wanted
