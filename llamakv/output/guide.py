"""Hold one reply to its grammars, and its reasoning to a budget."""

from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import MOST_FORCED, Settings
from llamakv.core.vocabulary import Vocabulary
from llamakv.output import intent
from llamakv.output.compiler import Grammars, fault_of
from llamakv.output.listed import Offer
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
        vocabulary: Vocabulary,
        settings: Settings,
    ) -> None:
        self._grammars = grammars
        self._stream = stream
        self._vocabulary = vocabulary
        self._budget = 0 if settings.thinking is False else settings.thinking_budget
        self._written = bytearray()
        self._closed = False
        self._unwritten = 0
        """How many tokens of a chosen value are still to come."""
        first = None if stream.section == "reasoning" else grammars.start
        self._matcher = first and first.deep_copy()
        self._forced: deque[int] = deque()
        # The user's function must see each token's logits once, in order.
        self._values = None if settings.logits_processor else grammars.values or None
        self._has_values = bool(settings.schema or settings.tools)
        self._forbidden: NDArray[np.bool_] | None = None
        """The mask of the present place, once it has been computed."""
        self._longer: set[bytes] | None = None
        """After a chosen value: the first bytes with which longer ones would go on."""

    @property
    def finished(self) -> bool:
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def banned(self) -> Collection[int]:
        """Where no matcher applies. The reply may not end before it has an answer."""
        return () if self._grammars.answer is None else self._vocabulary.end_of_generation

    def free_tokens(self, most: int) -> int:
        """How many need no mask and have no forced ones after them, if the section goes on."""
        if self._matcher is not None or self._forced:
            return 0
        if self._budget is None or self._stream.section != "reasoning":
            return most
        return min(most, self._budget - self._stream.reasoning_tokens - 1)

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

    def forced_after(self, tokens: list[int]) -> list[int] | None:
        """What `forced` would give after these tokens. None unless there is a choice after that."""
        if self._matcher is None:
            return None
        matcher, forced = self._matcher.deep_copy(), list[int]()
        matcher.consume_tokens(tokens)
        while len(forced) < MOST_FORCED and (more := matcher.compute_ff_tokens()):
            matcher.consume_tokens(more)
            forced += more
        return None if matcher.is_stopped() or len(tokens + forced) >= MOST_FORCED else forced

    def offer(self, size: int) -> Offer | None:
        """The whole values to choose among, if the next of `size` tokens would begin one."""
        if self._matcher is None or self._values is None or self._longer is not None:
            return None
        forbidden = self._mask(self._matcher, size)
        if size - np.count_nonzero(forbidden) > self._values.most_tokens:
            return None
        return self._values.offer(self._matcher, self._written, np.flatnonzero(~forbidden).tolist())

    def force(self, tokens: list[int]) -> None:
        self._forced += tokens

    def take(self, offer: Offer, index: int) -> None:
        """Force one of an offer's values, and then let it end."""
        chosen = offer.rests[index]
        self.force(offer.tokens[index])
        longer = (rest for rest in offer.rests if rest != chosen and rest.startswith(chosen))
        self._longer = {rest[len(chosen) :][:1] for rest in longer}
        self._unwritten = len(offer.tokens[index])

    def restrict(self, logits: NDArray[np.float32]) -> None:
        if self._matcher is not None:
            forbidden = self._mask(self._matcher, len(logits))
            if self._has_values:
                opened = self._written.endswith((b"[", b"{"))
                rule = intent.break_line if opened else intent.end_value
                rule(logits, forbidden, self._vocabulary, self._grammars.greedy_tokens)
            if self._written[-1:].isdigit():
                intent.end_number(logits, forbidden, self._vocabulary)
            elif self._stream.section == "call":
                intent.end_calls(logits, forbidden, self._vocabulary)
            np.copyto(logits, -np.inf, where=forbidden)
            if self._longer:
                allowed = np.flatnonzero(~forbidden).tolist()
                going_on = [t for t in allowed if self._vocabulary.piece(t)[:1] in self._longer]
                if np.isfinite(logits[going_on]).sum() < np.isfinite(logits[allowed]).sum():
                    logits[going_on] = -np.inf
        elif banned := self.banned:
            logits[list(banned)] = -np.inf

    def accept(self, token: int) -> bool:
        """Take a token, unless it begins a part of the reply in a way that cannot go on."""
        self._forbidden = None
        if not self._follow(token):
            return False
        self._written += self._vocabulary.piece(token)
        if self._unwritten:
            self._unwritten -= 1
        else:
            self._longer = None
        return True

    def _mask(self, matcher: "LLMatcher", size: int) -> NDArray[np.bool_]:
        if self._forbidden is None:
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            self._check(matcher)
            self._forbidden = np.unpackbits(~mask, None, size, "little").view(bool)
        return self._forbidden

    def _follow(self, token: int) -> bool:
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
            copies = ((following.deep_copy(), grammars.greedy_tokens(text)) for text in texts)
            self._matcher = next((m for m, tokens in copies if m.consume_tokens(tokens)), None)
            if self._matcher is None:
                return False
        if kind:
            self._forced.clear()
        return True

    def _check(self, matcher: "LLMatcher") -> None:
        if matcher.is_error():
            cause = fault_of(matcher).splitlines()[0]
            raise InvalidRequestError(
                f"The constraint cannot be followed: {cause:.200}. Simplify it."
            )
