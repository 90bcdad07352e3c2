"""Which projector goes with a model."""

import pytest

from llamakv import EngineConfig
from llamakv.models.companions import companion_bytes, find_projector


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("m-Q4_K_M", "m-Q8_0 mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("gemma-3-4b-it-Q8_0", "mmproj-model-f16", "mmproj-model-f16"),
        ("a-Q8_0", "b-Q8_0 mmproj-b-f16 mmproj-a-Q8_0", "mmproj-a-Q8_0"),
        ("a.Q8_0", "b.Q8_0 a.mmproj-f16", "a.mmproj-f16"),
        ("Q8_0/m-Q8_0-00001-of-00002", "Q8_0/m-Q8_0-00002-of-00002 mmproj-F16", "mmproj-F16"),
        ("a-Q8_0", "b-Q8_0 mmproj-F16", None),
        ("a-Q8_0", "b-Q8_0 mmproj-b-f16", None),
        ("qwen-Q8_0", "mmproj-gemma-f16", None),
        ("a-Q8_0", "other/mmproj-F16", None),
        ("a/a-Q8_0", "mmproj-F16", None),
    ],
)
def test_a_projector_is_taken_only_if_it_can_be_no_other_models(model, others, expected, tmp_path):
    for name in (model, *others.split()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.gguf").touch()
    found = find_projector(tmp_path / f"{model}.gguf", EngineConfig())
    assert found == (expected and tmp_path / f"{expected}.gguf")


def test_the_memory_plan_gets_the_projectors_and_the_adapters_bytes(tmp_path):
    for name, size in (("m", 1), ("m-mmproj", 20), ("m-lora", 300)):
        (tmp_path / f"{name}.gguf").write_bytes(bytes(size))
    adapters = {"a": tmp_path / "m-lora.gguf"}
    configs = EngineConfig(adapters=adapters), EngineConfig(adapters=adapters, projector=False)
    assert [companion_bytes(config, tmp_path / "m.gguf") for config in configs] == [320, 300]
