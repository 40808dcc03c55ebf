"""Looking into folders that may belong to someone else, such as those of Ollama's service."""

import glob
from pathlib import Path


def readable_matches(folder: Path, pattern: str) -> list[Path]:
    """The paths in a folder that match, in order. Unlike `Path.glob`, this never raises for one that is shut."""
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]  # noqa: PTH207
