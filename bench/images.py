"""The time to SmolVLM's first token for one image, beside llama-server's, and what its tower would ask of Metal."""

import base64
import contextlib
import functools
import statistics
import tempfile

import mlx.core as mx
import numpy as np
import pytest

from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.backends.metal import candidates
from kopitiam_mlx.backends.mlx import encoder
from kopitiam_mlx.bench.contenders.client import local_client
from kopitiam_mlx.bench.contenders.served import served
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.support.threads import thread_count
from kopitiam_mlx.vision.projector import open_projector
from tests.helpers import macs
from tests.helpers import metal_graphs as graphs
from tests.helpers.servers import llama_server
from tests.helpers.smolvlm import drawing, smolvlm
from tests.helpers.vision_oracle import finished, image_bytes

from .markdown import table

SIZE = (640, 480)
WARM_UP_SIZE = (640, 120)
TILE = 512
ROUNDS = 3
QUANTS = ("F16", "Q8_0")
TIME_COLUMNS = ["Model and mmproj", "Prompt tokens", "Ours, s", "llama.cpp's, s", "Ours over llama.cpp's"]
METAL_COLUMNS = ["mmproj", "Dispatches for a tile", "Of those, in each of 12 layers", "Waits for the GPU"]
PAGE = f"""# The first token for one image

The model is SmolVLM-256M-Instruct, and the picture is a PNG of {SIZE[0]} by {SIZE[1]} pixels, which becomes 12 tiles
and an overview. One client times a whole request for one token, to `serve` on the `cpu` backend and to a `llama-server`
that was compiled for this CPU, with the same files and threads. Both have seen an image before, and each round has a
new picture, so that no cache helps. A figure is the median of {ROUNDS} alternating rounds, with their range. The
two prompts differ by a token, and ours has the length of transformers'.

{{times}}
## On Metal

These are counts from the graph that an M1 would be given for one tile, which is never run. They say nothing of a GPU's
speed. Each RMS norm and attention counts as one dispatch, and views as none. The tower waits for the GPU after each
slice of work, so that another client's step is never queued behind a whole image.

{{counts}}"""


def timed_request(client, size, word):
    """The seconds that a request for one token takes, and the tokens in its prompt."""
    url = "data:image/png;base64," + base64.b64encode(image_bytes(drawing(size, word, colour=word))).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What do you see?"}]
    reply = client.chat({"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0})
    return reply.seconds, reply.prompt_tokens


def _median_and_range(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def time_row(quant):
    model = smolvlm(quant)
    mmproj = smolvlm(quant, mmproj=True)
    with contextlib.ExitStack() as stack:
        our_process = stack.enter_context(served(model, "--mmproj", mmproj, "--backend", "cpu"))
        # Its prefix cache would skip any tile that two pictures share, such as a blank corner.
        options = ["--mmproj", mmproj, "--threads", str(thread_count()), "--no-cache-prompt"]
        servers = [our_process.client, local_client(llama_server(stack, model, *options).port)]
        seconds = [[] for _ in servers]
        for client in servers:
            timed_request(client, WARM_UP_SIZE, "black")
        for index in range(ROUNDS):
            lengths = set()
            for client, own_seconds in zip(servers, seconds, strict=True):
                our_process.wait_until_asleep()
                duration, length = timed_request(client, SIZE, f"#{index:02}80ff")
                own_seconds.append(duration)
                lengths.add(length)
    ratios = np.divide(*seconds)
    return [quant, " and ".join(map(str, sorted(lengths))), *map(_median_and_range, [*seconds, ratios])]


def metal_row(quant):
    in_slices = encoder._in_slices
    counts = []

    def counted(function, *arrays):
        """Count a slice's operations, and hand on zeros in place of its results."""
        results = function(*arrays)
        counts.append(len(graphs.dispatches(*results)))
        return [mx.zeros_like(result) for result in results]

    def encode_one_tile():
        projector = open_projector(smolvlm(quant, mmproj=True), open_model(smolvlm(quant)), get_backend("metal"))
        finished(projector.encode([np.zeros((TILE, TILE, 3), np.uint8)]))

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(macs.host, "current", macs.M1())
        patch.setenv("KOPITIAM_CACHE", folder)
        patch.setattr(encoder, "_in_slices", lambda work, *rest: in_slices(functools.partial(counted, work), *rest))
        with graphs.untimed(candidates.untimed_order):
            graphs.with_real_launches(encode_one_tile)
    _, attention, between_attentions, *_ = counts
    return [quant, str(sum(counts)), str(attention + between_attentions), str(len(counts))]


def page():
    times = table(TIME_COLUMNS, map(time_row, QUANTS))
    return PAGE.format(times=times, counts=table(METAL_COLUMNS, map(metal_row, QUANTS)))
