"""The models that a server may run, and which of them are in memory."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from llamakv.api.engine import Engine, port_of
from llamakv.core.audience import reworded
from llamakv.core.config import EngineConfig, make_config
from llamakv.core.errors import BusyError, EngineClosedError, InvalidRequestError, ModelError
from llamakv.core.progress import LoadMonitor, Progress
from llamakv.core.shards import model_stem, shard_paths
from llamakv.core.waiting import in_thread
from llamakv.host import free_memory
from llamakv.models import resolve
from llamakv.models.info import name_of
from llamakv.protocol.failures import WireError

Source = str | os.PathLike[str]

_logger = logging.getLogger("llamakv")
# A guess at the KV pool and the compute buffers, as a share of the weights.
_HEADROOM = 1.25
_LONE_CONTEXT_SHARE = 0.75


@dataclass(slots=True, eq=False)
class Served:
    """One model. `engine` is None while it is not in memory."""

    name: str
    source: Source
    aliases: set[str] = field(default_factory=set)
    engine: Engine | None = None
    size: int = 0
    users: int = 0
    last_used: float = 0.0
    listeners: list[Callable[[Progress], object]] = field(default_factory=list)
    """Called on the loading thread."""
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    loading: asyncio.Task[Engine] | None = None
    expiry: asyncio.Task[None] | None = None

    def report(self, progress: Progress) -> None:
        for listener in self.listeners[:]:
            listener(progress)


class ModelPool:
    """The only models that a server's clients can name.

    A lone model is pinned: `async with` loads it, and it stays, with a larger `context_share`. Each
    of several loads on first use, and leaves when it is idle or another needs its memory.

    Args:
        models: One model, a list, or a mapping from names to models.
        config: The engine options of each.
        idle_seconds: How long an unused model stays loaded. 0 is for ever.

    Raises:
        InvalidRequestError: There is no model, or two have one name.
    """

    def __init__(
        self,
        models: Source | Sequence[Source] | Mapping[str, Source],
        *,
        config: EngineConfig | None = None,
        idle_seconds: float = 300,
    ) -> None:
        models = [models] if isinstance(models, str | os.PathLike) else models
        pairs = models.items() if isinstance(models, Mapping) else [(name_of(m), m) for m in models]
        self.served = {name: Served(name, source, {os.fspath(source)}) for name, source in pairs}
        if not models or len(self.served) < len(models):
            raise InvalidRequestError("Serve at least one model, and give each a name of its own.")
        if not idle_seconds >= 0:
            raise InvalidRequestError(f"idle_seconds is {idle_seconds}. Pass 0 or more.")
        self.pinned = next(iter(self.served.values())) if len(self.served) == 1 else None
        if self.pinned is not None and (config is None or config.context_share is None):
            config = make_config(config, {"context_share": _LONE_CONTEXT_SHARE})
        self._config = config
        self._idle_seconds = idle_seconds
        self._loading = asyncio.Lock()
        self._leaving: set[Engine] = set()
        self._any_name = self._closed = False

    @classmethod
    def of(cls, engine: Engine, name: str | None = None, *, any_name: bool = False) -> Self:
        """A pool that pins one engine.

        Args:
            engine: The engine, which its owner opens and closes.
            name: What clients call it. Default: the model's own name.
            any_name: Whether it answers to every name.
        """
        source = port_of(engine).source
        try:
            name = name or name_of(source)
        except ModelError:  # The file may have gone since it was loaded.
            name = model_stem(Path(source).name)
        pool = cls({name: source})
        assert pool.pinned is not None
        pool.pinned.engine = engine
        pool._any_name = any_name
        return pool

    async def __aenter__(self) -> Self:
        if self.pinned is not None:
            async with self.use(self.pinned):
                pass
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Fail unfinished replies, write the caches out, and free every model."""
        self._closed = True
        loads = [each.loading for each in self.served.values() if each.loading is not None]
        for load in loads:
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
        await asyncio.gather(*(e.aclose() for e in (*self.engines().values(), *self._leaving)))
        for served in self.served.values():
            if served.expiry is not None:
                served.expiry.cancel()

    def engines(self) -> dict[str, Engine]:
        """The engines that are in memory, by name."""
        return {name: each.engine for name, each in self.served.items() if each.engine is not None}

    def find(self, name: str | None) -> Served:
        """The served model that a client means. An unknown name raises what the server answers 404
        with.

        Args:
            name: A name or an alias, or None for a pinned model.
        """
        if self.pinned is not None and (not name or self._any_name):
            return self.pinned
        if name in self.served:
            return self.served[name]
        for served in self.served.values():
            if name in served.aliases or name in _file_names(served.engine):
                return served
        problem = f"The model {name!r:.100} is not served" if name else "Name a model"
        message = f"{problem}. This server has: {', '.join(self.served)}."
        raise WireError(404 if name else 400, message, param="model", code="model_not_found")

    @contextlib.asynccontextmanager
    async def use(self, served: Served) -> AsyncIterator[Engine]:
        """The model's engine, loaded if need be. It is not unloaded before the block ends.

        Args:
            served: What `find` returned.

        Raises:
            ModelError: The model could not be loaded.
        """
        served.users += 1
        try:
            engine = served.engine
            if engine is None or not (engine.health() or served is self.pinned):
                # It goes on if this caller leaves, or an impatient client would never succeed.
                if served.loading is None or served.loading.done():
                    served.loading = asyncio.create_task(self._load(served))
                    served.loading.add_done_callback(lambda task: self._loaded(served, task))
                await asyncio.wait([load := served.loading])
                self._check_open()
                engine = load.result()
            if (cause := engine.health().error) is not None:
                said = reworded(repr(cause), "http")
                raise WireError(503, f"The worker has died: {said}. Restart the server.")
            yield engine
        finally:
            served.users -= 1
            self._used(served)

    def _used(self, served: Served) -> None:
        served.last_used = time.monotonic()
        expires = self._idle_seconds and self.pinned is None and not self._closed
        if expires and served.expiry is None and served.engine is not None:
            served.expiry = asyncio.create_task(self._expire(served))

    def _loaded(self, served: Served, task: asyncio.Task[Engine]) -> None:
        if not task.cancelled() and task.exception() is None:
            self._used(served)

    async def unload(self, served: Served) -> bool:
        """False if the model is pinned or in use.

        Args:
            served: What `find` returned.
        """
        if served is self.pinned or served.users:
            return False
        async with served.changing:
            if served.users:
                return False
            await self._close(served)
        return True

    async def _close(self, served: Served) -> None:
        engine = served.engine
        served.engine = None
        if engine is not None:
            self._leaving.add(engine)
            await engine.aclose()
            self._leaving.discard(engine)
            _logger.info("Unloaded %s.", served.name)

    async def _expire(self, served: Served) -> None:
        """Ends if the model is in use, because its last user starts another."""
        while (left := served.last_used + self._idle_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        served.expiry = None
        await self.unload(served)

    async def _load(self, served: Served) -> Engine:
        async with served.changing:
            if served.engine is not None and served.engine.health():
                return served.engine
            self._check_open()
            await self._close(served)
            monitor = LoadMonitor(served.name, served.report)
            try:
                served.size = await in_thread(lambda: self._size(served.source, monitor))
            finally:
                monitor.cancelled.set()
            async with self._loading:  # Two loads at once would count on the same free memory.
                await self._make_room(served)
                served.engine = engine = await Engine.open(
                    served.source, config=self._config, on_progress=served.report
                )
            served.aliases |= _file_names(engine)
            if self._closed:
                await self._close(served)
            self._check_open()
            return engine

    async def _make_room(self, served: Served) -> None:
        """A model that is alone is always tried, since its need is only an estimate."""
        await asyncio.gather(*(engine.aclose() for engine in self._leaving))
        while others := [each for each in self.served.values() if each.engine is not None]:
            # The system counts mapped weights as free, because it could read them again.
            mapped = sum(o.size for o in others if o.engine and o.engine.config.use_mmap)
            if free_memory() - mapped >= served.size * _HEADROOM:
                return
            idle = min(others, key=lambda other: (other.users > 0, other.last_used))
            if not await self.unload(idle):
                raise BusyError(
                    f"There is no memory for {served.name} while {idle.name} is answering. "
                    "Try again later."
                )

    def _size(self, source: Source, monitor: LoadMonitor) -> int:
        beside = self._config is None or self._config.projector is None
        path = resolve(source, monitor, projector=beside)
        return sum(shard.stat().st_size for shard in shard_paths(path))

    def _check_open(self) -> None:
        if self._closed:
            raise EngineClosedError("The server is shutting down.")


def _file_names(engine: Engine | None) -> set[str]:
    if engine is None or not engine.health():
        return set()
    name = port_of(engine).facts.file_name
    return {name, model_stem(name)}
