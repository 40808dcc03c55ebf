"""The architectures that run whole, by GGUF's name for them. Each family has one file."""

from . import gemma, llama, phi, qwen
from .base import Architecture

ARCHITECTURES: dict[str, Architecture] = {
    name: architecture for family in (llama, qwen, phi, gemma) for name, architecture in family.ARCHITECTURES.items()
}
