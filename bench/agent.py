"""The agent's session on SmolLM2-1.7B, beside a llama-server that is built for this CPU and set up for the task."""

import contextlib

from kopitiam_mlx.bench.contenders.client import local_client
from kopitiam_mlx.bench.contenders.served import served
from kopitiam_mlx.bench.contenders.servers import OurServer, ServerContender
from kopitiam_mlx.bench.measure.replaying import Replay
from kopitiam_mlx.bench.measure.serving_scripts import CacheUse, ScriptWriter, requests_in
from kopitiam_mlx.bench.render.tables import number
from kopitiam_mlx.bench.report.records import Entrant
from kopitiam_mlx.support.threads import thread_count
from tests.helpers.real_models import smollm2
from tests.helpers.servers import llama_server

from .markdown import table

# With a slot and a cache for each conversation, the subagents evict nothing. Repacked weights decode faster, but they
# lose more than that in prefill.
LLAMA_OPTIONS = (
    "--parallel 4 --no-kv-unified --ctx-size 12288 --no-repack "
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
)
OURS = "Ours"
OURS_PLAIN = "Ours, no drafts"
# Flash attention prefills faster and decodes more slowly, so llama-server has a session each way.
LLAMA_FLASH = "llama-server, flash attention"
LLAMA_NO_FLASH = "llama-server, no flash attention"
PAGE = """# An agent's session

The model is SmolLM2-1.7B Q4_K_M, and the work is [the task `agent`](../docs/comparing-engines.md#an-agents-session).
It has {requests} requests, with {prompt_tokens:,} distinct tokens of prompts and {reply_tokens:,} of replies.
Ours is `serve` on the `cpu` backend, with its defaults. llama-server was compiled for this CPU, has the same threads,
and drafts from its context as we do:

```
{options}
```

Each column is one session, in the order in which they ran. Our slower session took **{ratio:.2f} of the time** of
llama-server's faster one, and {plain_ratio:.2f} of it with our drafts turned off. The target is 0.5.

{sessions}
Each turn gives the seconds until its first token. A reply that is held to its length tends to repeat itself, which
favours drafts on both sides.
"""


def session(server, writer, options=None):
    """The result of one session, on a server that has answered a request before."""
    server.chat(writer.filler(64, 4, CacheUse.NOTHING).body)
    server.settle()
    replay = Replay(server, writer, writer.session, options)
    replay.result.samples.append(replay.run())
    replay.keep()
    return replay.result


def llama_session(path, writer, flash_attention):
    options = [*LLAMA_OPTIONS.split(), "--flash-attn", flash_attention, "--threads", str(thread_count())]
    entrant = Entrant("llama-server", ours=False, description="", external=True)
    with contextlib.ExitStack() as stack:
        client = local_client(llama_server(stack, path, *options).port)
        return session(ServerContender(entrant, client, {}), writer)


def measure(path, writer):
    """Each session's name and result. Ours come on both sides of llama-server's, so that drift favours neither."""
    with served("--backend=cpu", path) as process:
        ours = OurServer("cpu", process)
        return [
            (OURS, session(ours, writer)),
            (LLAMA_FLASH, llama_session(path, writer, flash_attention="on")),
            (OURS_PLAIN, session(ours, writer, {"speculate": False})),
            (LLAMA_NO_FLASH, llama_session(path, writer, flash_attention="off")),
            (OURS, session(ours, writer)),
        ]


def cells(result):
    return {
        "Total, s": number(result.samples[0]),
        "Tokens prefilled again": f"{result.prefilled_again:,}",
        "Decoding in the median turn, tokens/s": number(1 / result.decoding_samples[0]),
        "Drafts accepted": f"{result.accepted / result.drafted:.0%}" if result.drafted else "",
        "All the waits, s": number(sum(turn.samples[0] for turn in result.turns)),
        **{turn.name.capitalize(): f"{turn.samples[0]:.2f}" for turn in result.turns},
    }


def page():
    path = smollm2("Q4_K_M", "1.7B")
    writer = ScriptWriter(path)
    sessions = measure(path, writer)

    def totals(*names):
        return [result.samples[0] for name, result in sessions if name in names]

    llama_seconds = min(totals(LLAMA_FLASH, LLAMA_NO_FLASH))
    columns = [cells(result) for _, result in sessions]
    rows = [[heading, *(column[heading] for column in columns)] for heading in columns[0]]
    requests = requests_in(writer.session())
    return PAGE.format(
        requests=len(requests),
        prompt_tokens=sum(len(request.prompt_ids) - request.reusable_tokens for request in requests),
        reply_tokens=sum(request.tokens for request in requests),
        options=LLAMA_OPTIONS,
        ratio=max(totals(OURS)) / llama_seconds,
        plain_ratio=max(totals(OURS_PLAIN)) / llama_seconds,
        sessions=table(["", *(name for name, _ in sessions)], rows),
    )
