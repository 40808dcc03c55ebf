"""Regenerates reports/, or the parts of it that are named. Nothing else should run meanwhile."""

import subprocess
import sys
import tempfile
from pathlib import Path

from kopitiam_mlx.bench.render import exports
from kopitiam_mlx.bench.render.plots import plots

from . import blocks, compare_trial, costs, families, graph_time, overhead
from .markdown import table
from .running import harness

REPORTS = Path(__file__).parents[1] / "reports"
FILES = " ".join(f"135M:{quant}" for quant in ("Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M", "Q8_0", "F16"))
# This set-up is llama.cpp's fastest on prompts here, and the other three would take half an hour.
PROMPTS = "--serving --tasks prompt,long-prompt --contenders cpu,llama.cpp:plain --budget 20"
RUNS = {
    "lengths": "135M:Q4_K_M --seq 1-4,8,16,32,64,128,256,512 --contenders cpu,stock,numpy,llama.cpp",
    "files": f"{FILES} --whole-model --contenders cpu",
    "models": "--whole-model --preset qwen3.5-0.8b,qwen3-30b-a3b-4-layers",
    "serving-135m": "135M:Q4_K_M --serving --texts second --tasks edit,quote,json,prose,clients,deep --budget 8",
    "serving-360m": "360M:Q4_K_M --serving --texts second --tasks edit,quote,json,prose --budget 2",
    "serving-1.5b": "--preset qwen2.5-1.5b --serving --tasks clients,deep",
    "prompts-135m": f"135M:Q4_K_M {PROMPTS}",
    "prompts-1.5b": f"--preset qwen2.5-1.5b {PROMPTS}",
}
PLOTS = {"lengths": "throughput.svg", "files": "files.svg"}


def of_run(name):
    report, shown = harness(RUNS[name]), [f"{name}.svg"] * (name in PLOTS)
    for path in shown:
        (REPORTS / path).write_bytes(plots(report)[PLOTS[name]])
    return exports.markdown(report, shown)


def of_trial():
    with tempfile.TemporaryDirectory() as folder:
        return "# How reliable `compare` is\n\n" + table(["Trial", "Result"], compare_trial.measure(Path(folder)))


def of_table(part):
    return part.PREAMBLE + table(part.COLUMNS, part.measure())


def of_families():
    """In its own process: its converter's would import this module again, and so the wrong `gguf`."""
    printed = subprocess.check_output([sys.executable, "-m", families.__name__], text=True)
    return families.PREAMBLE + table(
        families.COLUMNS, [row.split(" | ") for row in printed.splitlines() if " | " in row]
    )


PAGES = {
    "blocks": blocks.page,
    **{name: lambda name=name: of_run(name) for name in RUNS},
    "costs": lambda: "# Starting, loading and memory\n\n" + table(["Measure", "Result"], costs.measure()),
    "overhead": lambda: of_table(overhead),
    "graph-time": lambda: of_table(graph_time),
    "families": of_families,
    "compare": of_trial,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PAGES.keys():
        sys.exit(f"{min(unknown)} is not one of {', '.join(PAGES)}")
    for page in sys.argv[1:] or PAGES:
        (REPORTS / f"{page}.md").write_text(PAGES[page]())
