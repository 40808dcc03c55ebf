"""A GGUF file as two plain dictionaries, which a test changes and then writes."""

from dataclasses import dataclass

import gguf
import numpy as np

from kopitiam_mlx.bench.workloads.synthetic import write_gguf


@dataclass
class Contents:
    """The `settings` are the keys that start with the architecture, without it, and `metadata` has the others."""

    architecture: str
    settings: dict
    metadata: dict
    tensors: dict

    def write(self, path):
        settings = {f"{self.architecture}.{key}": value for key, value in self.settings.items()}
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in self.tensors.items()}
        return write_gguf(path, self.architecture, tensors, settings | self.metadata)


def contents_of(path):
    """What a file of unquantized tensors holds, as the `gguf` package reads it."""
    reader = gguf.GGUFReader(path)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    architecture = values.pop("general.architecture")
    prefix = f"{architecture}."
    settings = {key.removeprefix(prefix): values.pop(key) for key in list(values) if key.startswith(prefix)}
    return Contents(architecture, settings, values, {tensor.name: np.array(tensor.data) for tensor in reader.tensors})
