"""The value of JSON that is still being written."""

import contextlib
import re

from pydantic_core import from_json

from llamakv.core.events import Partial

_OPEN_NUMBER = re.compile(r"(?<=[0-9])(\.|[eE][+-]?)\Z")
"""With such an end, the parser would drop a number that it has already shown."""


class Partials:
    """A parser of JSON that is still being written.

    Long text is parsed only when it has grown by a share, which keeps the total cost linear.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = self._parsed = 0
        self._last: Partial | None = None

    def push(self, text: str, *, last: bool = False) -> Partial | None:
        """The value, if it has changed."""
        self._pieces.append(text)
        self._length += len(text)
        if last or self._length - self._parsed > self._parsed // 256:
            self._pieces, self._parsed = ["".join(self._pieces)], self._length
            with contextlib.suppress(ValueError):
                written = self._pieces[0].lstrip()
                if end := _OPEN_NUMBER.search(written, len(written) - 2):
                    written = written[: end.start()]
                value = from_json(written, allow_partial="trailing-strings")
                if Partial(value) != self._last:
                    self._last = Partial(value)
                    return self._last
        return None
