"""Read a GGUF file's header, and nothing of its weights.

`gguf.GGUFReader` makes an array for each token and merge, which takes seconds on a real vocabulary.
"""

import math
import os
import struct
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from blake3 import blake3

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_BLOCK = 1 << 20
_LONGEST = 256 << 20
_SHORT = 512  # One value for each layer.


@dataclass(frozen=True, slots=True)
class Header:
    """`values` holds the scalars and strings, the short arrays, and the tokens as bytes."""

    values: dict[str, Any]
    tensors: list[tuple[str, int, int]]
    """The name, type and number of values of each."""
    file_size: int
    """How long the file must be, at least, to hold all its tensors."""
    digest: bytes
    """Of the header's own bytes."""
    dimensions: dict[str, list[int]]
    """Of each tensor, by its name."""
    value_types: dict[str, int]
    """GGUF's number for the type of each value."""
    offsets: dict[str, int] = field(default_factory=dict)
    """Where in the file each tensor starts."""

    @property
    def tensor_count(self) -> int:
        return len(self.tensors)


def read_header(file: BinaryIO) -> Header:
    """Parse from just after the magic number.

    Raises EOFError if the file ends within the header, and ValueError if the header is malformed.
    """
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    cursor = _Cursor(file)
    version = cursor.number("I")
    if version not in (2, 3):
        raise ValueError(f"its version is {version}, and only little-endian 2 and 3 can be read")
    tensor_count, value_count = cursor.number("Q"), cursor.number("Q")

    values: dict[str, Any] = {}
    value_types = {}
    for _ in range(value_count):
        key = cursor.text()
        if not key or key in values:
            raise ValueError(f"the key {key!r} is empty or repeated")
        value_types[key] = cursor.number("I")
        values[key] = cursor.value(value_types[key], keep_strings=key == "tokenizer.ggml.tokens")

    data_size, tensors, dimensions, offsets = 0, [], {}, {}
    for _ in range(tensor_count):
        name, rank = cursor.text(), cursor.number("I")
        if not name or rank > 4:
            raise ValueError(f"the tensor {name[:64]!r} has no name or too many dimensions")
        dimensions[name] = [cursor.number("Q") for _ in range(rank)]
        elements = math.prod(dimensions[name])
        kind, offset = cursor.number("I"), cursor.number("Q")
        try:
            block, block_size = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
        except (KeyError, ValueError):
            # llama.cpp knows types that the gguf package does not, and rejects the others itself.
            block, block_size = 8, 1
        tensors.append((name, kind, elements))
        offsets[name] = offset
        data_size = max(data_size, offset + elements // block * block_size)

    alignment = values.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"its alignment is {alignment!r}")
    padding = -cursor.position % alignment if tensor_count else 0
    length = cursor.position
    file.seek(0)
    digest = blake3(file.read(length)).digest()
    start = length + padding
    offsets = {name: start + offset for name, offset in offsets.items()}
    return Header(values, tensors, start + data_size, digest, dimensions, value_types, offsets)


class _Cursor:
    """Reads in blocks, and never allocates for a length that the file cannot hold."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._data = b""
        self._at = 0

    @property
    def position(self) -> int:
        return self._file.tell() - len(self._data) + self._at

    def take(self, count: int) -> bytes:
        if self._at + count > len(self._data):
            self._expect(count)
            self._data = self._data[self._at :] + self._file.read(max(count, _BLOCK))
            self._at = 0
        self._at += count
        return self._data[self._at - count : self._at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, keep_strings: bool) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
            if kind == _STRING:
                return self._strings(count, keep_strings)
            if kind in _SCALARS:
                data = self.take(count * struct.calcsize("<" + _SCALARS[kind]))
                short = count <= _SHORT
                return list(struct.unpack(f"<{count}{_SCALARS[kind]}", data)) if short else None
        raise ValueError(f"it has a value of the unknown type {kind}")

    def _expect(self, count: int) -> None:
        if self.position + count > self._size:
            raise EOFError
        if self.position + count > _LONGEST:
            raise ValueError(f"its header takes over {_LONGEST >> 20} MiB")

    def _strings(self, count: int, keep: bool) -> list[bytes] | None:
        self._expect(count * _LENGTH.size)
        strings = []
        # This loop runs for every token and merge, so it works on the block directly.
        data, at, size, unpack = self._data, self._at, len(self._data), _LENGTH.unpack_from
        for _ in range(count):
            start = at + 8
            if start <= size and (end := start + unpack(data, at)[0]) <= size:
                at = end
                if keep:
                    strings.append(data[start:end])
            else:
                self._at = at
                strings.append(self.take(self.number("Q")))
                data, at, size = self._data, self._at, len(self._data)
        self._at = at
        return strings if keep else None
