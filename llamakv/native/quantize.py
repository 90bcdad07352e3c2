"""Quantize a GGUF file with llama.cpp."""

import ctypes
import os
from pathlib import Path

from llamakv.core.errors import ModelError
from llamakv.native.library import collect_errors, lib


def quantize(source: Path, target: Path, quant: str, threads: int) -> None:
    """Write `source` to `target` as `quant`, such as "Q4_K_M". This cannot be interrupted."""
    params = lib.llama_model_quantize_default_params()
    params.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.nthread = threads
    params.max_buf_size = 256 << 20
    with collect_errors() as errors:
        status = lib.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.pointer(params)
        )
    if status != 0:
        raise ModelError(
            f"llama.cpp could not quantize to {quant}: {'; '.join(errors)}. "
            "Check the free disk space, or choose another type.",
            "convert",
        )
