"""Filling in the middle, by OpenAI's `suffix` and by llama-server's route."""

import pytest

from llamakv import BlockingEngine, RemoteEngine
from llamakv.core.waiting import block
from llamakv.server import create_app
from tests.engines import ENDLESS
from tests.prompt.test_infill import MARKS, metadata
from tests.server.serving import connected, events

BEFORE, AFTER = "x = 1\ny = ", "\nprint('<|im_end|>')"
SHORT = {"max_tokens": 6, **ENDLESS}


@pytest.fixture(scope="module")
def coder(tiny_model):
    with BlockingEngine(tiny_model(metadata=metadata(**MARKS)), n_threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def editor(coder):
    with connected(create_app(coder._inner)) as http:
        yield http


def test_a_suffix_gives_the_engines_own_reply_also_to_a_remote_engine(coder, editor, monkeypatch):
    own = coder.complete(BEFORE, suffix=AFTER, **SHORT).result()
    assert own.token_ids != coder.complete(BEFORE, **SHORT).result().token_ids
    body = {"prompt": BEFORE, "suffix": AFTER, "return_token_ids": True, **SHORT}
    (choice,) = editor.post("/v1/completions", json=body).json()["choices"]
    assert choice["prompt_token_ids"] == coder.tokenize(BEFORE, suffix=AFTER)
    assert choice["token_ids"] == own.token_ids

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    remote = RemoteEngine(str(editor.base_url))
    assert block(remote.complete(BEFORE, suffix=AFTER, **SHORT).result()).token_ids == own.token_ids
    block(remote.aclose())


def test_infill_takes_other_files_and_finds_what_it_was_warmed_with(coder, editor):
    gap = {"input_prefix": "x = 1\n", "prompt": "y = ", "input_suffix": AFTER, **ENDLESS}
    body = gap | {"input_extra": [{"filename": "a.py", "text": "A = 1"}], "n_predict": 6}
    warmed = editor.post("/infill", json=body | {"n_predict": 0}).json()
    whole = editor.post("/infill", json=body).json()
    *pieces, last = events(editor.post("/infill", json=body | {"stream": True}))
    own = coder.complete(BEFORE, suffix=AFTER, files=[("a.py", "A = 1")], **SHORT).result()
    assert whole["content"] == "".join(piece["content"] for piece in pieces) == own.text
    assert (warmed["timings"]["prompt_n"] > 1, whole["timings"]["prompt_n"]) == (True, 1)
    assert (last["stop"], last["stop_type"], last["tokens_predicted"]) == (True, "limit", 6)


def test_a_model_that_cannot_fill_says_so(http):
    refused = http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert (refused.status_code, "filling in the middle" in refused.text) == (400, True)
