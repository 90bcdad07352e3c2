"""A saved file's checksum does not say that llamakv wrote its manifest."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv import StorageError
from tests.fuzz.generated import examples, mutated
from tests.fuzz.test_files import HEADER, SAVED, parts, path, reader, use  # noqa: F401


def sealed(manifest, rest):
    text = json.dumps(manifest).encode()
    return HEADER.pack(b"\x89LLAMAKV", 1, len(text), hashlib.sha256(text).digest()) + text + rest


@pytest.mark.parametrize("kind", SAVED)
@examples(30)
@given(data=st.data())
def test_a_changed_manifest_with_a_valid_checksum_opens_or_is_refused(reader, path, kind, data):  # noqa: F811
    manifest, rest = parts(kind)
    changed = data.draw(mutated([manifest | {"left_out": []}], extra=[float("inf")]))
    use(reader, kind, path, sealed(changed, rest))


@pytest.mark.parametrize("change", [{"left_out": 0.5}, {"marks": [["user", float("inf")]]}])
def test_a_field_of_the_wrong_type_is_refused(reader, path, change):  # noqa: F811
    manifest, rest = parts("conversation")
    path.write_bytes(sealed(manifest | change, rest))
    with pytest.raises(StorageError, match="not laid out"):
        reader.load_conversation(path)
