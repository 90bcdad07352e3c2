"""The key that signs chunks which leave this machine."""

import contextlib
import hashlib
import logging
import os
import secrets
from pathlib import Path

_logger = logging.getLogger("llamakv")


def default_secret(home: Path) -> str:
    """`LLAMAKV_CACHE_SECRET`, or a file that this user's processes share."""
    return os.environ.get("LLAMAKV_CACHE_SECRET") or _kept(home / "cache-secret")


def signing_key(given: str | None, home: Path) -> bytes:
    secret = given or default_secret(home)
    return hashlib.sha256(b"llamakv chunk " + secret.encode(errors="surrogatepass")).digest()


def _kept(path: Path) -> str:
    fresh = secrets.token_hex(32)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.touch(0o600)
            draft.write_text(fresh)
            with contextlib.suppress(FileExistsError):  # Unlike a rename, the first one wins.
                path.hardlink_to(draft)
        if kept := path.read_text(errors="replace").strip():
            _logger.info("Signing with %s. Other machines need it as cache_secret.", path)
            return kept
        raise OSError("it is empty")
    except OSError as error:
        _logger.warning("No other process can use this one's chunks, because %s is unusable (%s). "
                        "Set cache_secret.", path, error)  # fmt: skip
        return fresh
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
