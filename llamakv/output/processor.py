"""One request's output: sample a token, turn it into events, and decide when to stop."""

import math
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from llamakv.cache.tree import common_length
from llamakv.core.errors import InvalidRequestError
from llamakv.core.events import Reasoning, Text, ToolCallDelta
from llamakv.core.feed import Feed
from llamakv.core.options import MOST_FORCED, Settings
from llamakv.core.reply_format import ReplyFormat
from llamakv.core.results import FinishReason, Logprob
from llamakv.core.vocabulary import Vocabulary
from llamakv.native.sampling import Draws, Logits
from llamakv.output.choice import Choice, UsualScores
from llamakv.output.compiler import PLAIN, Grammars
from llamakv.output.guide import Guide
from llamakv.output.listed import Offer
from llamakv.output.lookahead import Guess, Lookahead
from llamakv.output.parser import Fragment, Parser, Section
from llamakv.output.sampler import Sampler, log_softmax, most_likely
from llamakv.output.stream import ReplyStream


class OutputProcessor:
    """All that turns one request's logits into events.

    Has its own sampler, random numbers and byte buffer. `room` caps the tokens generated.

    `markers` are the special tokens of `form`, and `section` is where the prompt leaves the reply.
    """

    def __init__(
        self,
        settings: Settings,
        vocabulary: Vocabulary,
        feed: Feed,
        *,
        room: int,
        strip: bool,
        context: int = sys.maxsize,
        started: bool = False,
        form: ReplyFormat = PLAIN,
        markers: Mapping[str, int] | None = None,
        section: Section = "start",
        grammars: Grammars | None = None,
        usual: UsualScores | None = None,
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
        self.parsed: Any = None
        self.lookahead: Lookahead | None = None
        """Set while branches must be scored before it can go on, with `resume`."""
        self.remaining = room if settings.max_tokens is None else min(room, settings.max_tokens)
        self._settings = settings
        self.vocabulary = vocabulary
        self._feed = feed
        self._ends = ends = vocabulary.end_of_generation
        banned = vocabulary.suppressed.union(ends if settings.ignore_eos else ())
        self._sampler = Sampler(settings, banned, vocabulary.piece)
        self.stream = _stream(settings, vocabulary, form, markers or {}, section, strip, started)
        self._guide = Guide(grammars, self.stream, vocabulary, settings) if grammars else None
        self._next_logprobs: Logits | None = None
        """Of the token that waits for the lookahead."""
        self._context = context
        self._usual: UsualScores = {} if usual is None else usual
        self._emitted = 0
        self._opening = [] if settings.stop else self._forced_after([]) or []

    @property
    def opening(self) -> list[int]:
        """What the reply must begin with, until it has begun. `open` needs no logits for it."""
        return [] if self.token_ids else self._opening

    def open(self, tokens: list[int]) -> None:
        """Append the opening to `tokens`, and emit its events. It cannot end the reply."""
        assert self._guide is not None
        self.first_token_at = time.perf_counter()
        for token in self._opening:
            self._guide.accept(token)
            self._add(token, tokens)

    def step(self, logits: Logits, tokens: list[int]) -> FinishReason | None:
        """Append the next token to `tokens`, and any that must follow it, and emit their events.

        It appends none if it sets `lookahead`, nor when a preempted request comes back to that.
        """
        if self.lookahead is not None:
            return None
        guide = self._guide
        logprobs = None if self.logprobs is None else log_softmax(logits)
        token = None if guide is None else guide.forced()
        if guide is not None and token is None and (offer := guide.offer(len(logits))) is not None:
            # Tokens that all values begin with decide nothing.
            shared = offer.tokens[0][: common_length(min(offer.tokens), max(offer.tokens))]
            if offer.others or not shared:
                self._next_logprobs = logprobs
                self.lookahead = choice = self._choice(offer, logits, tokens)
                if choice.is_done:
                    return self.resume(tokens)
                choice.guess = self._guess(choice, self._context - len(tokens))
                return None
            guide.force(shared)
            token = guide.forced()
        if token is None:
            token = self._sampler.sample(logits, tokens, guide)
        return self._go_on(token, logprobs, tokens)

    def resume(self, tokens: list[int]) -> FinishReason | None:
        """Like `step`, once the lookahead is done."""
        choice, guide = self.lookahead, self._guide
        assert isinstance(choice, Choice)
        assert guide is not None
        self.lookahead = None
        choice.learn()
        logits, logprobs, offer = choice.adjusted, choice.logprobs(), choice.offer
        token = None
        if logprobs.max() > -math.inf:  # Or else a bias bans them, and leaves other spellings.
            if (index := self._sampler.draw(logprobs)) < len(offer.rests):
                guide.take(offer, index)
                token = guide.forced()
            else:
                logits = np.full_like(logits, -math.inf)
                logits[offer.others] = choice.adjusted[offer.others]
        if token is None:
            token = self._sampler.draw(logits, guide)
        return self._go_on(token, self._next_logprobs, tokens)

    def _choice(self, offer: Offer, logits: Logits, tokens: list[int]) -> Choice:
        sampler, room = self._sampler, max(1, self._context - len(tokens))
        adjusted = sampler.adjust(logits.copy(), tokens)
        temperature = self._settings.temperature
        return Choice(offer, logits, adjusted, sampler.bias, temperature, room, self._usual)

    def _guess(self, choice: Choice, room: int) -> Guess | None:
        if (favourite := choice.favourite) is None:
            return None
        forced = self._forced_after(favourite.tokens)
        if forced is None or len(favourite.tokens + forced) >= room:
            return None
        return Guess(favourite, forced)

    def _forced_after(self, tokens: list[int]) -> list[int] | None:
        """What must follow these before logits are needed. None if the reply would end first."""
        if self._guide is None or self.logprobs is not None:
            return None
        forced = self._guide.forced_after(tokens)
        if forced is None or len(tokens + forced) >= self.remaining:
            return None
        return forced if self._ends.isdisjoint(forced) else None

    def _go_on(self, token: int, logprobs: Logits | None, tokens: list[int]) -> FinishReason | None:
        guide = self._guide
        if self.logprobs is not None and logprobs is not None:
            top = most_likely(logprobs, self._settings.top_logprobs)
            others = tuple(self._logprob(other, logprobs[other]) for other in top)
            self.logprobs.append(self._logprob(token, logprobs[token], others))
        if not self.token_ids:
            self.first_token_at = time.perf_counter()
        outcome = self._add(token, tokens)
        if guide is not None and logprobs is None:  # A logprob takes a step for each token.
            for _ in range(MOST_FORCED - 1):
                if outcome or (forced := guide.forced()) is None:
                    break
                outcome = self._add(forced, tokens)
        return outcome

    def next_draws(self, count: int) -> Draws | None:
        """What up to so many of its next tokens are drawn with. None if that cannot be known."""
        guide = self._guide
        count = count if guide is None else guide.free_tokens(count)
        triggers = self.stream.triggers if guide is not None or self._settings.stop else ""
        if count <= 0 or triggers is None:
            return None
        if (draws := self._sampler.next_draws(count, self._ends)) is None:
            return None
        bias = draws.bias | dict.fromkeys(() if guide is None else guide.banned, -math.inf)
        first_bytes = bytes(each.encode(errors="replace")[0] for each in triggers)
        return replace(draws, bias=bias, triggers=first_bytes)

    def flush(self, reason: FinishReason) -> None:
        """Emit what was held back, and the ids of last tokens that showed nothing."""
        for part in self.stream.finish(cut=reason != "stop"):
            self._emit(part)
        if self._emitted < len(self.token_ids):
            self._emit(("text", ""))

    def _add(self, token: int, tokens: list[int]) -> FinishReason | None:
        tokens.append(token)
        self.token_ids.append(token)
        self.remaining -= 1
        for part in self.stream.push(token):
            self._emit(part)
        done = token in self._ends or (self._guide is not None and self._guide.finished)
        if done or self.stream.stop_string is not None:
            return "stop"
        return None if self.remaining else "length"

    def _emit(self, part: Fragment) -> None:
        if isinstance(part, ToolCallDelta):  # Its tokens stay for the whole call's event.
            self._feed.add(part)
            return
        start = self._emitted
        self._emitted = len(self.token_ids)
        ids = tuple(self.token_ids[start:])
        logprobs = None if self.logprobs is None else tuple(self.logprobs[start:])
        if isinstance(part, tuple):
            self._feed.add((Text if part[0] == "text" else Reasoning)(part[1], ids, logprobs))
        else:
            self._feed.add(replace(part, token_ids=ids, logprobs=logprobs))

    def _logprob(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        piece = self.vocabulary.piece(token)
        return Logprob(token, piece.decode(errors="replace"), float(logprob), top, piece)


def _stream(
    settings: Settings,
    vocabulary: Vocabulary,
    form: ReplyFormat,
    markers: Mapping[str, int],
    section: Section,
    strip: bool,
    started: bool,
) -> ReplyStream:
    tools = settings.tools if form.call_openers else ()
    markup = form.markup(calls=bool(tools))
    parser = None
    used = {
        text: token for text, token in markers.items() if settings.constrained or text in markup
    }
    hidden = vocabulary.end_of_generation | vocabulary.control
    if not settings.skip_special_tokens:
        hidden = vocabulary.end_of_generation if settings.constrained or tools else frozenset()
    if markup:
        stray = tuple(text for text, token in used.items() if token in hidden)
        eager = not settings.callable_tools  # Where calls are forbidden, so is their first token.
        parser = Parser(
            form, tools, section, stray=stray, verbatim=settings.constrained, eager=eager
        )
    # Whitespace that a regex or a grammar asks for is part of the answer.
    strip = strip and not (settings.constrained and settings.schema is None)
    hidden = hidden.difference(used.values()) if used else hidden
    return ReplyStream(vocabulary, hidden, settings.stop, parser, strip=strip, started=started)
