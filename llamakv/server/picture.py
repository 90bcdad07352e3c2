"""The cache as the page draws it: shapes and counts, and never text or token ids."""

from dataclasses import asdict
from typing import Any

from llamakv.api.engine import Engine
from llamakv.api.inspection import pool_of
from llamakv.cache.tree import PrefixTree

_MOST_BRANCHES = 24
_COUNTS = ("n_ctx", "used_cells", "running", "queued", "prompt_tokens", "cached_tokens")


async def picture(engine: Engine, cache_salt: str | None) -> dict[str, Any]:
    """The prefix tree of this salt alone, and the totals of the whole engine."""
    pool = pool_of(engine)
    salt = engine.config.defaults.get("cache_salt") if cache_salt is None else cache_salt
    outline = await engine.run(lambda: _outline(pool.trees(salt)))
    stats = engine.stats()
    return {
        **outline,
        **{name: getattr(stats, name) for name in _COUNTS},
        "tiers": [{"name": name, **asdict(tier)} for name, tier in stats.tiers.items()],
    }


def _outline(trees: list[PrefixTree]) -> dict[str, Any]:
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
            stack += [(child, len(nodes), end) for child in reversed(node.children)]
            nodes.append(
                {
                    "parent": None if parent < 0 else parent,
                    "start": start,
                    "length": len(node.tokens),
                    "sequences": len(node.holders),
                    "running": any(sequence.in_use for sequence in node.holders),
                    "latest": by_age[0] in node.holders,
                }
            )
    return {"tree": nodes, "hidden_sequences": len(held) - len(shown)}
