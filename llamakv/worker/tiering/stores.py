"""From the engine's options to its tiers."""

import contextlib
import hashlib
import json
import logging
import threading
from collections.abc import Callable

from llamakv.cache.tiers.container import Container
from llamakv.cache.tiers.disk import DiskStore
from llamakv.cache.tiers.ram import RamStore
from llamakv.cache.tiers.secret import signing_key
from llamakv.cache.tiers.tier import Tier
from llamakv.cache.tiers.valkey import ValkeyStore
from llamakv.core.config import EngineConfig
from llamakv.core.store import Store
from llamakv.host import free_memory
from llamakv.host.notes import home
from llamakv.worker.loading.load import Loaded

_logger = logging.getLogger("llamakv")

_MOST_DEFAULT_RAM = 4 << 30


class Stores:
    """The stores that an engine's options name.

    Made before the model loads, so that a bad option is refused at once.
    """

    def __init__(self, config: EngineConfig, cleanup: contextlib.ExitStack) -> None:
        self._config = config
        self._notes = [home()]
        self._lasting: list[tuple[Store, bytes | None]] = []
        self._disk: DiskStore | None = None
        self._model: bytes | None = None
        self._lock = threading.Lock()
        if config.cache_dir is not None and config.cache_dir_size:
            self._disk = DiskStore(config.cache_dir, config.cache_dir_size)
            self._add(cleanup.enter_context(contextlib.closing(self._disk)), None)
            self._notes.append(self._disk.folder.root)
        if config.cache_url is not None or config.cache_store is not None:
            secret = signing_key(config.cache_secret, home())
            if config.cache_url is not None:
                valkey = ValkeyStore(config.cache_url, config.cache_url_size, secret)
                self._add(cleanup.enter_context(contextlib.closing(valkey)), secret)
            if config.cache_store is not None:
                self._add(config.cache_store, secret)

    def tiers(self, loaded: Loaded, check: Callable[[], None]) -> tuple[Tier | None, list[Tier]]:
        """RAM, and the tiers that outlast the engine."""
        if not loaded.context.can_save:
            if self._lasting and loaded.model.generates:
                _logger.warning("This model's state cannot be saved in parts, so none is stored.")
            return None, []
        checkpoints = not loaded.context.memory.can_roll_back
        budget: int | None = self._config.cache_ram_size
        if budget is None:
            budget = min(_MOST_DEFAULT_RAM, free_memory() // 4)
        ram = Tier(RamStore(budget), bytes(32), checkpoints=checkpoints, sealed=False)
        lasting = [
            Tier(store, self.model_digest(loaded, check), checkpoints=checkpoints, secret=secret)
            for store, secret in self._lasting
        ]
        if self._disk is not None:
            self._disk.label = (self.model_digest(loaded), loaded.model.files[0].name)
        return ram if budget else None, lasting

    def unused(self, loaded: Loaded) -> list[Tier]:
        """The stores that this model puts nothing in. Others may, so a reset must reach them."""
        stores = [] if loaded.context.can_save else self._lasting
        return [Tier(store, bytes(32), checkpoints=False) for store, _ in stores]

    def file_tier(self, loaded: Loaded, file: Container) -> Tier | None:
        """A saved conversation or set as a tier. None if this model's state cannot be saved."""
        if not loaded.context.can_save:
            return None
        digest = self.model_digest(loaded)
        checkpoints = not loaded.context.memory.can_roll_back
        tier = Tier(file, digest, checkpoints=checkpoints, salted=False)
        tier.quiet = True  # Opening the file reports what came of it.
        return tier

    def model_digest(self, loaded: Loaded, check: Callable[[], None] = lambda: None) -> bytes:
        """Covers the weights and every setting that shapes KV. The first call may read them all."""
        with self._lock:
            if self._model is None:
                weights = loaded.fingerprint.digest(self._notes, check)
                settings = json.dumps(loaded.context.kv_settings, sort_keys=True)
                self._model = hashlib.sha256(weights + settings.encode()).digest()
            return self._model

    def _add(self, store: Store, secret: bytes | None) -> None:
        self._lasting.append((store, secret))
