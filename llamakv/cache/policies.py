"""The built-in overflow policies.

A cell is one token in every layer and head, so scores that the papers keep apart are averaged.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.core.errors import InvalidRequestError
from llamakv.core.view import View

Indices = NDArray[np.int64]
Scores = NDArray[Any]


@dataclass(frozen=True)
class _Budgeted:
    """A policy that comes down to a share of the context."""

    keep: float = 0.5
    """The share of `max_context` to come down to. The less it is, the rarer drops are."""

    def __post_init__(self) -> None:
        if not isinstance(self.keep, float) or not 0 < self.keep < 1:
            raise InvalidRequestError(f"keep is {self.keep!r}. Pass a share between 0 and 1.")
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or value < (name in ("window", "kernel")):
                raise InvalidRequestError(f"{name} is {value!r}. Pass a positive number.")

    def _budget(self, view: View) -> int:
        return max(1, int(self.keep * view.max_context))


@dataclass(frozen=True)
class DropOldTurns(_Budgeted):
    """A policy that drops whole turns, oldest first.

    The system text and the last user's turn always stay.
    """

    def __call__(self, view: View) -> Indices:
        if not view.spans:
            raise InvalidRequestError(
                "DropOldTurns needs messages. For plain text use SlidingWindow or DropMiddle."
            )
        count = len(view.tokens)
        starts = [span.start for span in view.spans if span.role == "user"] or [0]
        excess = count - self._budget(view)
        return _ends(
            count, starts[0], next((s for s in starts if s - starts[0] >= excess), starts[-1])
        )


@dataclass(frozen=True)
class DropMiddle(_Budgeted):
    """A policy that keeps the start, with all of the system text if that fits, and the end."""

    def __call__(self, view: View) -> Indices:
        budget = self._budget(view)
        count = len(view.tokens)
        system = next((span.start for span in view.spans if span.role == "user"), 0)
        head = max(budget // 2, system if system < 3 * view.max_context // 4 else 0)
        return _ends(count, head, count - max(budget - head, view.max_context // 8, 1))


@dataclass(frozen=True)
class SlidingWindow(_Budgeted):
    """A policy that keeps the latest tokens, and the attention sinks (Xiao et al., 2023)."""

    sinks: int = 4
    """How many of the first tokens always stay."""

    def __call__(self, view: View) -> Indices:
        budget = self._budget(view)
        count = len(view.tokens)
        sinks = min(int(self.sinks), budget // 2)
        return _ends(count, sinks, count - budget + sinks)


@dataclass(frozen=True)
class _Scored(_Budgeted):
    """Keeps the best of the computed tokens, the sinks, the last `window`, and all unread ones."""

    sinks: int = 4
    """How many of the first tokens always stay."""
    window: int = 32
    """How many of the last tokens always stay."""

    def __call__(self, view: View) -> Indices:
        budget = self._budget(view)
        computed = view.computed
        if computed <= budget:
            return np.arange(len(view.tokens))
        window = max(1, min(int(self.window), budget // 2))
        scores = self._scores(view, window)
        scores[: min(int(self.sinks), budget // 4)] = scores[-window:] = np.inf
        best = np.sort(np.argsort(-scores, kind="stable")[:budget])
        return np.concatenate([best, np.arange(computed, len(view.tokens))])

    def _scores(self, view: View, window: int) -> Scores:
        raise NotImplementedError


@dataclass(frozen=True)
class KeyDiff(_Scored):
    """A policy that keeps the tokens whose keys are least like the average (Park et al., 2025)."""

    def _scores(self, view: View, window: int) -> Scores:
        scores = np.zeros(view.computed, np.float32)
        for keys in map(_unit, view.keys):
            scores -= np.einsum("thd,hd->t", keys, _unit(keys.mean(0))) / keys.shape[1]
        return scores


@dataclass(frozen=True)
class SnapKV(_Scored):
    """A policy that keeps what the last `window` tokens attend to (Li et al., 2024)."""

    kernel: int = 7
    """The width over which a token lifts its neighbours' scores."""

    def _scores(self, view: View, window: int) -> Scores:
        return _importance(view, window, int(self.kernel))


@dataclass(frozen=True)
class RKV(_Scored):
    """A policy that keeps what is attended to, less what repeats (Cai et al., 2025)."""

    window: int = 8
    """How many of the last tokens always stay."""
    kernel: int = 7
    """The width over which a token lifts its neighbours' scores."""
    balance: float = 0.1
    """The weight of importance. Redundancy has the rest."""
    threshold: float = 0.5
    """Keys with a higher cosine are repeats, of which the latest is not counted against."""

    def _scores(self, view: View, window: int) -> Scores:
        # Comparing all pairs is quadratic, so a few layers stand for all.
        layers = view.keys
        chosen = {(2 * n + 1) * len(layers) // 8 for n in range(4)}
        heads = [head for n in chosen for head in _unit(layers[n]).transpose(1, 0, 2)]
        redundancy: Scores = np.mean([self._redundancy(head) for head in heads], axis=0)
        importance = _importance(view, window, int(self.kernel))
        return self.balance * importance - (1 - self.balance) * redundancy

    def _redundancy(self, keys: Scores) -> Scores:
        count = len(keys)
        keys = np.ascontiguousarray(keys)
        totals = keys @ keys.sum(0) - 1
        for first in range(0, count, 256):
            similar = keys[first : first + 256] @ keys.T
            rows = np.arange(len(similar))
            similar[rows, first + rows] = 0
            latest = count - 1 - (similar > self.threshold)[:, ::-1].argmax(1)
            found = similar[rows, latest]
            np.subtract.at(totals, latest, found * (found > self.threshold))
        weights: Scores = np.exp(totals / count)
        weights /= weights.sum()
        return weights


BUILT_IN = {p.__name__: p for p in (DropOldTurns, DropMiddle, SlidingWindow, KeyDiff, SnapKV, RKV)}


def _ends(count: int, head: int, tail: int) -> Indices:
    """All indices but those from `head` up to `tail`."""
    head = min(head, count)
    return np.concatenate([np.arange(head), np.arange(max(head, tail), count)])


def _unit(vectors: Scores) -> Scores:
    lengths: Scores = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))[..., None]
    return vectors / np.maximum(lengths, np.float32(1e-12))


def _importance(view: View, window: int, kernel: int) -> Scores:
    total = np.zeros(view.computed, np.float32)
    layers = view.attention(window)
    for weights in layers:
        votes = weights.mean(1)
        votes[:, -window:] = 0  # They stay anyway, and would only lift their neighbours.
        padded = np.pad(votes, ((0, 0), (kernel // 2, (kernel - 1) // 2)))
        total += np.max([padded[:, n : n + view.computed] for n in range(kernel)], axis=0).mean(0)
    return total / len(layers)
