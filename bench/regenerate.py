"""Regenerates reports/, or the parts of it that are named. Nothing else should run meanwhile."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from kopitiam_mlx.bench.report import figures
from kopitiam_mlx.bench.report.records import read_report
from kopitiam_mlx.formats.types import FORMATS
from tests.peer.real_models import smollm2

from . import compare_trial, costs, families, graph_time
from .markdown import table

REPORTS = Path(__file__).parents[1] / "reports"
PAIR = "--contenders cpu,llama.cpp"
ODD = f"--seq 1,3,5,11,33,200 --budget 1.5 {PAIR}"
RUNS = {
    "smollm2-block": "SMOLLM2 --budget 15 --contenders cpu,stock,numpy,llama.cpp",
    "lengths": "--seq 1-8,11,16,24,32,33,64,128,256,512 --budget 5 --contenders cpu,stock,numpy,llama.cpp",
    "matrix": "--preset qwen2.5-0.5b,llama-3.2-3b,llama-3.1-8b --quant Q4_0,Q8_0,Q4_K_M,Q5_K,Q6_K,IQ4_XS "
    f"--seq 1,2,4,8,16,32,256,2048 --budget 2 {PAIR}",
    "types": f"--shape 1280x3584 --quant {','.join(FORMATS)} {ODD}",
    "narrow": f"--preset smollm2-135m,qwen2.5-0.5b --quant F16,BF16,Q4_0,Q8_0,IQ4_NL,Q4_K_M {ODD}",
    "smollm2-model": "SMOLLM2 --whole-model --seq 512,4096",
    "qwen2.5-1.5b-model": "--whole-model --preset qwen2.5-1.5b --seq 512",
    "qwen3.5-0.8b-model": "--whole-model --preset qwen3.5-0.8b --seq 512",
    "qwen3-30b-model": "--whole-model --preset qwen3-30b-a3b-4-layers --seq 512",
}
BANDS = {"1": range(1, 2), "2 to 16": range(2, 17), "32 to 2,048": range(32, 2049)}


def ours(name):
    for workload in read_report(str(REPORTS / name)).workloads:
        yield from ((workload, line) for line in figures.lines(workload) if line.entrant.name == "cpu")


def summary():
    by_quant = defaultdict(list)
    for workload, line in ours("matrix"):
        by_quant[workload.name.split()[-1]].append(line)
    by_quant["**All**"] = [line for lines in by_quant.values() for line in lines]

    def cell(lines, band):
        chosen = [line for line in lines if line.row.length in band]
        speedup, share = (
            figures.geometric_mean(v) for v in zip(*((c.speedup.value, c.share) for c in chosen), strict=True)
        )
        return f"{speedup:.2f}x ({share:.0%})"

    rows = [[quant, *(cell(lines, band) for band in BANDS.values())] for quant, lines in by_quant.items()]
    everything = [pair for name in ("matrix", "types", "narrow") for pair in ours(name)]
    slower = [
        [
            workload.name,
            str(line.row.length),
            "{:.2f}x ({:.2f} to {:.2f})".format(*line.speedup),
            f"{line.share:.0%}, {line.bound_by}",
        ]
        for workload, line in everything
        if line.speedup.value < 1
    ]
    return f"""# The cpu backend against llama.cpp

Geometric means over the shapes and lengths in [matrix](matrix/report.md): the speed-up over llama.cpp's faster layout,
and in brackets the share of the machine's limit.

{table(["Type", *(f"Length {name}" for name in BANDS)], rows)}
Of the {len(everything)} cases in matrix, [types](types/report.md) and [narrow](narrow/report.md), these are under 1.0x:

{table(["Workload", "Length", "Speed-up, with its 95% interval", "Share of the limit"], slower)}"""


def main(names):
    for name in names or [*RUNS, "costs", "compare", "graph-time", "families"]:
        if name in RUNS:
            words = [str(smollm2("Q4_K_M")) if word == "SMOLLM2" else word for word in RUNS[name].split()]
            subprocess.run(
                [sys.executable, "-m", "kopitiam_mlx.bench", *words, "--report", REPORTS / name, "--force"], check=True
            )
        elif name == "costs":
            (REPORTS / "costs.md").write_text(
                f"# Starting, loading and memory\n\n{table(['Measure', 'Result'], costs.measure())}"
            )
        elif name == "compare":
            with tempfile.TemporaryDirectory() as folder:
                rows = table(["Trial", "Result"], compare_trial.measure(Path(folder)))
            (REPORTS / "compare.md").write_text(f"# How reliable `compare` is\n\n{rows}")
        elif name == "graph-time":
            (REPORTS / "graph-time.md").write_text(
                graph_time.PREAMBLE + table(graph_time.COLUMNS, graph_time.measure())
            )
        elif name == "families":
            (REPORTS / "families.md").write_text(families.PREAMBLE + table(families.COLUMNS, families.measure()))
        else:
            sys.exit(f"{name} is not one of {', '.join(RUNS)}, costs, compare, graph-time, families")
    if all((REPORTS / name).exists() for name in ("matrix", "types", "narrow")):
        (REPORTS / "summary.md").write_text(summary())


if __name__ == "__main__":
    main(sys.argv[1:])
