"""SmolVLM-256M as llama.cpp's converter writes it, kept in .cache/, and pictures to show it."""

import json
import os
import subprocess
import sys

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont

from .real_models import CACHE

NAME = "SmolVLM-256M-Instruct"
FOLDER = CACHE / NAME


def smolvlm(quant, mmproj=False):
    """The path of the text model or of its projector, in F16 or Q8_0. It is made first if it isn't in the cache."""
    path = FOLDER / f"{'mmproj-' if mmproj else ''}{NAME}-{quant}.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        _in_torch("convert", "--outtype", quant.lower(), "--outfile", partial, *(["--mmproj"] if mmproj else []))
        partial.replace(path)
    return path


def transformers_replies(question, pictures):
    """For the picture at each path, the length of transformers' prompt and the text of its greedy reply."""
    return json.loads(_in_torch("reply", question, *pictures))


def drawing(size, text, colour="red", shape="ellipse"):
    """A coloured shape on white, and a word under it."""
    width, height = size
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    radius = min(size) // 4
    getattr(pen, shape)([width // 2 - radius, height // 10, width // 2 + radius, height // 10 + 2 * radius], colour)
    pen.text((width // 2, height * 4 // 5), text, "black", ImageFont.load_default(radius * 0.8), anchor="mm")
    return picture


def _in_torch(command, *arguments):
    """Run a command in a process of its own, since the converter brings its own `gguf`. TORCH_PYTHON may name one."""
    weights = snapshot_download(f"HuggingFaceTB/{NAME}", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    python = os.environ.get("TORCH_PYTHON", sys.executable)
    program = [python, "-m", "tests.helpers.smolvlm_in_torch", command, weights, *arguments]
    return subprocess.check_output(program, cwd=CACHE.parent)
