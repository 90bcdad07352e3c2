"""One reply's tokens, as text that is safe to show, reasoning and calls."""

import codecs
from collections.abc import Collection, Sequence

from llamakv.core.vocabulary import Vocabulary
from llamakv.output.parser import Fragment, Parser, Section
from llamakv.output.text import OuterWhitespace, StopStrings


class ReplyStream:
    """A detokenizer for one reply.

    Bytes that form no character become U+FFFD. Stop strings are looked for in the text alone, but
    one that is a control token's spelling ends the reply wherever that token comes.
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
        spelt = _control_tokens(vocabulary, stops)
        self._stop_tokens = {token: text for text, token in spelt.items() if text in stops}
        silent = {text: token for text, token in spelt.items() if token in hidden}
        self._stops = StopStrings(stops, silent) if stops else None
        self._text = OuterWhitespace(started and self.section != "reasoning") if strip else None
        self._reasoning = OuterWhitespace(started)

    @property
    def section(self) -> Section:
        return "text" if self._parser is None else self._parser.section

    @property
    def between_characters(self) -> bool:
        return not self._decoder.getstate()[0]

    @property
    def triggers(self) -> str | None:
        """Text with none of these characters neither stops the reply nor begins another section.

        None if any text might, as when some is held back.
        """
        found = [each.triggers for each in (self._stops, self._parser) if each is not None]
        joined = "".join(filter(None, found))
        # Bytes of any value may turn out to form no character.
        is_clear = self.between_characters and None not in found and "\ufffd" not in joined
        return joined if is_clear else None

    def would_begin(self, token: int) -> tuple[str, list[str]] | None:
        """See `Parser.would_begin`."""
        if self._parser is None or token in self._hidden:
            return None
        data = self._decoder.getstate()[0] + self._piece(token)
        return self._parser.would_begin(data.decode(errors="replace"))

    def push(self, token: int) -> list[Fragment]:
        if token in self._stop_tokens:
            parts = self.finish(cut=False)
            self.stop_string = self.stop_string or self._stop_tokens[token]
            return parts
        text = "" if token in self._hidden else self._decoder.decode(self._piece(token))
        stand_in = self._stops is not None and self._stops.stand_ins.get(token)
        if stand_in and self.section in ("start", "text"):
            text = stand_in
        # At the start, the parser would take a stand-in for the beginning of the text.
        if self._parser is None or (stand_in and self.section == "start"):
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


def _control_tokens(vocabulary: Vocabulary, stops: Sequence[str]) -> dict[str, int]:
    """Those that the stop strings spell, but for the ones that end a reply anyway."""
    if not (joined := "\0".join(stops)):
        return {}
    return {
        text: token.id
        for text, token in vocabulary.specials.items()
        if token.control and text and text in joined
        if token.id not in vocabulary.end_of_generation
    }
