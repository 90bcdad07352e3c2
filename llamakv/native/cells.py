"""Read and rewrite the attention cells in a saved state.

A state holds one section for each of llama.cpp's caches: the cells' positions, then each layer's
keys, then each layer's values. `llama_kv_cache::state_write` is the reference.
"""

import functools
import itertools
import struct
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.native.library import ggml_address, ggml_function, lib

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Rotate = Callable[[int, Floats, NDArray[np.int64]], None]

# Values and bytes in a block of each type.
_BLOCKS = {lib.GGML_TYPE_F16: (1, 2), lib.GGML_TYPE_Q8_0: (32, 34), lib.GGML_TYPE_Q4_0: (32, 18)}
_DECODERS = {lib.GGML_TYPE_Q8_0: "dequantize_row_q8_0", lib.GGML_TYPE_Q4_0: "dequantize_row_q4_0"}
_ROWS = struct.Struct("<iQ")
_LAYOUT = struct.Struct("<IIII")


class UnknownLayoutError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class CellRows:
    """One layer's keys or values, a row of bytes for each cell."""

    type: int
    data: Bytes
    hadamard: int
    """The size of the Hadamard matrix by which llama.cpp rotates rows that it quantizes, or 0."""

    def floats(self, cells: slice = slice(None)) -> Floats:
        return self._rotated(decode(self.type, self.data[cells]))

    def encode(self, floats: Floats) -> Bytes:
        floats = np.ascontiguousarray(self._rotated(floats))
        data = np.empty((len(floats), self.data.shape[1]), np.uint8)
        if self.type == lib.GGML_TYPE_F16:
            _converter("ggml_cpu_fp32_to_fp16")(floats.ctypes.data, data.ctypes.data, floats.size)
        else:
            _quantize()(self.type, floats.ctypes.data, data.ctypes.data, 0, *floats.shape, None)
        return data

    def _rotated(self, floats: Floats) -> Floats:
        """The matrix is its own inverse."""
        if not (size := self.hadamard):
            return floats
        return (floats.reshape(-1, size) @ _hadamard(size)).reshape(floats.shape)


@dataclass(frozen=True, slots=True)
class Section:
    cells: NDArray[np.int32]
    """A row for each cell, which starts with its position. They are in no order."""
    layout: bytes
    keys: list[CellRows]
    values: list[CellRows]


def parse(state: Bytes) -> list[Section]:
    """The sections that have cells."""
    sections, at = [], 8
    try:
        while (
            bytes(state[at : at + 4]) == b"\1\0\0\0"
        ):  # One stream. A recurrent part starts with 0.
            (count,) = struct.unpack_from("<I", state.data, at + 4)
            at += 8
            if count:
                section, at = _section(state, at, count)
                sections.append(section)
    except (struct.error, ValueError) as error:
        raise UnknownLayoutError(str(error)) from error
    return sections


def select(state: Bytes, kept: NDArray[np.bool_]) -> Bytes:
    """A state with only the cells whose position is `kept`, in order. It may be the same one."""
    sections = parse(state)
    if _size(sections) != len(state):
        raise UnknownLayoutError("the state holds more than attention cells")
    orders = [np.argsort(section.cells[:, 0]) for section in sections]
    orders = [order[kept[s.cells[order, 0]]] for s, order in zip(sections, orders, strict=True)]
    pairs = list(zip(sections, orders, strict=True))
    if all(np.array_equal(order, np.arange(len(section.cells))) for section, order in pairs):
        return state
    parts: list[bytes | Bytes] = [state[:8]]
    for section, order in pairs:
        parts += [struct.pack("<II", 1, len(order)), section.cells[order].tobytes(), section.layout]
        for rows in (*section.keys, *section.values):
            parts += [_ROWS.pack(rows.type, rows.data.shape[1]), rows.data[order]]
    return np.concatenate([np.frombuffer(part, np.uint8) for part in parts])


def move(state: Bytes, places: NDArray[np.int64], rotate: Rotate) -> None:
    """Put the cell of position n at `places[n]`, in a state that `select` has given."""
    layers = itertools.count()
    for section in parse(state):
        distances = places[section.cells[:, 0]] - section.cells[:, 0]
        section.cells[:, 0] += distances.astype(np.int32)
        moved = slice(np.count_nonzero(distances == 0), None)  # Those that stay come first.
        for rows, layer in zip(section.keys, layers, strict=False):
            if len(keys := rows.floats(moved)):
                rotate(layer, keys, distances[moved])
                rows.data[moved] = rows.encode(keys)


def decode(kind: int, data: Bytes) -> Floats:
    """CellRows of one of the cache's types, as floats."""
    values, size = _BLOCKS[kind]
    data = np.ascontiguousarray(data)
    floats = np.empty((*data.shape[:-1], data.shape[-1] // size * values), np.float32)
    name = _DECODERS.get(kind, "ggml_cpu_fp16_to_fp32")
    _converter(name)(data.ctypes.data, floats.ctypes.data, floats.size)
    return floats


def _section(state: Bytes, at: int, count: int) -> tuple[Section, int]:
    for width in (3, 6):  # With multi-axis positions, a cell has three more numbers.
        cells = np.frombuffer(state.data, np.int32, count * width, at).reshape(count, width)
        start = at + cells.nbytes
        transposed, layers, *hadamard = _LAYOUT.unpack_from(state.data, start)
        kind = (
            _ROWS.unpack_from(state.data, start + _LAYOUT.size)[0] if layers else lib.GGML_TYPE_F16
        )
        if (cells[:, 1] == 1).all() and not transposed and layers < 1024 and kind in _BLOCKS:
            break
    else:
        raise ValueError("its cells are laid out in an unknown way")
    at = start + _LAYOUT.size
    keys: list[CellRows] = []
    values: list[CellRows] = []
    for found, size in zip((keys, values), hadamard, strict=True):
        while len(found) < layers and at < len(state):  # Latent attention has no values.
            kind, row = _ROWS.unpack_from(state.data, at)
            if kind not in _BLOCKS:
                raise ValueError(f"it has rows of type {kind}")
            data = np.frombuffer(state.data, np.uint8, count * row, at + _ROWS.size)
            found.append(CellRows(kind, data.reshape(count, row), size))
            at += _ROWS.size + data.size
    return Section(cells, bytes(state[start : start + _LAYOUT.size]), keys, values), at


def _size(sections: list[Section]) -> int:
    rows = (_ROWS.size + r.data.size for s in sections for r in (*s.keys, *s.values))
    return 8 + sum(8 + s.cells.nbytes + _LAYOUT.size for s in sections) + sum(rows)


@functools.cache
def _converter(name: str) -> Any:
    if not ggml_address(name.encode()):  # The fast ones are absent if the CPU backend is a plug-in.
        name = f"{name.replace('_cpu', '')}_row"
    return ggml_function(name, None, c_void_p, c_void_p, c_int64)


@functools.cache
def _quantize() -> Any:
    arguments = (c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    return ggml_function("ggml_quantize_chunk", c_size_t, *arguments)


@functools.cache
def _hadamard(size: int) -> Floats:
    matrix = np.full((1, 1), size**-0.5, np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix
