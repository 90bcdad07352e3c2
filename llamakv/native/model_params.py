"""From the engine's options and a placement to llama.cpp's parameters for loading a model."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_void_p
from typing import Any

from llamakv.core.config import SPLIT_MODES, EngineConfig, Override
from llamakv.native.library import ggml_function, lib

EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch|)exps"
"""The names of a block's expert tensors, for Python's regexes and for C++'s."""

_LOAD_MODES = {
    (True, False): lib.LLAMA_LOAD_MODE_AUTO,
    (True, True): lib.LLAMA_LOAD_MODE_MMAP_MLOCK,
    (False, False): lib.LLAMA_LOAD_MODE_NONE,
    (False, True): lib.LLAMA_LOAD_MODE_MLOCK,
}
_OVERRIDES = {
    int: (lib.LLAMA_KV_OVERRIDE_TYPE_INT, "val_i64"),
    float: (lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, "val_f64"),
    bool: (lib.LLAMA_KV_OVERRIDE_TYPE_BOOL, "val_bool"),
    str: (lib.LLAMA_KV_OVERRIDE_TYPE_STR, "val_str"),
}
_NO_DEVICES = (c_void_p * 1)()


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


def model_params(config: EngineConfig, n_gpu_layers: int, cpu_experts: Sequence[int] = ()) -> Any:
    """`cpu_experts` are the blocks whose experts stay in RAM. Keep the result as long as the model.

    llama.cpp holds on to the lists that it points to.
    """
    params = lib.llama_model_default_params()
    params.n_gpu_layers = n_gpu_layers
    params.load_mode = _LOAD_MODES[config.use_mmap, config.use_mlock]
    if config.kv_overrides:
        params.kv_overrides = _metadata_overrides(config.kv_overrides)
    if n_gpu_layers == 0:  # Or llama.cpp would still take a GPU's memory, for wide steps.
        params.devices = ctypes.addressof(_NO_DEVICES)
        return params
    params.split_mode = SPLIT_MODES.index(split_mode(config))
    params.main_gpu = config.main_gpu or 0
    if config.tensor_split:
        params.tensor_split = (ctypes.c_float * lib.llama_max_devices())(*config.tensor_split)
    if cpu_experts:  # Even an empty list would stop prompts from pipelining across GPUs.
        pattern = rf"^blk\.({'|'.join(map(str, cpu_experts))})\.{EXPERTS}"
        cpu = ggml_function("ggml_backend_cpu_buffer_type", c_void_p)()
        params.kept = (_TensorOverride * 2)(_TensorOverride(pattern.encode(), cpu))
        params.tensor_buft_overrides = ctypes.addressof(params.kept)
    return params


def is_evictable(config: EngineConfig) -> bool:
    """Whether the system may take the file's pages back."""
    return config.use_mmap and not config.use_mlock


def split_mode(config: EngineConfig) -> str:
    """To name one GPU, and no shares, is to ask for that one alone."""
    alone = config.main_gpu is not None and config.tensor_split is None
    return config.split_mode or ("none" if alone else "layer")


def _metadata_overrides(values: Mapping[str, Override]) -> Any:
    overrides = (lib.llama_model_kv_override * (len(values) + 1))()  # An empty key ends the list.
    for override, (key, value) in zip(overrides, values.items(), strict=False):
        override.key = key.encode()
        override.tag, field = _OVERRIDES[type(value)]
        setattr(override.value, field, value.encode() if isinstance(value, str) else value)
    return overrides
