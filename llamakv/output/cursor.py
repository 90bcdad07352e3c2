"""Read text that is still arriving. Each reading is a generator, which yields to wait for more."""

from collections.abc import Callable, Generator
from typing import TypeVar

from llamakv.output.delimiters import Delimiters, Found

T = TypeVar("T")
Reading = Generator[None, None, T]


class Cursor:
    """A position in text that is still arriving."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.kept: list[str] | None = None
        """What has been read, while someone may want it back."""

    def add(self, text: str) -> None:
        self.text = self.text[self.at :] + text
        self.at = 0

    def take(self, end: int) -> str:
        taken = self.text[self.at : end]
        self.at = end
        if self.kept is not None:
            self.kept.append(taken)
        return taken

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

    def peek(self, delimiters: Delimiters) -> Reading[Found | None]:
        """The delimiter that comes right now, if one does. It is not taken."""
        yield from self.has()
        while True:
            found, undecided = delimiters.match(self.text, self.at, ended=self.ended)
            if not undecided:
                return found
            yield

    def expect(self, delimiters: Delimiters) -> Reading[Found | None]:
        yield from self.skip_space()
        if found := (yield from self.peek(delimiters)):
            self.take(found.end)
        return found

    def literal(self, quote: str | None) -> Reading[str | None]:
        """One value in JSON or the like. None if the text ends inside it."""
        quotes = (quote,) if quote else ('"', "'")
        parts: list[str] = []
        depth, closing = 0, ""
        yield from self.skip_space()
        while (yield from self.has()):
            part = self.text[self.at]
            if quote and part == quote[0]:
                yield from self.has(len(quote))
                part = quote if self.text.startswith(quote, self.at) else part
            elif part == "\\" and closing and not quote:
                yield from self.has(2)
                part = self.text[self.at : self.at + 2]
            if closing:
                closing = "" if part == closing else closing
            elif part in quotes:
                closing = part
            elif part in ")]}," and not depth:
                return "".join(parts)
            else:
                depth += (part in "([{") - (part in ")]}")
            parts.append(self.take(self.at + len(part)))
            if not (depth or closing) and (part in quotes or part in ")]}"):
                return "".join(parts)
        return None
