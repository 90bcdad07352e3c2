"""One request's output: sample a token, turn it into text, and decide when to stop."""

import time

from llamakv.errors import InvalidRequestError
from llamakv.events import Text
from llamakv.native.sampling import Logits
from llamakv.options import Settings
from llamakv.output.text import TextStream
from llamakv.results import FinishReason, Logprob
from llamakv.vocabulary import Vocabulary
from llamakv.worker.feed import Feed
from llamakv.worker.sampler import Sampler, log_softmax, most_likely


class Generation:
    """Has its own sampler, random numbers and byte buffer. `room` caps the tokens sampled."""

    def __init__(
        self,
        settings: Settings,
        vocabulary: Vocabulary,
        feed: Feed,
        *,
        room: int,
        strip: bool,
        started: bool = False,
    ) -> None:
        for token in settings.logit_bias:
            if not 0 <= token < vocabulary.size:
                raise InvalidRequestError(
                    f"logit_bias names token {token}, outside the vocabulary of "
                    f"{vocabulary.size:,} tokens. Use ids from 0 to {vocabulary.size - 1:,}."
                )
        self.token_ids: list[int] = []
        wants_logprobs = settings.logprobs or settings.top_logprobs > 0
        self.logprobs: list[Logprob] | None = [] if wants_logprobs else None
        self.first_token_at: float | None = None
        self.remaining = room if settings.max_tokens is None else min(room, settings.max_tokens)
        self._settings, self.vocabulary, self._feed = settings, vocabulary, feed
        ends = vocabulary.end_of_generation
        self._sampler = Sampler(
            settings, vocabulary.suppressed.union(ends if settings.ignore_eos else ())
        )
        self._hidden = vocabulary.control | ends if settings.skip_special_tokens else frozenset()
        self.opener = ""
        """How the prompt has opened a block of reasoning, if it has."""
        self._stream = TextStream(settings.stop, strip=strip, started=started)
        self._emitted = 0

    def hidden_markers(self) -> dict[int, str]:
        """The text of the special tokens that the reply's text leaves out."""
        specials = self.vocabulary.specials.items()
        return {token.id: text for text, token in specials if token.id in self._hidden}

    def step(self, logits: Logits, tokens: list[int]) -> FinishReason | None:
        """Sample one token, append it to `tokens`, and emit the text that it completes."""
        logprobs = None if self.logprobs is None else log_softmax(logits)
        token = self._sampler.sample(logits, tokens)
        if self.logprobs is not None and logprobs is not None:
            top = most_likely(logprobs, self._settings.top_logprobs)
            others = tuple(self._logprob(other, logprobs) for other in top)
            self.logprobs.append(self._logprob(token, logprobs, others))
        if not self.token_ids:
            self.first_token_at = time.perf_counter()
        tokens.append(token)
        self.token_ids.append(token)
        self.remaining -= 1

        piece = b"" if token in self._hidden else self.vocabulary.piece(token)
        if text := self._stream.push(piece):
            self._emit(text)
        if self._stream.stopped or token in self.vocabulary.end_of_generation:
            return "stop"
        return None if self.remaining else "length"

    def flush(self) -> None:
        """Emit what was held back, and the ids of last tokens that showed nothing."""
        text = self._stream.push(b"", last=True)
        if text or self._emitted < len(self.token_ids):
            self._emit(text)

    def _emit(self, text: str) -> None:
        start, self._emitted = self._emitted, len(self.token_ids)
        logprobs = None if self.logprobs is None else tuple(self.logprobs[start:])
        self._feed.events.append(Text(text, tuple(self.token_ids[start:]), logprobs))

    def _logprob(self, token: int, logprobs: Logits, top: tuple[Logprob, ...] = ()) -> Logprob:
        text = self.vocabulary.piece(token).decode(errors="replace")
        return Logprob(token, text, float(logprobs[token]), top)
