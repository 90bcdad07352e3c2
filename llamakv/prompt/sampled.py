"""Match the ids that a reply was sampled in against the text that has come back as history."""

import codecs
from dataclasses import dataclass

from llamakv.prompt.tokenizer import Tokenizer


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
    leading, at, count, covered = "", 0, 0, 0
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
