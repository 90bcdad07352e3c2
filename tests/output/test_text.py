from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv.output.stream import ReplyStream


def stream(pieces, stops=(), strip=False):
    text = ReplyStream(
        SimpleNamespace(piece=pieces.__getitem__, specials={}), (), stops, strip=strip
    )
    parts = [*map(text.push, range(len(pieces))), text.finish(cut=False)]
    return ["".join(shown for _, shown in some) for some in parts]


def bytewise(data):
    return [bytes([byte]) for byte in data]


def test_characters_split_over_tokens_come_out_whole():
    text = "🦙 龘 👩‍👩‍👧"
    assert [piece for piece in stream(bytewise(text.encode())) if piece] == list(text)


def test_an_invalid_byte_does_not_jam_the_stream():
    assert stream([b"a", b"\xff", b"b", b"\xf0\x9f"]) == ["a", "\ufffd", "b", "", "\ufffd"]


@pytest.mark.parametrize(
    ("stop", "shown"),
    [("o thr", ["one", " tw", "", "", ""]), ("four!", ["one", " two", " three", " ", "four"])],
)
def test_no_part_of_a_stop_is_shown_and_a_near_miss_is_flushed(stop, shown):
    assert stream([b"one", b" two", b" three", b" four"], [stop]) == shown


TEXT = st.text("ab é\n", max_size=6)


@given(st.lists(TEXT, max_size=8), st.lists(TEXT.filter(bool), max_size=3), st.booleans())
def test_the_text_does_not_depend_on_how_it_is_cut(pieces, stops, strip):
    whole = "".join(pieces)
    for end in range(len(whole) + 1):
        if found := [stop for stop in stops if whole[:end].endswith(stop)]:
            whole = whole[: end - max(map(len, found))]
            break
    for cut in ([piece.encode() for piece in pieces], bytewise("".join(pieces).encode())):
        assert "".join(stream(cut, stops, strip)) == (whole.strip() if strip else whole)


def test_what_is_held_back_stays_shorter_than_the_stop():
    assert stream([b"a"] * 1000, ["aaab"]) == [""] * 3 + ["a"] * 997 + ["aaa"]
