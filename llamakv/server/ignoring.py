"""What a server does about the parts of a request that have no effect."""

import logging
from urllib.parse import quote

from llamakv.protocol.fields import Fields

HEADER = "x-llamakv-ignored"

_logger = logging.getLogger("llamakv")
# Proxies refuse a response whose headers take more than about 4 KB.
_MOST_NAMES = 24
_LONGEST_NAME = 80
_MOST_LOGGED = 1000


class Ignoring:
    """Refuses them if `strict`. Otherwise it names them to the client, and once in the log."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._logged: set[str] = set()

    def check(self, body: Fields) -> str:
        """The header's value for a body that has been read. Empty if all of it has an effect."""
        if self._strict:
            body.refuse_ignored()
            return ""
        ignored = body.ignored()
        names = [quote(name[:_LONGEST_NAME])[:_LONGEST_NAME] for name in ignored[:_MOST_NAMES]]
        new = [name for name in names if name not in self._logged]
        if new and len(self._logged) < _MOST_LOGGED:
            self._logged.update(new)
            _logger.warning("Ignoring %s in requests. --strict would refuse them.", ", ".join(new))
        return ", ".join(names + ["..."] * (len(ignored) > len(names)))
