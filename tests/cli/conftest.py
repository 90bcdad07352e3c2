"""Models for the command to run, and terminals to run it in."""

import os
import signal

import pexpect
import pytest

from tests.cli.command import COMMAND
from tests.models.loopback_hub import LoopbackHub
from tests.tiny_models import write_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Its context is long, so that a reply with --ignore-eos runs until it is stopped."""
    path = tmp_path_factory.mktemp("cli") / "tiny.gguf"
    return str(write_tiny("llama", path, context_length=1 << 16))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LoopbackHub(tmp_path / "hf") as hub:
        monkeypatch.setenv("LLAMAKV_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(hub.cache))
        monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield hub


@pytest.fixture
def terminal():
    children = []

    def spawn(*arguments, **environment):
        env = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PROMPT_TOOLKIT_NO_CPR": "1"}
        child = pexpect.spawn(
            COMMAND[0],
            [*COMMAND[1:], *arguments],
            env=env | environment,
            dimensions=(24, 200),
            timeout=60,
            # A background job inherits an ignored SIGINT, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        children.append(child)
        return child

    yield spawn
    for child in children:
        child.close(force=True)
