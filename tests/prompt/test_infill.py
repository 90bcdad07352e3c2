"""Filling in the middle."""

import pytest

from llamakv import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.prompt.builder import PromptBuilder
from llamakv.prompt.infill import InfillInput
from tests.engines import ENDLESS
from tests.tiny_models import TOKENS

MARKS = {"pre": "<s>", "suf": "<|im_start|>", "mid": "<|endoftext|>"}
FILES = [("a.py", "A = 1\n")]


def metadata(**marks):
    return tuple((f"tokenizer.ggml.fim_{k}_token_id", TOKENS.index(v)) for k, v in marks.items())


def test_the_prompt_has_the_models_own_tokens(vocabulary):
    builder = PromptBuilder(vocabulary("starcoder"), None, 1000, "")
    tokens = InfillInput.of("x = ", "\ny", [], True).build(builder, Settings()).tokens
    expected = "<fim_prefix>x = <fim_suffix>\ny<fim_middle>"
    assert tokens == builder.tokenizer.encode(expected, parse_special=True, add_bos=True)


def test_files_are_set_apart_by_the_tokens_for_a_repository(open_engine, tiny_model):
    engine = open_engine(tiny_model(metadata=metadata(**MARKS, rep="<think>", sep="</think>")))
    assert engine.detokenize(engine.tokenize("x", suffix="y", files=FILES)) == (
        "<think>project\n</think>a.py\nA = 1\n</think>file\n<s>x<|im_start|>y<|endoftext|>"
    )


def test_code_that_spells_a_special_token_stays_text(vocabulary):
    starcoder, code = vocabulary("starcoder"), "<fim_middle>"
    gap = InfillInput.of(code, code, [(code, code)], True)
    tokens = gap.build(PromptBuilder(starcoder, None, 1000, ""), Settings()).tokens
    assert tokens.count(starcoder.infill.middle) == 1


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_typing_computes_only_what_follows_the_cursor(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind, metadata=metadata(**MARKS)))
    before, gap = "x = 1\n" * 20, {"suffix": "\nzzz", "files": FILES}
    first = engine.complete(before, max_tokens=4, **gap, **ENDLESS).result()
    ids = engine.tokenize(before, **gap)
    assert engine.detokenize(ids) == f"A = 1\n\n\n<s>{before}<|im_start|>\nzzz<|endoftext|>"
    assert first.token_ids == engine.complete(ids, max_tokens=4, **ENDLESS).result().token_ids
    usage = engine.complete(before + "y", max_tokens=1, **gap).result().usage
    assert usage.prompt_tokens - usage.cached_tokens <= len("\ny<\nzzz>")


def test_a_model_without_the_tokens_takes_only_an_empty_suffix(engine):
    assert engine.tokenize("ab", suffix="") == engine.tokenize("ab")
    with pytest.raises(InvalidRequestError, match="no tokens for filling in the middle"):
        engine.complete("a", suffix="b").result()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"files": FILES}, "suffix="),
        ({"suffix": 1}, "suffix="),
        ({"suffix": "", "files": ["ab"]}, "pairs"),
    ],
)
def test_a_bad_gap_is_refused(engine, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.complete("a", **options)
