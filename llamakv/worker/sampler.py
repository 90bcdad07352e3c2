"""Choose the next token: bias, penalties, top-k, top-p and min-p, temperature, a seeded draw."""

import math
import random
from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from llamakv.errors import InvalidRequestError, WorkerError
from llamakv.options import Settings

Logits = NDArray[np.float32]

# Sorting a whole vocabulary costs more than all the rest of a step's Python. These distances
# below the best logit are tried in turn, and only the tokens within the first wide enough count.
_MARGINS = (5.0, 9.0, 14.0, 24.0)


class Sampler:
    """One request's chain. It draws one random number per token, however tokens are batched."""

    def __init__(self, settings: Settings, banned: Collection[int]) -> None:
        self._settings = settings
        self._random = random.Random(None if settings.seed is None else str(settings.seed))
        bias = {**settings.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array([-math.inf if b < -1e30 else b for b in bias.values()], np.float32)
        self._penalizes = settings.penalty_last_n != 0 and bool(
            settings.repeat_penalty != 1 or settings.frequency_penalty or settings.presence_penalty
        )
        self._counts: Counter[int] = Counter()
        self._counted = range(0)

    def sample(self, logits: Logits, tokens: list[int]) -> int:
        """The token after `tokens`, which only ever grow. `logits` is overwritten."""
        if len(self._biased):
            logits[self._biased] += self._bias
        if self._penalizes:
            self._penalize(logits, tokens)
        if self._settings.logits_processor is not None:
            logits = self._process(logits, tokens)
        best = int(logits.argmax())
        top = float(logits[best])
        if not math.isfinite(top):
            raise WorkerError(
                f"No token can be sampled, because the best logit is {top}. Check logit_bias, "
                "logits_processor, the RoPE options and the model file."
            )
        if self._settings.temperature == 0:
            return best
        ids, gaps = self._truncate(logits - np.float32(top))
        cumulative = np.exp(
            gaps.astype(np.float64) / max(self._settings.temperature, 1e-9)
        ).cumsum()
        return int(ids[cumulative.searchsorted(self._random.random() * cumulative[-1], "right")])

    def _penalize(self, logits: Logits, tokens: list[int]) -> None:
        settings, counts = self._settings, self._counts
        start = max(0, len(tokens) - settings.penalty_last_n) if settings.penalty_last_n > 0 else 0
        counts.update(tokens[max(start, self._counted.stop) :])
        for token in tokens[self._counted.start : min(start, self._counted.stop)]:
            counts[token] -= 1
            if not counts[token]:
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
        given = self._settings.logits_processor(np.array(tokens, np.intc), logits.copy())
        result = np.asarray(given, np.float32)
        if result.shape != logits.shape:
            raise InvalidRequestError(
                f"logits_processor returned shape {result.shape}. "
                f"It must return the logits, of shape {logits.shape}."
            )
        return result

    def _truncate(self, gaps: Logits) -> tuple[NDArray[np.intp], Logits]:
        """The tokens that top-k, top-p and min-p leave, and how far each is below the best."""
        settings = self._settings
        top_k, top_p, min_p = min(settings.top_k, len(gaps)), settings.top_p, settings.min_p
        if not top_k and top_p == 1 and not min_p:
            return np.arange(len(gaps)), gaps
        floor = math.log(min_p) if min_p else -math.inf
        fewest = top_k or min(max(settings.min_keep, 1), len(gaps))
        mass = math.inf if top_k or top_p == 1 else top_p * float(np.exp(gaps).sum())
        for margin in (*_MARGINS, math.inf):
            ids = (gaps >= -margin).nonzero()[0]
            near = gaps[ids]
            if len(ids) >= fewest and (top_k or -margin <= floor or np.exp(near).sum() >= mass):
                break
        order = (-near).argsort(kind="stable")[: top_k or None]
        ids, near = ids[order], near[order]
        keep = len(ids)
        if top_p < 1:
            cumulative = np.exp(near).cumsum(dtype=np.float64)
            keep = int(cumulative.searchsorted(top_p * cumulative[-1] if top_k else mass)) + 1
        if min_p:
            keep = min(keep, int(np.count_nonzero(near >= floor)))
        keep = max(keep, settings.min_keep, 1)
        return ids[:keep], near[:keep]


def log_softmax(logits: Logits) -> Logits:
    gaps: Logits = logits - logits.max()
    gaps -= np.log(np.exp(gaps).sum())
    return gaps


def most_likely(logprobs: Logits, count: int) -> list[int]:
    if not count:
        return []
    ids = np.argpartition(logprobs, -min(count, len(logprobs)))[-count:]
    return sorted(ids.tolist(), key=lambda token: (-logprobs[token], token))
