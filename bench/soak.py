"""Holds many clients against `serve`, with hang-ups and bad bodies. Fails on a wrong reply, or if memory grows.

python -m bench.soak MODEL [--minutes 10] [--clients 64] [any options of serve]
"""

import argparse
import asyncio
import collections
import json
import random
import statistics
import sys
import time

import httpx
import psutil

from kopitiam_mlx.bench.contenders.served import served

GROWTH = 1.03  # from the second third of the run to the last; the first fills the prefix cache
TOPICS = ["tides", "bread", "chess", "volcanoes", "sorting", "bees", "trains", "glass"]
BAD_BODIES = [b"{", b"\xff\x1b[2J", b"[]", b'{"messages": 5}', b'{"a":' + b"[" * 50_000, b" " * 300_000]


def requests() -> list[tuple[str, dict]]:
    listed = []
    for number in range(48):
        asked = f"Tell me about {TOPICS[number % 8]}. " + "Keep it plain and short. " * (number % 5 * 6)
        messages, common = [{"role": "user", "content": asked}], {"seed": number, "temperature": number % 3 / 2}
        path, body = [
            ("chat/completions", {"messages": messages, "repeat_penalty": 1.1}),
            ("messages", {"messages": messages}),
            ("responses", {"input": asked}),
            ("completions", {"prompt": asked, "stop": ["the end"]}),
            ("chat/completions", {"messages": messages, "response_format": {"type": "json_object"}}),
        ][number % 5]
        listed.append((f"/v1/{path}", body | common | {"max_tokens": 8 + number}))
    return listed


def text_of(event: dict) -> str:
    if choices := event.get("choices"):
        return choices[0].get("text") or choices[0].get("delta", {}).get("content") or ""
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("text", "")


async def streamed(http: httpx.AsyncClient, path: str, body: dict) -> str:
    async with http.stream("POST", path, json=body | {"stream": True}) as response:
        response.raise_for_status()
        lines = [line async for line in response.aiter_lines() if line.startswith("data: {")]
    return "".join(text_of(json.loads(line[6:])) for line in lines)


async def soak(url: str, server: psutil.Process, clients: int, seconds: float) -> bool:
    counts, sizes = collections.Counter(), []
    async with httpx.AsyncClient(base_url=url, timeout=600, limits=httpx.Limits(max_connections=None)) as http:
        known = [(path, body, await streamed(http, path, body)) for path, body in requests()]
        assert all(text for *_, text in known)
        end = time.monotonic() + seconds

        async def client(rng: random.Random) -> None:
            while time.monotonic() < end:
                (path, body, wanted), kind = rng.choice(known), rng.random()
                if kind < 0.15:
                    status = (await http.post(path, content=rng.choice(BAD_BODIES))).status_code
                    counts["refused" if status == 400 else "WRONG"] += 1
                elif kind < 0.4:
                    endless = body | {"max_tokens": -1, "stream": kind < 0.3, "seed": rng.randrange(10**6)}
                    request = asyncio.create_task(http.post(path, json=endless))
                    await asyncio.wait([request], timeout=rng.expovariate(0.5))
                    counts["hung up"] += request.cancel()
                else:
                    counts["right" if await streamed(http, path, body) == wanted else "WRONG"] += 1

        everyone = asyncio.gather(*(client(random.Random(seed)) for seed in range(clients)))
        while not everyone.done():
            sizes.append(sum(process.memory_info().rss for process in (server, *server.children())) / 1e6)
            await asyncio.wait([everyone], timeout=1)
        everyone.result()
    thirds = [statistics.median(sizes[part * len(sizes) // 3 : (part + 1) * len(sizes) // 3]) for part in range(3)]
    print(dict(counts), "median MB in each third:", *map(round, thirds))
    return not counts["WRONG"] and thirds[2] <= GROWTH * thirds[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    arguments, words = parser.parse_known_args()
    with served(*words) as (port, process):
        url = f"http://127.0.0.1:{port}"
        sys.exit(not asyncio.run(soak(url, process, arguments.clients, 60 * arguments.minutes)))
