"""What a model or a remote server may say."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv import LlamaKVError, RemoteError
from llamakv.api.remote.answer import Answer
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.output.partial import Partials
from llamakv.output.sentences import Sentences
from llamakv.output.values import read_literal
from llamakv.output.writing import write_calls
from tests.fuzz.generated import damaged, examples, mutated
from tests.output.test_parser import FORMATS, read
from tests.streams import events_in

CALLS = [
    {"id": "abcdefghi", "function": {"name": "f", "arguments": given}}
    for given in ({"a": "x 'y' é", "n": [1.5, {"k": None}]}, {"n": 7})
]


@pytest.mark.parametrize("form", FORMATS)
@examples(30)
@given(data=st.data())
def test_a_damaged_reply_reads_the_same_however_it_is_cut(form, data):
    text = "Hm".join(form.reasoning or ()) + "So." + write_calls(form, CALLS)
    rng = data.draw(st.randoms(use_true_random=True))
    for _ in range(rng.randint(1, 3)):
        at, start = rng.randrange(len(text)), rng.randrange(len(text))
        new = rng.choice(["", text[start : start + rng.randrange(40)], *"\\\"'[{}\n\0", "\\ud800"])
        text = text[:at] + new + text[at + rng.choice([0, 1, 9]) :]
    json.dumps(
        read(form, text, cut=rng.random() < 0.3), allow_nan=False, ensure_ascii=False
    ).encode()


@pytest.mark.parametrize("unit", ["[", '"\\', "'\\", "9", '{"a":'])
def test_a_value_that_is_very_long_or_deep_is_refused(unit):
    with pytest.raises(ValueError):  # noqa: PT011
        read_literal(unit * 200_000)


PROSE = [
    *".!?\n\"'(), \t*",
    "Dr",
    "a",
    "1",
    "é",
    "。",
    "🦙",
    "\r",
    "\u2028",
    "\0",
    "x" * 390,
    "...",
]


@examples(100)
@given(st.lists(st.sampled_from(PROSE), max_size=30))
def test_sentences_hold_all_of_any_text(pieces):
    cutter, text = Sentences(), "".join(pieces)
    found = [sentence for piece in pieces for sentence in cutter.push(piece)] + cutter.flush()
    assert all(text[s.start : s.end] == s.text for s in found)
    assert "".join("".join(s.text for s in found).split()) == "".join(text.split())


@examples(50)
@given(damaged(json.dumps(CALLS).encode()))
def test_partial_values_of_damaged_json_are_json(data):
    partials = Partials()
    for character in data.decode(errors="replace"):
        if partial := partials.push(character):
            assert isinstance(partial.value, list | dict | str | int | float | None)


TOKEN = {"token": "a", "logprob": -1.0, "bytes": [97], "id": 5}
PIECE = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a":'}}
STREAM = [
    {"choices": [{"delta": {"reasoning_content": "Hm"}, "token_ids": [1]}]},
    {
        "choices": [
            {
                "delta": {"content": "a"},
                "logprobs": {"content": [TOKEN | {"top_logprobs": [TOKEN]}]},
            }
        ]
    },
    {
        "choices": [
            {
                "text": "b",
                "logprobs": {"tokens": ["b"], "token_logprobs": [-1], "top_logprobs": [{"b": -1}]},
            }
        ]
    },
    {"choices": [{"delta": {"tool_calls": [PIECE]}}]},
    {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "1}"}}]}}]},
    {"choices": [{"finish_reason": "stop"}]},
    {
        "usage": {
            "prompt_tokens": 3,
            "completion_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": 1},
        }
    },
]
ERROR = [{"error": {"code": 400, "message": "no", "type": "invalid_request_error"}}]


def received(data, size, **options):
    answer = Answer(Feed(), Settings(logprobs=True, **options), chat=True)
    for event in events_in(data, size):
        answer.read(event)
    return answer.result()


def streamed(events):
    return "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events).encode()


@examples(250)
@given(
    mutated([STREAM, STREAM, STREAM, ERROR]).map(streamed) | damaged(streamed(STREAM)),
    st.sampled_from([7, 9999]),
)
def test_a_damaged_stream_gives_a_sound_result_or_our_error(data, size):
    with contextlib.suppress(LlamaKVError):
        result = received(data, size)
        json.dumps(result.messages, allow_nan=False, ensure_ascii=False).encode()
        assert (
            0
            <= result.usage.cached_tokens
            <= result.usage.total_tokens + result.usage.cached_tokens
            < 2**64
        )


def test_a_count_that_is_no_count_is_refused():
    for count in (10**400, -1):
        with pytest.raises(RemoteError, match="no whole chunk"):
            received(streamed([*STREAM, {"usage": {"completion_tokens": count}}]), 99)


def test_a_regex_that_cannot_be_checked_is_named():
    with pytest.raises(LlamaKVError, match="cannot be compiled"):
        received(streamed([STREAM[1], STREAM[5]]), 99, regex="(")


def test_a_server_that_calls_for_ever_is_left():
    calls = [{"index": 0, "id": f"c{n}", "function": {"name": "f"}} for n in range(5000)]
    with pytest.raises(RemoteError, match="4,096 calls"):
        received(streamed([{"choices": [{"delta": {"tool_calls": calls}}]}]), 9999)


def test_a_server_that_never_stops_is_left(monkeypatch):
    monkeypatch.setattr("llamakv.api.remote.answer.MOST_REPLY_BYTES", 10_000)
    with pytest.raises(RemoteError, match="Set max_tokens"):
        received(streamed(STREAM[:1] * 1000), 99)
