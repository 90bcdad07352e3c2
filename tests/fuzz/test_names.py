import contextlib

from hypothesis import example, given
from hypothesis import strategies as st

from llamakv import ModelError
from llamakv.models.names import FolderName, HubName, parse_name
from tests.fuzz.generated import examples

PIECES = [
    "a",
    "b.gguf",
    "/",
    ":",
    "@",
    ".",
    "..",
    "~",
    "-",
    " ",
    "\n",
    "\0",
    "\ud800",
    "é",
    "Q4_K_M",
]


@examples(200)
@given(st.lists(st.sampled_from([*PIECES, "a" * 300]), max_size=7).map("".join))
@example("a/" * 3000)
def test_any_model_name_is_something_that_exists_a_repository_or_an_error(text):
    with contextlib.suppress(ModelError):
        name = parse_name(text)
        if isinstance(name, HubName):
            assert text.startswith(name.repo)
        else:
            assert (name.path if isinstance(name, FolderName) else name).exists()
