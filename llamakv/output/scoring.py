"""The output of a request that scores given continuations, and samples nothing."""

import math

from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.results import FinishReason, Logprob
from llamakv.core.scores import Score, Verdict
from llamakv.core.vocabulary import Vocabulary
from llamakv.native.sampling import Logits
from llamakv.output.lookahead import Branch, Lookahead, stems, whole_logprobs
from llamakv.output.processor import OutputProcessor


class ScoreProcessor(OutputProcessor):
    """Its `parsed` is a `Verdict` if the continuations spell `labels`, and otherwise `Score`s."""

    def __init__(
        self,
        settings: Settings,
        vocabulary: Vocabulary,
        feed: Feed,
        continuations: list[list[int]],
        labels: tuple[str, ...],
    ) -> None:
        super().__init__(settings, vocabulary, feed, room=1, strip=False)
        self.logprobs = None
        self._labels = labels
        self._scored = Lookahead(continuations, settings.top_logprobs)
        self.lookahead = self._scored

    def step(self, logits: Logits, tokens: list[int]) -> FinishReason | None:
        self._scored.read(self._scored.root, logits)
        return self.resume(tokens) if self._scored.is_done else None

    def resume(self, tokens: list[int]) -> FinishReason | None:
        self.lookahead = None
        if self._labels:
            self.parsed = self._verdict()
            self._emit(("text", self.parsed.label))
        else:
            self.parsed = [self._score(branch) for branch in self._scored.branches]
        return "stop"

    def _verdict(self) -> Verdict:
        branches = self._scored.branches
        logprobs = whole_logprobs([b.logprob for b in branches], stems(branches))
        best = max(logprobs)
        weights = [math.exp(logprob - best) for logprob in logprobs]
        total = math.fsum(weights)
        shares = {label: w / total for label, w in zip(self._labels, weights, strict=True)}
        return Verdict(self._labels[logprobs.index(best)], shares)

    def _score(self, branch: Branch) -> Score:
        entries: list[Logprob] = []
        for token, before in zip(branch.tokens, branch.nodes, strict=False):
            top = tuple(self._logprob(*other) for other in before.top)
            entries.append(self._logprob(token, before.children[token].logprob, top))
        return Score(entries)
