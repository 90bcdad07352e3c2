"""Read a transformers checkpoint: its JSON files, and its safetensors a few rows at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.models.sources import INDEX

Json = dict[str, Any]
Floats = NDArray[np.float32]

_DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_MAX_HEADER = 100_000_000  # The format's own limit.


class Unsupported(Exception):
    """A sound model that this converter cannot reproduce faithfully."""


class Damaged(Exception):
    """A file is missing, cut short or inconsistent."""


def read_json(path: Path, *, required: bool = False) -> Json:
    """The object in a file; an empty one if an optional file is missing."""
    if not path.is_file():
        if required:
            raise Damaged(f"{path.name} is missing")
        return {}
    try:
        value = json.loads(path.read_bytes())
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise Damaged(f"{path.name} is not a JSON object")
    return value


def weight_files(folder: Path) -> list[str]:
    """The safetensors files that hold the model. They need not be in `folder` yet."""
    index = read_json(folder / INDEX)
    names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise Damaged(f"{INDEX} names {name!r}, which is not a safetensors file beside it")
    return names


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> Floats:
        """Read a slice of the first axis. A memory map would keep all that it read resident."""
        dtype, width = _DTYPES[self.dtype], math.prod(self.shape[1:])
        data: NDArray[Any] = np.fromfile(
            self.path,
            dtype,
            count=(stop - start) * width,
            offset=self.offset + start * width * dtype.itemsize,
        )
        if self.dtype == "BF16":  # The upper half of a float32.
            data = (data.astype(np.uint32) << 16).view(np.float32)
        return data.astype(np.float32, copy=False).reshape(stop - start, *self.shape[1:])

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise unless this can be read as floats of the given shape."""
        if self.dtype not in _DTYPES:
            raise Unsupported(f"{self.name} is stored as {self.dtype}, not as F32, F16 or BF16")
        if self.shape != shape:
            raise Damaged(f"{self.name} has the shape {self.shape}; config.json implies {shape}")


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors in one safetensors file, by name."""
    if not path.is_file():
        raise Damaged(f"{path.name} is missing")
    size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(8)
        if prefix == b"version ":
            raise Damaged(f"{path.name} is a Git LFS pointer (run `git lfs pull`)")
        start = 8 + int.from_bytes(prefix, "little")
        if start > min(size, _MAX_HEADER):
            raise Damaged(f"{path.name} is truncated, or is not a safetensors file")
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)

    tensors = {}
    for name, entry in header.items():
        (begin, end), dtype, shape = entry["data_offsets"], entry["dtype"], tuple(entry["shape"])
        if start + end > size:
            raise Damaged(f"{path.name} is truncated")
        if dtype in _DTYPES and end - begin != math.prod(shape) * _DTYPES[dtype].itemsize:
            raise Damaged(f"the size of {name} in {path.name} does not match its shape")
        tensors[name] = StoredTensor(name, path, start + begin, dtype, shape)
    return tensors
