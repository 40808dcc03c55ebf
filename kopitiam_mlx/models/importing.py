"""Importing mlx-lm's models without the rest of mlx-lm.

The package's `__init__` imports transformers and the Hugging Face Hub's client, which takes longer than loading a 1 GB
model. The definitions in `mlx_lm.models` need neither. Python skips a package's `__init__` if the subpackage that is
asked for is already in `sys.modules`, so that is where we put it. A later `import mlx_lm` works as usual.
"""

import importlib.util
import os
import resource
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from ..support.open_files import raise_open_file_limit

_PACKAGE = "mlx_lm"
_MODELS = "mlx_lm.models"


def import_models_alone() -> None:
    """Import `mlx_lm.models`, but not `mlx_lm`. It does nothing if mlx-lm is missing, or is already imported."""
    if _PACKAGE in sys.modules or _MODELS in sys.modules:
        return
    package = importlib.util.find_spec(_PACKAGE)
    if package is None or not isinstance(package.loader, SourceFileLoader):
        return
    spec = PathFinder.find_spec(_MODELS, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return
    models = sys.modules[_MODELS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(models)
    # If `from mlx_lm.models import name` found no such attribute, Python would import the name from the top down.
    vars(models)["__getattr__"] = _model_module
    sys.meta_path.insert(0, _PackageImporter(_PACKAGE, package.loader.path))


def import_transformers() -> None:
    """Do the slow part of importing all of mlx-lm. It touches nothing of MLX's, so any thread may."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # mlx-lm does this too: torch isn't needed.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401 (It imports each name on first use.)


def _model_module(name: str) -> ModuleType:
    if name.startswith("_") or importlib.util.find_spec(f"{_MODELS}.{name}") is None:
        raise AttributeError(f"module {_MODELS!r} has no attribute {name!r}")
    return importlib.import_module(f"{_MODELS}.{name}")


class _PackageImporter(SourceFileLoader):
    """Finds and runs mlx-lm's `__init__`, if anything asks for it later."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.path, loader=self) if name == _PACKAGE else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["models"] = sys.modules[_MODELS]  # Python would have set this as it imported the subpackage.
        # mlx-lm sets both limits on open files to its own numbers, which fails if the hard limit is lower.
        set_limit = resource.setrlimit
        resource.setrlimit = lambda kind, limits: None
        try:
            super().exec_module(module)
        finally:
            resource.setrlimit = set_limit
        raise_open_file_limit()
