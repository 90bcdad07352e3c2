"""The file names of a split GGUF, as in `model-00001-of-00003.gguf`."""

import re
from pathlib import Path

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")


def shard_names(name: str) -> list[str]:
    """Every file of the model that `name` belongs to, in order."""
    match = _SHARD.fullmatch(name)
    if match is None:
        return [name]
    stem, count = match["stem"], match["count"]
    return [f"{stem}-{n:05d}-of-{count}.gguf" for n in range(1, int(count) + 1)]


def shard_paths(path: Path) -> list[Path]:
    """Of a model that has been checked. Without its siblings, it was merged and kept its name."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    return paths if all(map(Path.exists, paths)) else [path]


def model_stem(name: str) -> str:
    """`name` without its shard number and extension."""
    match = _SHARD.fullmatch(name)
    return match["stem"] if match else re.sub(r"(?i)\.gguf$", "", name)
