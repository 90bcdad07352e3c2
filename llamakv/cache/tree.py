"""The prefix tree: which cells each sequence holds, and which of them it shares.

A node is a run of real cells. Two sequences that computed the same tokens apart hold different
cells, so siblings may start with the same token.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from llamakv.cache.spans import whole

Items = TypeVar("Items", list[int], bytes)


def common_length(a: Items, b: Items) -> int:
    """The length of the longest common prefix, found by comparing slices at C speed."""
    low = 0
    high = min(len(a), len(b))
    if a[:high] == b[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle
    return low


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens that the same sequences hold."""

    tokens: list[int]
    parent: "Node | None"
    holders: set["Sequence"]
    children: list["Node"] = field(default_factory=list)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One llama.cpp sequence. Its cells are those from the tree's root to the end of `leaf`."""

    id: int
    tree: "PrefixTree"
    leaf: Node
    tokens: list[int] = field(default_factory=list)
    in_use: bool = True
    last_used: int = 0
    reused: int = 0
    """How many of its first tokens a request has been spared. Only the page's tree shows it."""

    @property
    def own_cells(self) -> int:
        """How many cells would be freed with it."""
        return len(self.leaf.tokens) if len(self.leaf.holders) == 1 else 0


class PrefixTree:
    """The sequences that may share cells."""

    def __init__(
        self,
        *,
        keeps: bool,
        salt: str | None = None,
        private: bytes = b"",
        adapter_digest: bytes = b"",
    ) -> None:
        self.adapter_digest = adapter_digest
        """A digest of the adapters that shaped its KV, if any did."""
        self.salt = salt
        self.private = private
        """A private tree holds KV that has survived a drop, which is approximate."""
        self.variant = adapter_digest + private
        """What sets its stored keys apart from those of the salt's other trees."""
        self.keeps = keeps
        """Whether sequences stay for reuse once their request has finished."""
        self.root = Node([], None, set())

    def matches(self, tokens: list[int]) -> list[tuple[int, Sequence]]:
        """Every sequence that starts like `tokens`, with the common length, longest first.

        No match ends inside a span of media.
        """
        found: dict[Sequence, int] = {}
        stack = [(child, 0) for child in self.root.children]
        while stack:
            node, start = stack.pop()
            if start == len(tokens) or node.tokens[0] != tokens[start]:
                continue
            end = start + common_length(node.tokens, tokens[start : start + len(node.tokens)])
            if length := whole(tokens, end):
                found.update(dict.fromkeys(node.holders, length))
            if end == start + len(node.tokens):
                stack += [(child, end) for child in node.children]
        pairs = zip(found.values(), found, strict=True)
        return sorted(pairs, key=lambda pair: (-pair[0], len(pair[1].tokens), pair[1].id))

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        """Record new cells at the end of a sequence."""
        leaf = sequence.leaf
        if len(leaf.holders) == 1:
            leaf.tokens += tokens
        else:
            sequence.leaf = Node(list(tokens), leaf, {sequence})
            leaf.children.append(sequence.leaf)
        sequence.tokens += tokens

    def share(self, source: Sequence, target: Sequence, length: int) -> None:
        """Record that the empty `target` now holds the first cells of `source`."""
        target.leaf = self._split(source, length)
        target.tokens = source.tokens[:length]
        for node in _upward(target.leaf):
            node.holders.add(target)

    def truncate(self, sequence: Sequence, length: int) -> int:
        """Record that a sequence let go of its tail. Returns the number of cells freed."""
        old_leaf = sequence.leaf
        new_leaf = self._split(sequence, length)
        path = list(_upward(old_leaf))
        freed = 0
        for node in path:
            if node is new_leaf:
                break
            node.holders.remove(sequence)
            if not node.holders and node.parent is not None:
                node.parent.children.remove(node)
                freed += len(node.tokens)
        sequence.leaf = new_leaf
        del sequence.tokens[length:]
        sequence.reused = min(sequence.reused, length)
        for node in path:
            _merge_into_child(node)
        return freed

    def check(self, sequences: list[Sequence]) -> int:
        """Raise unless the nodes describe exactly these sequences. Returns the cells in use."""
        expected: dict[Node, set[Sequence]] = {}
        for sequence in sequences:
            path = list(_upward(sequence.leaf))
            tokens = [token for node in reversed(path) for token in node.tokens]
            require(tokens == sequence.tokens, f"sequence {sequence.id} differs from its path")
            for node in path:
                expected.setdefault(node, set()).add(sequence)
        nodes = [self.root]
        for node in nodes:
            require(all(c.parent is node for c in node.children), "a node has the wrong parent")
            nodes += node.children
        require({n: n.holders for n in nodes[1:]} == expected, "a node has the wrong holders")
        for node in nodes[1:]:
            require(bool(node.tokens), "a node is empty")
            require(all(c.holders < node.holders for c in node.children), "a node is not merged")
        return sum(len(node.tokens) for node in nodes)

    def _split(self, sequence: Sequence, position: int) -> Node:
        """The node of the sequence that ends at `position`, after making one end there."""
        end = len(sequence.tokens)
        for node in _upward(sequence.leaf):
            start = end - len(node.tokens)
            if position == end:
                return node
            if position > start and node.parent is not None:
                head = Node(node.tokens[: position - start], node.parent, set(node.holders), [node])
                _replace_child(node.parent, node, head)
                node.parent, node.tokens = head, node.tokens[position - start :]
                return head
            end = start
        return self.root


def past_other_ends(sequences: Collection[Sequence]) -> dict[Sequence, int]:
    """How many of each sequence's tokens follow the last cell at which another of them ends."""
    ends = Counter(sequence.leaf for sequence in sequences)
    counts = dict.fromkeys(sequences, 0)
    for sequence in sequences:
        for node in _upward(sequence.leaf):
            if ends[node] > (node is sequence.leaf):
                break
            counts[sequence] += len(node.tokens)
    return counts


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(f"The cache is inconsistent: {fault}.")


def _upward(node: Node) -> Iterator[Node]:
    """A node and its ancestors, without the root."""
    while node.parent is not None:
        yield node
        node = node.parent


def _replace_child(parent: Node, old: Node, new: Node) -> None:
    parent.children[parent.children.index(old)] = new


def _merge_into_child(node: Node) -> None:
    """Join a node at which nothing ends or branches with its child, to keep paths short."""
    if node.parent is not None and node.children and node.children[0].holders == node.holders:
        child = node.children[0]
        child.parent, child.tokens = node.parent, node.tokens + child.tokens
        _replace_child(node.parent, node, child)
