"""Read text that is still arriving. Each reading is a generator, which yields to wait for more."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from llamakv.output.delimiters import Delimiters, Found

T = TypeVar("T")
Reading = Generator[None, None, T]
BEHIND = 2
"""The characters before the position that are kept, for delimiters that look back."""


class Cursor:
    """A position in text that is still arriving."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.cut = False
        """Set if the text has ended before the model did."""
        self.kept: list[str] | None = None
        """What has been read, while someone may want it back."""

    def add(self, text: str) -> None:
        start = max(0, self.at - BEHIND)
        self.text = self.text[start:] + text
        self.at -= start

    def take(self, end: int) -> str:
        taken = self.text[self.at : end]
        self.at = end
        if self.kept is not None:
            self.kept.append(taken)
        return taken

    def skip(self, text: str) -> None:
        """Take what is known to come next."""
        self.take(self.at + len(text))

    def has(self, count: int = 1) -> Reading[bool]:
        while len(self.text) - self.at < count and not self.ended:
            yield
        return len(self.text) - self.at >= count

    def skip_space(self) -> Reading[str]:
        skipped = []
        while (yield from self.has()) and self.text[self.at].isspace():
            skipped.append(self.take(self.at + 1))
        return "".join(skipped)

    def until(self, delimiters: Delimiters, sink: Callable[[str], None]) -> Reading[Found | None]:
        """Pass text on up to the next delimiter, which is not taken. None at the end."""
        while True:
            plain, found = delimiters.find(self.text, self.at, ended=self.ended)
            if plain > self.at:
                sink(self.take(plain))
            if found or self.ended:
                return found
            yield

    def peek(self, delimiters: Delimiters, offset: int = 0) -> Reading[Found | None]:
        """The delimiter that comes right now, or after `offset` characters. It is not taken."""
        yield from self.has(offset + 1)
        while True:
            found, undecided = delimiters.match(self.text, self.at + offset, ended=self.ended)
            if not undecided:
                return found
            yield

    def expect(self, delimiters: Delimiters) -> Reading[Found | None]:
        yield from self.skip_space()
        if found := (yield from self.peek(delimiters)):
            self.take(found.end)
        return found

    def past_space(self, offset: int) -> Reading[int]:
        """The first offset from this one on at which there is no whitespace."""
        while (yield from self.has(offset + 1)) and self.text[self.at + offset].isspace():
            offset += 1
        return offset

    def next(self, count: int) -> Reading[str]:
        """So many characters, or fewer at the end."""
        yield from self.has(count)
        return self.take(min(self.at + count, len(self.text)))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a class of characters."""
        parts = []
        while (yield from self.has()) and (found := characters.match(self.text, self.at)):
            if not found[0]:
                break
            parts.append(self.take(found.end()))
        return "".join(parts)

    def one_of(self, texts: Collection[str]) -> Reading[str | None]:
        """The longest of these that comes right now, exactly. It is not taken."""
        while not self.ended and any(self._may_become(text) for text in texts):
            yield
        here = (text for text in texts if self.text.startswith(text, self.at))
        return max(here, key=len, default=None)

    def until_one_of(
        self, texts: Collection[str], sink: Callable[[str], None]
    ) -> Reading[str | None]:
        """Pass text on up to one of these, which is not taken. None at the end."""
        first = re.compile("|".join(re.escape(text[0]) for text in texts))
        while (yield from self.has()):
            found = first.search(self.text, self.at)
            if (end := found.start() if found else len(self.text)) > self.at:
                sink(self.take(end))
            elif text := (yield from self.one_of(texts)):
                return text
            else:
                sink(self.take(self.at + 1))
        return None

    def _may_become(self, text: str) -> bool:
        return len(self.text) - self.at < len(text) and text.startswith(self.text[self.at :])
