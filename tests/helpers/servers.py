"""Servers for the tests, their clients, and the requests and scripted replies that several test files use."""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time

import anthropic
import httpx
import openai
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.cli import serve
from kopitiam_mlx.cli.served_models import CommandLoader, served_models
from kopitiam_mlx.server.app import Server, application, listen
from kopitiam_mlx.server.exchange import Service
from kopitiam_mlx.server.guards import Access
from kopitiam_mlx.server.pool import ModelPool

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 6}}, "required": ["city"]}

# Replies for scripted models, a token to each piece. The pieces end in awkward places on purpose.
COUNTING = ["One", ", tw", "o, th", "ree", "."]
CALLS = [
    "<tool_call>",
    '\n{"name": "a", "arguments": {"city": ',
    '"Oslo"}}\n</tool_call><tool_call>\n{"name": "b", ',
    '"arguments": {"city": "Rome"}}\n',
    "</tool_call>",
]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


class Clients:
    """OpenAI's, Anthropic's and a plain HTTP client of one server. `service` is None for llama-server."""

    def __init__(self, port, stack, service=None):
        self.port = port
        self.service = service
        url = f"http://127.0.0.1:{port}"
        settings = {"api_key": "key", "max_retries": 0, "timeout": 120}
        self.openai = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", **settings))
        self.anthropic = stack.enter_context(anthropic.Anthropic(base_url=url, **settings))
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=120))

    @property
    def engine(self):
        """The engine of our server's first model."""
        return self.service.pool.models[0].engine

    def model(self, name):
        """One of our server's models."""
        (model,) = [model for model in self.service.pool.models if model.name == name]
        return model

    def states(self):
        """The state of each model, as a client sees it."""
        return {model["id"]: model["status"]["value"] for model in self.http.get("/v1/models").json()["data"]}

    def chat(self, messages=HELLO, **options):
        """A greedy chat completion. A string is one message from the user."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.openai.chat.completions.create(**{"model": "any", "messages": messages, "temperature": 0} | options)

    def complete(self, prompt="hello", **options):
        """A greedy completion."""
        return self.openai.completions.create(**{"model": "any", "prompt": prompt, "temperature": 0} | options)


def our_server(stack, path, backend="cpu", access=None, parallel=32, **settings):
    """Serve a model from a thread until the ExitStack closes, and return its clients."""
    model, tokenizer = km.load(path, dtype="float32", backend=backend)
    engine = stack.enter_context(km.Engine(model, tokenizer, parallel=parallel))
    return _serving(stack, Service(ModelPool.of_engine(engine, path.stem), parallel=parallel, **settings), access)


def pooled_server(stack, *words, access=None, wrap_start=None):
    """The same for `serve`'s arguments. `wrap_start` gets the function that loads a model, and gives another."""
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    arguments = parser.parse_args(["--backend=cpu", "--dtype=float32", *map(str, words)])
    models = served_models(arguments)
    loader = CommandLoader(arguments, models)
    loader.survey_all()
    if wrap_start:
        loader.start = wrap_start(loader.start)
    pool = ModelPool(models, loader, arguments.idle_unload)
    pool.start(lambda error: None)
    clients = _serving(stack, Service(pool), access)
    stack.callback(pool.close)
    return clients


def _serving(stack, service, access):
    listener = stack.enter_context(listen("127.0.0.1", 0))
    server = Server(application(service, access or Access()))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()

    def stop():
        server.should_exit = True
        thread.join()

    stack.callback(stop)
    return Clients(listener.getsockname()[1], stack, service)


def llama_server(stack, path, *options):
    """Run llama-server on a model until the ExitStack closes, and return its clients."""
    program = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
    if not program:
        pytest.skip("llama-server isn't on PATH, or named by LLAMA_SERVER")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", path, "--port", str(port), "--parallel", "4", "--kv-unified", "--offline", *options]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    clients = Clients(port, stack)
    while process.poll() is None:
        with contextlib.suppress(httpx.TransportError):
            if clients.http.get("/health").status_code == 200:
                return clients
        time.sleep(0.05)
    raise RuntimeError("llama-server didn't start")


class HeldLoads:
    """A `wrap_start` that notes each load, and lets it go on only while `may_load` is set."""

    def __init__(self):
        self.names = []
        self.may_load = threading.Event()

    def __call__(self, start):
        def held_start(model, share):
            self.names.append(model.name)
            assert self.may_load.wait(60)
            return start(model, share)

        return held_start


def last_prompt(server, monkeypatch):
    """Returns a function that gives the text of the latest prompt."""
    engine = server.engine
    start = engine.start
    jobs = []

    def record_and_start(new_jobs):
        jobs.extend(new_jobs)
        return start(new_jobs)

    monkeypatch.setattr(engine, "start", record_and_start)
    return lambda: engine.preparer.codec.decode(jobs[-1].reply.prompt)


def held_jobs(server, monkeypatch):
    """Keep jobs from the engine, and return the list that they go to. A test can then write their replies by hand."""
    held = []

    def hold(jobs):
        held.extend(jobs)
        return [job.reply for job in jobs]

    monkeypatch.setattr(server.engine, "start", hold)
    return held


def events_in(lines):
    """The JSON of each server-sent event in these lines."""
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))


def wait_until(condition):
    """Poll a condition, and fail if it hasn't become true within a minute."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
