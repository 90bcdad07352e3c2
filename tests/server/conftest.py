"""One real server on loopback, whose tiny model can be told what to say."""

import anthropic
import httpx2
import openai
import pytest

from llamakv import BlockingEngine
from llamakv.server import create_app
from tests.server.serving import Script, listening


@pytest.fixture(scope="package")
def _script():
    return Script()


@pytest.fixture(autouse=True)
def script(_script):
    _script.processor = None
    return _script


@pytest.fixture(scope="package")
def served(tiny_model, _script):
    options = {"parallel": 4, "max_queue": 4, "defaults": {"logits_processor": _script}}
    with BlockingEngine(tiny_model(), n_threads=1, speculation=False, **options) as engine:
        yield engine


@pytest.fixture(scope="package")
def url(served):
    with listening(create_app(served._inner, max_body_size=100_000)) as address:
        yield address


@pytest.fixture(scope="package")
def http(url):
    with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="package")
def client(url, http):
    """Strict, so that each reply and each event is checked against the provider's types."""
    options = {"max_retries": 0, "http_client": http, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", **options)


@pytest.fixture(scope="package")
def claude(url, http):
    options = {"max_retries": 0, "http_client": http, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=url, api_key="none", **options)
