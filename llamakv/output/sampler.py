"""Choose the next token: bias, penalties, filters, temperature, a seeded draw."""

import copy
import math
import random
from collections import Counter
from collections.abc import Callable, Collection

import numpy as np

from llamakv.cache.spans import FIRST_CELL
from llamakv.core.errors import InvalidRequestError, WorkerError
from llamakv.core.options import RANDOM_SEEDS, Settings
from llamakv.native.sampling import NO_WINNER, Chain, Draws, Logits, fastest_draw, log_total
from llamakv.output.filters import survivors
from llamakv.output.guide import Guide
from llamakv.output.repetition import Dry

_FEW = 16


class Sampler:
    """One request's chain. Its random numbers do not depend on how tokens are batched.

    `piece` gives a token's bytes, in which DRY looks for its breakers.
    """

    def __init__(
        self,
        settings: Settings,
        banned: Collection[int],
        piece: Callable[[int], bytes] = lambda token: b"",
    ) -> None:
        self._settings = settings
        self._chain = Chain.of(settings)
        self._draw = fastest_draw()
        self._random = random.Random(None if settings.seed in RANDOM_SEEDS else str(settings.seed))
        self._xtc = settings.xtc_probability if settings.xtc_threshold <= 0.5 else 0.0
        self._filters = bool(self._xtc) or settings.typical_p < 1
        dries = settings.dry_multiplier and settings.dry_penalty_last_n
        self._dry = Dry(settings, piece) if dries else None
        bias = {**settings.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array([-math.inf if b < -1e30 else b for b in bias.values()], np.float32)
        self.bias = dict(zip(bias, self._bias.tolist(), strict=True))
        self._few = list(zip(bias, self._bias.tolist()[:_FEW], strict=False))
        self._penalizes = settings.penalty_last_n != 0 and bool(
            settings.repeat_penalty != 1 or settings.frequency_penalty or settings.presence_penalty
        )
        self._counts: Counter[int] = Counter()
        self._counted = range(0)
        self._tokens = list[int]()

    def sample(self, logits: Logits, tokens: list[int], guide: Guide | None = None) -> int:
        """The token after `tokens`, a list that only ever grows. `logits` is overwritten."""
        return self.draw(self.adjust(logits, tokens), guide)

    def adjust(self, logits: Logits, tokens: list[int]) -> Logits:
        """The logits with bias, penalties and the user's processor. They are changed in place."""
        if len(self._biased) > _FEW:
            logits[self._biased] += self._bias
        elif self._few:  # After a step the CPU's caches are cold, and each numpy call is slow.
            values = logits.data
            for token, amount in self._few:
                values[token] += amount
        if self._penalizes:
            self._penalize(logits, tokens)
        if self._dry is not None:
            self._dry.penalize(logits, tokens)
        if self._settings.logits_processor is not None:
            logits = self._process(logits, tokens)
        return logits

    def draw(self, logits: Logits, guide: Guide | None = None) -> int:
        """An index into adjusted logits."""
        if guide is not None:
            guide.restrict(logits)
        token = self._filtered_draw(logits)
        while guide is not None and token != NO_WINNER and not guide.accept(token):
            logits[token] = -math.inf
            token = self._filtered_draw(logits)
        if token == NO_WINNER:
            raise WorkerError(
                f"No token can be sampled, because the best logit is {logits.max()}. Check "
                "logit_bias, logits_processor, any constraint, the RoPE options and the model file."
            )
        return token

    def next_draws(self, count: int, ends: Collection[int]) -> Draws | None:
        """What its next `count` tokens are drawn with. None if the native loop cannot."""
        if self._penalizes or self._dry or self._filters or self._settings.logits_processor:
            return None
        preview = copy.copy(self._random)
        keys = [preview.getrandbits(32) for _ in range(count)]
        return Draws(self._chain, keys, self.bias, ends)

    def _filtered_draw(self, logits: Logits) -> int:
        key = self._random.getrandbits(32)
        if not (self._filters and math.isfinite(logits.max())):
            return self._draw(logits, self._chain, key)
        ids = survivors(logits, self._settings, excludes_top=self._random.random() < self._xtc)
        kept = np.full_like(logits, -np.inf)  # A token's noise goes by its place.
        kept[ids] = logits[ids]
        return self._draw(kept, Chain(self._chain.temperature, 1), key)

    def _penalize(self, logits: Logits, tokens: list[int]) -> None:
        settings, counts = self._settings, self._counts
        if tokens is not self._tokens:  # A drop makes a new list.
            counts.clear()
            self._counted = range(0)
            self._tokens = tokens
        start = max(0, len(tokens) - settings.penalty_last_n) if settings.penalty_last_n > 0 else 0
        counts.update(t for t in tokens[max(start, self._counted.stop) :] if t < FIRST_CELL)
        for token in tokens[self._counted.start : min(start, self._counted.stop)]:
            counts[token] -= 1
            if counts[token] <= 0:
                del counts[token]
        self._counted = range(start, len(tokens))
        ids = np.fromiter(counts, np.intp, len(counts))
        seen = logits[ids]
        seen = np.where(seen > 0, seen / settings.repeat_penalty, seen * settings.repeat_penalty)
        times = np.fromiter(counts.values(), np.float32, len(counts))
        logits[ids] = seen - times * settings.frequency_penalty - settings.presence_penalty

    def _process(self, logits: Logits, tokens: list[int]) -> Logits:
        assert self._settings.logits_processor is not None
        # The user's code gets a copy: `logits` points into memory that llama.cpp will free.
        ids = np.array(tokens, np.int64)
        given = self._settings.logits_processor(
            ids[ids < FIRST_CELL].astype(np.intc), logits.copy()
        )
        result = np.array(given, np.float32, order="C")
        if result.shape != logits.shape:
            raise InvalidRequestError(
                f"logits_processor returned shape {result.shape}. "
                f"It must return the logits, of shape {logits.shape}."
            )
        return result


def log_softmax(logits: Logits) -> Logits:
    return logits - log_total(logits)


def most_likely(logits: Logits, count: int) -> list[int]:
    if not count:
        return []
    ids = np.argpartition(logits, -min(count, len(logits)))[-count:]
    return sorted(ids.tolist(), key=lambda token: (-logits[token], token))
