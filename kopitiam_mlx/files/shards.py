"""The names of a split model's files: `name-00001-of-00003.gguf`."""

import re

MAX_SHARDS = 1_024
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)?", re.IGNORECASE | re.DOTALL)


def without_suffixes(name: str) -> str:
    """A file's name without `.gguf` or a shard's number."""
    match = _SHARD.fullmatch(name)
    return match["stem"] if match else re.sub(r"\.gguf$", "", name, flags=re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Every file of the model that `name` is part of, by its name alone."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]) <= MAX_SHARDS:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix'] or ''}" for number in numbers]
