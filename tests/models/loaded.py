"""A GGUF file as llama.cpp itself sees it, with none of llamakv's engine in between."""

import ctypes
import os

import numpy as np

from llamakv.native.library import lib


class Loaded:
    def __init__(self, path):
        params = lib.llama_model_default_params()
        params.n_gpu_layers = 0
        self.model = lib.llama_model_load_from_file(os.fsencode(path), params)
        assert self.model, f"llama.cpp could not load {path}"
        self.vocab = lib.llama_model_get_vocab(self.model)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        lib.llama_model_free(self.model)

    def value(self, key):
        buffer = ctypes.create_string_buffer(4096)
        found = lib.llama_model_meta_val_str(self.model, key.encode(), buffer, len(buffer))
        return buffer.value.decode() if found >= 0 else None

    def tokenize(self, text):
        data = text.encode()
        ids = (lib.llama_token * (len(data) + 8))()
        return ids[: lib.llama_tokenize(self.vocab, data, len(data), ids, len(ids), True, True)]

    def end_tokens(self):
        size = lib.llama_vocab_n_tokens(self.vocab)
        return {n for n in range(size) if lib.llama_vocab_is_eog(self.vocab, n)}

    def logprobs(self, tokens, step=512):
        """For the token after `tokens`, which are decoded `step` at a time in a new context."""
        params = lib.llama_context_default_params()
        params.n_ctx = 512
        params.n_threads = params.n_threads_batch = 1
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        context = lib.llama_init_from_model(self.model, params)
        try:
            for start in range(0, len(tokens), step):
                part = tokens[start : start + step]
                ids = (lib.llama_token * len(part))(*part)
                assert lib.llama_decode(context, lib.llama_batch_get_one(ids, len(part))) == 0
            size = lib.llama_vocab_n_tokens(self.vocab)
            logits = np.array(lib.llama_get_logits_ith(context, -1)[:size])
        finally:
            lib.llama_free(context)
        return logits - np.logaddexp.reduce(logits)
