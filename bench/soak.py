"""Holds many clients against `serve`, with hang-ups and bad bodies. Fails on a wrong reply, or if memory grows.

python -m bench.soak MODEL... [--minutes 10] [--clients 64] [--requests 48] [any options of serve]

Requests are spread over all the models, and one that sees images gets some. This has three take turns in memory:

python -m bench.soak A B VISION --memory 1G --draft SMALL --cache-type q8_0 --cache-dir DIR --backend mlx
"""

import argparse
import asyncio
import base64
import collections
import io
import json
import random
import statistics
import sys
import time
from typing import NamedTuple

import httpx
from PIL import Image

from kopitiam_mlx.bench.contenders.served import served
from kopitiam_mlx.cli.options import size

# Memory may grow by this factor from the second round to the last. The first fills the prefix cache.
MOST_GROWTH = 1.03
ROUNDS = 3
# Tokenizers, bodies and template workers may take this much, over what the server takes with no model.
MOST_BYTES_BESIDE_BUDGET = 200e6
IDLE_UNLOAD = "3s"  # With several models, memory is compared between rounds, once they have all been unloaded.
CACHE_MEMORY = "128M"  # By default the prefix cache may take all free memory, and would look like a leak as it filled.
TOPICS = ["tides", "bread", "chess", "volcanoes", "sorting", "bees", "trains", "glass"]
BAD_BODIES = [b"{", b"\xff\x1b[2J", b"[]", b'{"messages": 5}', b'{"a":' + b"[" * 50_000, b" " * 300_000]
# Each has its probability.
BEHAVIOURS = {"bad body": 0.15, "hang up on a stream": 0.15, "hang up": 0.1, "read the reply": 0.6}
MEAN_SECONDS_TO_HANG_UP = 2


class KnownRequest(NamedTuple):
    """A seeded request, and the reply that it got while the server had no other."""

    path: str
    body: dict
    reply: str


def _path_and_body(number):
    """The requests vary in their API, topic, length and temperature."""
    question = f"Tell me about {TOPICS[number % len(TOPICS)]}. " + "Keep it plain and short. " * (number % 5 * 6)
    messages = [{"role": "user", "content": question}]
    forms = [
        ("chat/completions", {"messages": messages, "repeat_penalty": 1.1}),
        ("messages", {"messages": messages}),
        ("responses", {"input": question}),
        ("completions", {"prompt": question, "stop": ["the end"]}),
        ("chat/completions", {"messages": messages, "response_format": {"type": "json_object"}}),
    ]
    path, body = forms[number % len(forms)]
    return f"/v1/{path}", body | {"seed": number, "temperature": number % 3 / 2, "max_tokens": 8 + number}


