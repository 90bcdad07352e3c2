"""Lasting threads for a build without OpenMP, as on a Mac: ggml would start some for each graph."""

import ctypes
from ctypes import c_int, c_void_p

from llamakv.native import devices
from llamakv.native.library import ggml_function

_PARAMS_BYTES = 1024  # Room for a ggml_threadpool_params, which only ggml reads and writes.


def attach_thread_pool(context: int, n_threads: int) -> int | None:
    """Returns the pool, if one is needed. It must outlive the context."""
    if n_threads == 1 or "OPENMP" in devices.cpu_features():
        return None
    params = ctypes.create_string_buffer(_PARAMS_BYTES)
    ggml_function("ggml_threadpool_params_init", None, c_void_p, c_int)(params, n_threads)
    pool: int = ggml_function("ggml_threadpool_new", c_void_p, c_void_p)(params)
    attach = ggml_function("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
    attach(context, pool, pool)
    return pool


def free_thread_pool(pool: int | None) -> None:
    if pool is not None:
        ggml_function("ggml_threadpool_free", None, c_void_p)(pool)
