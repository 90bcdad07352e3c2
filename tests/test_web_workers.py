"""The recipe for several web workers, as two processes in front of one server."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from llamakv import BlockingEngine, BusyError
from llamakv.server import create_app
from llamakv.server.running import bind
from llamakv.testing import Delay, FakeEngine
from tests.engines import until
from tests.server.serving import Script, connected, listening

FOLDER = Path(__file__).parents[1] / "examples/web"
ANN, BOB = {"x-user": "ann"}, {"x-user": "bob"}


@contextlib.contextmanager
def worker(server, database):
    """Each has a port of its own, so that the test can choose who answers."""
    settings = {"LLM_URL": server, "CHATS_FILE": str(database), "NO_PROXY": "127.0.0.1"}
    with bind("127.0.0.1", 0) as bound:
        bound.listen()
        command = [sys.executable, "-m", "uvicorn", "--app-dir", FOLDER, "app:app"]
        command += ["--fd", str(bound.fileno()), "--log-level", "warning"]
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        with (
            subprocess.Popen(command, env=os.environ | settings, pass_fds=[bound.fileno()]) as run,
            httpx2.Client(base_url=url, trust_env=False, timeout=60) as http,
        ):
            try:
                yield http
            finally:
                run.kill()


def texts(http, user):
    return [message["content"] for message in http.get("/chats/a", headers=user).json()]


def test_workers_take_turns_on_one_chat_and_compute_nothing_twice(tiny_model, tmp_path):
    script = Script()
    script.say("Fine.")
    options = {"n_ctx": 256, "speculation": False, "defaults": {"logits_processor": script}}
    with (
        BlockingEngine(tiny_model(), n_threads=1, **options) as engine,
        listening(create_app(engine._inner)) as server,
        worker(server, tmp_path / "chats") as first,
        worker(server, tmp_path / "chats") as second,
    ):
        said = []
        for turn, http in enumerate([first, second] * 5):
            said += [f"This is message number {turn}.", "Fine."]
            assert http.post("/chats/a", json={"text": said[-2]}, headers=ANN).text == "Fine."
        assert (texts(first, ANN), texts(second, BOB)) == (said, [])
        whole = len(engine.tokenize(first.get("/chats/a", headers=ANN).json()))
        assert 1.5 * engine.model.context < whole
        assert engine.stats().decoded_tokens < 1.1 * whole

        with (
            script.stalled(after=1),
            first.stream("POST", "/chats/a", json={"text": "Hi"}, headers=BOB),
        ):
            assert second.post("/chats/a", json={"text": "Hi"}, headers=BOB).status_code == 409
        until(lambda: texts(second, BOB)[:1] == ["Hi"])


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.setenv("CHATS_FILE", str(tmp_path / "chats"))
    spec = importlib.util.spec_from_file_location("web_app", FOLDER / "app.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_with_a_fake_a_refusal_leaves_no_trace_and_a_user_who_leaves_keeps_what_they_got(example):
    fake = FakeEngine(BusyError("full"), ["Once", Delay(), " upon a time"], "Hello.")
    example.app.dependency_overrides[example.get_engine] = lambda: fake
    with connected(example.app) as http:
        assert http.post("/chats/a", json={"text": "One"}, headers=ANN).status_code == 503
        assert http.post("/chats/a", json={"text": ""}, headers=ANN).status_code == 400
        with http.stream("POST", "/chats/a", json={"text": "Two"}, headers=ANN) as response:
            assert next(response.iter_text()) == "Once"
        until(lambda: texts(http, ANN) == ["Two", "Once"])
        assert http.post("/chats/a", json={"text": "Three"}, headers=ANN).text == "Hello."
    assert {request.options["cache_salt"] for request in fake.requests} == {"ann"}
