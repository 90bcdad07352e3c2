"""Get a part's bytes. A string names a file or a host only where the engine's options allow it."""

import base64
import concurrent.futures
import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from llamakv.core.threads import spawn
from llamakv.prompt.media.parts import Part, is_inline

MOST_BYTES = 64 << 20
FETCH_SECONDS = 30
_MOST_REDIRECTS = 5
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):")
_PORTS = {"http": 80, "https": 443}
_INLINE = "Send its bytes as a data: URL"


class Sources:
    """The folders and hosts that media may be read from."""

    def __init__(self, folders: Sequence[Path], hosts: Sequence[str]) -> None:
        self._folders = [folder.expanduser().resolve() for folder in folders]
        self._hosts = {host.lower() for host in hosts}

    def read(self, part: Part, check: Callable[[], None]) -> bytes:
        """`check` is called while waiting, and may raise."""
        source = part.source
        if isinstance(source, bytes):
            data = source
        elif isinstance(source, Path):
            data = _read_file(part, source)
        elif is_inline(source):
            data = _decode(part, source)
        elif (scheme := found[1].lower() if (found := _SCHEME.match(source)) else "") in _PORTS:
            data = self._fetch(part, source, check)
        elif scheme in ("", "file"):
            data = _read_file(part, self._allowed_path(part, source, is_url=bool(scheme)))
        else:
            raise part.error(f"is a {scheme:.20}: URL, which is not supported. {_INLINE}")
        _check_size(part, len(data))
        return data

    def _allowed_path(self, part: Part, name: str, *, is_url: bool) -> Path:
        """The refusal is the same whether or not a file outside the folders exists."""
        from urllib.request import url2pathname

        inside: list[Path] = []
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if not is_url or urlsplit(name).netloc in ("", "localhost"):
                given = url2pathname(urlsplit(name).path) if is_url else name
                paths = ((folder / given).resolve() for folder in self._folders)
                inside = [path for path in paths if any(map(path.is_relative_to, self._folders))]
        if not inside:
            raise part.error(
                f"names the local file {name!r:.80}, which is in none of the engine's media_dirs. "
                f"{_INLINE}, pass a pathlib.Path, or add its folder to media_dirs (--media-dirs)"
            )
        return next(filter(os.path.exists, inside), inside[0])

    def _fetch(self, part: Part, url: str, check: Callable[[], None]) -> bytes:
        """On a thread, because a client's timeouts are for each read and not for the whole."""
        import httpx2

        deadline = time.monotonic() + FETCH_SECONDS
        try:
            self._check_host(part, address := httpx2.URL(url), "names")
            headers = {"Accept-Encoding": "identity"}  # Compressed bytes could swell past a limit.
            with httpx2.Client(timeout=FETCH_SECONDS, headers=headers) as client:
                done = spawn("llamakv-fetch", lambda: self._download(part, client, address))
                while not concurrent.futures.wait([done], 0.05).done:
                    check()
                    if time.monotonic() > deadline:
                        raise part.error(f"did not arrive within {FETCH_SECONDS} s. {_INLINE}")
                return done.result()
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise part.error(f"could not be fetched: {error!r:.200}. Check its URL") from error

    def _download(self, part: Part, client: Any, address: Any) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            with client.stream("GET", address) as response:
                if response.next_request is not None:
                    self._check_host(part, address := response.next_request.url, "redirects to")
                    continue
                if response.status_code != 200:
                    raise part.error(f"got HTTP {response.status_code}. Check its URL")
                data = bytearray()
                for piece in response.iter_raw():
                    data += piece
                    _check_size(part, len(data))
                return bytes(data)
        raise part.error(f"redirects over {_MOST_REDIRECTS} times. Give its final URL")

    def _check_host(self, part: Part, url: Any, verb: str) -> None:
        """A host with no port is allowed on its scheme's own port only."""
        host = f"[{url.host}]" if ":" in url.host else url.host.lower()
        names = [f"{host}:{url.port or _PORTS.get(url.scheme)}", *([] if url.port else [host])]
        if url.scheme not in _PORTS or self._hosts.isdisjoint(names):
            raise part.error(
                f"{verb} the host {names[-1]!r:.80}, which is not among the engine's media_hosts. "
                f"{_INLINE}, or add the host to media_hosts (--media-hosts)"
            )


def _decode(part: Part, url: str) -> bytes:
    header, _, body = url.partition(",")
    _check_size(part, len(body) * 3 // 4 - 2)
    with contextlib.suppress(ValueError):
        if header.lower().endswith(";base64"):
            return base64.b64decode(body.replace("\n", "").replace("\r", ""), validate=True)
    raise part.error("is not valid base64. A data URL looks like data:image/png;base64,iVBOR..")


def _read_file(part: Part, path: Path) -> bytes:
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):  # A pipe could block for ever.
            raise part.error(f"names {path.name!r}, which is not a regular file. Name one")
        _check_size(part, status.st_size)
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise part.error(f"cannot be read from {path.name!r}: {error.strerror}. Check it") from None


def _check_size(part: Part, size: int) -> None:
    if size > MOST_BYTES:
        raise part.error(f"has over {MOST_BYTES:,} bytes, the limit. Compress or shorten it")
