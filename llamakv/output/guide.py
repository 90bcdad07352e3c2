"""Hold one reply to its grammars, and its reasoning to a budget."""

from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamakv.core.errors import InvalidRequestError
from llamakv.output.compiler import Grammars
from llamakv.output.stream import ReplyStream

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Guide:
    """The masks and forced tokens that hold one reply to its grammars.

    The stream says where the reply is, so free text and reasoning cost no mask.
    """

    def __init__(
        self,
        grammars: Grammars,
        stream: ReplyStream,
        ends: Collection[int],
        budget: int | None,
    ) -> None:
        self._grammars = grammars
        self._stream = stream
        self._ends = ends
        self._budget = budget
        self._closed = False
        first = None if stream.section == "reasoning" else grammars.start
        self._matcher = first and first.deep_copy()
        self._forced: deque[int] = deque()

    @property
    def finished(self) -> bool:
        return self._matcher is not None and self._matcher.is_stopped()

    def forced(self) -> int | None:
        """Take the next token, if there is no choice."""
        stream = self._stream
        if not self._forced and self._matcher is not None:
            self._forced += self._matcher.compute_ff_tokens()
        elif not self._forced and self._budget is not None and stream.section == "reasoning":
            spent = stream.reasoning_tokens >= self._budget
            if spent and not self._closed and stream.between_characters:
                self._forced += self._grammars.closer
                self._closed = True
        if not self._forced:
            return None
        self.accept(token := self._forced.popleft())
        return token

    def restrict(self, logits: NDArray[np.float32]) -> None:
        if self._matcher is not None:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check(self._matcher)
            np.copyto(
                logits, -np.inf, where=np.unpackbits(~mask, None, len(logits), "little").view(bool)
            )
        elif self._grammars.answer is not None:  # The reply may not end before it has an answer.
            logits[list(self._ends)] = -np.inf

    def accept(self, token: int) -> bool:
        """Take a token, unless it begins a part of the reply in a way that cannot go on."""
        matcher, grammars = self._matcher, self._grammars
        if matcher is not None:
            matcher.consume_token(token)
            self._check(matcher)
            if self._stream.section != "start":
                return True
        kind, texts = self._stream.would_begin(token) or ("", [])
        if kind == "reasoning":
            if self._closed and matcher is None:
                return False
            self._matcher = None
        elif kind and matcher is None:
            if (following := grammars.calls if kind == "call" else grammars.answer) is None:
                return kind == "answer"
            copies = ((following.deep_copy(), grammars.spell(text)) for text in texts)
            self._matcher = next((m for m, tokens in copies if m.consume_tokens(tokens)), None)
            if self._matcher is None:
                return False
        if kind:
            self._forced.clear()
        return True

    def _check(self, matcher: "LLMatcher") -> None:
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise InvalidRequestError(
                f"The constraint cannot be followed: {cause:.200}. Simplify it."
            )
