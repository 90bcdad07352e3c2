"""One caller's finished responses, kept in memory for `previous_response_id` and references."""

import json

from cachetools import LRUCache

from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import MAX_BYTES
from llamakv.protocol.job import Json, dumps

_FORGOTTEN = "Only recent ones are kept, until the server stops."


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id spells its response's, so that a reference needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].partition("_")[0]


def _cost(entry: str) -> int:
    return len(entry) + 128


class StoredResponses:
    """The responses that later requests may name.

    Holds at most `capacity` bytes. The least recently used go first. A response and its history
    are kept apart, since an agent that refers to items needs all of the first and none of the
    second.
    """

    def __init__(self, capacity: int) -> None:
        # As text, whose size is known, and which no reader can change.
        self._entries = LRUCache[tuple[str, str], str](capacity, _cost)

    def put(self, response: Json, history: list[Json]) -> None:
        entries = {"history": dumps(history), "response": dumps(response)}
        if sum(map(_cost, entries.values())) <= self._entries.maxsize:
            for kind, entry in entries.items():
                self._entries[kind, response["id"]] = entry

    def response(self, response_id: str) -> Json:
        response: Json = json.loads(self._find("response", response_id))
        return response

    def history(self, response_id: str) -> list[Json]:
        """The messages up to and including the response."""
        self._find("response", response_id)
        history: list[Json] = json.loads(self._find("history", response_id))
        return history

    def items(self, ids: list[str]) -> list[Json]:
        """Output items. Together they may be no larger than a body that spelled them out."""
        known: dict[str, Json] = {}
        size = 0
        for wanted in ids:
            if wanted not in known and ("response", response_of(wanted)) in self._entries:
                known |= {item["id"]: item for item in self.response(response_of(wanted))["output"]}
            if wanted not in known:
                raise WireError(
                    404,
                    f"No item {wanted!r:.80} is stored. {_FORGOTTEN} Set store to false, and "
                    "send the items themselves.",
                    param="input",
                )
            if (size := size + len(dumps(known[wanted]))) > MAX_BYTES:
                raise WireError(400, f"input refers to over {MAX_BYTES:,} bytes. Send less.")
        return [known[wanted] for wanted in ids]

    def delete(self, response_id: str) -> None:
        self._find("response", response_id)
        for kind in ("response", "history"):
            self._entries.pop((kind, response_id), None)

    def _find(self, kind: str, response_id: str) -> str:
        if (kind, response_id) not in self._entries:
            raise WireError(
                404,
                f"No response {response_id!r:.80} is stored. {_FORGOTTEN} Send the whole "
                "conversation as input.",
                code="previous_response_not_found",
            )
        return self._entries[kind, response_id]
