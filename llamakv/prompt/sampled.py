"""Match the ids that a reply was sampled in against the text that has come back as history."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from llamakv.cache.spans import FIRST_CELL
from llamakv.core.reply_format import ReplyFormat
from llamakv.core.results import ToolCall
from llamakv.core.tools import Tool
from llamakv.output.parser import Parser, Section
from llamakv.prompt.tokenizer import Tokenizer

_SURELY_THE_REPLY = 8
_BEFORE_SPACE = (b"", b"{", b"[", b",", b":", b">", b"\xff")
_JSON_SPACE = re.compile(
    rb"(?<=[{\[,:])\s+|(?<!\s)\s++(?=[}\]])|(?<=[>\xff])\s++(?=[<\xff{\[])|(?<=[}\]])\s++(?=[<\xff])"
)
_TRAILING_ZEROS = re.compile(rb"(\.[0-9]{1,20}?)(0{1,20})(?=[\s,}\]<\xfe\xff])")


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


@dataclass(frozen=True, slots=True)
class Rewritten:
    """An earlier reply that the template writes anew, such as one with reasoning or calls."""

    message: Mapping[str, Any]
    ids: list[int]
    form: ReplyFormat
    tools: Sequence[Tool]

    def is_edited(self, tokenizer: Tokenizer) -> bool:
        """Whether the ids read as another message. Dropping its reasoning is no edit."""
        vocabulary = tokenizer.vocabulary
        ids = [token for token in self.ids if token not in vocabulary.end_of_generation]
        text = tokenizer.decode(ids, skip_special_tokens=False)
        markers = map(vocabulary.piece, sorted(vocabulary.control.intersection(ids)))
        stray = tuple(marker.decode(errors="replace") for marker in markers if marker)
        sections: tuple[Section, ...] = ("start", "reasoning")  # The prompt may have opened it.
        parsers = (Parser(self.form, self.tools, section, stray=stray) for section in sections)
        return not any(self._is_read_by(parser, text) for parser in parsers)

    def _is_read_by(self, parser: Parser, text: str) -> bool:
        parts = parser.push(text) + parser.finish(cut=False)
        thought, content = (
            "".join(part[1] for part in parts if isinstance(part, tuple) and part[0] == kind)
            for kind in ("reasoning", "text")
        )
        calls = (call["function"] for call in self.message.get("tool_calls", ()))
        return (
            self.message["content"].strip() == content.strip()
            and self.message.get("reasoning_content", "").strip() in ("", thought.strip())
            and [(call["name"], call["arguments"]) for call in calls]
            == [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]
        )


def respell(tokenizer: Tokenizer, tokens: list[int], reply: Rewritten) -> list[int]:
    """`tokens`, with the reply's ids in place of those that spell it alike, as far as they do."""
    ids = reply.ids
    markers, piece = tokenizer.markers.ids, tokenizer.vocabulary.piece
    # A marker must not match the text that spells it.
    written, said = (
        [b"\xff%d\xff" % t if t in markers or t >= FIRST_CELL else piece(t) for t in run]
        for run in (tokens, ids)
    )
    start, end, count = _match(written, said)
    if count < len(ids) - 1:  # A model may space a call's JSON otherwise than its template does.
        content = reply.message["content"].strip().encode(errors="replace")
        first, last, more = _match(
            _unspaced(written, content), _unspaced(said, content), _BEFORE_SPACE
        )
        if more > count and not reply.is_edited(tokenizer):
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
