"""Which files are chosen from whole repositories."""

import re
from pathlib import Path

import pytest

from benchmarks.sdist import ROOT, llama_cpp_source
from llamakv.core.errors import ModelError
from llamakv.models.choice import choose_drafter, choose_gguf, choose_projector

_PLAIN = "Q3_K_M Q4_0 Q4_1 Q4_K_M Q4_K_S IQ4_XS Q5_K_M Q6_K Q8_0 UD-Q4_K_XL UD-Q8_K_XL"
_EXTRAS = ["README.md", "config.json", "imatrix_unsloth.gguf_file"]
_PROJECTORS = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]


def quants(name, tags):
    return [f"{name}-{tag}.gguf" for tag in tags.split()]


# These follow the publishers' naming, as other projects quote it. They are not listings of the hub.
RECOMMENDED = {
    "LiquidAI/LFM2.5-1.2B-Instruct-GGUF": quants(
        "LFM2.5-1.2B-Instruct", "BF16 F16 Q4_0 Q4_K_M Q5_K_M Q6_K Q8_0"
    ),
    "unsloth/Qwen3-4B-Instruct-2507-GGUF": [
        *quants("Qwen3-4B-Instruct-2507", f"F16 {_PLAIN}"),
        *_EXTRAS,
    ],
    "unsloth/Qwen3.5-4B-GGUF": [*quants("Qwen3.5-4B", f"BF16 {_PLAIN}"), *_PROJECTORS, *_EXTRAS],
    "unsloth/gemma-4-E4B-it-GGUF": [
        *quants("gemma-4-E4B-it", f"BF16 {_PLAIN}"),
        "mtp-gemma-4-E4B-it.gguf",
        *quants("MTP/mtp-gemma-4-E4B-it", "BF16 Q4_0 Q8_0"),
        *quants("MTP/gemma-4-E4B-it", "BF16-MTP Q4_0-MTP Q8_0-MTP"),  # As they were named at first.
        *_PROJECTORS,
        *_EXTRAS,
    ],
    "unsloth/Qwen3.6-35B-A3B-GGUF": [
        *quants("Qwen3.6-35B-A3B", "MXFP4_MOE Q8_0 UD-Q4_K_M UD-Q4_K_S UD-Q4_K_XL"),
        *quants("BF16/Qwen3.6-35B-A3B", "BF16-00001-of-00002 BF16-00002-of-00002"),
        *_PROJECTORS,
        *_EXTRAS,
    ],
}


def test_every_recommended_repository_has_a_layout_here():
    listed = re.findall(r"^\| `(\S+-GGUF)`", (ROOT / "models/README.md").read_text(), re.MULTILINE)
    assert listed == list(RECOMMENDED)


@pytest.mark.parametrize(("repository", "files"), RECOMMENDED.items())
@pytest.mark.parametrize("quant", [None, "Q8_0"])
def test_a_recommended_repository_gives_its_model_and_companions(repository, files, quant):
    name = Path(repository).name.removesuffix("-GGUF")
    (model,) = choose_gguf(repository, files, quant)
    assert model.replace("-UD-", "-") == f"{name}-{quant or 'Q4_K_M'}.gguf"
    projector = "mmproj-F16.gguf" if "mmproj-F16.gguf" in files else None
    assert choose_projector(files, model) == projector
    assert choose_drafter(files, model) == (f"mtp-{name}.gguf" if "gemma" in name else None)


def llama_cpp_layouts():
    text = (llama_cpp_source() / "tests/test-model-resolution.cpp").read_text()
    lists = re.findall(r"static const std::vector<std::string> (\w+) = \{(.*?)\};", text, re.DOTALL)
    return {name: re.findall(r'"(.*?)"', files) for name, files in lists}


@pytest.mark.parametrize(
    ("layout", "quant", "model", "projector", "drafter"),
    [
        ("flat", None, "model-Q4_K_M", "mmproj-model-Q8_0", "mtp-model-Q4_0"),
        ("flat", "Q8_0", "model-Q8_0", "mmproj-model-Q8_0", "mtp-model-Q8_0"),
        ("subdir", None, "Q8_0/model-Q8_0-00001-of-00002", "mmproj-model-f16", "model-mtp-Q8_0"),
        ("hole", None, "model-Q4_K_M", None, "mtp-model-Q4_0"),
        ("unsloth", "Q8_K_XL", "model-UD-Q8_K_XL", "mmproj-BF16", None),
        ("twins", "F16", "model-F16", None, None),
        ("twins", "Q4_XS", "model-Q4_XS", None, None),
        ("quad", "Q8_0", "model-Q8_0", None, "mtp-model-Q8_0"),
        ("eagle3_only", None, "model-Q8_0", None, None),
        ("dspark_dflash", None, "model-Q8_0", None, None),
        ("spark", None, "model-MXFP4", None, None),
    ],
)
def test_llama_cpps_own_layouts_resolve_as_there(layout, quant, model, projector, drafter):
    files = llama_cpp_layouts()[layout]
    first = choose_gguf("o/r", files, quant)[0]
    chosen = first, choose_projector(files, first), choose_drafter(files, first)
    assert chosen == tuple(name and f"{name}.gguf" for name in (model, projector, drafter))


@pytest.mark.parametrize(("layout", "quant"), [("hole", "Q4_0"), ("spark", "BF16")])
def test_a_tag_that_only_a_drafter_has_is_refused(layout, quant):
    with pytest.raises(ModelError, match=f"has no {quant} model"):
        choose_gguf("o/r", llama_cpp_layouts()[layout], quant)


@pytest.mark.parametrize("name", ["m-MTP-Q4_K_M.gguf", "m-mtp-q4_k_m.gguf"])
def test_a_whole_model_may_have_mtp_in_its_name(name):
    files = [name, "mmproj-F16.gguf"]
    assert choose_gguf("o/r", files, None) == [name]
    assert (choose_projector(files, name), choose_drafter(files, name)) == (files[1], None)
