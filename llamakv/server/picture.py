"""The cache as the page draws it: shapes and counts, and never text or token ids."""

from dataclasses import asdict
from typing import Any

from llamakv.api.engine import Engine, port_of
from llamakv.cache.outline import outline

_COUNTS = ("n_ctx", "used_cells", "running", "queued", "prompt_tokens", "cached_tokens")


async def picture(engine: Engine, cache_salt: str | None) -> dict[str, Any]:
    """The prefix tree of this salt alone, and the totals of the whole engine."""
    salt = engine.config.defaults.get("cache_salt") if cache_salt is None else cache_salt
    shape = await port_of(engine).read_trees(salt, outline)
    stats = engine.stats()
    return {
        **shape,
        **{name: getattr(stats, name) for name in _COUNTS},
        "tiers": [{"name": name, **asdict(tier)} for name, tier in stats.tiers.items()],
    }
