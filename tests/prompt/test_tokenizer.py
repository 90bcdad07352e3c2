import subprocess
import sys

import pytest

from llamakv import InvalidRequestError
from llamakv.native.library import lib
from llamakv.prompt.tokenizer import Tokenizer

NAMES = ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gemma-4", "gpt-neox"]


def by_llama_cpp(vocabulary, text):
    data, out = text.encode(), (lib.llama_token * 1000)()
    count = lib.llama_tokenize(vocabulary._pointer, data, len(data), out, 1000, False, True)
    return out[:count]


def some_markers(tokenizer):
    markers = sorted(tokenizer.markers.tokens)
    return markers[:8] + markers[-8:]


@pytest.mark.parametrize("name", NAMES)
def test_marked_text_gets_llama_cpps_own_tokens(vocabulary, name):
    tokenizer = Tokenizer(vocabulary(name))
    for marker in some_markers(tokenizer):
        for text in (f"Hi {marker} there\n\n  <b>🦙</b>{marker}{marker}\nx", f"{marker}word"):
            tokens = tokenizer.encode(text, parse_special=True, add_bos=False)
            assert tokens == by_llama_cpp(tokenizer.vocabulary, text)


@pytest.mark.parametrize("name", NAMES)
def test_plain_text_that_spells_a_marker_stays_that_text(vocabulary, name):
    tokenizer = Tokenizer(vocabulary(name))
    special = {token.id for token in tokenizer.markers.tokens.values()}
    for marker in some_markers(tokenizer):
        text = f"a{marker} b {marker}{marker}"
        tokens = tokenizer.encode(text, parse_special=False, add_bos=False)
        assert not special.intersection(tokens)
        assert tokenizer.decode(tokens, skip_special_tokens=False) == text


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe"])
def test_a_long_run_keeps_its_text(vocabulary, name):
    tokenizer, text = Tokenizer(vocabulary(name)), "é" * 5000 + " " * 5000 + "end"
    tokens = tokenizer.encode(text, parse_special=True, add_bos=False)
    assert tokenizer.decode(tokens, skip_special_tokens=False) == text


def test_long_runs_do_not_overflow_a_regex_tokenizers_stack(tmp_path):
    program = f"""
from llamakv import BlockingEngine
from tests.tiny_models import write_tiny
metadata = {{"tokenizer.ggml.pre": "gpt-4o"}}
path = write_tiny("llama", {str(tmp_path / "m.gguf")!r}, metadata=metadata)
with BlockingEngine(path) as engine:
    for unit in ("z", " ", "!", "7", "!\\n/", "z\\u0301", "_", "龘"):
        text = unit * 60_000
        assert engine.detokenize(engine.tokenize(text)) == text
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_lone_surrogate_is_named(vocabulary):
    with pytest.raises(InvalidRequestError, match="lone surrogate"):
        Tokenizer(vocabulary("qwen2")).encode("a\ud800", parse_special=True, add_bos=True)
