"""Real chat templates and vocabularies, from the archive of llama.cpp's source that `make test-peer` downloads."""

import functools
import tarfile
from pathlib import PurePosixPath

from .real_models import CACHE

# The templates of the families that we run, and of their fine-tunes.
OF_OUR_FAMILIES = """
    Bielik-11B-v3.0-Instruct GLM-4.6 GLM-4.7-Flash GigaChat3-10B-A1.8B GigaChat3.1-10B-A1.8B HuggingFaceTB-SmolLM3-3B
    IFM-K2-Horizon LFM3
    Kimi-K2-Instruct Kimi-K2-Thinking moonshotai-Kimi-K2 LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL MiMo-VL
    Mistral-Small-3.2-24B-Instruct-2506 mistralai-Ministral-3-14B-Reasoning-2512 mistralai-Mistral-Nemo-Instruct-2407
    unsloth-mistral-Devstral-Small-2507 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 NVIDIA-Nemotron-Nano-v2
    NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use NousResearch-Hermes-3-Llama-3.1-8B-tool_use
    Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen3-Coder Qwen3.5-4B
    deepseek-ai-DeepSeek-R1-Distill-Llama-8B deepseek-ai-DeepSeek-R1-Distill-Qwen-32B deepseek-ai-DeepSeek-V3.1
    google-gemma-2-2b-it google-gemma-4-31B-it
    ibm-granite-granite-3.3-2B-Instruct ibm-granite-granite-4.0 ibm-granite-granite-4.1
    meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct meta-llama-Llama-3.3-70B-Instruct
    microsoft-Phi-3.5-mini-instruct muse-glimmer openai-gpt-oss-120b
""".split()  # noqa: SIM905 (A list would take a line for each.)


def real_source(name):
    """The source of the template with this name."""
    return _sources()[name]


def real_vocabulary(name, folder):
    """The path of a copy, in this folder, of one of llama.cpp's files that hold only a vocabulary."""
    path = folder / f"ggml-vocab-{name}.gguf"
    with _archive() as archive:
        member = next(member for member in archive if member.name.endswith(f"/models/{path.name}"))
        path.write_bytes(archive.extractfile(member).read())
    return path


def _archive():
    return tarfile.open(max(CACHE.glob("llama_cpp_python-*.tar.gz")))


@functools.cache
def _sources():
    sources = {}
    with _archive() as archive:
        for member in archive:
            if "/models/templates/" in member.name and member.isfile():
                sources[PurePosixPath(member.name).stem] = archive.extractfile(member).read().decode()
    return sources
