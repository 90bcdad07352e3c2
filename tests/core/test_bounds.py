import itertools
import struct

import pytest

from llamakv import ContextOverflowError, InvalidRequestError, ModelError
from llamakv.models.check import check_gguf


def test_endless_or_huge_input_is_refused(engine):
    with pytest.raises(InvalidRequestError, match="16,777,216 at a time"):
        engine.tokenize("a" * (2**24 + 1))
    with pytest.raises(InvalidRequestError, match="16,777,216 token ids"):
        engine.detokenize(itertools.repeat(1))
    with pytest.raises(InvalidRequestError, match="1,048,576 texts"):
        engine.embed(itertools.repeat("a"))
    with pytest.raises(ContextOverflowError, match="5,000 messages"):
        engine.chat([{"role": "user", "content": ""}] * 5000).result()


def test_a_damaged_length_in_a_large_model_is_not_read(tmp_path):
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 257 << 20))
        file.truncate(258 << 20)
    with pytest.raises(ModelError, match="over 256 MiB"):
        check_gguf(path)
