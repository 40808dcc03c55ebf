"""What each process holds, and what crosses the link, when SmolLM2-1.7B is split among processes on loopback."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import psutil

import kopitiam_mlx as km
from kopitiam_mlx.distributed.joining import Member, ShareSettings
from kopitiam_mlx.distributed.messages import RingMessage
from kopitiam_mlx.distributed.ring import Ring
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models import load_for_engine
from tests.helpers.pipelines import launched, tokenizer_of
from tests.helpers.real_models import smollm2

PROMPT = list(range(1000, 1256))
TOKENS = 32
COLUMNS = [
    "Processes",
    "Layers",
    "Weights, MB",
    "Resident memory, MB",
    "Bytes sent for a decoded token",
    "Bytes sent for a prompt's token",
    "Round trips for a decoded token",
]
PREAMBLE = f"""# One model in several processes

The model is SmolLM2-1.7B Q4_K_M on the `cpu` backend, in real processes on one machine's loopback. It has not been run
across real Macs, and nothing here is a speed. A prompt of {len(PROMPT)} tokens gets a reply of {TOKENS}, without
speculation, and the reply is the same in every row. Memory is read after it. A list has a figure for each process. The
bytes are those of the busiest link, and leave out TCP's headers and the heartbeats of idle time.

"""


def reply_of(model, **settings):
    with km.Engine(model, tokenizer_of(model), speculate=False, **settings) as engine:
        return engine.complete(PROMPT, max_tokens=TOKENS, temperature=0, ignore_eos=True).wait().tokens


def count_steps(ring, sizes):
    """Note the bytes of each message that has a step, under whether it is a prefill."""
    send = ring.send

    def counting(message, patience):
        before = ring.bytes_sent
        send(message, patience)
        for segment in RingMessage.decode(message).segments:
            sizes["prefill" if segment.is_prompt else "decode"].append(ring.bytes_sent - before)

    ring.send = counting


def run_one_process(processes):
    path = smollm2("Q4_K_M", "1.7B")
    found = {"prefill": [], "decode": []}
    if processes == 1:
        model, _ = load_for_engine(path, backend="cpu")
        found |= {"layers": model.description.depth, "weights": model.runtime.footprint.weight_bytes}
        found["reply"] = reply_of(model)
    else:
        ring = Ring(on_lost=lambda: None)
        count_steps(ring, found)
        member = Member(ring, open_model(path), ShareSettings("cpu"))
        found |= {"layers": len(member.layers[ring.rank]), "weights": member.model.runtime.footprint.weight_bytes}
        if ring.rank:
            member.follow()
        else:
            runner, budget = member.lead()
            with contextlib.closing(runner):
                found["reply"] = reply_of(member.model, memory=budget)
    print(json.dumps(found | {"resident": psutil.Process().memory_info().rss}))


def measure():
    rows = []
    replies = []
    for count in (1, 2, 3):
        command = ["-m", __name__, count]
        with tempfile.TemporaryDirectory() as folder, launched(Path(folder), [command] * count) as processes:
            found = [json.loads(process.communicate()[0]) for process in processes]
        replies.append(found[0]["reply"])
        assert replies[-1] == replies[0]
        rows.append(
            [
                count,
                ", ".join(str(each["layers"]) for each in found),
                ", ".join(f"{each['weights'] / 1e6:,.0f}" for each in found),
                ", ".join(f"{each['resident'] / 1e6:,.0f}" for each in found),
                f"{max(sum(each['decode']) for each in found) / TOKENS:,.0f}",
                f"{max(sum(each['prefill']) for each in found) / (len(PROMPT) - 1):,.0f}",
                f"{len(found[0]['decode']) / TOKENS:g}",
            ]
        )
    return [list(map(str, row)) for row in rows]


if __name__ == "__main__":
    run_one_process(int(sys.argv[1]))
