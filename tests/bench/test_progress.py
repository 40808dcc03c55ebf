"""The harness's bar stays on screen."""

from kopitiam_mlx.support.progress import progress_bar


def test_a_bar_within_another_leaves_the_outer_one_showing(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar() as outer:
        outer("checking", 0.5)
        with progress_bar() as inner:
            inner("loading", 0.1)
        last_line = capsys.readouterr().err.rpartition("\x1b[2K")[2]
    assert "checking" in last_line
    assert "50%" in last_line
