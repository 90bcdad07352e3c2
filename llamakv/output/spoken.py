"""A reply's events as sentences."""

from collections.abc import Mapping

from llamakv.events import Event, Sentence, Text
from llamakv.output.markup import Speech
from llamakv.output.sentences import Sentences


class SpokenSentences:
    def __init__(self, splitter: Sentences, opener: str, hidden: Mapping[int, str]) -> None:
        """`hidden` gives the text of the control tokens that the events leave out."""
        self._splitter, self._hidden, self._speech = splitter, hidden, Speech()
        self._add(opener, shown=False)

    def push(self, event: Event) -> list[Sentence]:
        if not isinstance(event, Text):
            return self._splitter.push(self._speech.flush()) + self._splitter.flush()
        markers = "".join(self._hidden.get(token, "") for token in event.token_ids)
        return self._add(markers, shown=False) + self._add(event.text, shown=True)

    def _add(self, text: str, *, shown: bool) -> list[Sentence]:
        found: list[Sentence] = []
        for part in self._speech.push(text, shown=shown):
            found += (
                self._splitter.push(part) if isinstance(part, str) else self._splitter.skip(part)
            )
        return found
