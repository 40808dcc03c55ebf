"""The share of a token's time that is spent outside the model, through the server, for each kind of sampling."""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import kopitiam_mlx as km
from kopitiam_mlx.bench.workloads.presets import PRESETS
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from kopitiam_mlx.server.app import Server, application, listen
from kopitiam_mlx.server.exchange import Service
from kopitiam_mlx.server.guards import Access
from kopitiam_mlx.server.pool import ModelPool
from tests.helpers.real_models import smollm2

PREAMBLE = """# Time outside the model

A reply is streamed from the server to another process, without speculation. The share is the engine's time between the
model's calls, plus all the CPU time of the thread that serves HTTP, over the reply's time. Each is the median of five
replies. The second model is Qwen2.5-1.5B's shape with 250,000 tokens and random weights, whose flat distribution is the
worst case for top-p.

"""
COLUMNS = ["Options", "SmolLM2-135M Q4_K_M", "1.5B Q4_K_M"]
NO_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0}
OPTIONS = {
    "Greedy": {"temperature": 0},
    "The defaults": {},
    "Temperature alone": NO_FILTERS,
    "Top-p alone": NO_FILTERS | {"top_p": 0.9},
    "Penalties, XTC and stop texts": {
        "repeat_penalty": 1.1,
        "frequency_penalty": 0.1,
        "xtc_probability": 0.5,
        "stop": ["@@", "##"],
    },
    "A JSON schema": {"json_schema": {"type": "array", "minItems": 999, "items": {"type": "string"}}},
    "Five log-probabilities": {"top_logprobs": 5},
}
CLIENT = "import sys, urllib.request as web; web.urlopen(sys.argv[1], sys.argv[2].encode()).read()"
MESSAGES = [{"role": "user", "content": "Write a long story about a fox."}]
REPLIES = 5


class ModelCall(NamedTuple):
    """When one call of the model ran, and the HTTP thread's CPU time when it ended."""

    start: float
    end: float
    http_seconds: float


def _record_model_calls(engine, http_thread):
    """Return a list to which each of the engine's calls of its model is added from now on."""
    runner = engine.loop.scheduler.sequences.runner
    forward = runner.forward
    http_clock = time.pthread_getcpuclockid(http_thread.ident)
    calls = []

    def recorded_forward(batch):
        start = time.perf_counter()
        outputs = forward(batch)
        calls.append(ModelCall(start, time.perf_counter(), time.clock_gettime(http_clock)))
        return outputs

    runner.forward = recorded_forward
    return calls


def _fraction_outside_model(calls):
    """It is counted from the end of a reply's first call, which is its prefill."""
    whole = calls[-1].end - calls[0].end
    inside = sum(call.end - call.start for call in calls[1:])
    http = calls[-1].http_seconds - calls[0].http_seconds
    return (whole - inside + http) / whole


def _column(path, tokens):
    """The median fraction for each of OPTIONS, on replies of this many tokens."""
    cells = []
    with km.Engine(*km.load(path), speculate=False) as engine, listen("127.0.0.1", 0) as listener:
        server = Server(application(Service(ModelPool.of_engine(engine, "model")), Access()))
        http_thread = threading.Thread(target=server.run, args=([listener],))
        http_thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
        calls = _record_model_calls(engine, http_thread)
        for options in OPTIONS.values():
            body = {"messages": MESSAGES, "stream": True, "max_tokens": tokens, "ignore_eos": True, "seed": 1} | options
            fractions = []
            for _ in range(REPLIES):
                calls.clear()
                subprocess.run([sys.executable, "-c", CLIENT, url, json.dumps(body)], check=True)
                fractions.append(_fraction_outside_model(calls))
            cells.append(f"{statistics.median(fractions):.1%}")
        server.should_exit = True
        http_thread.join()
    return cells


def measure():
    """The rows of reports/overhead.md."""
    with tempfile.TemporaryDirectory() as folder:
        metadata, tensors = model_contents(PRESETS["qwen2.5-1.5b"]._replace(vocabulary=250_000), "Q4_K_M")
        large = write_gguf(Path(folder) / "model.gguf", "qwen2", tensors, metadata)
        return list(zip(OPTIONS, _column(smollm2("Q4_K_M"), tokens=200), _column(large, tokens=24), strict=True))


if __name__ == "__main__":
    print(*measure(), sep="\n")
