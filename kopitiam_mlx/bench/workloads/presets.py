"""The shapes of real models."""

from typing import NamedTuple


class Preset(NamedTuple):
    """The sizes that a synthetic file needs in order to have a real model's shape."""

    architecture: str
    hidden: int
    ffn: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool  # whether the embedding is also the output
    head_size: int = 0  # Zero stands for hidden / heads.
    experts: tuple[int, int] = (0, 0)  # how many a layer has, and how many each token uses
    delta_heads: int = 0  # key heads, and as many value heads, in each Gated DeltaNet layer


PRESETS = {
    "smollm2-135m": Preset("llama", 576, 1536, 30, 9, 3, 49152, tied=True),
    "qwen2.5-0.5b": Preset("qwen2", 896, 4864, 24, 14, 2, 151936, tied=True),
    "qwen3.5-0.8b": Preset("qwen35", 1024, 3584, 24, 8, 2, 248320, tied=True, head_size=256, delta_heads=16),
    "llama-3.2-1b": Preset("llama", 2048, 8192, 16, 32, 8, 128256, tied=True),
    # This has the sizes of Granite 3.1 1B-A400M, in the layers of Qwen3.
    "experts-1b-a400m": Preset("qwen3moe", 1024, 512, 24, 16, 8, 49152, tied=False, head_size=64, experts=(32, 8)),
    "qwen2.5-1.5b": Preset("qwen2", 1536, 8960, 28, 12, 2, 151936, tied=True),
    "llama-3.2-3b": Preset("llama", 3072, 8192, 28, 24, 8, 128256, tied=True),
    "qwen2.5-7b": Preset("qwen2", 3584, 18944, 28, 28, 4, 152064, tied=False),
    "llama-3.1-8b": Preset("llama", 4096, 14336, 32, 32, 8, 128256, tied=False),
    "qwen2.5-14b": Preset("qwen2", 5120, 13824, 48, 40, 8, 152064, tied=False),
    "qwen3-30b-a3b-4-layers": Preset(
        "qwen3moe", 2048, 768, 4, 32, 4, 151936, tied=False, head_size=128, experts=(128, 8)
    ),
    "qwen2.5-32b": Preset("qwen2", 5120, 27648, 64, 40, 8, 152064, tied=False),
    "llama-3.1-70b": Preset("llama", 8192, 28672, 80, 64, 8, 128256, tied=False),
    # These are no real model's shapes. They are for trying a command out.
    "tiny-dense": Preset("llama", 64, 96, 1, 2, 1, 512, tied=True),
    "tiny-experts": Preset("qwen3moe", 64, 32, 1, 2, 1, 512, tied=False, head_size=32, experts=(4, 2)),
    "tiny-recurrent": Preset("qwen35", 64, 96, 4, 2, 1, 512, tied=True, head_size=256, delta_heads=1),
}
DEFAULT_PRESET = "llama-3.2-1b"
DEFAULT_QUANT = "Q4_K_M"
