"""Long runs, which overflow the stack of the tokenizers that llama.cpp builds on std::regex."""

import subprocess
import sys

import pytest

from tests.prompt.conftest import vocabulary  # noqa: F401

PROGRAM = """
import sys
from llamakv.native.library import lib
from llamakv.native.vocabulary import NativeVocabulary
from tests.tiny_models import write_tiny

for name, unit in [("bloom", "a-"), ("bloom", "a\\x1c"), ("exaone-moe", "a "), ("soprano", "a_")]:
    path = write_tiny("llama", f"{sys.argv[1]}/{name}.gguf", metadata={"tokenizer.ggml.pre": name})
    params = lib.llama_model_default_params()
    params.vocab_only = True
    model = lib.llama_model_load_from_file(str(path).encode(), params)
    vocabulary, text = NativeVocabulary(lib.llama_model_get_vocab(model)), unit * 50_000
    tokens = vocabulary.encode(text, leading_space=False)
    assert b"".join(map(vocabulary.piece, tokens)).decode() == text
"""


def test_runs_of_words_or_of_mixed_characters_do_not_overflow_the_stack(tmp_path):
    assert subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], check=False).returncode == 0


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
@pytest.mark.parametrize(
    "unit", ['{"id":12,"name":"ab_c"},', "so it goes on ", "天地玄黄\uff0c宇宙洪荒。"]
)
def test_a_run_that_has_words_is_cut_where_no_token_changes(vocabulary, name, unit):  # noqa: F811
    own, text = vocabulary(name), unit * 700
    assert own.encode(text, leading_space=True) == own._tokenize(text)
