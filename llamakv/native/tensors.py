"""A file's tensors, in ggml's own sizes: it knows more types than the gguf package."""

import contextlib
import functools
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llamakv.core.gguf_header import Header, read_header
from llamakv.core.shards import shard_paths
from llamakv.native.library import ggml_function

TYPE_COUNT = 44
"""GGML_TYPE_COUNT. The bindings' copy lags, and ggml reads past its table for a larger number."""


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    kind: int
    size: int
    """In bytes."""
    shard: Path
    offset: int


def sized_tensors(header: Header) -> Iterator[tuple[str, int, int]]:
    """Yield the name, type and bytes of each. One of no type has none, for llama.cpp to refuse."""
    for name, kind, elements in header.tensors:
        values, size = _block(kind) if kind < TYPE_COUNT else (0, 0)
        yield name, kind, elements // values * size if values else 0


def tensors(path: Path) -> list[Tensor]:
    """Those in all of a model's files. A bad file has none: it is for the loader to report."""
    found = []
    for shard in shard_paths(path):
        with contextlib.suppress(OSError, EOFError, ValueError):
            header = _header_of(shard)
            found += [
                Tensor(name, kind, size, shard, header.offsets[name])
                for name, kind, size in sized_tensors(header)
            ]
    return found


def read_floats(path: Path, wanted: str) -> NDArray[np.float32] | None:
    """A small tensor of a model that has loaded, or None if it has none of that name."""
    import gguf

    for shard in shard_paths(path):
        header = _header_of(shard)
        for name, kind, size in sized_tensors(header):
            if name == wanted:
                data = np.fromfile(shard, np.uint8, size, offset=header.offsets[name])
                values = gguf.dequantize(data, gguf.GGMLQuantizationType(kind))
                return np.asarray(values, np.float32).reshape(header.dimensions[name][::-1])
    return None


def _header_of(shard: Path) -> Header:
    with shard.open("rb") as file:
        file.seek(4)
        return read_header(file)


@functools.cache
def _block(kind: int) -> tuple[int, int]:
    """How many values a block of this type holds, and in how many bytes."""
    values = ggml_function("ggml_blck_size", c_int64, c_int)(kind)
    return values, ggml_function("ggml_type_size", c_size_t, c_int)(kind)
