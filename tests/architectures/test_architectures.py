"""One architecture for each of llama.cpp's kinds of memory, and each of its quirks."""

import pytest

from tests.architectures.checks import check
from tests.architectures.files import write_models

KINDS = {
    "attention": "llama",
    "sliding window": "gemma2",
    "recurrent": "mamba2",
    "hybrid": "qwen35",
    "hybrid with a window": "lfm3",
    "hybrid with an indexer": "kimi-k31",
    "latent attention with an indexer": "deepseek32",
    "an indexer and a window": "dots3note",
    "block-sparse attention": "minimax-m3",
    "compressed streams": "deepseek4",
    "logits for every token": "cogvlm",
    "one sequence at a time": "plamo2",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = write_models(tmp_path_factory.mktemp("models"), f"^({'|'.join(KINDS.values())})$")
    return {path.stem.rpartition("-")[0]: path for path in paths}


@pytest.mark.parametrize("architecture", KINDS.values(), ids=KINDS)
def test_it_answers_as_llama_cpp_does_and_a_wrong_cache_would_show(models, architecture):
    assert check(models[architecture]).faults == []
