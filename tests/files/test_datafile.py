"""Reading a file, by itself and while it is held open for loading."""

import contextlib
import fcntl
import mmap
import os

import numpy as np
import psutil
import pytest

from kopitiam_mlx import ModelFileError
from kopitiam_mlx.files.datafile import DataFile

PAGE = mmap.PAGESIZE
CONTENT = np.random.default_rng(0).bytes(3 * PAGE + 17)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(CONTENT)
    return DataFile(tmp_path / "data")


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize(("offset", "size"), [(0, 0), (0, PAGE), (PAGE - 1, 2), (5, 3 * PAGE + 12), (3 * PAGE, 17)])
def test_a_read_gives_exactly_the_bytes_asked_for(file, is_held, offset, size):
    with file.held_open() if is_held else contextlib.nullcontext():
        assert file.read(offset, size).tobytes() == CONTENT[offset : offset + size]


def test_a_short_read_is_continued(file, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, at: preadv(descriptor, [buffers[0][:1000]], at))
    assert file.read(7, 2 * PAGE).tobytes() == CONTENT[7 : 7 + 2 * PAGE]


def test_a_read_past_the_end_is_refused(file):
    with pytest.raises(ModelFileError, match="cut short"):
        file.read(3 * PAGE, 18)


def test_a_held_file_is_not_opened_again(file):
    with file.held_open():
        file.path.unlink()
        assert file.read(1, 2).tobytes() == CONTENT[1:3]


def test_a_held_file_is_closed_afterwards(file):
    with file.held_open():
        file.read(0, 1)
    assert str(file.path) not in [opened.path for opened in psutil.Process().open_files()]


def test_a_held_file_that_is_overwritten_is_refused(file):
    with file.held_open():
        file.path.write_bytes(CONTENT + b"more")
        with pytest.raises(ModelFileError, match="changed after it was opened"):
            file.read(0, 1)


def test_a_held_file_bypasses_the_page_cache_where_the_system_can(file, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_NOCACHE", 48, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda stream, *arguments: calls.append(arguments))
    with file.held_open():
        assert calls == [(48, 1)]
