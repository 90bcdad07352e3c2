"""Token lists that could follow a request's tokens, and what is known of their probabilities.

They form a trie, so that one row of logits serves every branch that passes through its node.
`worker/scheduling/branches.py` computes the rows that are wanted.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from llamakv.core.errors import WorkerError
from llamakv.native.sampling import Logits, log_total
from llamakv.output.sampler import most_likely

_LEAST_SHARE = 1e-9
"""Of a value's probability, what is left to it when longer values seem to take it all."""


@dataclass(eq=False, slots=True)
class Node:
    """The place after some tokens."""

    children: dict[int, "Node"] = field(default_factory=dict)
    logprob: float = 0.0
    """Of the token that leads here. 0 until its parent is read."""
    is_read: bool = False
    """Whether the logits of this place have been seen."""
    total: float = 0.0
    """What those exceed their logprobs by."""
    top: Sequence[tuple[int, float]] = ()
    """The likeliest next tokens with their logprobs, if they are wanted."""


@dataclass(eq=False, slots=True)
class Branch:
    """One token list. `nodes[n]` is the place after its first `n` tokens."""

    tokens: list[int]
    nodes: list[Node]

    @property
    def path(self) -> list[int]:
        """The tokens that must be computed to score it. Nothing follows the last."""
        return self.tokens[:-1]

    @property
    def is_scored(self) -> bool:
        return not self.tokens or self.nodes[-2].is_read

    @property
    def known(self) -> int:
        """How many tokens of its path need no logits any more."""
        return bisect_left(self.nodes, True, key=lambda node: not node.is_read) - 1

    @property
    def logprob(self) -> float:
        return sum(node.logprob for node in self.nodes)


@dataclass(frozen=True, slots=True)
class Guess:
    """How a reply will probably go on. The logits after these tokens would spare it a step."""

    branch: Branch
    forced: list[int]
    """The tokens that must follow the branch's."""


class Lookahead:
    """Branches that are all to be scored. `top` is how many alternatives each node keeps."""

    def __init__(self, continuations: Iterable[list[int]], top: int = 0) -> None:
        self.root = Node()
        self.branches = [self._grow(tokens) for tokens in continuations]
        self.rows = 0
        """How many rows of logits it has been given."""
        self.guess: Guess | None = None
        """Worth computing beside the branches. It holds until the next row is read."""
        self._top = top
        # The others lie on a longer one's path.
        needed = (b for b in self.branches if b.tokens and not _goes_further(b.nodes[-2]))
        self._left = deque(sorted(needed, key=lambda branch: len(branch.tokens)))

    def read(self, node: Node, logits: Logits) -> None:
        """Take the logits that follow a node's tokens."""
        self.rows += 1
        self.guess = None
        if node.is_read:
            return
        if not math.isfinite(total := log_total(logits)):
            raise WorkerError(
                f"Nothing can be scored, because the best logit is {total}. Check the RoPE options "
                "and the model file."
            )
        for token, child in node.children.items():
            child.logprob = logits.item(token) - total
        node.top = [(token, logits.item(token) - total) for token in most_likely(logits, self._top)]
        node.is_read, node.total = True, total

    def wanted(self) -> Iterator[Branch]:
        """The branches that are still to be computed, in the order to take them in."""
        while self._left and self._left[0].is_scored:
            self._left.popleft()
        return (branch for branch in self._left if not branch.is_scored)

    @property
    def is_done(self) -> bool:
        return next(self.wanted(), None) is None

    def _grow(self, tokens: list[int]) -> Branch:
        nodes = [self.root]
        for token in tokens:
            nodes.append(nodes[-1].children.setdefault(token, Node()))
        return Branch(tokens, nodes)


def stems(branches: Sequence[Branch]) -> dict[int, int]:
    """For each branch that begins with another's tokens, the longest such. Short ones are first."""
    ends = {branch.nodes[-1]: n for n, branch in enumerate(branches)}
    by_length = sorted(enumerate(branches), key=lambda item: len(item[1].tokens))
    return {n: ends[node] for n, branch in by_length for node in branch.nodes[:-1] if node in ends}


def whole_logprobs(logprobs: list[float], stems: Mapping[int, int]) -> list[float]:
    """How likely each branch is to be the whole value, and no start of a longer one among them."""
    shares = [1.0] * len(logprobs)
    for n, stem in stems.items():
        if logprobs[n] > -math.inf:
            shares[stem] -= math.exp(logprobs[n] - logprobs[stem])
    pairs = zip(logprobs, shares, strict=True)
    return [logprob + math.log(max(share, _LEAST_SHARE)) for logprob, share in pairs]


def _goes_further(node: Node) -> bool:
    return any(child.children for child in node.children.values())
