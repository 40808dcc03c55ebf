"""The `serve` command's own refusals. Nothing here listens beyond loopback."""

import pytest

from kopitiam_mlx.errors import InputError
from kopitiam_mlx.server import app

from ..helpers.scripted_models import write_scripted


@pytest.fixture
def never_listens(monkeypatch):
    def refuse(host, port):
        raise InputError("it would have listened")

    monkeypatch.setattr(app, "listen", refuse)
    monkeypatch.delenv("KOPITIAM_API_KEY", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_an_address_beyond_loopback_needs_a_choice_about_the_key(cli, never_listens, host):
    status, _, err = cli("serve", "model.gguf", "--host", host)
    assert status == 2
    assert "--no-api-key" in err


@pytest.mark.parametrize("words", [["--host=0.0.0.0", "--api-key=k"], ["--host=0.0.0.0", "--no-api-key"], []])
def test_with_that_choice_or_on_loopback_it_listens(cli, never_listens, words):
    assert "would have listened" in cli("serve", "model.gguf", *words)[2]


def test_an_only_model_that_cannot_load_ends_the_command_with_one_line(cli, tmp_path):
    status, _, err = cli("serve", write_scripted(tmp_path, ["ok"]), "--port=0", "--memory=1K")
    assert status == 2
    assert err.count("\n") == 1
    assert "raise --memory" in err


def test_a_missing_file_among_several_is_refused_at_the_start(cli, tmp_path):
    status, _, err = cli("serve", write_scripted(tmp_path, ["ok"]), tmp_path / "missing.gguf", "--port=0")
    assert status == 2
    assert "missing.gguf" in err


def test_a_time_without_a_known_unit_is_refused(cli):
    assert "such as 90s, 5m or 1h" in cli("serve", "--idle-unload=5y")[2]
