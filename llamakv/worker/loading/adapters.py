"""The engine's LoRA adapters, and what a request's choice of them means for steps and the cache."""

import hashlib
import struct
from collections.abc import Mapping
from pathlib import Path

from llamakv.core.errors import InvalidRequestError
from llamakv.core.progress import LoadMonitor
from llamakv.models.fingerprint import Fingerprint
from llamakv.native.adapters import AdapterSet, load_adapter
from llamakv.native.model import Model


class Adapters:
    """The LoRA adapters that an engine has loaded, by name."""

    def __init__(
        self, model: Model, named: Mapping[str, tuple[Path, float]], monitor: LoadMonitor
    ) -> None:
        self._loaded: dict[str, tuple[bytes, int, float]] = {}
        for name, (path, scale) in named.items():
            path = path.expanduser()
            fingerprint, address = Fingerprint([path]), load_adapter(model, path)
            self._loaded[name] = (fingerprint.digest([], monitor.check), address, scale)
            fingerprint.check_unchanged()

    def choose(self, choice: str | Mapping[str, float] | None) -> tuple[AdapterSet, bytes]:
        """What to apply, and a digest of its content and scales. Both are empty for none."""
        scales: Mapping[str, float | None]
        scales = {choice: None} if isinstance(choice, str) else choice or {}
        chosen = []
        for name, scale in scales.items():
            if name not in self._loaded:
                known = ", ".join(map(repr, self._loaded))
                raise InvalidRequestError(
                    f"There is no adapter {name!r:.60}. "
                    + (f"Choose from {known}, or load" if known else "Load")
                    + " it with the engine option adapters={name: path}."
                )
            digest, address, default = self._loaded[name]
            if scale := default if scale is None else scale:
                chosen.append((digest + struct.pack("<f", scale), address, scale))
        chosen.sort()
        key = hashlib.sha256(b"".join(key for key, _, _ in chosen)).digest() if chosen else b""
        return tuple((address, scale) for _, address, scale in chosen), key
