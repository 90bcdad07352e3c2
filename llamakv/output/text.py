"""Turn a reply's bytes into text that is safe to show, at a constant cost per token."""

import codecs
from collections.abc import Sequence


class StopStrings:
    """Holds text back for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = tuple(stops)
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""

    def push(self, text: str, *, last: bool) -> str:
        text, self._held = self._held + text, ""
        # The stop that ends first wins, so the result does not depend on how the text was cut.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            self.found = True
            return text[: min(spans)[1]]
        for at, character in enumerate("" if last else text):
            if character in self._first_characters:
                tail = text[at:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self._held = tail
                    return text[:at]
        return text


class OuterWhitespace:
    """Drops leading whitespace, and holds other whitespace back until more text follows it."""

    def __init__(self, started: bool) -> None:
        self._started = started
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if not self._started:
            text = text.lstrip()
        body = text.rstrip()
        if not body:
            self._held.append(text)
            return ""
        shown = "".join(self._held) + body
        self._started, self._held = True, [text[len(body) :]]
        return shown


class TextStream:
    """Bytes in, whole characters out. Bytes that form no character become U+FFFD."""

    def __init__(self, stops: Sequence[str], *, strip: bool, started: bool = False) -> None:
        self.stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(stops) if stops else None
        self._whitespace = OuterWhitespace(started) if strip else None

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """The text that can be shown now. `last` also releases what was held back."""
        if self.stopped:
            return ""
        text = self._decoder.decode(piece, last)
        if self._stops is not None:
            text = self._stops.push(text, last=last)
            self.stopped = self._stops.found
        return text if self._whitespace is None else self._whitespace.push(text)
