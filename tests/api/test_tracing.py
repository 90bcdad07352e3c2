"""Spans as OpenTelemetry's own SDK records them, by the names in its own package."""

import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions
from opentelemetry.trace import SpanKind, StatusCode

from llamakv import BusyError, ContextOverflowError, RemoteEngine, RequestTimeoutError
from llamakv.core.waiting import block
from llamakv.server import create_app
from llamakv.testing import Call, Delay, FakeEngine
from tests.engines import ENDLESS
from tests.server.serving import listening

SECRET = "a private matter"
KNOWN = {value for name, value in vars(conventions).items() if name.startswith("GEN_AI_")}
KNOWN |= {"error.type", "server.address", "server.port"}


@pytest.fixture
def spans(monkeypatch):
    """The finished spans. In the end, none may hold text or a name of our own making."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # Its setter works only once.
    yield exporter.get_finished_spans
    for span in exporter.get_finished_spans():
        assert SECRET not in span.to_json()
        assert span.attributes.keys() <= KNOWN


def within(name):
    return trace.get_tracer("app").start_as_current_span(name)


def test_a_reply_has_a_span_with_its_cached_tokens_under_the_callers(spans, engine):
    options = {"max_tokens": 3, "stop": SECRET, "seed": 7, **ENDLESS}
    engine.prefill([{"role": "user", "content": SECRET}]).result()
    with within("handler"):
        reply = engine.conversation().send(SECRET, **options)
    usage = reply.result().usage
    engine.complete(SECRET, **options).result()
    size = engine.embed([SECRET]).vectors.shape[1]
    engine.classify(SECRET, [SECRET, "b"])
    named = {span.name: span for span in spans()}
    assert len(spans()) == len(named) == 6
    assert {"prefill tiny", "text_completion tiny", "classify tiny"} < named.keys()
    assert named["embeddings tiny"].attributes["gen_ai.embeddings.dimension.count"] == size
    chat = named["chat tiny"]
    assert (chat.parent.span_id, chat.kind) == (named["handler"].context.span_id, SpanKind.INTERNAL)
    assert usage.cached_tokens > 0
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "llamakv",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 3,
        "gen_ai.request.seed": 7,
        "gen_ai.request.temperature": 0,
        "gen_ai.response.id": reply.id,
        "gen_ai.response.finish_reasons": ("length",),
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": 3,
    }
    assert {name: chat.attributes[name] for name in expected} == expected


@pytest.mark.anyio
async def test_a_tool_loop_has_its_rounds_and_tools_as_children(spans):
    async def look(thing: str):
        """Look."""
        with within("query"):
            return SECRET

    def fail():
        """Fail."""
        raise KeyError(SECRET)

    engine = FakeEngine([Call("look", {"thing": SECRET}), Call("fail")], json.dumps(SECRET))
    await engine.chat(SECRET, tools=[look, fail], schema=str)
    names = {span.context.span_id: span.name for span in spans()}
    assert sorted((span.name, span.parent and names[span.parent.span_id]) for span in spans()) == [
        ("chat fake", "invoke_agent"),
        ("chat fake", "invoke_agent"),
        ("execute_tool fail", "invoke_agent"),
        ("execute_tool look", "invoke_agent"),
        ("invoke_agent", None),
        ("query", "execute_tool look"),
    ]
    failed = {s.name: s.attributes["error.type"] for s in spans() if not s.status.is_ok}
    assert failed == {"execute_tool fail": "KeyError"}
    assert spans()[-1].attributes["gen_ai.output.type"] == "json"


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (BusyError(SECRET), BusyError),
        (ContextOverflowError(SECRET), ContextOverflowError),
        (Delay(), RequestTimeoutError),
    ],
)
def test_an_error_ends_the_span_with_its_type_alone(spans, answer, kind):
    with pytest.raises(kind):
        block(FakeEngine(answer).chat("a", timeout=0.01).result())
    [span] = spans()
    assert span.status.status_code == StatusCode.ERROR
    assert span.attributes["error.type"] == kind.__name__


def test_a_remote_span_names_the_server_and_is_passed_on_to_it(spans, engine, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    app, headers = create_app(engine._inner), {}

    async def watched(scope, receive, send):
        headers.update(scope.get("headers", ()))
        await app(scope, receive, send)

    with listening(watched) as url:
        remote = RemoteEngine(url, "served")
        block(remote.chat(SECRET, max_tokens=1).result())
        block(remote.aclose())
    [span] = [span for span in spans() if span.kind == SpanKind.CLIENT]
    assert (span.name, span.attributes["server.port"]) == ("chat served", int(url.split(":")[-1]))
    assert f"-{span.context.span_id:016x}-" in headers[b"traceparent"].decode()
    assert "gen_ai.request.temperature" not in span.attributes  # The server's default applied.
