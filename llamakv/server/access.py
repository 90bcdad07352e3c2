"""Who may call: API keys, and the checks that keep other people's web pages out."""

import ipaddress
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cachetools import LRUCache

from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import check_options
from llamakv.core.salts import key_salt, salt_under
from llamakv.protocol.failures import WireError
from llamakv.protocol.stored import StoredResponses

# Nobody can register these, so nobody outside can point one at this machine.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")
_REMEMBERED_SALTS = 10_000


@dataclass(frozen=True, slots=True)
class Caller:
    """Whoever holds one key, or everyone if the server has no keys."""

    key_salt: str | None
    stored: StoredResponses
    salts: LRUCache[str, None] = field(default_factory=lambda: LRUCache(_REMEMBERED_SALTS))
    """The latest of its own, which a reset of the whole key clears too."""

    def salt(self, requested: str | None = None) -> str | None:
        """A request's own salt divides its key's cache further, and can reach no other key's."""
        if requested is None or self.key_salt is None:
            return self.key_salt if requested is None else requested
        check_options({"cache_salt": requested})
        salt = salt_under(self.key_salt, requested)
        self.salts[salt] = None
        return salt


class Access:
    """The rules for who may call."""

    def __init__(
        self,
        api_keys: Iterable[str],
        allowed_hosts: Iterable[str],
        cors_origins: Iterable[str],
        stored_bytes: int,
    ) -> None:
        keys = _listed(api_keys)
        if not all(key and all("!" <= c <= "~" for c in key) for key in keys):
            raise InvalidRequestError("An API key must be ASCII text, not empty, with no spaces.")
        # Looked up by digest, so that the time of a comparison tells nothing about a key.
        self._callers = {
            salt: Caller(salt, StoredResponses(stored_bytes // len(keys)))
            for salt in map(key_salt, keys)
        }
        self._everyone = None if keys else Caller(None, StoredResponses(stored_bytes))
        self._hosts = {_host_name(host) for host in _listed(allowed_hosts)}
        self.origins = [origin.rstrip("/").lower() for origin in _listed(cors_origins)]
        if any("://" not in origin and origin != "*" for origin in self.origins):
            raise InvalidRequestError("Write a CORS origin with its scheme: https://example.com.")

    def caller(self, headers: Mapping[str, str]) -> Caller:
        self._check_origin(headers)
        if self._everyone is not None:
            self._check_host(headers.get("host", ""))
            return self._everyone
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key", "")):
            if caller := self._callers.get(key_salt(key)):
                return caller
        raise WireError(
            401,
            "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key`.",
            code="invalid_api_key",
        )

    def _check_origin(self, headers: Mapping[str, str]) -> None:
        """A browser sends some requests across origins without asking, and only hides the reply."""
        origin = headers.get("origin", "").lower()
        if not origin or origin in self.origins or "*" in self.origins:
            return
        same = origin.partition("://")[2] == headers.get("host", "").lower()
        if not same and headers.get("sec-fetch-site") != "same-origin":  # A proxy may change Host.
            raise WireError(
                403, f"Pages from {origin!r:.100} may not use this server. See --cors-origin."
            )

    def _check_host(self, host: str) -> None:
        """A page whose own domain has been pointed at this machine counts as the same origin."""
        name = _host_name(host)
        if "." not in name or name.endswith(_PRIVATE_DOMAINS) or self._hosts & {name, "*"}:
            return
        try:
            ipaddress.ip_address(name)
        except ValueError:
            raise WireError(
                403,
                f"A server with no API key does not answer to the name {name!r:.100}. "
                "Give it an --api-key, or allow the name with --allowed-host.",
            ) from None


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower()


def _listed(values: Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
