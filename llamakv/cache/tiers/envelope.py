"""The bytes of a stored chunk: what it is, llama.cpp's state, and a digest of both."""

import hmac
import struct

from blake3 import blake3

from llamakv.core.store import Chunk

_MAGIC, _VERSION = b"LKVC", 1
_FIXED = struct.Struct("<4sHHHI")
_DIGEST = 32

LONGEST_HEADER = 4096
KEY_OFFSET = _FIXED.size


class DamagedError(Exception):
    """Stored bytes are not what was written."""


def seal(chunk: Chunk, state: bytes, secret: bytes | None) -> bytes:
    """With a secret the digest is a signature, and without one a checksum."""
    parent = chunk.parent or b""
    fixed = _FIXED.pack(_MAGIC, _VERSION, len(chunk.key), len(parent), chunk.start)
    header = fixed + chunk.key + parent
    return b"".join((header, state, _hasher(secret).update(header).update(state).digest()))


def unseal(chunk: Chunk, data: bytes | memoryview, secret: bytes | None) -> memoryview:
    """The state in `data`, if that is whole, ours, and the chunk that was asked for."""
    view = memoryview(data)
    if not hmac.compare_digest(_hasher(secret).update(view[:-_DIGEST]).digest(), view[-_DIGEST:]):
        raise DamagedError(f"its {'signature' if secret else 'checksum'} is wrong")
    found = describe(bytes(view[:LONGEST_HEADER]))
    if (found.key, found.start) != (chunk.key, chunk.start):
        raise DamagedError("it holds other tokens")
    return view[_FIXED.size + len(found.key) + len(found.parent or b"") : -_DIGEST]


def describe(data: bytes) -> Chunk:
    """The chunk that the first bytes of an envelope claim to be."""
    magic, version, key, parent, start = _FIXED.unpack(data[: _FIXED.size].ljust(_FIXED.size))
    middle = _FIXED.size + key
    if (magic, version) != (_MAGIC, _VERSION) or len(data) < middle + parent:
        raise DamagedError("it has no header of a known version")
    return Chunk(data[_FIXED.size : middle], data[middle : middle + parent] or None, start)


def _hasher(secret: bytes | None) -> blake3:
    return blake3() if secret is None else blake3(key=secret)
