"""The shape of prefix trees as plain data, with no text and no token ids."""

from typing import Any

from llamakv.cache.tree import PrefixTree

_MOST_BRANCHES = 24


def outline(trees: list[PrefixTree]) -> dict[str, Any]:
    """The nodes of the most recent sequences, depth first. `parent` is an index into them."""
    roots = [node for tree in trees for node in tree.root.children]
    held = {sequence for node in roots for sequence in node.holders}
    by_age = sorted(held, key=lambda s: (not s.in_use, -s.last_used, s.id))
    shown = set(by_age[:_MOST_BRANCHES])
    nodes: list[dict[str, Any]] = []
    stack = [(node, -1, 0) for node in reversed(roots)]
    while stack:
        node, parent, start = stack.pop()
        if node.holders & shown:
            end = start + len(node.tokens)
            reused = end if len(node.holders) > 1 else next(iter(node.holders)).reused
            stack += [(child, len(nodes), end) for child in reversed(node.children)]
            nodes.append(
                {
                    "parent": None if parent < 0 else parent,
                    "start": start,
                    "length": len(node.tokens),
                    "reused": max(min(reused, end) - start, 0),
                    "sequences": len(node.holders),
                    "running": any(sequence.in_use for sequence in node.holders),
                    "latest": by_age[0] in node.holders,
                }
            )
    return {"tree": nodes, "hidden_sequences": len(held) - len(shown)}
