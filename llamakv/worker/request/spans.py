"""A request's spans of media, on their way into its sequence."""

from collections.abc import Iterator, Sequence

from llamakv.cache.memory import Memory
from llamakv.native.batch import Slice
from llamakv.native.context import Context
from llamakv.native.rows import MediaRows
from llamakv.native.sampling import Logits
from llamakv.prompt.media.items import MediaSpan


class MediaSpans:
    """Where a prompt's media lie. It is false if the prompt has none."""

    def __init__(self, spans: Sequence[MediaSpan] = ()) -> None:
        self._spans = spans
        self.encoded: tuple[MediaSpan, MediaRows] | None = None
        """The rows of the span that is being computed."""

    def __bool__(self) -> bool:
        return bool(self._spans)

    def at(self, position: int) -> MediaSpan | None:
        return next((span for span in self._spans if span.start <= position < span.end), None)

    def edges(self) -> Iterator[int]:
        """Where a step must end."""
        return (edge for span in self._spans for edge in (span.start, span.end))

    def lacks_rows(self, position: int) -> bool:
        span = self.at(position)
        return span is not None and (self.encoded is None or self.encoded[0] is not span)

    def fold(self, memory: Memory, sequence_id: int, start: int, end: int) -> None:
        """Tell the memory which of the cells that are about to arrive share positions."""
        for span in self._spans:
            if start < span.end and span.start < end:
                memory.fold(sequence_id, span.start, span.end, span.positions, min(end, span.end))

    def decode(self, context: Context, part: Slice) -> Logits | None:
        """Compute a slice that lies within the encoded span."""
        assert self.encoded is not None
        (span, rows), end = self.encoded, part.start + len(part.tokens)
        if end == span.end:
            self.encoded = None
        self.fold(context.memory, part.sequence_id, part.start, end)
        return context.decode_media(part, rows, span.start)
