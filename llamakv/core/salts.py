"""The salts that the server makes from API keys, and the way back from a salt to its key."""

import hashlib
import re
from contextvars import ContextVar

_KEY = re.compile("key-[0-9a-f]{64}")

calling_key = ContextVar[str | None]("llamakv_calling_key", default=None)
"""The salt of the key that a server's task works for. It is for calls that take no salt."""


def key_salt(key: str) -> str:
    return f"key-{_digest(key)}"


def salt_under(key_salt: str, requested: str) -> str:
    """A part of one key's cache, which no other key can name."""
    return f"{key_salt}-{_digest(requested)}"


def key_of(salt: str | None) -> str | None:
    """The salt of the key that this one is under. Any other salt counts as a key of its own."""
    found = _KEY.match(salt or "")
    return found[0] if found else salt


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