def _path_and_body_with_image(number):
    """Requests share four pictures, so that some find theirs in a cache."""
    file = io.BytesIO()
    Image.linear_gradient("L").rotate(number % 4 * 90).resize((96, 64)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": parts}], "seed": number, "max_tokens": 8}
    return "/v1/chat/completions", body


def _text_of(event):
    """The text in one event of any of the APIs' streams."""
    if choices := event.get("choices"):
        return choices[0].get("text") or choices[0].get("delta", {}).get("content") or ""
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("text", "")


async def _streamed_reply(http, path, body):
    """The reply's text, or None if it gave way to another model's request. Any other error is raised."""
    async with http.stream("POST", path, json=body | {"stream": True}) as response:
        if response.is_error:
            raise RuntimeError((await response.aread()).decode())
        lines = [line async for line in response.aiter_lines() if line.startswith("data: {")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    if error := events[-1].get("error") or events[-1].get("response", {}).get("error"):
        if "other models hold the memory" not in error["message"]:
            raise RuntimeError(error["message"])
        return None
    return "".join(map(_text_of, events))


async def _models(http):
    return (await http.get("/v1/models")).json()["data"]


async def _known_requests(http, models, count):
    known = []
    for number in range(count):
        model = models[number * len(models) // count]
        has_image = "image" in model["architecture"]["input_modalities"] and number % 3 == 0
        path, body = _path_and_body_with_image(number) if has_image else _path_and_body(number)
        body["model"] = model["id"]
        reply = await _streamed_reply(http, path, body)
        assert reply
        known.append(KnownRequest(path, body, reply))
    return known


async def _run_client(http, known, rng, deadline, outcomes):
    while time.monotonic() < deadline:
        request = rng.choice(known)
        (behaviour,) = rng.choices(list(BEHAVIOURS), BEHAVIOURS.values())
        if behaviour == "bad body":
            response = await http.post(request.path, content=rng.choice(BAD_BODIES))
            outcomes["refused" if response.status_code == 400 else "WRONG"] += 1
        elif behaviour == "read the reply":
            reply = await _streamed_reply(http, request.path, request.body)
            outcomes[{request.reply: "right", None: "gave way"}.get(reply, "WRONG")] += 1
        else:
            endless = {"max_tokens": -1, "stream": behaviour == "hang up on a stream", "seed": rng.randrange(10**6)}
            posting = asyncio.create_task(http.post(request.path, json=request.body | endless))
            await asyncio.wait([posting], timeout=rng.expovariate(1 / MEAN_SECONDS_TO_HANG_UP))
            if posting.cancel():
                outcomes["hung up"] += 1


def _resident_bytes(server):
    return sum(process.memory_info().rss for process in (server, *server.children()))


async def _round(runs, server):
    """Run the clients, and return the server's memory once a second."""
    all_clients = asyncio.gather(*runs)
    samples = []
    while not all_clients.done():
        samples.append(_resident_bytes(server))
        await asyncio.wait([all_clients], timeout=1)
    all_clients.result()
    return samples


async def _bytes_with_no_model(http, server):
    while any(model["status"]["value"] != "unloaded" for model in await _models(http)):
        await asyncio.sleep(0.2)
    await asyncio.sleep(2)  # A model is reported as unloaded before its caches are saved and its memory is freed.
    return server.memory_info().rss  # Its template workers are left out, since any busy moment may start another.


async def soak(http, server, arguments):
    """Whether every reply was right and the server's memory stayed level. `server` is its `psutil.Process`."""
    outcomes = collections.Counter()
    levels = []
    peak = 0
    models = await _models(http)
    known = await _known_requests(http, models, arguments.requests)
    generators = [random.Random(seed) for seed in range(arguments.clients)]
    for _ in range(ROUNDS):
        deadline = time.monotonic() + 60 * arguments.minutes / ROUNDS
        samples = await _round([_run_client(http, known, rng, deadline, outcomes) for rng in generators], server)
        peak = max(peak, *samples)
        levels.append(await _bytes_with_no_model(http, server) if len(models) > 1 else statistics.median(samples))
    print(dict(outcomes), "MB for each round:", *(round(level / 1e6) for level in levels), "peak:", round(peak / 1e6))
    is_within_budget = True
    if arguments.memory and len(models) > 1:
        is_within_budget = peak <= levels[-1] + arguments.memory + MOST_BYTES_BESIDE_BUDGET
    return outcomes["right"] and not outcomes["WRONG"] and levels[-1] <= MOST_GROWTH * levels[-2] and is_within_budget


async def _main(arguments, serve_arguments):
    budget = ["--memory", arguments.memory] if arguments.memory else []
    with served("--cache-memory", CACHE_MEMORY, "--idle-unload", IDLE_UNLOAD, *budget, *serve_arguments) as server:
        url = f"http://127.0.0.1:{server.port}"
        async with httpx.AsyncClient(base_url=url, timeout=600, limits=httpx.Limits(max_connections=None)) as http:
            return await soak(http, server.process, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=48, help="how many different ones there are")
    parser.add_argument("--memory", type=size)
    sys.exit(0 if asyncio.run(_main(*parser.parse_known_args())) else 1)
