import pytest

from llamakv.core.errors import ModelError
from llamakv.models.choice import choose_gguf

SHARDS = ["Q4_K_M/m-Q4_K_M-00001-of-00002.gguf", "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf"]
FILES = ["m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", *SHARDS]


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("q6_k", ["m-Q6_K.gguf"]),
        ("Q6_K_L", ["m-Q6_K_L.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("ud-q4_k_xl", ["m-UD-Q4_K_XL.gguf"]),
        ("Q4_K_M", SHARDS),
        (None, SHARDS),
        ("m-Q6_K.gguf", ["m-Q6_K.gguf"]),
    ],
)
def test_a_tag_matches_whole_and_in_any_case(quant, chosen):
    assert choose_gguf("o/r", FILES, quant) == chosen


@pytest.mark.parametrize("quant", ["Q3", "Q4_K", "K_M", "F16"])
def test_another_tag_gets_the_choices_and_never_the_projector(quant):
    with pytest.raises(ModelError, match=r"choices are Q4_K_M, Q6_K, Q6_K_L, UD-Q4_K_XL\."):
        choose_gguf("o/r", FILES, quant)


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("F16", ["m.f16.gguf", "m.bf16.gguf"]),
        ("Q4_0", ["m_q4_0.gguf", "m-Q4_0_4_4.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "._m-Q4_K_M.gguf"]),
        (None, ["m-Q8_0.gguf", "m.mmproj-Q8_0.gguf", "m-imatrix.gguf"]),
    ],
)
def test_lookalikes_are_passed_over(quant, files):
    assert choose_gguf("o/r", files, quant) == files[:1]


def test_a_gguf_is_preferred_to_converting():
    files = ["config.json", "model.safetensors", "m-Q4_K_M.gguf"]
    assert choose_gguf("o/r", files, None) == ["m-Q4_K_M.gguf"]
    assert choose_gguf("o/r", files, "F16") is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], "several Q4_K_M models: a-Q4_K_M, b-Q4_K_M"),
        (SHARDS[:1], "lacks the shard .*00002-of-00002"),
        (["config.json", "pytorch_model.bin"], "no GGUF model, and no safetensors"),
        (["adapter_config.json", "adapter_model.safetensors"], "is an adapter"),
    ],
)
def test_no_one_whole_model_is_an_error(files, message):
    with pytest.raises(ModelError, match=message):
        choose_gguf("o/r", files, None)
