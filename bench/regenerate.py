"""Regenerates reports/, or the parts of it that are named. Nothing else should run meanwhile."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from kopitiam_mlx.bench.render import exports
from kopitiam_mlx.bench.render.plots import plots

from . import (
    agent,
    blocks,
    cache_types,
    compare_trial,
    costs,
    disk_cache,
    drafting,
    families,
    graph_time,
    images,
    overhead,
    pipeline,
)
from .markdown import table
from .running import harness

REPORTS = Path(__file__).parents[1] / "reports"
FILES = " ".join(f"135M:{quant}" for quant in ("Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M", "Q8_0", "F16"))
# This set-up is llama.cpp's fastest on prompts here, and the other three would take half an hour.
PROMPTS = "--serving --tasks prompt,long-prompt --contenders cpu,llama.cpp:plain --budget 20"
# The pages that are one run of the harness, with its arguments.
RUNS = {
    "lengths": "135M:Q4_K_M --seq 1-4,8,16,32,64,128,256,512 --contenders cpu,stock,numpy,llama.cpp",
    "files": f"{FILES} --whole-model --contenders cpu",
    "models": "--whole-model --preset qwen3.5-0.8b,qwen3-30b-a3b-4-layers",
    "serving-135m": "135M:Q4_K_M --serving --texts second --tasks edit,quote,json,prose,clients,deep --budget 8",
    "serving-1.7b": "1.7B:Q4_K_M --serving --texts second --tasks edit,prose,clients,deep",
    "prompts-135m": f"135M:Q4_K_M {PROMPTS}",
    "prompts-1.7b": "1.7B:Q4_K_M --serving --tasks prompt",
}
PLOTS = {"lengths": "throughput.svg", "files": "files.svg"}


def _harness_page(name):
    report = harness(RUNS[name])
    if name not in PLOTS:
        return exports.markdown(report)
    plot_name = f"{name}.svg"
    (REPORTS / plot_name).write_bytes(plots(report)[PLOTS[name]])
    return exports.markdown(report, [plot_name])


def _compare_page():
    with tempfile.TemporaryDirectory() as folder:
        return "# How reliable `compare` is\n\n" + table(["Trial", "Result"], compare_trial.measure(Path(folder)))


def _costs_page():
    return "# Starting, loading and memory\n\n" + table(["Measure", "Result"], costs.measure())


def _table_page(module):
    return module.PREAMBLE + table(module.COLUMNS, module.measure())


def _families_page():
    # It runs as a program of its own. Otherwise the process that it spawns for llama.cpp's converter would import this
    # module again, and with it the wrong version of `gguf`.
    printed = subprocess.check_output([sys.executable, "-m", families.__name__], text=True)
    rows = [line.split(" | ") for line in printed.splitlines() if " | " in line]
    return families.PREAMBLE + table(families.COLUMNS, rows)


PAGES = {
    "blocks": blocks.page,
    **{name: functools.partial(_harness_page, name) for name in RUNS},
    "agent": agent.page,
    "cache-types": cache_types.page,
    "costs": _costs_page,
    "overhead": functools.partial(_table_page, overhead),
    "disk-cache": functools.partial(_table_page, disk_cache),
    "drafting": functools.partial(_table_page, drafting),
    "pipeline": functools.partial(_table_page, pipeline),
    "graph-time": functools.partial(_table_page, graph_time),
    "images": images.page,
    "families": _families_page,
    "compare": _compare_page,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PAGES.keys():
        sys.exit(f"{min(unknown)} is not one of {', '.join(PAGES)}")
    for page in sys.argv[1:] or PAGES:
        (REPORTS / f"{page}.md").write_text(PAGES[page]())
