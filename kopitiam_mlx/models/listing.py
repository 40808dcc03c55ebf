"""What the `list` command says of each model on this machine. Only headers and small vectors are read."""

import collections
from dataclasses import dataclass

from gguf import LlamaFileType

from ..backends import get_backend
from ..errors import KopitiamError
from ..files.drafters import is_companion
from ..files.library import LocalModel
from ..files.model import ModelFile, open_model, type_name
from .describing.description import describe
from .running.footprint import Footprint
from .text.vocabulary import checked_tokenizer_model

_FILE_TYPES = {kind.value: kind.name.removeprefix("MOSTLY_").removeprefix("ALL_") for kind in LlamaFileType}


@dataclass
class ListedModel:
    """One line of the list. What a damaged file doesn't tell is None."""

    name: str
    path: str
    origin: str
    bytes: int | None = None  # of all its shards
    quantization: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    runs: bool = False
    fits: bool | None = None  # in the memory that is usable now
    memory_bytes: int | None = None  # the least in which it runs
    reason: str | None = None  # why it doesn't run


def listed(model: LocalModel, usable_memory: int) -> ListedModel | None:
    """A model's line, or None if its header shows that it is only a vocabulary or another model's companion."""
    line = ListedModel(model.name, str(model.path), model.origin.value)
    try:
        file = open_model(model.path)
        if is_companion(file):
            return None
        line.bytes = stored_bytes(file)
        line.quantization = quantization_of(file)
        line.architecture = file.architecture
        line.parameters = file.parameters
        with file.held_open():
            description = describe(file)
        checked_tokenizer_model(file)
        footprint = Footprint(description, get_backend("auto"))
    except KopitiamError as error:
        line.reason = str(error).removeprefix(f"{model.path}: ")
        return line
    line.runs = True
    usable_memory += footprint.off_gpu_bytes
    line.memory_bytes = footprint.least_bytes(usable_memory)
    line.fits = line.memory_bytes <= usable_memory
    return line


def stored_bytes(file: ModelFile) -> int:
    """The size of all its shards."""
    return sum(shard.size for shard in {tensor.file for tensor in file.tensors.values()})


def quantization_of(file: ModelFile) -> str:
    """The name that its quantizer gave it, or else the type that takes the most bytes."""
    stated = file.metadata.get("general.file_type")
    if isinstance(stated, int) and stated in _FILE_TYPES:
        return _FILE_TYPES[stated]
    sizes: collections.Counter[int] = collections.Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type_id] += tensor.nbytes
    return type_name(max(sizes, key=sizes.__getitem__))
