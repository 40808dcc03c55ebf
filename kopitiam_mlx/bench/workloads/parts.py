"""The parts of a whole report on a machine. Each is a command that a user could type."""

from typing import NamedTuple


class ReportPart(NamedTuple):
    """One command of a machine's report."""

    name: str  # of its files
    title: str
    words: list[str]

    @property
    def is_timed(self) -> bool:
        return self.words[0] == "bench"


class PartSizes(NamedTuple):
    """The presets and sizes that the parts run."""

    dense: str
    experts: str
    recurrent: str
    served: str
    block_lengths: str
    prompt: int
    generated: int
    budget: float  # seconds for each row


# Each of these models fits in an 8 GB Mac three times over: ours, mlx-lm's and llama.cpp's.
GPU_SIZES = PartSizes(
    dense="llama-3.2-1b",
    experts="experts-1b-a400m",
    recurrent="qwen3.5-0.8b",
    served="llama-3.2-1b",
    block_lengths="1,2,4,8,32,256",
    prompt=512,
    generated=32,
    budget=2,
)
CPU_SIZES = GPU_SIZES._replace(served="smollm2-135m", prompt=128, generated=16)
TINY_SIZES = PartSizes(
    dense="tiny-dense",
    experts="tiny-experts",
    recurrent="tiny-recurrent",
    served="tiny-dense",
    block_lengths="1,8,33",
    prompt=4,
    generated=2,
    budget=0.01,
)
PART_NAMES = ("doctor", "block", "dense", "experts", "recurrent", "clients")


def report_parts(is_mac: bool, is_tiny: bool) -> list[ReportPart]:
    """The parts, in the order of `PART_NAMES`. Ours is always the default backend, with its default settings."""
    sizes = GPU_SIZES if is_mac else CPU_SIZES
    block_options = []
    if is_tiny:
        sizes = TINY_SIZES
        block_options = ["--no-rotate"]
    llama_cpp = "llama.cpp:gpu" if is_mac else "llama.cpp"
    # Anywhere else mlx-lm runs on the CPU, where one model would take longer than the whole report.
    model_peers = f"mlx-lm,{llama_cpp}" if is_mac else llama_cpp
    whole_model = ["--whole-model", f"--seq={sizes.prompt}", f"--gen={sizes.generated}"]

    def timed(name: str, title: str, preset: str, peers: str, options: list[str]) -> ReportPart:
        words = ["bench", *options, f"--preset={preset}", f"--contenders=auto,{peers}", f"--budget={sizes.budget:g}"]
        return ReportPart(name, title, words)

    return [
        ReportPart("doctor", "Checks", ["doctor"]),
        timed(
            "block", "One block", sizes.dense, f"stock,{llama_cpp}", [f"--seq={sizes.block_lengths}", *block_options]
        ),
        timed("dense", "Dense", sizes.dense, model_peers, whole_model),
        timed("experts", "Experts", sizes.experts, model_peers, whole_model),
        timed("recurrent", "Recurrent", sizes.recurrent, model_peers, whole_model),
        timed("clients", "Served", sizes.served, llama_cpp, ["--serving", "--tasks=clients"]),
    ]
