"""One reply's tokens, as text that is safe to show, reasoning and calls."""

import codecs
from collections.abc import Collection, Sequence

from llamakv.core.vocabulary import Vocabulary
from llamakv.output.parser import Fragment, Parser, Section
from llamakv.output.text import OuterWhitespace, StopStrings


class ReplyStream:
    """A detokenizer for one reply.

    Bytes that form no character become U+FFFD. Stop strings are looked for in the text alone.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        hidden: Collection[int] = (),
        stops: Sequence[str] = (),
        parser: Parser | None = None,
        *,
        strip: bool = False,
        started: bool = False,
    ) -> None:
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._piece = vocabulary.piece
        self._hidden = hidden
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(stops) if stops else None
        self._text = OuterWhitespace(started and self.section != "reasoning") if strip else None
        self._reasoning = OuterWhitespace(started)

    @property
    def section(self) -> Section:
        return "text" if self._parser is None else self._parser.section

    @property
    def between_characters(self) -> bool:
        return not self._decoder.getstate()[0]

    def would_begin(self, token: int) -> tuple[str, list[str]] | None:
        """See `Parser.would_begin`."""
        if self._parser is None or token in self._hidden:
            return None
        data = self._decoder.getstate()[0] + self._piece(token)
        return self._parser.would_begin(data.decode(errors="replace"))

    def push(self, token: int) -> list[Fragment]:
        text = "" if token in self._hidden else self._decoder.decode(self._piece(token))
        if self._parser is None:
            return [("text", text)] if (text := self._shown(text)) else []
        self.reasoning_tokens += self._parser.section == "reasoning"
        return self._filter(self._parser.push(text))

    def finish(self, *, cut: bool) -> list[Fragment]:
        """What was held back. `cut` says that the model had not ended the reply."""
        text = self._decoder.decode(b"", True)
        parts: list[Fragment] = [("text", text)]
        if self._parser is not None:
            parts = self._parser.push(text) + self._parser.finish(cut=cut)
        parts = self._filter(parts)
        return [*parts, ("text", text)] if (text := self._shown("", last=True)) else parts

    def _filter(self, parts: list[Fragment]) -> list[Fragment]:
        kept: list[Fragment] = []
        for part in parts if self.stop_string is None else ():
            if not isinstance(part, tuple):
                kept += [("text", held)] if (held := self._shown("", last=True)) else []
                kept.append(part)
            elif text := (self._shown if part[0] == "text" else self._reasoning.push)(part[1]):
                kept.append((part[0], text))
            if self.stop_string is not None:
                break
        return kept

    def _shown(self, text: str, *, last: bool = False) -> str:
        if self._stops is not None:
            if self.stop_string is not None:
                return ""
            text = self._stops.push(text, last=last)
            self.stop_string = self._stops.found
        return text if self._text is None else self._text.push(text)
