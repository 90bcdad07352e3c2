"""Logits from llama.cpp alone: one sequence, one batch, and nothing of the engine's."""

import contextlib
import os

import numpy as np

from llamakv.native.library import lib


@contextlib.contextmanager
def reference(path, n_ctx):
    """A function from tokens to the logits after each. `n_ctx` picks LongRoPE's factors."""
    model_params = lib.llama_model_default_params()
    model_params.n_gpu_layers = 0
    model = lib.llama_model_load_from_file(os.fsencode(path), model_params)
    params = lib.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    params.n_ctx = n_ctx
    params.n_batch = params.n_ubatch = 256
    context = lib.llama_init_from_model(model, params)
    batch = lib.llama_batch_init(params.n_batch, 0, 1)
    width = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def logits(tokens):
        lib.llama_memory_clear(lib.llama_get_memory(context), True)
        batch.n_tokens = len(tokens)
        for n, token in enumerate(tokens):
            batch.token[n], batch.pos[n], batch.logits[n] = token, n, True
            batch.n_seq_id[n], batch.seq_id[n][0] = 1, 0
        assert lib.llama_decode(context, batch) == 0
        return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(tokens), width)).copy()

    try:
        yield logits
    finally:
        lib.llama_batch_free(batch)
        lib.llama_free(context)
        lib.llama_model_free(model)
