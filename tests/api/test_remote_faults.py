"""A scripted server on loopback does what real ones do on bad days."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv import (
    BusyError,
    ContextOverflowError,
    EngineClosedError,
    InvalidRequestError,
    LlamaKVError,
    OutputError,
    RemoteEngine,
    RemoteError,
)
from llamakv.api.remote.answer import Answer
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.waiting import block
from tests.engines import until
from tests.streams import events_in

HANG = object()


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def events(*items):
    return "".join(f"data: {i if isinstance(i, str) else json.dumps(i)}\r\n\r\n" for i in items)


FINE = (200, events(chunk(content=None), chunk(content=" Hi "), chunk("stop"), "[DONE]"))


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.asked.append((self.path, self.headers["authorization"], body))
        status, text, *more = self.server.script.pop(0)
        if status:
            self.send_response(status)
            self.send_header("retry-after", "0")
            self.end_headers()
            self.wfile.write(text.encode())
        if HANG in more:
            self.rfile.read(1)
            self.server.left.set()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("llamakv.api.remote.connection._FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.left, engines = [], threading.Event(), []

        def engine(*script, path="", **options):
            server.script = list(script)
            engines.append(RemoteEngine(f"http://127.0.0.1:{server.server_port}{path}", **options))
            return engines[-1]

        server.engine = engine
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        for opened in engines:
            block(opened.aclose())
        server.shutdown()


def result(reply):
    return block(reply.result())


@pytest.mark.parametrize(("path", "root"), [("", "/v1"), ("/v1/", "/v1"), ("/llm", "/llm/v1")])
def test_only_what_was_set_is_sent_to_the_right_place(server, path, root):
    engine = server.engine(FINE, path=path, model="m", api_key="k\n", defaults={"temperature": 0.7})
    assert result(engine.chat("a", system="s")).text == "Hi"
    [(where, key, body)] = server.asked
    assert (where, key, body["temperature"]) == (f"{root}/chat/completions", "Bearer k", 0.7)
    assert set(body) == {"model", "messages", "temperature", "stream", "stream_options"}


@pytest.mark.parametrize(
    ("response", "kind", "attempts"),
    [
        ((400, '{"error": {"message": "bad"}}'), InvalidRequestError, 1),
        ((400, '{"error": {"code": "context_length_exceeded"}}'), ContextOverflowError, 1),
        ((401, "{}"), RemoteError, 1),
        ((302, ""), RemoteError, 1),
        ((429, "slow down"), BusyError, 3),
        ((502, "<html>"), RemoteError, 3),
        ((0, ""), RemoteError, 3),
        ((200, events(chunk(role="assistant"))), RemoteError, 3),
        ((200, events(chunk(content="Hi"))), RemoteError, 1),
        ((200, events(chunk(content="Hi")) + 'data: {"cho'), RemoteError, 1),
        ((200, events(chunk(content="Hi"), {"error": "boom"}, "[DONE]")), RemoteError, 1),
        ((200, 'error: {"code": 400, "message": "no"}\n\n'), InvalidRequestError, 1),
        ((200, "<html>Sign in</html>"), RemoteError, 1),
    ],
)
def test_a_failure_is_typed_and_retried_only_before_any_output(server, response, kind, attempts):
    with pytest.raises(kind) as raised:
        result(server.engine(*[response] * 3).chat("a"))
    assert (type(raised.value), len(server.asked)) == (kind, attempts)


@pytest.mark.parametrize(
    "script",
    [
        [(503, ""), (0, ""), FINE],
        [(422, '{"detail": "stream_options is unknown"}'), FINE],
        [(200, ": ping\n\n" + events(chunk("stop", content="Hi")))],
        [
            (
                200,
                json.dumps(
                    {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}, indent=1
                ),
            )
        ],
    ],
)
def test_an_untidy_server_still_gives_a_result(server, script):
    assert result(server.engine(*script).chat("a")).text == "Hi"


def test_nobody_listening_and_a_stall_say_which_it_was(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RemoteError, match="Check that the server runs"):
            result(RemoteEngine(f"http://127.0.0.1:{unused.getsockname()[1]}").chat("a"))
    with pytest.raises(RemoteError, match="raise stall_timeout"):
        result(server.engine((0, "", HANG), stall_timeout=0.1).chat("a"))
    assert len(server.asked) == 1


def test_a_silent_server_outlasts_the_connect_timeout_and_a_cancel_hangs_up(server):
    stop = threading.Event()
    reply = server.engine((0, "", HANG), connect_timeout=0.5).chat("a", cancel_event=stop)
    until(lambda: server.asked)
    assert not server.left.wait(0.7)
    stop.set()
    assert (result(reply).finish_reason, server.left.wait(60)) == ("cancelled", True)


def test_closing_fails_what_is_unfinished(server):
    engine = server.engine((200, events(chunk(content="Hi")), HANG))
    reply = engine.chat("a")
    until(lambda: server.asked)
    block(engine.aclose())
    for late in (lambda: result(reply), lambda: engine.chat("a")):
        with pytest.raises(EngineClosedError):
            late()


def test_calls_are_put_together_and_a_cut_one_is_left_out(server):
    def call(arguments, **fields):
        return chunk(
            tool_calls=[
                {"function": {"name": fields.pop("name", None), "arguments": arguments}, **fields}
            ]
        )

    pieces = [
        call('{"a"', id="x", name="f"),
        call(": 1}"),
        call("", id="y", name="g"),
        call('{"b', id="z", name="f"),
    ]
    whole = result(server.engine((200, events(*pieces[:3], chunk("tool_calls")))).chat("a"))
    assert [(c.id, c.index, c.arguments) for c in whole.tool_calls] == [
        ("x", 0, {"a": 1}),
        ("y", 1, {}),
    ]
    cut = result(server.engine((200, events(*pieces[:2], pieces[3], chunk("length")))).chat("a"))
    assert (cut.finish_reason, [c.id for c in cut.tool_calls], cut.text) == ("length", ["x"], "")


@pytest.mark.parametrize(
    "given",
    [
        {"token_ids": [7, 8]},
        {"logprobs": {"tokens": ["token_id:7", "token_id:8"], "token_logprobs": [0, 0]}},
    ],
)
def test_token_ids_are_read_in_either_form(server, given):
    response = events({"choices": [{"text": " a", "finish_reason": "length", **given}]})
    done = result(server.engine((200, response)).complete([1, 2]))
    assert (done.text, done.token_ids, server.asked[0][2]["prompt"]) == (" a", [7, 8], [1, 2])


def test_what_a_server_would_ignore_is_refused_or_found_out(server):
    engine = server.engine(FINE)
    with pytest.raises(InvalidRequestError, match="explain_cache is not part of the protocol"):
        engine.chat("a", explain_cache=True)
    with pytest.raises(InvalidRequestError, match="max_context is not part of OpenAI's protocol"):
        result(engine.chat("a", max_context=100))
    with pytest.raises(InvalidRequestError, match=r"tokenize\(\) .* is not `llamakv serve`"):
        block(engine.tokenize("a"))
    assert server.asked == []
    with pytest.raises(OutputError, match="ignored the constraint"):
        result(engine.chat("a", regex="[0-9]+"))
    with pytest.raises(InvalidRequestError, match="base_url"):
        RemoteEngine("localhost:8000")


def test_another_servers_vectors_are_put_in_order_scaled_and_checked(server):
    rows = [{"index": 1, "embedding": [0, 2, 9]}, {"index": 0, "embedding": [3, 4, 9]}]
    answers = [(200, json.dumps({"data": data})) for data in (rows, rows[:1])]
    engine = server.engine((503, ""), *answers, (200, "<html>"))
    vectors = block(engine.embed(["a", "b"], dimensions=2)).vectors
    assert vectors.ravel().tolist() == pytest.approx([0.6, 0.8, 0, 1])
    for complaint in ("each input once", "no answer to /embeddings"):
        with pytest.raises(RemoteError, match=complaint):
            block(engine.embed(["a", "b"]))


KEYS = (
    "choices delta content tool_calls function name arguments index id logprobs tokens token "
    "token_logprobs bytes usage error code finish_reason"
)
VALUES = st.recursive(
    st.none() | st.integers(-1, 500) | st.text("a{}", max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
)


@given(
    st.lists(
        VALUES | VALUES.map(lambda v: {"choices": [{"delta": {"tool_calls": [v]}, "logprobs": v}]}),
        max_size=3,
    ),
    st.integers(1, 40),
)
def test_any_stream_gives_a_result_or_a_typed_error_however_it_is_cut(items, size):
    data = events(*items, "[DONE]").encode()

    def outcome(size):
        answer = Answer(Feed(), Settings(logprobs=True), chat=True)
        try:
            for event in events_in(data, size):
                answer.read(event)
            return answer.result().text
        except LlamaKVError as error:
            return str(error)

    assert outcome(size) == outcome(len(data))


def test_interleaved_calls_are_streamed_one_after_the_other():
    def piece(index, arguments, name=None):
        function = {"name": name, "arguments": arguments}
        return chunk(tool_calls=[{"index": index, "id": name, "function": function}])

    feed = Feed()
    answer = Answer(feed, Settings(), chat=True)
    whole = piece(0, "{}", "a")
    mixed = piece(1, '{"x"', "b"), piece(2, '{"y"', "c"), piece(1, ": 1}"), piece(2, ": 2}")
    for each in whole, *mixed, piece(3, "", "d"), chunk("tool_calls"):
        answer.read(json.dumps(each).encode())
    before_the_end = len(feed.events)
    answer.result()
    assert [(event.name, event.arguments) for event in feed.events] == [
        *[("a", "{}"), ("a", {})],
        *[("b", '{"x"'), ("b", ": 1}"), ("b", {"x": 1})],
        *[("c", '{"y": 2}'), ("c", {"y": 2})],
        *[("d", "{}"), ("d", {})],
    ]
    assert before_the_end == 4
