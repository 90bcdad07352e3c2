"""A store on a Valkey server, which any number of machines may share."""

import hashlib
import uuid
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from llamakv.cache.tiers.envelope import KEY_OFFSET
from llamakv.cache.tiers.keys import TENANT, last_with
from llamakv.cache.tiers.ram import TICK
from llamakv.core.errors import StorageError
from llamakv.core.store import Chunk

_TIMEOUT_SECONDS = 1.0
_UPLOAD_SECONDS = 14.0
_DRAFT_SECONDS = 60
_KEYS_IN_A_SCAN = 2000


class ValkeyStore:
    """Evicts by the rule of `RamStore`. Connects when it is first used.

    Each secret has keys of its own, or engines would delete each other's chunks as forgeries.
    """

    name = "valkey"

    def __init__(self, url: str, budget: int, secret: bytes) -> None:
        try:
            import valkey
        except ImportError:
            raise StorageError(
                "cache_url needs the valkey package. In llamakv's folder, run: "
                "pip install '.[valkey]'"
            ) from None
        try:
            self._client: Any = valkey.Valkey.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                socket_read_size=1 << 18,
            )
            # A timeout covers all of a send, and a chunk can be tens of megabytes.
            self._uploader: Any = valkey.Valkey.from_url(
                url, socket_timeout=_UPLOAD_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
            )
        except ValueError as error:
            raise StorageError(f"Bad cache_url: {error}. Write valkey://host:port/0.") from None
        self._budget = int(budget)  # The client refuses a subclass.
        self._prefix = f"llamakv:v1:{{{hashlib.sha256(secret).hexdigest()[:16]}}}:"
        self._index = [self._prefix + name for name in ("meta", "sorted", "leaves", "edges")]
        source = files(__package__).joinpath("valkey.lua").read_text(encoding="utf-8")
        self._script: Any = self._client.register_script(source)

    def around(self, key: bytes) -> list[Chunk]:
        rows = self._call("around", key)
        return [Chunk(k, parent or None, int(start), int(hits)) for k, parent, start, hits in rows]

    def read(self, key: bytes) -> bytes | None:
        data: bytes | None = self._client.get(f"{self._prefix}data:{_id(key)}")
        return data

    def write(self, chunk: Chunk, data: bytes) -> bool:
        if len(data) > self._budget:
            return False
        # The bytes go around the script, which would copy them while the server waits.
        draft = f"{self._prefix}draft:{uuid.uuid4().hex}"
        self._uploader.set(draft, data, ex=_DRAFT_SECONDS)
        arguments = (chunk.key, chunk.parent or b"", chunk.start, chunk.worth, self._budget)
        return bool(self._call("write", *arguments, keys=[draft]))

    def touch(self, chunks: Sequence[Chunk]) -> None:
        fields = (value for chunk in chunks for value in (_id(chunk.key), chunk.hits, chunk.worth))
        self._call("touch", f"{TICK:.12f}", *fields)

    def delete(self, prefix: bytes) -> None:
        while self._call("delete", prefix, last_with(prefix)):
            pass
        if len(prefix) <= TENANT.stop:
            self._remove_unlisted(prefix)

    def size(self) -> int:
        return int(self._call("size"))

    def close(self) -> None:
        self._client.close()
        self._uploader.close()

    def _remove_unlisted(self, tenant: bytes) -> None:
        """Chunks whose index the server has evicted, and the tenant's from writes that failed."""
        data = f"{self._prefix}data:".encode()
        drafts = f"{self._prefix}draft:".encode()
        cursor = None
        while cursor != 0:
            cursor, names = self._client.scan(cursor or 0, f"{self._prefix}d*", _KEYS_IN_A_SCAN)
            if chunks := [name for name in names if name.startswith(data)]:
                self._call("sweep", keys=chunks)
            for draft in (name for name in names if name.startswith(drafts)):
                key = self._client.getrange(draft, KEY_OFFSET, KEY_OFFSET + TENANT.stop)
                if key.startswith(tenant):
                    self._client.unlink(draft)

    def _call(self, operation: str, *arguments: object, keys: Sequence[str | bytes] = ()) -> Any:
        return self._script([*self._index, *keys], [f"{self._prefix}data:", operation, *arguments])


def _id(key: bytes) -> str:
    return hashlib.sha1(key, usedforsecurity=False).hexdigest()
