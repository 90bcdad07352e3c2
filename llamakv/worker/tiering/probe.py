"""Ask how much of a prompt is cached, without running it."""

from collections.abc import Iterable

from llamakv.cache.pool import Pool
from llamakv.cache.tree import common_length
from llamakv.worker.tiering.link import Link

_PATIENCE_SECONDS = 0.25


class CacheProbe:
    """What is cached under a salt and adapter set: the pool as it was, and the tiers as they are.

    It is made on the worker, and used on another thread, which it may block.
    """

    def __init__(
        self, pool: Pool, links: Iterable[Link], salt: str | None, adapter_digest: bytes
    ) -> None:
        tree = pool.tree(salt, b"", adapter_digest)
        self._sequences = [list(s.tokens) for s in pool.sequences.values() if s.tree is tree]
        self._links = list(links)
        self._salt = salt
        self._adapter_digest = adapter_digest

    def matched(self, tokens: list[int]) -> int:
        """The position at which `tokens` leave the nearest cached prompt."""
        longest = max((common_length(tokens, held) for held in self._sequences), default=0)
        for link in self._links[:]:
            if longest < len(tokens) and link.tier.reading.is_over():
                longest = max(longest, self._stored(link, tokens))
        return longest

    def _stored(self, link: Link, tokens: list[int]) -> int:
        keys = link.tier.keys(self._salt, tokens, self._adapter_digest)
        try:
            return link.read(lambda: link.tier.find(keys, 0)).result(_PATIENCE_SECONDS).matched
        except TimeoutError:
            self._links.remove(link)
            return 0
