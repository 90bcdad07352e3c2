"""Match the ids that a reply was sampled in against the text that has come back as history."""

import codecs
import json
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from llamakv.cache.spans import FIRST_CELL
from llamakv.prompt.tokenizer import Tokenizer

_SURELY_THE_REPLY = 8
_BEFORE_SPACE = (b"", b"{", b"[", b",", b":", b">", b"\xff")
_JSON_SPACE = re.compile(
    rb"(?<=[{\[,:])\s+|(?<!\s)\s++(?=[}\]])|(?<=[>\xff])\s++(?=[<\xff{\[])|(?<=[}\]])\s++(?=[<\xff])"
)
_TRAILING_ZEROS = re.compile(rb'((?<!\\)":\xfe?-?[0-9]+\.[0-9]{1,20}?)(0{1,20})(?=[,}\xfe])')
"""Only of a JSON member's number. In text, 3.10 is not 3.1."""


@dataclass(frozen=True, slots=True)
class Sampled:
    """An earlier reply: the ids to use, and the text that they stand for."""

    ids: list[int]
    leading: str
    escaped: str


def align(tokenizer: Tokenizer, ids: list[int], content: str, *, exact: bool = False) -> Sampled:
    """The longest start of `ids` that spells a start of `content`.

    Whitespace before the content is let through, and unless `exact`, whitespace after it too.
    """
    vocabulary = tokenizer.vocabulary
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    leading = ""
    at = 0
    count = 0
    covered = 0
    for n, token in enumerate(ids, 1):
        if token in vocabulary.control or token in vocabulary.end_of_generation:
            break
        text = decoder.decode(vocabulary.piece(token))
        if not at:
            leading += text[: len(text) - len(text.lstrip())]
            text = text.lstrip()
        expected = content[at : at + len(text)]
        beyond = text[len(expected) :]
        if not text.startswith(expected) or (beyond if exact else beyond.strip()):
            break
        at += len(expected)
        if not decoder.getstate()[0]:  # Never end inside a character.
            count, covered = n, at
    escaped = tokenizer.markers.escape(content[:covered], control_only=True)
    return Sampled(ids[:count], leading, escaped)


def respell(
    tokenizer: Tokenizer, tokens: list[int], ids: list[int], message: Mapping[str, Any]
) -> list[int]:
    """`tokens`, with `ids` in place of those that spell `message` alike, as far as they do.

    This is for replies that the template writes anew: those with reasoning or calls.
    """
    markers, piece = tokenizer.markers.ids, tokenizer.vocabulary.piece
    # A marker must not match the text that spells it.
    written, said = (
        [b"\xff%d\xff" % t if t in markers or t >= FIRST_CELL else piece(t) for t in run]
        for run in (tokens, ids)
    )
    start, end, count = _match(written, said)
    if count < len(ids) - 1:  # A model may space a call's JSON otherwise than its template does.
        content = message["content"].strip().encode(errors="replace")
        first, last, more = _match(
            _unspaced(written, content), _unspaced(said, content), _BEFORE_SPACE
        )
        before, after = (
            b"".join(written),
            b"".join([*written[:first], *said[:more], *written[last:]]),
        )
        # Inside a string, a difference is an edit.
        if more > count and all(after.count(s) >= before.count(s) for s in _strings(message)):
            start, end, count = first, last, more
    if not count or count < min(_SURELY_THE_REPLY, len(ids) // 2):
        return tokens
    return [*tokens[:start], *ids[:count], *tokens[end:]]


def _match(
    written: list[bytes], said: list[bytes], unsure: Collection[bytes] = ()
) -> tuple[int, int, int]:
    """The range of `written` that the longest start of `said` spells, and that start's length.

    It does not end in one of the `unsure` characters.
    """
    text, reply = b"".join(written), b"".join(said)
    ends, said_ends = ([0, *accumulate(map(len, pieces))] for pieces in (written, said))
    count = bisect_left(said_ends, True, key=lambda end: reply[:end] not in text) - 1
    at = text.rfind(reply[: said_ends[count]])
    places = {end: n for n, end in enumerate(ends)}
    while count and (at + said_ends[count] not in places or said[count - 1][-1:] in unsure):
        count -= 1
    if at not in places or not count:
        return 0, 0, 0
    return places[at], bisect_left(ends, at + said_ends[count]), count


def _strings(message: Mapping[str, Any]) -> Iterator[bytes]:
    """Its text and the strings among its arguments, in each way that templates write them."""
    values = [message["content"].strip()]
    values += [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    for value in values:
        if isinstance(value, str):
            quoted = (json.dumps(value, ensure_ascii=only) for only in (True, False))
            yield from (text.encode(errors="replace") for text in (value, *quoted) if text.strip())
        elif isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value


def _unspaced(pieces: list[bytes], content: bytes) -> list[bytes]:
    """Each without the whitespace beside JSON's punctuation, between tags, or after `content`.

    A number's last zeros go too, since a template writes 19.90 as 19.9.
    """
    text = b"".join(pieces)
    if content:  # A model may leave a blank line before its call, where a template has one break.
        gap = re.compile(rb"(?<=%s)\s+(?=[<\xff])" % re.escape(content[-_SURELY_THE_REPLY:]))
        text = gap.sub(_hidden, text)
    text = _JSON_SPACE.sub(_hidden, text)
    text = _TRAILING_ZEROS.sub(lambda found: found[1] + b"\xfe" * len(found[2]), text)
    ends = pairwise([0, *accumulate(map(len, pieces))])
    return [text[start:end].replace(b"\xfe", b"") for start, end in ends]


def _hidden(found: re.Match[bytes]) -> bytes:
    return b"\xfe" * len(found[0])
