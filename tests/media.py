"""Fixtures and checks for the tests of media and adapters."""

import json
import os
import shutil

import numpy as np
import pytest

from benchmarks.programs import from_conda_forge
from tests.make_media_reference import CASES, REFERENCE
from tests.tiny_projectors import write_pair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The path of one of the tiny models that have a projector beside them, written once."""
    made = {}

    def path(name="plain"):
        if name not in made:
            made[name] = write_pair(name, tmp_path_factory.mktemp(name))
        return made[name]

    return path


@pytest.fixture
def ffmpeg(monkeypatch):
    """The machine's own, or else conda-forge's, which is installed on first use."""
    if shutil.which("ffmpeg") is None:
        folder = from_conda_forge("ffmpeg", "ffmpeg").parent
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{folder}")


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def start(engine, *parts, **options):
    defaults = {"max_tokens": 2, "top_logprobs": 8, "temperature": 0}
    return engine.chat(user(*parts), **defaults | options)


def ask(engine, *parts, **options):
    return start(engine, *parts, **options).result()


def gap(a, b):
    """The most that the first token's likeliest logprobs differ between two results."""
    first, second = ([top.logprob for top in r.logprobs[0].top_logprobs] for r in (a, b))
    return np.abs(np.subtract(first, second)).max()


def assert_like_uncached(engine, result, *parts, **options):
    assert gap(result, ask(engine, *parts, cache=False, **options)) < 0.02


def assert_like_llama_server(engine, case, **options):
    expected = json.loads(REFERENCE.read_text())[case]
    ids = iter(expected["ids"])

    def follow(_, logits):
        return np.where(np.arange(len(logits)) == next(ids), 0, -np.inf)

    options |= {"max_tokens": len(expected["ids"]), "top_logprobs": 20, "logits_processor": follow}
    result = ask(engine, *CASES[case][1](), **options)
    assert result.usage.prompt_tokens == expected["prompt_tokens"]
    for step, top in zip(result.logprobs, expected["top"], strict=True):
        ours = {str(entry.token_id): entry.logprob for entry in step.top_logprobs}
        assert {token: ours[token] for token in top} == pytest.approx(top, abs=0.03)
