"""The commands in several real processes on loopback."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from kopitiam_mlx.distributed import ring

from ..helpers.builders import ROOT
from ..helpers.pipelines import WAIT_SECONDS, free_ports, launched
from ..helpers.tiny_models import write_tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), "llama", "Q4_0", depth=3)


def command(*words):
    return ["-m", "kopitiam_mlx", *words, "--backend=cpu"]


def two_neighbouring_ports():
    while True:
        (port,) = free_ports(1)
        with socket.socket() as probe:
            if port < 65535 and probe.connect_ex(("127.0.0.1", port + 1)):
                return port


def test_under_mlx_launch_generate_prints_one_machines_reply_once(model, cli):
    words = ["generate", str(model), "hello", "--raw", "--max-tokens=6"]
    launcher = [Path(sys.executable).with_name("mlx.launch"), "-n", "2", "--backend", "ring"]
    launcher += ["--starting-port", str(two_neighbouring_ports()), "--", sys.executable, *command(*words)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(launcher, cwd=ROOT, text=True, **pipes) as process:
        out = process.stdout.read()  # Standard input stays open, as a terminal's would.
        err = process.stderr.read()
    assert out == cli(*words, "--backend=cpu")[1]
    assert err.count("the processes hold layers") == 1
    assert "exited with code" not in err


def test_chat_reads_plain_lines_and_all_end_when_it_does(model, tmp_path):
    with launched(tmp_path, [command("chat", model, "--max-tokens=2")] * 2) as (first, second):
        first.stdin.write("hello\n/quit\n")
        first.stdin.flush()
        assert first.wait(WAIT_SECONDS) == 0
        assert "reply: 2 tokens" in first.stderr.read()
        assert second.communicate(timeout=WAIT_SECONDS) == ("", "")
        assert second.returncode == 0


def test_an_option_that_cannot_work_is_refused_by_name_and_once(model, tmp_path):
    with launched(tmp_path, [command("generate", model, "hi", "--cache-dir", tmp_path)] * 2) as (first, second):
        assert "--cache-dir can't be used" in first.communicate(timeout=WAIT_SECONDS)[1]
        assert second.communicate(timeout=WAIT_SECONDS) == ("", "")
        assert second.returncode == 2


def test_when_a_process_dies_a_request_fails_and_the_rest_end(model, tmp_path):
    with launched(tmp_path, [command("serve", model, "--port=0")] * 3) as (first, second, third):
        address = next(match[1] for line in first.stderr if (match := re.search(r"(http://\S+/v1)$", line)))
        body = {"prompt": "hello", "max_tokens": 5000, "ignore_eos": True, "stream": True, "speculate": False}
        with httpx.stream("POST", f"{address}/completions", json=body, timeout=WAIT_SECONDS) as answer:
            lines = answer.iter_lines()
            next(lines)
            second.kill()
            assert "some of the model's layers has ended" in "".join(lines)
        assert [process.wait(WAIT_SECONDS) for process in (first, third)] == [2, 2]


def test_a_neighbour_that_falls_silent_is_given_up_on(tmp_path):
    program = f"""
import os, time
from {ring.__name__} import Ring
ring = Ring(on_lost=lambda: os._exit(7))
ring.receive(patience=0) if ring.rank == 0 else time.sleep({WAIT_SECONDS})
"""
    with launched(tmp_path, [["-c", program]] * 2) as (first, _):
        assert first.wait(WAIT_SECONDS) == 7
