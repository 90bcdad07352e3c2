"""Each test has its own store, and those that use the loopback hub their own download cache."""

import pytest

from tests.models.loopback_hub import LoopbackHub
from tests.tiny_models import write_tiny


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAKV_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def tiny(tmp_path):
    return write_tiny("llama", tmp_path / "tiny.gguf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LoopbackHub(tmp_path / "hf") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(hub.cache))
        monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET"):
            monkeypatch.delenv(name, raising=False)
        yield hub
