"""Hold back text that may not be shown yet, at a constant cost per token."""

from collections.abc import Mapping, Sequence

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """Holds text back for as long as it could be the start of a stop string.

    `hidden` has the spellings of tokens that show no text, with their ids. Where a stop string
    spells one, that token is pushed as its stand-in: a surrogate, which no text can hold.
    """

    def __init__(self, stops: Sequence[str], hidden: Mapping[str, int] | None = None) -> None:
        self.found: str | None = None
        self.stand_ins: dict[int, str] = {}
        self._stops = {stop: stop for stop in stops}
        """As they are looked for, and as they were given."""
        marked = list(stops)
        spellings = sorted(hidden or {}, key=len, reverse=True)
        for spelling, code in zip(spellings, _SURROGATES, strict=False):
            assert hidden is not None
            self.stand_ins[hidden[spelling]] = chr(code)
            marked = [stop.replace(spelling, chr(code)) for stop in marked]
        self._stops |= zip(marked, stops, strict=True)
        self._invisible = dict.fromkeys(map(ord, self.stand_ins.values()))
        self._first_characters = {stop[0] for stop in self._stops}
        self._held = ""

    @property
    def triggers(self) -> str | None:
        """See `ReplyStream.triggers`."""
        return None if self._held else "".join(stop[0] for stop in self._stops.values())

    def push(self, text: str, *, last: bool) -> str:
        text = self._released(text, last)
        return text.translate(self._invisible) if self._invisible else text

    def _released(self, text: str, last: bool) -> str:
        text = self._held + text
        self._held = ""
        # The stop that ends first wins, so the result does not depend on how the text was cut.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            end, start = min(spans)
            self.found = self._stops[text[start:end]]
            return text[:start]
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
