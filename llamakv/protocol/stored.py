"""One caller's finished responses, kept in memory for `previous_response_id`."""

import json
from collections import OrderedDict

from llamakv.protocol.failures import WireError
from llamakv.protocol.job import Json, dumps

_ENTRY_COST = 256


class StoredResponses:
    """Holds at most `capacity` bytes. The least recently used go first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._room = capacity
        # As text, whose size is known, and which no reader can change.
        self._entries: OrderedDict[str, str] = OrderedDict()

    def put(self, response: Json, history: list[Json]) -> None:
        entry = dumps([response, history])
        if len(entry) + _ENTRY_COST > self._capacity:
            return
        self._entries[response["id"]] = entry
        self._room -= len(entry) + _ENTRY_COST
        while self._room < 0:
            self.delete(next(iter(self._entries)))

    def get(self, response_id: str) -> tuple[Json, list[Json]]:
        """The response, and the messages up to and including it."""
        response, history = json.loads(self._find(response_id))
        self._entries.move_to_end(response_id)
        return response, history

    def delete(self, response_id: str) -> None:
        self._room += len(self._find(response_id)) + _ENTRY_COST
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
