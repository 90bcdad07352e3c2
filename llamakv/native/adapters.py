"""LoRA adapters. They are freed with their model."""

import os
from ctypes import c_float, c_void_p, cast
from pathlib import Path
from typing import Any

from llamakv.core.errors import ModelError
from llamakv.native.library import collect_errors, lib
from llamakv.native.model import Model

AdapterSet = tuple[tuple[int, float], ...]
"""Adapters that apply together: the address of each, and its scale."""


def load_adapter(model: Model, path: Path) -> int:
    with collect_errors(quietly=True) as errors:
        pointer = lib.llama_adapter_lora_init(model.pointer, os.fsencode(path))
    if not pointer:
        raise ModelError(
            f"llama.cpp could not load the adapter {path}: "
            f"{errors[0] if errors else 'it gave no cause'}. Use one that was made for this model."
        )
    return cast(pointer, c_void_p).value or 0


def apply_adapters(context: Any, adapters: AdapterSet) -> None:
    """It holds for every sequence of the next steps."""
    kind = lib.llama_adapter_lora_p_ctypes
    pointers = (kind * len(adapters))(*(cast(address, kind) for address, _ in adapters))
    scales: Any = (c_float * len(adapters))(*(scale for _, scale in adapters))
    lib.llama_set_adapters_lora(context, pointers, len(adapters), scales)
