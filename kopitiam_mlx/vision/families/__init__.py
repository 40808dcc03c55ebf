"""Each kind of projector, by GGUF's name for it."""

from collections.abc import Callable

from ...files.model import ModelFile
from ..reader import TowerReader
from .base import VisionFamily
from .gemma3 import Gemma3Vision
from .gemma4 import Gemma4UnifiedVision, Gemma4Vision
from .idefics3 import Idefics3Vision
from .qwen3vl import Qwen3Vision

# Each is made from the mmproj file, the text model's file, and any bound on an image's tokens.
FAMILIES: dict[str, Callable[[TowerReader, ModelFile, int | None], VisionFamily]] = {
    "idefics3": Idefics3Vision,
    "qwen3vl_merger": Qwen3Vision,
    "gemma4v": Gemma4Vision,
    "gemma4uv": Gemma4UnifiedVision,
    "gemma3": Gemma3Vision,
}
