"""One caller's finished responses, kept in memory for `previous_response_id`."""

import json

from cachetools import LRUCache

from llamakv.protocol.failures import WireError
from llamakv.protocol.job import Json, dumps


def _cost(entry: str) -> int:
    return len(entry) + 256


class StoredResponses:
    """The responses that later requests may name.

    Holds at most `capacity` bytes. The least recently used go first.
    """

    def __init__(self, capacity: int) -> None:
        # As text, whose size is known, and which no reader can change.
        self._entries = LRUCache[str, str](capacity, _cost)

    def put(self, response: Json, history: list[Json]) -> None:
        if _cost(entry := dumps([response, history])) <= self._entries.maxsize:
            self._entries[response["id"]] = entry

    def get(self, response_id: str) -> tuple[Json, list[Json]]:
        """The response, and the messages up to and including it."""
        response, history = json.loads(self._find(response_id))
        return response, history

    def delete(self, response_id: str) -> None:
        self._find(response_id)
        del self._entries[response_id]

    def _find(self, response_id: str) -> str:
        if response_id not in self._entries:
            raise WireError(
                404,
                f"No response {response_id!r:.80} is stored. Only recent ones are kept, until the "
                "server stops. Send the whole conversation as input.",
                code="previous_response_not_found",
            )
        return self._entries[response_id]
