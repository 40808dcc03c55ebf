"""What speculation gains on SmolLM2-1.7B through `serve`. It needs a llama-server that is built for this CPU."""

import contextlib
import itertools
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from kopitiam_mlx.bench.contenders.client import STREAMING, local_client
from kopitiam_mlx.bench.contenders.llama_peer import LLAMA_SETUPS, LlamaPeer
from kopitiam_mlx.bench.contenders.model_base import TimedWork
from kopitiam_mlx.bench.contenders.served import served
from kopitiam_mlx.bench.measure.serving_scripts import SAMPLING
from kopitiam_mlx.bench.report import statistics
from kopitiam_mlx.bench.workloads import tasks
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.support.threads import thread_count
from tests.helpers.real_models import smollm2
from tests.helpers.servers import llama_server

ROUNDS = 24
TEXT_SET = "second"  # Nothing was tuned on it.
PEER_TOKENS = 16  # Without drafts, later tokens cost a peer no less than the first ones.
# Its repacked weights take one token or four at a time, so one draft or three suit it.
LLAMA_DRAFTING = (
    "--spec-draft-n-max 1 --spec-draft-sampling probabilistic --flash-attn off",
    "--spec-draft-n-max 3 --spec-draft-sampling probabilistic --flash-attn on",
    "--spec-draft-n-max 3 --spec-draft-p-min 0.75 --flash-attn on",
)
COLUMNS = ["Work", "Ours", "Tokens/s", "Against", "Tokens/s", "Ratio", "95% interval"]
PREAMBLE = f"""# Speculation

The model is SmolLM2-1.7B Q4_K_M, through `serve` on the `cpu` backend, and the draft model is SmolLM2-135M Q4_K_M.
Everything takes turns for {ROUNDS} rounds, and each rate is the median. Prose is a reply of up to 128 tokens at
temperature 0.8, with a new seed in each round. The replies that copy edit code, quote a text and rewrite JSON, by
turns. The useless drafter is the 135M with its final norm negated, so that it is never right.

A client times the servers, whose prompts are cached. llama.cpp's plain decoding is timed by its decode call alone, in
its fastest set-up. With the draft it is llama-server, in the fastest of three set-ups. The machine's memory
switches between two speeds, so a ratio can move by a quarter from one run to the next.

"""


def useless_drafter(folder):
    path = Path(shutil.copy(smollm2("Q4_K_M"), folder / "useless.gguf"))
    norm = open_model(path).tensors["output_norm.weight"]
    weights = np.memmap(path, np.float32, "r+", norm.offset, norm.shape)
    weights *= -1
    weights.flush()
    return path


def prose_bodies():
    prompts = tasks.writing_prompts(TEXT_SET)[:ROUNDS]
    return [
        {"messages": each.messages, "max_tokens": 128, "seed": seed, **SAMPLING} for seed, each in enumerate(prompts)
    ]


def copying_bodies():
    prompts = [tasks.reusing_prompt(TEXT_SET, task) for task in tasks.REUSING_TASKS]
    return [{"messages": prompt.messages, "max_tokens": 256, "temperature": 0} for prompt in prompts]


def timed_replies(client, bodies, **options):
    """A call that gives the seconds for each token of the next reply."""
    turns = itertools.cycle(bodies)

    def run():
        body = next(turns) | STREAMING | options
        client.chat(body | {"max_tokens": 1})  # This puts the prompt in the cache.
        reply = client.chat(body)
        return reply.seconds / reply.tokens

    return run


def our_server(stack, *options):
    return stack.enter_context(served("--backend=cpu", *options, smollm2("Q4_K_M", "1.7B"))).client


def drafting_llama_server(stack, setup):
    options = f"--spec-type draft-simple --threads {thread_count()} --ctx-size 2048 {setup}".split()
    clients = llama_server(stack, smollm2("Q4_K_M", "1.7B"), "--model-draft", smollm2("Q4_K_M"), *options)
    return local_client(clients.port)


def timed_plain_llama(setup):
    peer = LlamaPeer(smollm2("Q4_K_M", "1.7B"), context=1, setup=LLAMA_SETUPS[setup])
    run = peer.timed(TimedWork([list(range(1000, 1040))], [39], PEER_TOKENS))
    return lambda: run() / PEER_TOKENS


def samples_of(calls):
    samples = {name: [] for name in calls}
    for number in range(ROUNDS):
        names = list(calls) if number % 2 else list(reversed(calls))
        for name in names:
            time.sleep(0.05)  # The last one's threads may still be spinning.
            samples[name].append(calls[name]())
    return samples


def measure():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        default = our_server(stack)
        calls = {
            "draft": timed_replies(our_server(stack, "--draft", smollm2("Q4_K_M")), prose_bodies()),
            "useless": timed_replies(our_server(stack, "--draft", useless_drafter(folder)), prose_bodies()),
            "plain": timed_replies(default, prose_bodies(), speculate=False),
            "copying": timed_replies(default, copying_bodies()),
        }
        calls |= {f"llama plain {name}": timed_plain_llama(name) for name in ("llama.cpp", "llama.cpp:nofa")}
        for setup in LLAMA_DRAFTING:
            calls[f"llama draft {setup}"] = timed_replies(drafting_llama_server(stack, setup), prose_bodies())
        samples = samples_of(calls)

    def fastest(prefix):
        return min((own for name, own in samples.items() if name.startswith(prefix)), key=np.median)

    return [
        row("Prose", "With the draft", samples["draft"], "llama.cpp, plain", fastest("llama plain")),
        row("Prose", "With the draft", samples["draft"], "llama.cpp, with the draft", fastest("llama draft")),
        row("Prose", "With the draft", samples["draft"], "Ours, plain", samples["plain"]),
        row("Prose", "With a useless drafter", samples["useless"], "Ours, plain", samples["plain"]),
        row("Prose", "Plain", samples["plain"], "llama.cpp, plain", fastest("llama plain")),
        row("Copying", "By default", samples["copying"], "llama.cpp, plain", fastest("llama plain")),
    ]


def row(work, ours, our_seconds, other, other_seconds):
    ratio = statistics.ratio(other_seconds, our_seconds)
    our_rate, other_rate = (f"{1 / np.median(seconds):.1f}" for seconds in (our_seconds, other_seconds))
    return [work, ours, our_rate, other, other_rate, f"{ratio.value:.2f}x", f"{ratio.low:.2f} to {ratio.high:.2f}"]
