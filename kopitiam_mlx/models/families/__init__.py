"""The architectures that run whole, by GGUF's name for them. Each is a function in its family's file."""

from collections.abc import Callable

from ..describing.reader import Definition, Reader
from . import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    lfm,
    llama,
    llama4,
    muse,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen_next,
)

ARCHITECTURES: dict[str, Callable[[Reader], Definition]] = {
    "deepseek2": deepseek.deepseek2,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma4.gemma4,
    "glm4": glm.glm4,
    "glm4moe": glm.glm4moe,
    "gpt-oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitehybrid": granite.hybrid,
    "lfm2": lfm.lfm2,
    "lfm2moe": lfm.lfm2,
    "llama": llama.llama,
    "llama4": llama4.llama4,
    "mistral3": llama.mistral3,
    "muse-glimmer": muse.glimmer,
    "nemotron_h": nemotron.nemotron_h,
    "nemotron_h_moe": nemotron.nemotron_h,
    "olmo2": olmo.olmo2,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen2moe": qwen.qwen2moe,
    "qwen3": qwen.qwen3,
    "qwen35": qwen_next.qwen35,
    "qwen35moe": qwen_next.qwen35,
    "qwen3moe": qwen.qwen3moe,
    "qwen3next": qwen_next.qwen3next,
    "qwen3vl": qwen.qwen3,
    "qwen3vlmoe": qwen.qwen3moe,
    "smollm3": llama.smollm3,
}
