import functools

import pytest

from benchmarks.sdist import llama_cpp_source
from llamakv.native.library import lib
from llamakv.native.vocabulary import NativeVocabulary


@pytest.fixture(scope="session")
def vocabulary():
    """One of the real vocabularies in llama.cpp's source, by name."""

    @functools.cache
    def load(name):
        params = lib.llama_model_default_params()
        params.vocab_only = True
        path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
        return NativeVocabulary(
            lib.llama_model_get_vocab(lib.llama_model_load_from_file(bytes(path), params))
        )

    return load
