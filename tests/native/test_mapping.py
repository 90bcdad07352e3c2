import ctypes
import mmap
import os

import pytest

from llamakv.native import mapping
from llamakv.native.kernels.packing import never_packed
from llamakv.native.quantize import quantize
from llamakv.native.tensors import tensors
from tests.engines import ENDLESS, assert_like_cold, random_tokens
from tests.models.resolving import split

PAGE = mmap.PAGESIZE


def file_pages(descriptor):
    """Those that some mapping still takes from the file."""
    return {
        at // PAGE
        for each in mapping.mappings_of(descriptor)
        for at in range(each.offset, each.offset + each.size, PAGE)
    }


@pytest.mark.parametrize(
    ("offset", "size", "copied"),
    [
        (2 * PAGE + 5, 1, {2}),
        (3 * PAGE - 1, 2, {2, 3}),
        (2 * PAGE, PAGE, {2}),
        (2 * PAGE + 5, 0, set()),
        (0, PAGE, set()),
        (0, PAGE + 1, {1}),
        (5 * PAGE, 100, {5}),
    ],
)
def test_a_private_copy_has_the_same_bytes(tmp_path, offset, size, copied):
    """The mapping starts at the second page, and the file ends within the sixth."""
    (path := tmp_path / "file").write_bytes(data := os.urandom(5 * PAGE + 100))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ, offset=PAGE):
        [whole] = mapping.mappings_of(file.fileno())
        mapping.make_private(whole, file.fileno(), offset, size)
        assert file_pages(file.fileno()) == {1, 2, 3, 4, 5} - copied
        assert ctypes.string_at(whole.start, len(data) - PAGE) == data[PAGE:]


def test_a_file_that_has_shrunk_is_not_copied(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(3 * PAGE))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        [whole] = mapping.mappings_of(file.fileno())
        os.truncate(path, PAGE)
        with pytest.raises(OSError, match="shrunk"):
            mapping.make_private(whole, file.fileno(), 2 * PAGE, 1)
        assert file_pages(file.fileno()) == {0, 1, 2}


def test_embeddings_are_copied_only_if_no_product_packs_them(real_model, tiny_model, tmp_path):
    quantize(tiny_model(), untied := tmp_path / "untied.gguf", "Q8_0", 1)
    for path, copied in ((untied, True), (real_model, False)):
        names = [tensor.name for tensor in never_packed(tensors(path))]
        assert ("token_embd.weight" in names) == copied


def test_a_split_models_embeddings_are_copied_too(tiny_model, open_engine, tmp_path):
    """Each tensor has a shard of its own."""
    quantize(tiny_model(), whole := tmp_path / "whole.gguf", "F16", 1)
    first = split(whole, tmp_path / "split.gguf", each=1)[0]
    open_engine(first, n_ctx=256, trial_run=False)
    named = {tensor.name: tensor for tensor in tensors(first)}
    for name, copied in (("token_embd.weight", True), ("output.weight", False)):
        middle = (named[name].offset + named[name].size // 2) // PAGE
        with named[name].shard.open("rb") as file:
            assert (middle not in file_pages(file.fileno())) == copied


def test_an_engine_does_not_read_its_norms_from_the_file(real_model, open_engine, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(real_model.read_bytes())
    norms = {tensor.offset // PAGE for tensor in never_packed(tensors(path))}
    assert len(norms) > 30
    with path.open("rb") as file:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
            [hosts] = mapping.mappings_of(file.fileno())
            engine = open_engine(path, n_ctx=256, trial_run=False)
            assert hosts in mapping.mappings_of(file.fileno())
        assert not norms & file_pages(file.fileno())
        prompt = random_tokens(20)
        result = engine.complete(prompt, max_tokens=2, logprobs=True, **ENDLESS).result()
        assert_like_cold(engine, prompt, result, tolerance=0.3)
        engine.close()
        assert not file_pages(file.fileno())
