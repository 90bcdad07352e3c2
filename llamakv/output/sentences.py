"""Cut growing text into sentences, as early as is safe."""

import re

from llamakv.core.events import Sentence

LONGEST = 400
_SHORTEST_CLAUSE = 12

_MAY_END = re.compile(r"[^\w\s,'-]")
_LIST_MARKER = re.compile(r"(?:[#>*+•-]+\s+)*(?:[*_]*\d{1,3}[.)][*_]*\s+)?")
_CLAUSE_END = re.compile(r"[,;:](?=\s)|[\uff0c\uff1b\uff1a\u3001\u2014]")
# These end a sentence whatever follows, so there is no need to wait for the next word.
_FINAL = ("\u3002", "\uff01", "\uff1f")
_FROWN = re.compile(r"(?<!\S)[:;]-?\(")
_OPENING_MARKS = re.compile(r"\s+[*_`'\u2018]+\Z")
_CLOSING_MARKS = re.compile(rf"(?<=[^\s{''.join(_FINAL)}])[*_`]+(?=\s)")
_PAIRS = ("()", "\u201c\u201d", "\u00ab\u00bb", "\u300c\u300d", "\u300e\u300f", "\uff08\uff09")


class Sentences:
    """A splitter of streamed text into sentences.

    Looks only at the text that has not been released, of which there is never much.
    """

    def __init__(self, language: str = "en", *, first_clause: bool = False) -> None:
        self._language = language
        self._wants_clause = first_clause
        self._tail = ""
        self._offset = 0

    def push(self, text: str) -> list[Sentence]:
        found: list[Sentence] = []
        for at in range(0, len(text), LONGEST):
            self._tail += text[at : at + LONGEST]
            self._release(0)
            while self._tail and (end := self._first_end()):
                found += self._release(end)
        return found

    def flush(self) -> list[Sentence]:
        """What is left at the end, finished or not."""
        return self._release(len(self._tail))

    def _release(self, end: int) -> list[Sentence]:
        text = self._tail[:end].rstrip()
        rest = self._tail[end:].lstrip()
        start = self._offset
        self._offset = self._offset + len(self._tail) - len(rest)
        self._tail = rest
        self._wants_clause = self._wants_clause and not text
        return [Sentence(text, start, start + len(text))] if text else []

    def _first_end(self) -> int:
        line, newline, _ = self._tail[: LONGEST + 1].partition("\n")
        marker = _LIST_MARKER.match(line)
        start = marker.end() if marker else 0
        ends = [self._sentence_end(line, start), len(line) if newline else 0]
        if self._wants_clause and (clause := _CLAUSE_END.search(line, start + _SHORTEST_CLAUSE)):
            ends.append(clause.end())
        if not any(ends) and len(line) > LONGEST:
            pauses = [found.end() for found in _CLAUSE_END.finditer(line, LONGEST // 2, LONGEST)]
            return max(pauses, default=line.rfind(" ", 1, LONGEST) + 1) or LONGEST
        return min(filter(None, ends), default=0)

    def _sentence_end(self, line: str, start: int) -> int:
        if not _MAY_END.search(line, start):
            return 0
        from sentencex import segment  # Most programs never need its tables.

        line = _FROWN.sub(lambda found: "#" * len(found[0]), line)  # Its bracket has no partner.
        passed = start
        for sentence in segment(self._language, line[start:]):
            passed = line.index(sentence, passed) + len(sentence)
            end = _with_own_marks(line, passed)
            followed = any(character.isalnum() for character in line[end:])
            if (followed or line[:end].endswith(_FINAL)) and not _is_open(line[start:end]):
                return end
        return 0


def _with_own_marks(line: str, end: int) -> int:
    """sentencex takes the marks that open the next sentence, and leaves those that close this."""
    if opening := _OPENING_MARKS.search(line, 0, end):
        return opening.start()
    closing = _CLOSING_MARKS.match(line, end)
    return closing.end() if closing else end


def _is_open(text: str) -> bool:
    """Whether a quotation or a bracket has not been closed."""
    if len(re.findall(r'(?<!\d)"|"(?=\w)', text)) % 2 and text.count('"') % 2:  # 5" is inches.
        return True
    return any(text.count(left) > text.count(right) for left, right in map(tuple, _PAIRS))
