"""Cut a text into passages, which end where its pages, paragraphs and sentences do."""

import math
import re
from collections.abc import Callable, Iterator

from llamakv.api.documents.extra import needed_for
from llamakv.prompt.documents import token_counter
from llamakv.worker.port import Port

Span = tuple[int, int]
"""The offsets of a passage's first character, and of the one after its last."""

_MOST_TOKENS = 256
# English prose has over 4 characters to a token. Other text is cut again, by its own count.
_CHARACTERS_PER_TOKEN = 3.5
# Texts are cut this much at a time, so that a cancel or another caller gets in between.
_SLICE_CHARACTERS = 1 << 16
_HAS_HEADINGS = re.compile(r"\.(md|markdown|x?html?|docx)$", re.IGNORECASE)
_WRAPPED_LINE = re.compile(r"(?<=[^\n.:;!?])\n(?=[^\W_])")
_PAGE = re.compile(r"[^\f]+")


def passage_tokens(context: int) -> int:
    """The most tokens that a passage may have, so that a prompt holds several."""
    return max(16, min(_MOST_TOKENS, context // 8))


async def cut(port: Port, texts: dict[str, str], most: int) -> dict[str, list[Span]]:
    """Each text's passages, of at most `most` of the model's tokens."""
    spans: dict[str, list[Span]] = {name: [] for name in texts}
    slices = ((name, *span) for name, text in texts.items() for span in _slices(text))

    def cut_some(count: Callable[[str], int]) -> bool:
        done = 0
        for name, start, end in slices:
            text = texts[name][start:end]
            found = split(text, count, most, _has_headings(name))
            spans[name] += [(start + first, start + last) for first, last in found]
            if (done := done + len(text)) >= _SLICE_CHARACTERS:
                return True
        return False

    while await port.with_prompts(lambda builder: cut_some(token_counter(builder))):
        pass
    return spans


def split(text: str, count: Callable[[str], int], most: int, markdown: bool) -> list[Span]:
    """Cut by characters, and count once. A splitter that counted would tokenize many times over."""
    with needed_for("Searching a set that does not fit the context"):
        from semantic_text_splitter import MarkdownSplitter, TextSplitter

    # The splitter would take the end of a wrapped line for a better place than that of a sentence.
    shape = _WRAPPED_LINE.sub(" ", text).encode(errors="replace").decode()

    def within(start: int, end: int, capacity: int, *, markdown: bool = False) -> list[Span]:
        splitter = MarkdownSplitter(capacity) if markdown else TextSplitter(capacity)
        chunks = splitter.chunk_indices(shape[start:end])
        return [(start + at, start + at + len(chunk)) for at, chunk in chunks]

    def fitted(start: int, end: int) -> Iterator[Span]:
        tokens = count(text[start:end])
        if tokens <= most or end - start == 1:
            yield start, end
            return
        share = 1.2 / math.ceil(1.1 * tokens / most)
        for span in within(start, end, max(1, int((end - start) * share))):
            yield from fitted(*span)

    capacity = int(most * _CHARACTERS_PER_TOKEN)
    joined = _joined(within(0, len(text), capacity, markdown=markdown), capacity // 6)
    return [span for rough in joined for span in fitted(*rough)]


def _has_headings(name: str) -> bool:
    return _HAS_HEADINGS.search(name) is not None


def _joined(spans: list[Span], shortest: int) -> list[Span]:
    """A scrap, such as a heading, goes with the passage after it, or else with the one before."""
    joined: list[Span] = []
    for number, (start, end) in enumerate(spans, 1):
        is_last_scrap = number == len(spans) and end - start < shortest
        if joined and (joined[-1][1] - joined[-1][0] < shortest or is_last_scrap):
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _slices(text: str) -> Iterator[Span]:
    """Its pages, and long ones in parts."""
    for page in _PAGE.finditer(text):
        start, end = page.span()
        while end - start > _SLICE_CHARACTERS:
            low, high = start + _SLICE_CHARACTERS // 2, start + _SLICE_CHARACTERS
            gaps = (text.rfind(gap, low, high) for gap in ("\n\n", "\n", " "))
            stop = next((at for at in gaps if at >= 0), high)
            yield start, stop
            start = stop
        yield start, end
