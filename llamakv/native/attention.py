"""Attention weights, which flash attention never holds: from the queries, keys and mask it gets."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from llamakv.native.adapters import AdapterSet
from llamakv.native.cells import Bytes, Floats, decode
from llamakv.native.context import TokenSlice
from llamakv.native.library import ggml_function, lib
from llamakv.native.scratch import ScratchContexts


class _Tensor(ctypes.Structure):
    """The start of `ggml_tensor`. `_check_layout` compares it with the library."""


_Tensor._fields_ = (
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int32),
    ("parameters", c_float * 16),
    ("flags", c_int32),
    ("sources", POINTER(_Tensor) * 10),
    ("view", c_void_p * 3),
    ("name", ctypes.c_char * 64),
)


def attention(
    scratch: ScratchContexts,
    states: Sequence[Bytes],
    start: int,
    tokens: list[int],
    adapters: AdapterSet = (),
) -> list[Floats]:
    """For each layer, the weights of `tokens`, which follow the `start` cells in `states`.

    The states must be in order of position, so that a cell's index is its position.
    """
    end, layers, failures = start + len(tokens), list[Floats](), list[BaseException]()
    operation = ggml_function("ggml_op_desc", c_char_p, c_void_p)

    # This context is not the worker's, so waiting for the GIL holds no stream up.
    @lib.ggml_backend_sched_eval_callback  # type: ignore[untyped-decorator]
    def observe(node: int, asking: bool, _: object) -> bool:
        if asking:
            return bool(operation(node) == b"FLASH_ATTN_EXT")
        try:
            _check_layout(node)
            layers.append(_weights(_Tensor.from_address(node), end))
        except BaseException as error:  # ctypes would print it and carry on.
            failures.append(error)
        return True

    def install(params: Any) -> None:
        params.cb_eval = observe

    with scratch.context(end, len(tokens), 1, observer=install) as context:
        context.adapt(adapters)
        for state in states:
            context.states.load(0, memoryview(state.data), 0, start)
        context.decode([TokenSlice(tokens, start)])
    if failures or not layers:
        raise ValueError(f"flash attention was not seen to run ({failures!r})")
    return layers


def _check_layout(node: int) -> None:
    if ggml_function("ggml_get_name", c_void_p, c_void_p)(node) != node + _Tensor.name.offset:
        raise ValueError("this llama.cpp lays its tensors out differently")


def _weights(node: _Tensor, cells: int) -> Floats:
    queries, keys, mask = (_rows(node.sources[n].contents) for n in (0, 1, 3))
    heads, count, size = queries.shape
    scale, _, soft_cap = node.parameters[:3]
    grouped = queries.reshape(len(keys), -1, size) * np.float32(scale)
    scores: Floats = (grouped @ keys[:, :cells].transpose(0, 2, 1)).reshape(heads, count, cells)
    if soft_cap:
        scores = np.tanh(scores / soft_cap) * soft_cap
    if node.sources[5]:  # The mask's columns are then those of a list of cells.
        listed = _rows(node.sources[5].contents).view(np.int32).ravel()
        rows, columns = np.nonzero(np.isfinite(mask[0, :count]))
        listed_mask, mask = mask, np.full((1, count, cells), -np.inf, np.float32)
        mask[0, rows, listed[columns]] = listed_mask[0, rows, columns]
    scores += mask[:, :count, :cells]
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(-1, keepdims=True)
    return scores


def _rows(tensor: _Tensor) -> Floats:
    """A tensor of three dimensions, from whichever device holds it."""
    address = ctypes.addressof(tensor)
    data = np.empty(ggml_function("ggml_nbytes", c_size_t, c_void_p)(address), np.uint8)
    fetch = ggml_function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
    fetch(address, data.ctypes.data, 0, data.size)
    row = ggml_function("ggml_row_size", c_size_t, c_int32, c_int64)(tensor.type, tensor.ne[0])
    shape, strides = (tensor.ne[2], tensor.ne[1], row), (tensor.nb[2], tensor.nb[1], 1)
    rows = np.ascontiguousarray(np.ndarray(shape, np.uint8, data, strides=strides))
    wide = tensor.type in (lib.GGML_TYPE_F32, lib.GGML_TYPE_I32)
    return rows.view(np.float32) if wide else decode(tensor.type, rows)
