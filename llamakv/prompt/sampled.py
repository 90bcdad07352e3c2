"""Match the ids that a reply was sampled in against the text that has come back as history."""

import codecs
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from llamakv.cache.spans import FIRST_CELL
from llamakv.prompt.tokenizer import Tokenizer

_SURELY_THE_REPLY = 8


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


def respell(tokenizer: Tokenizer, tokens: list[int], ids: list[int]) -> list[int]:
    """`tokens`, with `ids` in place of those that spell the same reply, as far as they do.

    This is for replies that the template writes anew: those with reasoning or calls.
    """
    markers, piece = tokenizer.markers.ids, tokenizer.vocabulary.piece
    (text, ends), (said, said_ends) = (
        (b"".join(pieces), [0, *accumulate(map(len, pieces))])
        # A marker must not match the text that spells it.
        for pieces in (
            [b"\xff%d\xff" % t if t in markers or t >= FIRST_CELL else piece(t) for t in run]
            for run in (tokens, ids)
        )
    )
    count = (
        bisect_left(range(len(ids) + 1), True, key=lambda n: said[: said_ends[n]] not in text) - 1
    )
    at = text.rfind(said[: said_ends[count]])
    places = {end: n for n, end in enumerate(ends)}
    while count and at + said_ends[count] not in places:
        count -= 1
    if at not in places or count < min(_SURELY_THE_REPLY, len(ids) // 2):
        return tokens
    return [*tokens[: places[at]], *ids[:count], *tokens[places[at + said_ends[count]] :]]
