"""Keep the ids that replies were sampled in beside their KV, in the lasting tiers."""

import concurrent.futures
import functools
import time

import numpy as np

from llamakv.worker.tiering.link import PATIENCE_SECONDS, Link

_ID = np.dtype("<u4")


class StoredReplies:
    """Implements `llamakv.prompt.replies.LastingReplies`."""

    def __init__(self, links: list[Link]) -> None:
        self._links = links

    def read(self, salt: str | None, histories: list[bytes]) -> dict[bytes, list[int]]:
        found: dict[bytes, list[int]] = {}
        for link in self._links:
            missing = [history for history in histories if history not in found]
            if not (missing and link.tier.reading.is_over()):
                continue
            since = time.monotonic()
            reading = link.read(functools.partial(_read, link, salt, missing))
            if concurrent.futures.wait([reading], PATIENCE_SECONDS).done:
                found |= reading.result()
            elif link.reads_stalled(since):
                link.tier.fail(link.tier.reading, "it does not answer")
        return found

    def write(self, salt: str | None, history: bytes, after: bytes | None, ids: list[int]) -> None:
        data = np.array(ids, _ID).tobytes()
        for link in self._links:
            if link.tier.writing.is_over() and not link.writes_stalled():
                link.write(functools.partial(link.tier.write_reply, salt, history, after, data))


def _read(link: Link, salt: str | None, histories: list[bytes]) -> dict[bytes, list[int]]:
    if link.erasure is not None:
        concurrent.futures.wait([link.erasure], PATIENCE_SECONDS)
    tier = link.tier
    stored = ((h, tier.read_reply(salt, h)) for h in histories if tier.reading.is_over())
    return {history: np.frombuffer(data, _ID).tolist() for history, data in stored if data}
