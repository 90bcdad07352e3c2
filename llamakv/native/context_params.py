"""From the engine's options and a context's dimensions to llama.cpp's parameters."""

from typing import Any

from llamakv.core.config import ROPE_SCALINGS, EngineConfig
from llamakv.native.library import bindings_version, lib
from llamakv.native.sizes import Sizes

_ROPE_OPTIONS = [name for name in EngineConfig.model_fields if name.startswith(("rope_f", "yarn_"))]
_FLASH_ATTENTION = {
    None: lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


def context_params(config: EngineConfig, sizes: Sizes, window: int) -> Any:
    params = lib.llama_context_default_params()
    params.n_ctx = sizes.cells
    # It reserves a token and an output for every sequence, and aborts if they do not fit.
    params.n_seq_max = sizes.ids(window)
    params.n_outputs_max = min(max(sizes.n_outputs, params.n_seq_max), params.n_ctx)
    params.n_ubatch = max(sizes.micro_batch, params.n_outputs_max, 2)
    params.n_batch = max(sizes.n_batch, params.n_ubatch)
    params.n_threads = params.n_threads_batch = sizes.n_threads
    params.kv_unified = True
    # DeepSeek V4 reports no window, since it cannot be rolled back however much of it is kept.
    params.swa_full = sizes.swa_full and window > 0
    params.type_k = params.type_v = getattr(lib, f"GGML_TYPE_{config.kv_type.upper()}")
    params.flash_attn_type = _FLASH_ATTENTION[config.flash_attn]
    params.no_perf = True
    if config.rope_scaling_type is not None:
        params.rope_scaling_type = ROPE_SCALINGS.index(config.rope_scaling_type)
    for name in _ROPE_OPTIONS:
        if (value := getattr(config, name)) is not None:
            setattr(params, name, value)
    return params


def kv_settings(config: EngineConfig, *, long_rope: bool) -> dict[str, object]:
    """All that shapes saved KV, besides the weights and the tokens."""
    names = ("kv_type", "rope_scaling_type", *_ROPE_OPTIONS)
    settings: dict[str, object] = {"llama-cpp-python": bindings_version, "long_rope": long_rope}
    settings |= {name: value for name in names if (value := getattr(config, name)) is not None}
    if config.kv_overrides:
        settings["kv_overrides"] = dict(config.kv_overrides)
    if config.flash_attn is False:  # The values are then stored transposed.
        settings["flash_attn"] = False
    return settings
